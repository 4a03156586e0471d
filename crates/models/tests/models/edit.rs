//! Fixtures with some keys or tensors changed.

use dacapo_conformance::Script;
use dacapo_gguf::{BlockType, Gguf, Metadata, Tensor, Value};
use dacapo_graph::Reference;
use dacapo_models::fixtures::Fixture;
use dacapo_models::{Model, Result};

#[derive(Clone)]
pub struct Edit {
    pub metadata: Metadata,
    pub tensors: Vec<Tensor>,
    tokens: Vec<u32>,
}

impl Edit {
    pub fn of(name: &str) -> Self {
        let Fixture { file, tokens, .. } = Fixture::load(name);
        Self { metadata: file.metadata().clone(), tensors: file.tensors().to_vec(), tokens }
    }

    pub fn prefix(&self) -> String {
        self.metadata.require::<String>("general.architecture").unwrap() + "."
    }

    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.metadata.insert(self.prefix() + key, value);
        self
    }

    pub fn set_general(mut self, key: &str, value: &str) -> Self {
        self.metadata.insert(format!("general.{key}"), value);
        self
    }

    pub fn unset(mut self, key: &str) -> Self {
        self.metadata.remove(&(self.prefix() + key)).expect("the fixture has the key");
        self
    }

    pub fn tensor(&self, name: &str) -> &Tensor {
        self.tensors.iter().find(|tensor| tensor.name == name).expect("the fixture has the tensor")
    }

    pub fn with(self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        let mut edit = self.without(name);
        edit.tensors.push(Tensor::from_f32(name, shape, BlockType::F32, values));
        edit
    }

    pub fn without(mut self, name: &str) -> Self {
        self.tensors.retain(|tensor| tensor.name != name);
        self
    }

    pub fn build(&self) -> Result<Model> {
        dacapo_models::build(&Gguf::new(self.metadata.clone(), self.tensors.clone()))
    }

    /// Over enough tokens to pass every fixture's window.
    pub fn logits(&self) -> Vec<f32> {
        Script::whole(&self.tokens[..45]).logits(&Reference, &self.build().unwrap().graph.into()).unwrap()
    }
}
