//! The stored profile: the micro-batch that was measured to suit one shape of model on one device.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use dacapo_gguf::{StagedFile, Tensor};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::api::MAX_CONTEXT;
use crate::error::{Error, Result};
use crate::model::DeviceInfo;

const VERSION: u64 = 1;
const MAX_BYTES: u64 = 1 << 16;

/// What a profile is for. How this is derived is part of the format.
pub struct Subject {
    device: String,
    /// A digest of the architecture and of every tensor's name, shape and block type.
    model: String,
}

impl Subject {
    pub fn new(device: &DeviceInfo, architecture: &str, tensors: &[Tensor]) -> Self {
        let line = |tensor: &Tensor| {
            let shape: Vec<_> = tensor.shape.iter().map(usize::to_string).collect();
            format!("\n{} {} {}", tensor.name, shape.join("x"), tensor.block_type.name().to_lowercase())
        };
        let mut lines: Vec<_> = tensors.iter().map(line).collect();
        lines.sort_unstable();
        Self {
            device: format!("{}: {}", device.name, device.description),
            model: digest(&format!("{architecture}{}", lines.concat())),
        }
    }

    fn path(&self) -> Option<PathBuf> {
        let name = digest(&format!("{}\n{}", self.device, self.model)) + ".json";
        Some(dacapo_graph::cache_folder()?.join("profiles").join(name))
    }

    /// The stored micro-batch, or a warning about a profile that cannot be used.
    pub fn load(&self) -> Result<Option<usize>, String> {
        let Some(path) = self.path() else { return Ok(None) };
        let mut bytes = Vec::new();
        let read = match File::open(&path).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Ok(_) => self.parse(&bytes),
            Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => {
                return Ok(None);
            }
            Err(error) => Err(format!("it cannot be read ({})", error.kind())),
        };
        read.map(Some).map_err(|cause| {
            format!("the profile {} is ignored: {cause}; delete it, or run `dacapo tune`", path.display())
        })
    }

    fn parse(&self, bytes: &[u8]) -> Result<usize, String> {
        const DAMAGED: &str = "it is damaged";
        let profile: Value = serde_json::from_slice(bytes).map_err(|_| DAMAGED)?;
        let version = profile["version"].as_u64().ok_or(DAMAGED)?;
        if version != VERSION {
            return Err(format!("its format is version {version}, and this dacapo reads {VERSION}"));
        }
        for (key, expected) in [("device", &self.device), ("model", &self.model)] {
            if profile[key].as_str().ok_or(DAMAGED)? != expected {
                return Err(format!("it was measured for another {key}"));
            }
        }
        let tokens =
            profile["micro_batch"].as_u64().filter(|tokens| (1..=MAX_CONTEXT as u64).contains(tokens));
        Ok(tokens.ok_or(DAMAGED)? as usize)
    }

    pub fn store(&self, micro_batch: usize) -> Result<PathBuf> {
        const REMEDY: &str = "set DACAPO_CACHE to a writable folder";
        let path = self.path().ok_or_else(|| Error::Storage(format!("there is no home folder; {REMEDY}")))?;
        let profile = json!({"version": VERSION, "device": self.device, "model": self.model, "micro_batch": micro_batch});
        write_whole(&path, &format!("{profile:#}\n"))
            .map_err(|error| Error::Storage(format!("cannot write {}: {error}; {REMEDY}", path.display())))?;
        Ok(path)
    }
}

fn digest(text: &str) -> String {
    format!("{:.32x}", Sha256::digest(text))
}

fn write_whole(path: &Path, text: &str) -> io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let mut file = StagedFile::create(path)?;
    file.write_all(text.as_bytes())?;
    file.persist(path)
}
