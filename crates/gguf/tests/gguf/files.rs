use std::fs;
use std::path::{Path, PathBuf};

use dacapo_gguf::{Gguf, Metadata, Tensor, Writer};
use tempfile::TempDir;

use crate::{assert_says, encoded, open_bytes, sample, testdata};

#[test]
fn what_is_written_is_read_back_at_any_alignment() {
    let (mut metadata, tensors) = sample();
    for alignment in [8_u32, 32, 4096] {
        metadata.insert("general.alignment", alignment);
        let model = open_bytes(&encoded(&metadata, &tensors)).unwrap();
        assert!(model.metadata().iter().eq(metadata.iter()));
        assert_eq!(model.tensors(), tensors);
        assert_eq!(model.tensor("matrix"), Some(&tensors[1]));
        assert!(model.tensors().iter().all(|tensor| tensor.data.as_ptr().addr() % alignment as usize == 0));
    }
}

#[test]
fn a_file_from_python_is_written_again_byte_for_byte() {
    let path = testdata("fixtures/gemma4-moe.gguf");
    let model = Gguf::open(&path).unwrap();
    assert_eq!(model.tensor("blk.0.ffn_gate_up_exps.weight").unwrap().shape, [8, 64, 32]);
    assert!(encoded(model.metadata(), model.tensors()) == fs::read(path).unwrap());
}

#[test]
fn data_may_come_in_pieces_of_any_size() {
    let (metadata, tensors) = sample();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    let mut writer =
        Writer::create(&path, &metadata, &tensors.iter().map(Tensor::info).collect::<Vec<_>>()).unwrap();
    let data: Vec<_> = tensors.iter().flat_map(|tensor| tensor.data.to_vec()).collect();
    data.chunks(25).for_each(|piece| writer.write(piece).unwrap());
    assert!(!path.exists());
    writer.finish().unwrap();
    assert_eq!(fs::read(path).unwrap(), encoded(&metadata, &tensors));
}

#[test]
fn an_abandoned_write_leaves_the_old_file_and_nothing_else() {
    let (metadata, tensors) = sample();
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, "old").unwrap();
    drop(Writer::create(&path, &metadata, &[tensors[0].info()]).unwrap());
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    assert_says(Writer::create(folder.path(), &metadata, &[]), "not a regular file");
    assert_says(Writer::create(folder.path().join("no/model.gguf"), &metadata, &[]), "its folder exists");
}

/// Four parts, of which the first has only the keys.
fn write_parts(folder: &Path) -> Vec<PathBuf> {
    let (keys, tensors) = sample();
    let write = |index: usize| {
        let mut metadata = if index == 0 { keys.clone() } else { Metadata::new() };
        metadata.insert("split.no", index as u16);
        metadata.insert("split.count", 4_u16);
        metadata.insert("split.tensors.count", 3_i32);
        let path = folder.join(format!("my-modèle-{:05}-of-00004.gguf", index + 1));
        dacapo_gguf::write(&path, &metadata, &tensors[index.saturating_sub(1)..index]).unwrap();
        path
    };
    (0..4).map(write).collect()
}

#[test]
fn a_split_model_opens_as_one() {
    let folder = TempDir::new().unwrap();
    let model = Gguf::open(&write_parts(folder.path())[0]).unwrap();
    assert_eq!(model.tensors(), sample().1);
    assert_eq!(model.metadata().require::<u32>("key8").unwrap(), 7);
}

#[test]
fn a_split_models_error_names_the_file_at_fault() {
    let folder = TempDir::new().unwrap();
    let parts = write_parts(folder.path());
    assert_says(Gguf::open(&parts[1]), "give the first part, my-modèle-00001-of-00004.gguf");
    assert_says(open_bytes(&fs::read(&parts[0]).unwrap()), "was renamed");
    fs::write(&parts[3], b"GGUF").unwrap();
    assert_says(Gguf::open(&parts[0]), "00004-of-00004.gguf: the file is truncated");
    fs::remove_file(&parts[2]).unwrap();
    assert_says(Gguf::open(&parts[0]), "00003-of-00004.gguf: part 3 of 4");
    fs::copy(&parts[0], &parts[1]).unwrap();
    assert_says(Gguf::open(&parts[0]), "00002-of-00004.gguf: it does not belong");
}
