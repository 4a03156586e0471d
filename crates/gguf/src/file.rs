//! A whole model, gathered from one file or from the parts of a split one.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use crate::bytes::Bytes;
use crate::error::{Problem, Result};
use crate::metadata::Metadata;
use crate::split::SplitName;
use crate::tensor::Tensor;
use crate::{header, limits};

/// A model's metadata and tensors. Tensor data stays in the mapped file.
#[derive(Clone, Debug)]
pub struct Gguf {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
}

impl Gguf {
    /// Opens a GGUF file of version 2 or 3. Given the first part of a split model, opens them all.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut first = Shard::open(path).map_err(|problem| problem.at(path))?;
        if first.count > 1 {
            first.gather(path)?;
        }
        Self::new(first.metadata, first.tensors).without_twins().map_err(|problem| problem.at(path))
    }

    /// Reads one whole file that is already in memory.
    pub fn parse(bytes: &Bytes) -> Result<Self, Problem> {
        let (metadata, tensors) = header::parse(bytes)?;
        Self::new(metadata, tensors).without_twins()
    }

    /// A model that lives in memory.
    pub fn new(metadata: Metadata, tensors: Vec<Tensor>) -> Self {
        let by_name = tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
        Self { metadata, tensors, by_name }
    }

    fn without_twins(self) -> Result<Self, Problem> {
        match self.tensors.iter().enumerate().find(|(index, tensor)| self.by_name[&tensor.name] != *index) {
            Some((_, twin)) => Err(Problem::Damaged(format!("tensor {} appears twice", twin.name))),
            None => Ok(self),
        }
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// In the order of the file.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }
}

/// One file, which is part `number` (from 1) of `count`.
struct Shard {
    metadata: Metadata,
    tensors: Vec<Tensor>,
    number: usize,
    count: usize,
}

impl Shard {
    fn open(path: &Path) -> Result<Self, Problem> {
        let (metadata, tensors) = header::parse(&map(path)?)?;
        let read = |key, what| match metadata.get::<u64>(key) {
            Ok(found) => Problem::check_limit(what, found.unwrap_or(0), limits::PARTS),
            Err(_) => Err(Problem::Damaged(format!("{key} is not a count"))),
        };
        let number = read("split.no", "the part's number")? + 1;
        let count = read("split.count", "the number of parts")?;
        Ok(Self { metadata, tensors, number, count })
    }

    /// Adds the tensors of the other parts, which lie beside `path`.
    fn gather(&mut self, path: &Path) -> Result<()> {
        let count = self.count;
        let name = path.file_name().and_then(|name| SplitName::parse(name.to_str()?));
        let name = name.filter(|name| name.count == count);
        if self.number != 1 {
            let first = name.unwrap_or(SplitName { stem: "NAME", number: 1, count }).part(1);
            return Err(Problem::NotFirstPart { number: self.number, count, first }.at(path));
        }
        let name = name.ok_or_else(|| Problem::RenamedPart { count }.at(path))?;
        for number in 2..=count {
            let path = path.with_file_name(name.part(number));
            match Self::open(&path) {
                Ok(part) if (part.number, part.count) == (number, count) => self.tensors.extend(part.tensors),
                Ok(_) => return Err(Problem::ForeignPart.at(&path)),
                Err(Problem::Missing) => return Err(Problem::MissingPart { number, count }.at(&path)),
                Err(problem) => return Err(problem.at(&path)),
            }
            Problem::check_limit("the tensor count", self.tensors.len() as u64, limits::TENSORS)
                .map_err(|problem| problem.at(&path))?;
        }
        match self.metadata.get::<usize>("split.tensors.count")? {
            Some(total) if total != self.tensors.len() => Err(Problem::ForeignPart.at(path)),
            _ => Ok(()),
        }
    }
}

fn map(path: &Path) -> Result<Bytes, Problem> {
    // Looked at before it is opened, because opening a pipe would block.
    match fs::metadata(path) {
        Ok(found) if found.is_file() => {
            File::open(path).and_then(|file| Bytes::map(&file)).map_err(Problem::Io)
        }
        Ok(found) if found.is_dir() => Err(Problem::Folder),
        Ok(_) => Err(Problem::NotAFile),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Problem::Io(error)),
        Err(_) if path.is_symlink() => Err(Problem::BrokenLink),
        Err(_) => Err(Problem::Missing),
    }
}
