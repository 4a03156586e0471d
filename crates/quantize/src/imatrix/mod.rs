//! Importance matrices: for each column of a weight, the mean square of the activations that multiply it.

mod collect;
mod file;

use std::collections::BTreeMap;

use dacapo_gguf::{Gguf, Metadata};

pub use collect::Collector;

use crate::{Error, Result};

/// The least importance of a column, relative to the mean, so that one without activations still counts.
const LEAST_IMPORTANCE: f64 = 1e-4;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imatrix {
    /// By the name of the weight.
    entries: BTreeMap<String, Entry>,
    /// The names of the texts.
    pub datasets: Vec<String>,
    pub chunks: u32,
    pub chunk_len: u32,
}

/// Neither list is empty, and `sums` has one equally long row for each count.
#[derive(Clone, Debug, PartialEq)]
struct Entry {
    /// The sums of squared activations, for each column of each expert or head.
    sums: Vec<f64>,
    /// How many tokens each expert or head has seen.
    counts: Vec<f64>,
}

impl Entry {
    fn columns(&self) -> usize {
        self.sums.len() / self.counts.len()
    }
}

impl Imatrix {
    /// How many experts no token chose, and how many there are. Their columns will all count alike.
    pub fn unseen_experts(&self) -> (usize, usize) {
        let counts =
            self.entries.values().map(|entry| &entry.counts).filter(|counts| counts.len() > 1).flatten();
        (counts.clone().filter(|&&count| count == 0.0).count(), counts.count())
    }

    /// About 1 on average. Only the proportions within a row matter to the search.
    pub(crate) fn importance(&self, name: &str) -> Option<Vec<f32>> {
        // A fused `attn_qkv` runs as three matrices, which all have its input.
        let entry =
            self.entries.get(name).or_else(|| self.entries.get(&name.replace(".attn_qkv.", ".attn_q.")))?;
        let each = entry.sums.chunks(entry.columns()).flat_map(|sums| {
            let mean = sums.iter().sum::<f64>() / sums.len() as f64;
            sums.iter()
                .map(move |sum| if mean > 0.0 { (sum / mean).max(LEAST_IMPORTANCE) as f32 } else { 1.0 })
        });
        Some(each.collect())
    }

    pub(crate) fn check_against(&self, model: &Gguf) -> Result<()> {
        let shared: Vec<_> =
            self.entries.iter().filter_map(|(name, entry)| Some((model.tensor(name)?, entry))).collect();
        for (tensor, entry) in &shared {
            let rows = tensor.shape.iter().rev().nth(1).copied().unwrap_or(1);
            let (name, found, wanted) = (&tensor.name, entry.sums.len(), tensor.weight_count() / rows.max(1));
            if found != wanted {
                return Err(Error::ForeignImatrix(format!(
                    "it has {found} values for {name}, which needs {wanted}"
                )));
            }
        }
        if shared.is_empty() {
            Err(Error::ForeignImatrix("it names none of the tensors".into()))
        } else {
            Ok(())
        }
    }

    /// Notes in a model's keys what it was quantized with, as llama.cpp does.
    pub(crate) fn describe(&self, metadata: &mut Metadata) {
        if let Some(dataset) = self.datasets.first() {
            metadata.insert("quantize.imatrix.dataset", dataset.as_str());
        }
        metadata.insert("quantize.imatrix.entries_count", self.entries.len() as u32);
        metadata.insert("quantize.imatrix.chunks_count", self.chunks);
    }
}
