//! Why a checkpoint cannot be converted, each with its remedy.

use std::fmt::Display;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{} {problem}; give the folder that holds config.json, the tokenizer and the safetensors", path.display())]
    NotACheckpoint { path: PathBuf, problem: &'static str },
    #[error("cannot read {}: {cause}; download the file again", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("cannot convert {what}; {remedy}")]
    Unsupported { what: String, remedy: String },
    #[error("{0}; check that all the checkpoint's files are whole and of one model")]
    Inconsistent(String),
    #[error("tensor {tensor} has a weight of {value}, too large for {out_type}; use --outtype bf16")]
    Overflow { tensor: String, value: f32, out_type: &'static str },
    #[error(transparent)]
    Gguf(#[from] dacapo_gguf::Error),
}

impl Error {
    pub(crate) fn unreadable(path: &Path, cause: impl Display) -> Self {
        Self::Unreadable { path: path.to_owned(), cause: cause.to_string() }
    }

    /// A feature that the GGUF form of the family has no way to state.
    pub(crate) fn unsupported(what: impl Into<String>) -> Self {
        Self::Unsupported { what: what.into(), remedy: "choose a model of the family without it".into() }
    }
}
