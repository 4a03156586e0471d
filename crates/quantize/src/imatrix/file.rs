//! llama.cpp's two formats: GGUF, and the older `.dat`, which is only read.

use std::fs::File;
use std::path::Path;

use dacapo_gguf::{BlockType, Bytes, Gguf, Metadata, Tensor, limits};

use super::{Entry, Imatrix};
use crate::{Error, Result};

const SUMS: &str = ".in_sum2";
const COUNTS: &str = ".counts";

impl Imatrix {
    pub fn open(path: &Path) -> Result<Self> {
        let read = match map_unless_gguf(path) {
            Some(bytes) => {
                Self::from_dat(&bytes).ok_or("it is neither a GGUF file nor a whole .dat file".into())
            }
            None => Self::from_gguf(&Gguf::open(path)?),
        };
        read.and_then(Self::checked).map_err(|problem| Error::BadImatrix { path: path.into(), problem })
    }

    /// Writes GGUF, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        let mut metadata = Metadata::new();
        metadata.insert("general.type", "imatrix");
        metadata.insert("imatrix.datasets", self.datasets.clone());
        metadata.insert("imatrix.chunk_count", self.chunks);
        metadata.insert("imatrix.chunk_size", self.chunk_len);
        let tensors = self.entries.iter().flat_map(|(name, entry)| {
            [(SUMS, &entry.sums), (COUNTS, &entry.counts)].map(|(suffix, values)| {
                let values: Vec<_> = values.iter().map(|&value| value as f32).collect();
                let shape = [entry.counts.len(), values.len() / entry.counts.len()];
                Tensor::from_f32(format!("{name}{suffix}"), shape, BlockType::F32, &values)
            })
        });
        Ok(dacapo_gguf::write(path, &metadata, &tensors.collect::<Vec<_>>())?)
    }

    fn from_gguf(file: &Gguf) -> Result<Self, String> {
        let values = |tensor: &Tensor| tensor.to_f32().into_iter().map(f64::from).collect();
        let entries = file.tensors().iter().filter_map(|sums| {
            let name = sums.name.strip_suffix(SUMS)?;
            let counts = file.tensor(&format!("{name}{COUNTS}")).map(values).unwrap_or_default();
            Some((name.into(), Entry { sums: values(sums), counts }))
        });
        let number = |key| file.metadata().get(key).ok().flatten().unwrap_or(0);
        Ok(Self {
            entries: entries.collect(),
            datasets: file
                .metadata()
                .get("imatrix.datasets")
                .map_err(|_| "its datasets are not names")?
                .unwrap_or_default(),
            chunks: number("imatrix.chunk_count"),
            chunk_len: number("imatrix.chunk_size"),
        })
    }

    /// A count of entries, each a name, a count of calls and its values; then maybe the chunks and the dataset.
    fn from_dat(bytes: &[u8]) -> Option<Self> {
        let (mut rest, mut imatrix) = (Rest(bytes), Self::default());
        for _ in 0..rest.number().filter(|&count| u64::from(count) <= limits::TENSORS)? {
            let (name, calls) = (rest.text()?, rest.number()?);
            let sums =
                rest.list(4)?.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).into()).collect();
            imatrix.entries.insert(name, Entry { sums, counts: vec![calls.into()] });
        }
        imatrix.chunks = rest.number().unwrap_or(0);
        imatrix.datasets.extend(rest.text());
        Some(imatrix)
    }

    fn checked(self) -> Result<Self, String> {
        let is_sound = |Entry { sums, counts }: &Entry| {
            !sums.is_empty()
                && sums.len().is_multiple_of(counts.len())
                && sums.iter().all(|sum| (0.0..f64::INFINITY).contains(sum))
        };
        match self.entries.iter().find(|(_, entry)| !is_sound(entry)) {
            Some((name, _)) => Err(format!("its entry for {} is damaged", name.escape_debug())),
            None if self.entries.is_empty() => Err("it has no entries".into()),
            None => Ok(self),
        }
    }
}

/// `None` also for whatever [`Gguf::open`] explains better.
fn map_unless_gguf(path: &Path) -> Option<Bytes> {
    let file = File::open(Some(path).filter(|path| path.is_file())?).ok()?;
    Bytes::map(&file).ok().filter(|bytes| bytes.get(..4).is_some_and(|magic| magic != b"GGUF"))
}

struct Rest<'a>(&'a [u8]);

impl<'a> Rest<'a> {
    fn number(&mut self) -> Option<u32> {
        Some(u32::from_le_bytes(*self.0.split_off(..4)?.first_chunk()?))
    }

    fn list(&mut self, item_bytes: usize) -> Option<&'a [u8]> {
        let len = self.number()? as usize;
        self.0.split_off(..len.checked_mul(item_bytes)?)
    }

    fn text(&mut self) -> Option<String> {
        let bytes = self.list(1).filter(|bytes| bytes.len() as u64 <= limits::NAME_BYTES)?;
        Some(String::from_utf8_lossy(bytes).into())
    }
}
