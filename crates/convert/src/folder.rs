//! The folder that a checkpoint's files lie in.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use dacapo_gguf::{Bytes, decode_text, with_unix_line_ends};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The limit on a configuration or tokenizer file. The largest published ones have 33 MB.
const SMALL_FILE_BYTES: usize = 256 << 20;

pub struct Folder(PathBuf);

impl Folder {
    pub fn open(path: &Path) -> Result<Self> {
        let folder = Self(path.to_owned());
        match path.metadata() {
            Ok(found) if found.is_dir() => Ok(folder),
            Ok(_) => Err(folder.incomplete("is a file")),
            Err(_) => Err(folder.incomplete("does not exist")),
        }
    }

    pub fn name(&self) -> String {
        let path = self.0.canonicalize().unwrap_or_default();
        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn incomplete(&self, problem: &'static str) -> Error {
        Error::NotACheckpoint { path: self.0.clone(), problem }
    }

    pub fn list(&self) -> Result<Vec<String>> {
        let entries = fs::read_dir(&self.0).map_err(|cause| Error::unreadable(&self.0, cause))?;
        Ok(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect())
    }

    /// `None` if there is no such file.
    pub fn map(&self, name: &str) -> Result<Option<Bytes>> {
        let path = self.path(name);
        let mapped = match path.metadata() {
            Ok(found) if !found.is_file() => {
                return Err(Error::unreadable(&path, "it is not a regular file"));
            }
            Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
            _ => File::open(&path).and_then(|file| Bytes::map(&file)),
        };
        let bytes = mapped.map_err(|cause| Error::unreadable(&path, cause))?;
        if bytes.starts_with(b"version https://git-lfs") {
            return Err(Error::Unsupported {
                what: format!("{}, which is only a Git LFS pointer", path.display()),
                remedy: "run `git lfs pull` in its folder".into(),
            });
        }
        Ok(Some(bytes))
    }

    /// Reads a file other than weights, if it is there.
    pub fn parse<T>(&self, name: &str, parse: impl FnOnce(&[u8]) -> Result<T, String>) -> Result<Option<T>> {
        let parse = |bytes: Bytes| match bytes.len() {
            0..=SMALL_FILE_BYTES => parse(&bytes),
            _ => Err(format!("it is larger than the limit of {} MiB", SMALL_FILE_BYTES >> 20)),
        };
        self.map(name)?.map(parse).transpose().map_err(|cause| Error::unreadable(&self.path(name), cause))
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        self.parse(name, |bytes| Ok(with_unix_line_ends(&decode_text(bytes)?)))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.parse(name, |bytes| {
            serde_json::from_str(&decode_text(bytes)?).map_err(|cause| cause.to_string())
        })
    }
}
