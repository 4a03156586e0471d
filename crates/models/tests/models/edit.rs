//! Fixtures with some keys or tensors changed.

use dacapo_conformance::{Script, nmse};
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

    pub fn rename(mut self, from: &str, to: &str) -> Self {
        let value = self.metadata.remove(&(self.prefix() + from)).expect("the fixture has the key");
        self.set(to, value)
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

#[track_caller]
pub fn assert_same(name: &str, change: impl Fn(Edit) -> Edit) {
    let original = Edit::of(name);
    let error = nmse(&change(original.clone()).logits(), &original.logits());
    assert!(error < 1e-10, "{name}: {error:e}");
}

#[track_caller]
pub fn assert_refused(file: Edit, cause: &str) {
    let Err(error) = file.build() else { panic!("it was built despite {cause}") };
    assert!(error.to_string().contains(cause), "{cause} is not in: {error}");
}
