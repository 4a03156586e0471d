//! Turns a model file into a graph: one file for each architecture, and the layers that they share.
//! Internal to dacapo.

pub mod adapter;
mod architectures;
mod error;
#[cfg(feature = "fixtures")]
pub mod fixtures;
mod keys;
mod layers;
mod overrides;
mod scope;

use std::path::Path;

use dacapo_gguf::Gguf;
use dacapo_graph::Graph;

pub use error::{Error, Result};
use keys::Keys;
use overrides::Override;
use scope::Source;

#[derive(Clone)]
#[non_exhaustive]
pub struct Model {
    pub graph: Graph,
    /// The file's `general.architecture`.
    pub architecture: String,
    /// The positions that it was trained for.
    pub context_length: usize,
    /// The blocks that run, which leaves out any that only predict further tokens.
    pub blocks: usize,
    /// The width of the residual stream.
    pub width: usize,
}

/// The values of `general.architecture` that [`build`] knows.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    architectures::ALL.iter().map(|(name, _)| *name)
}

/// Opens a model's file, with its metadata changed by each `KEY=TYPE:VALUE` or `KEY=` in `overrides`.
pub fn open(path: &Path, overrides: &[String]) -> Result<Gguf> {
    let file = Gguf::open(path)?;
    let mut metadata = file.metadata().clone();
    for text in overrides {
        Override::parse(text)?.apply(&mut metadata);
    }
    Ok(Gguf::new(metadata, file.tensors().to_vec()))
}

/// Checks a file's keys and tensors and describes its computation.
pub fn build(file: &Gguf) -> Result<Model> {
    let kind = file.metadata().get("general.type")?;
    if kind == Some("checkpoint") {
        return Err(Error::NotAModel("a training checkpoint"));
    }
    let architecture: &str = file.metadata().require("general.architecture")?;
    match (kind, architecture) {
        (Some("adapter"), _) => return Err(Error::NotAModel("a LoRA adapter")),
        (Some("mmproj"), _) | (_, "clip") => return Err(Error::NotAModel("a multimodal projector (mmproj)")),
        _ => {}
    }
    let (_, describe) = (architectures::ALL.iter().find(|(name, _)| *name == architecture))
        .ok_or_else(|| Error::Architecture(architecture.chars().take(80).collect()))?;
    if file.tensors().is_empty() {
        return Err(Error::NotAModel("a vocabulary without weights"));
    }
    let keys = Keys::new(file.metadata(), architecture);
    if keys.get("attention.causal")? == Some(false) {
        return Err(Error::Unsupported("attention that is not causal".into()));
    }
    let context_length = keys.size("context_length")?;
    let source = Source::new(file, keys)?;
    let graph = source.finish(describe(source.model())?)?;
    Ok(Model {
        graph,
        architecture: architecture.into(),
        context_length,
        blocks: source.blocks,
        width: source.width,
    })
}
