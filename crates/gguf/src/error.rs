//! What can go wrong, each with its remedy.

use std::io;
use std::path::{Path, PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load {}: {problem}", path.display())]
    Open { path: PathBuf, problem: Problem },
    #[error("cannot write {}: {cause}; check that its folder exists, is writable and has room", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error("the model file lacks the key {key}; convert or download the model again")]
    MissingKey { key: String },
    #[error("the model file's key {key} should be {expected} but is {found}; convert or download it again")]
    WrongType { key: String, expected: String, found: String },
}

/// Why a file could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("no such file; check the path")]
    Missing,
    #[error("it is a broken link to a file that does not exist; download the model again")]
    BrokenLink,
    #[error("it is a folder; name a .gguf file, or make one from safetensors with `dacapo convert`")]
    Folder,
    #[error("it is not a regular file, so it cannot be mapped; save the model to disk first")]
    NotAFile,
    #[error("{0}; check the path and its permissions")]
    Io(io::Error),
    #[error("the file is empty; download it again")]
    Empty,
    #[error("it is {what}, not a GGUF model; {remedy}")]
    Foreign { what: &'static str, remedy: &'static str },
    #[error("it is big-endian, made for another kind of machine; download the little-endian file")]
    BigEndian,
    #[error("it is GGUF version {0}, and dacapo reads 2 and 3; convert the original with `dacapo convert`")]
    Version(u32),
    #[error("the file is truncated: it ends after {size} bytes, within {within}; download it again")]
    Truncated { size: usize, within: String },
    #[error("the file is damaged: {0}; download it again")]
    Damaged(String),
    #[error(
        "the file is damaged or too large: {what} is {found} and the limit is {limit}; download it again"
    )]
    PastLimit { what: &'static str, found: u64, limit: u64 },
    #[error(
        "tensor {tensor} has tensor type {found}, which dacapo does not support; \
         use another quantization of this model, such as Q4_K_M, Q5_K_M, Q6_K or Q8_0"
    )]
    BlockType { tensor: String, found: String },
    #[error("it is part {number} of {count} of a split model; give the first part, {first}")]
    NotFirstPart { number: usize, count: usize, first: String },
    #[error("part {number} of {count} of this split model is missing; download it into the same folder")]
    MissingPart { number: usize, count: usize },
    #[error(
        "it is the first of {count} parts but was renamed, so the others cannot be found; \
         name it NAME-00001-of-{count:05}.gguf, and the others likewise"
    )]
    RenamedPart { count: usize },
    #[error("it does not belong with the other parts of this split model; download all of them again")]
    ForeignPart,
}

impl Problem {
    pub(crate) fn check_limit(what: &'static str, found: u64, limit: u64) -> Result<usize, Self> {
        usize::try_from(found).ok().filter(|_| found <= limit).ok_or(Self::PastLimit { what, found, limit })
    }

    pub(crate) fn at(self, path: &Path) -> Error {
        Error::Open { path: path.to_owned(), problem: self }
    }
}
