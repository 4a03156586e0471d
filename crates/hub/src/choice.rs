//! Which of a repository's files make the model that was asked for.

use dacapo_convert::OutType;
use dacapo_gguf::{SplitName, limits};

use crate::{Error, ModelName, Result};

/// The default, then the others by how well they stand in for it.
const PREFERRED: &[&str] = &[
    "Q4_K_M",
    "Q4_K_L",
    "Q5_K_M",
    "Q5_K_S",
    "Q4_K_S",
    "Q6_K",
    "Q8_0",
    "Q5_1",
    "Q5_0",
    "Q4_1",
    "Q4_0",
    "F16",
    "BF16",
    "F32",
    "MXFP4_MOE",
    "MXFP4",
    "IQ4_NL",
    "IQ4_XS",
    "Q3_K_L",
    "Q3_K_M",
    "Q3_K_S",
];
/// How the names of quantizations start that would be refused after the download.
const UNSUPPORTED: &[&str] = &["Q1_", "TQ1_", "TQ2_", "NVFP4"];

pub enum Choice {
    /// One file, or all the parts of a split model in order.
    Gguf(Vec<String>),
    Convert(OutType),
}

impl Choice {
    /// Chooses among the paths in `files`.
    pub fn new(model: &ModelName, files: &[String]) -> Result<Self> {
        let mut ggufs: Vec<_> = files.iter().map(String::as_str).filter(|path| is_model(path)).collect();
        // Of several that match, the shortest name is the plain variant.
        ggufs.sort_by_key(|path| (path.len(), *path));
        let find = |quant: &str| ggufs.iter().copied().find(|path| has_quant(path, quant));
        let convertible = has_checkpoint(files);

        let (found, out_type) = match &model.quant {
            Some(quant) => (find(quant), quant.parse().ok()),
            None => {
                let any =
                    ggufs.iter().copied().min_by_key(|path| is_unsupported(path)).filter(|_| !convertible);
                (PREFERRED.iter().find_map(|quant| find(quant)).or(any), Some(OutType::F16))
            }
        };
        match (found, out_type.filter(|_| convertible)) {
            (Some(path), _) if is_unsupported(path) => Err(Error::UnsupportedQuant(path.into())),
            (Some(path), _) => parts(model, path, files).map(Self::Gguf),
            (None, Some(out_type)) => Ok(Self::Convert(out_type)),
            (None, None) if ggufs.is_empty() && !convertible => Err(Error::NoModel(model.repo.clone())),
            (None, None) => {
                let converted =
                    OutType::ALL.iter().filter(|_| convertible).map(|out| out.name().to_uppercase());
                let mut available: Vec<_> =
                    ggufs.iter().map(|path| quant_of(path).into()).chain(converted).collect();
                available.sort();
                available.dedup();
                let quant = model.quant.clone().unwrap_or_default();
                Err(Error::NoSuchQuant { repo: model.repo.clone(), quant, available })
            }
        }
    }

    /// Whether the choice would stand if the repository had more files than it was made from.
    pub fn is_certain(&self, model: &ModelName) -> bool {
        match self {
            Self::Gguf(parts) => model.quant.is_some() || has_quant(&parts[0], PREFERRED[0]),
            Self::Convert(_) => true,
        }
    }
}

pub fn has_checkpoint(files: &[String]) -> bool {
    let is_weights =
        |path: &String| path.starts_with("model") && path.ends_with(".safetensors") && !path.contains('/');
    files.iter().any(|path| path == "config.json")
        && files.iter().any(|path| path == dacapo_convert::INDEX_FILE || is_weights(path))
}

/// Whether `path` is a GGUF model or its first part, and not a projector or draft that goes with one.
fn is_model(path: &str) -> bool {
    let name = format!("/{}", path.to_ascii_uppercase());
    let is_importance_matrix =
        name.ends_with("IMATRIX.GGUF") && !PREFERRED.iter().any(|quant| name.contains(quant));
    let is_companion = is_importance_matrix || name.contains("MMPROJ") || name.contains("/MTP-");
    name.ends_with(".GGUF") && !is_companion && SplitName::parse(path).is_none_or(|split| split.number == 1)
}

/// `Q6_K` is in `m-q6_k.gguf` but not in `m-Q6_K_L.gguf`, and `F16` is not in `m-BF16.gguf`.
fn has_quant(path: &str, quant: &str) -> bool {
    let [path, quant] =
        [path, quant].map(|text| text.to_uppercase().replace("FP16", "F16").replace("FP32", "F32"));
    path.match_indices(&quant).any(|(start, _)| {
        let (before, after) = (&path[..start], &path[start + quant.len()..]);
        !before.ends_with(char::is_alphanumeric) && (after.is_empty() || after.starts_with(['.', '-', '/']))
    })
}

fn is_unsupported(path: &str) -> bool {
    path.to_uppercase()
        .split(['-', '.', '/'])
        .any(|word| UNSUPPORTED.iter().any(|start| word.starts_with(start)))
}

/// The last word of a file's name, which by custom is its quantization.
fn quant_of(path: &str) -> &str {
    let stem = SplitName::parse(path).map_or(&path[..path.len() - ".gguf".len()], |split| split.stem);
    stem.rsplit(['-', '.', '/']).next().unwrap_or(stem)
}

fn parts(model: &ModelName, first: &str, files: &[String]) -> Result<Vec<String>> {
    let Some(split) =
        SplitName::parse(first).filter(|split| (1..=limits::PARTS).contains(&(split.count as u64)))
    else {
        return Ok(vec![first.into()]);
    };
    let present = |file| match files.contains(&file) {
        true => Ok(file),
        false => Err(Error::MissingPart { repo: model.repo.clone(), file }),
    };
    (1..=split.count).map(|number| present(split.part(number))).collect()
}
