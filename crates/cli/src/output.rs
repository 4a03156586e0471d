//! Writing a file whole or not at all, and never over an input.

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use dacapo_gguf::StagedFile;

/// Refuses to write over a file that the command reads.
pub fn check_apart<'a>(output: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
    let Ok(place) = output.canonicalize() else { return Ok(()) };
    let is_input = inputs.into_iter().any(|input| input.canonicalize().is_ok_and(|input| input == place));
    ensure!(!is_input, "{} is an input too; give the output another name", output.display());
    Ok(())
}

/// A file that appears under its name only once it is complete.
pub struct Output {
    path: PathBuf,
    file: BufWriter<StagedFile>,
}

impl Output {
    /// `inputs` are the files that the command reads.
    pub fn create<'a>(path: &Path, inputs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Self> {
        check_apart(path, inputs)?;
        // Renaming over a device such as /dev/null would replace it.
        let replaceable = path.metadata().map_or(true, |found| found.is_file());
        ensure!(replaceable, "cannot write {}: it is not a regular file; name one", path.display());
        let file = StagedFile::create(path).map_err(|error| failure(path, error))?;
        Ok(Self { path: path.into(), file: BufWriter::new(file) })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| failure(&self.path, error))
    }

    pub fn finish(self) -> Result<()> {
        let file = self.file.into_inner().map_err(|error| failure(&self.path, error.into_error()))?;
        file.persist(&self.path).map_err(|error| failure(&self.path, error))
    }
}

fn failure(path: &Path, error: io::Error) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {}; check that its folder exists, is writable and has room",
        path.display(),
        error.kind()
    )
}
