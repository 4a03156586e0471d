//! Writes a file whole or not at all, without holding its tensors in memory.

use std::collections::VecDeque;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::header;
use crate::metadata::Metadata;
use crate::staged::StagedFile;
use crate::tensor::{Tensor, TensorInfo};

/// Writes tensors that are already at hand.
pub fn write(path: impl AsRef<Path>, metadata: &Metadata, tensors: &[Tensor]) -> Result<()> {
    let table: Vec<_> = tensors.iter().map(Tensor::info).collect();
    let mut writer = Writer::create(path, metadata, &table)?;
    tensors.iter().try_for_each(|tensor| writer.write(&tensor.data))?;
    writer.finish()
}

/// A file being written, of which nothing remains unless [`Writer::finish`] succeeds.
pub struct Writer {
    path: PathBuf,
    file: BufWriter<StagedFile>,
    /// For each unfinished tensor, the bytes of data and then of padding still to come.
    pending: VecDeque<(usize, usize)>,
}

impl Writer {
    /// Writes the header. The data of `tensors` must follow, in their order.
    pub fn create(path: impl AsRef<Path>, metadata: &Metadata, tensors: &[TensorInfo]) -> Result<Self> {
        let path = path.as_ref();
        let alignment =
            header::alignment(metadata).map_err(|problem| failed(path, io::Error::other(problem)))?;
        let mut file = BufWriter::new(StagedFile::create(path).map_err(|cause| failed(path, cause))?);
        file.write_all(&header::encode(metadata, tensors, alignment)).map_err(|cause| failed(path, cause))?;
        let lengths = tensors.iter().map(TensorInfo::byte_len).filter(|&len| len > 0);
        let pending = lengths.map(|len| (len, len.next_multiple_of(alignment) - len)).collect();
        Ok(Self { path: path.to_owned(), file, pending })
    }

    /// Appends tensor data, in pieces of any size. Panics on more data than was declared.
    pub fn write(&mut self, mut data: &[u8]) -> Result<()> {
        while !data.is_empty() {
            let (left, padding) = self.pending.front_mut().expect("more data than the header declares");
            let piece;
            (piece, data) = data.split_at(data.len().min(*left));
            self.file.write_all(piece).map_err(|cause| failed(&self.path, cause))?;
            *left -= piece.len();
            if *left == 0 {
                let mut zeros = io::repeat(0).take(*padding as u64);
                io::copy(&mut zeros, &mut self.file).map_err(|cause| failed(&self.path, cause))?;
                self.pending.pop_front();
            }
        }
        Ok(())
    }

    /// Gives the file its name. Panics if declared data is missing.
    pub fn finish(self) -> Result<()> {
        assert!(self.pending.is_empty(), "less data than the header declares");
        let commit = || self.file.into_inner()?.persist(&self.path);
        commit().map_err(|cause| failed(&self.path, cause))
    }
}

fn failed(path: &Path, cause: io::Error) -> Error {
    Error::Write { path: path.to_owned(), cause }
}
