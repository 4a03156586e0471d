//! Block types, metadata and files, good and bad.

mod blocks;
mod damage;
mod files;
mod metadata;

use std::fs;
use std::path::{Path, PathBuf};

use dacapo_gguf::{BlockType, Gguf, Metadata, Tensor, Value};
use tempfile::TempDir;

fn testdata(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata").join(name)
}

/// A small model with every kind of value, and tensors whose sizes need padding.
fn sample() -> (Metadata, Vec<Tensor>) {
    let mut metadata = Metadata::new();
    let Value::Array(inner) = vec![1_i16, -2].into() else { unreachable!() };
    let values: [Value; 8] = [
        "Zoë, 第二版\n".into(),
        7_u8.into(),
        (-7_i64).into(),
        0.5_f64.into(),
        true.into(),
        vec!["a", "", "ไทย"].into(),
        Vec::<f32>::new().into(),
        vec![inner.clone(), inner].into(),
    ];
    for (index, value) in values.into_iter().enumerate() {
        metadata.insert(format!("key{}", 9 - index), value);
    }
    let ramp: Vec<_> = (0..192).map(|index| index as f32).collect();
    let tensors = vec![
        Tensor::from_f32("vector", [3], BlockType::F32, &ramp[..3]),
        Tensor::from_f32("matrix", [2, 32], BlockType::Q8_0, &ramp[..64]),
        Tensor::from_f32("stack", [2, 3, 32], BlockType::Q5_1, &ramp),
    ];
    (metadata, tensors)
}

fn encoded(metadata: &Metadata, tensors: &[Tensor]) -> Vec<u8> {
    let folder = TempDir::new().unwrap();
    dacapo_gguf::write(folder.path().join("model.gguf"), metadata, tensors).unwrap();
    fs::read(folder.path().join("model.gguf")).unwrap()
}

fn open_bytes(bytes: &[u8]) -> Result<Gguf, String> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    Gguf::open(folder.path().join("model.gguf")).map_err(|error| error.to_string())
}

#[track_caller]
fn assert_says<T, E: ToString>(result: Result<T, E>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{words:?} is not in {message:?}");
}
