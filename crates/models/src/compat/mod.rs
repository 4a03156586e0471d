//! Rewrites the layouts of Ollama and of older converters into the one that the model files read,
//! which is that of llama.cpp's converter today. Nothing outside this folder knows another layout.
//!
//! The differences are those that Ollama's `llama/compat` and its converters show.

mod fused;
mod gemma;
mod names;
mod vocabulary;

use dacapo_gguf::{FromValue, Gguf, Metadata, Tensor, Value};

pub use self::fused::split;

/// Gives keys and tensors their usual names, fills in what a converter left out, and drops the tensors
/// of other modalities. A damaged value stays, so that its reader reports it. A second call changes nothing.
pub fn normalise(file: &Gguf) -> Gguf {
    let metadata = file.metadata().clone();
    let architecture = metadata.get("general.architecture").ok().flatten().unwrap_or_default();
    let mut draft = Draft { architecture, metadata, tensors: file.tensors().to_vec() };
    // Gemma comes first, because the names that are about to change reveal its converter.
    gemma::repair(&mut draft);
    names::rename(&mut draft);
    vocabulary::name_pre_tokenizer(&mut draft);
    Gguf::new(draft.metadata, draft.tensors)
}

/// A file that is being rewritten. Its methods name keys without the architecture.
struct Draft {
    architecture: String,
    metadata: Metadata,
    tensors: Vec<Tensor>,
}

impl Draft {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn has(&self, key: &str) -> bool {
        self.metadata.contains(&self.full(key))
    }

    fn get<T: for<'a> FromValue<'a>>(&self, key: &str) -> Option<T> {
        T::from_value(self.metadata.value(&self.full(key))?)
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(self.full(key), value);
    }

    fn set_if_absent(&mut self, key: &str, value: impl Into<Value>) {
        if !self.has(key) {
            self.set(key, value);
        }
    }

    fn remove(&mut self, key: &str) -> Option<Value> {
        self.metadata.remove(&self.full(key))
    }

    /// The value of `tokenizer.ggml.KEY`.
    fn tokenizer<'a, T: FromValue<'a>>(&'a self, key: &str) -> Option<T> {
        T::from_value(self.metadata.value(&format!("tokenizer.ggml.{key}"))?)
    }

    fn set_tokenizer(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.insert(format!("tokenizer.ggml.{key}"), value);
    }

    fn tokens(&self) -> Vec<&str> {
        self.tokenizer("tokens").unwrap_or_default()
    }
}
