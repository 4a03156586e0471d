use dacapo_gguf::{BlockType, Gguf, Metadata, Tensor, Value};
use tempfile::TempDir;

use crate::{assert_says, encoded, open_bytes, sample};

/// Opens the sample with `patch` written `offset` bytes past the first `anchor`.
fn patched(anchor: &str, offset: usize, patch: &[u8]) -> Result<Gguf, String> {
    let (metadata, tensors) = sample();
    let mut bytes = encoded(&metadata, &tensors);
    let start = bytes.windows(anchor.len()).position(|window| window == anchor.as_bytes()).unwrap();
    bytes[start + anchor.len() + offset..][..patch.len()].copy_from_slice(patch);
    open_bytes(&bytes)
}

#[test]
fn a_path_that_is_no_file_is_explained() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("model.gguf");
    assert_says(Gguf::open(folder.path()), "it is a folder");
    assert_says(Gguf::open(&path), "no such file");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink("gone", &path).unwrap();
        assert_says(Gguf::open(&path), "broken link");
    }
}

#[test]
fn a_foreign_file_is_named_for_what_it_is() {
    for (bytes, words) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x40\0\0\0\0\0\0\0{\"w\":", "dacapo convert"),
        (b"tjgg\x03\0\0\0", "legacy"),
        (b"PK\x03\x04", "PyTorch"),
        (&[0; 300], "incomplete download"),
        (b"hello", "not a GGUF model"),
    ] {
        assert_says(open_bytes(bytes), words);
    }
}

#[test]
fn versions_2_and_3_open_and_others_do_not() {
    assert_eq!(patched("GGUF", 0, &[2]).unwrap().tensors(), sample().1);
    assert_says(patched("GGUF", 0, &[1]), "version 1");
    assert_says(patched("GGUF", 0, &[4]), "version 4");
    assert_says(patched("GGUF", 0, &[0, 0, 0, 3]), "big-endian");
}

#[test]
fn sizes_past_a_limit_are_refused() {
    for (anchor, offset, words) in [
        ("GGUF", 4, "the tensor count"),
        ("GGUF", 12, "the key count"),
        ("GGUF", 20, "the length of a name"),
        ("key9", 4, "the length of a string"),
        ("key4", 8, "the length of an array"),
        ("matrix", 0, "number of dimensions"),
        ("matrix", 4, "number of weights"),
    ] {
        assert_says(patched(anchor, offset, &((1_u64 << 40) - 1).to_le_bytes()), words);
    }

    let nest = |value| if let Value::Array(array) = value { vec![array].into() } else { unreachable!() };
    let mut metadata = Metadata::new();
    metadata.insert("deep", (0..8).fold(Value::from(vec![0_u8]), |value, _| nest(value)));
    assert_says(open_bytes(&encoded(&metadata, &[])), "nesting of arrays is 9 and the limit is 8");
}

#[test]
fn a_bad_table_entry_is_named() {
    assert_says(patched("matrix", 20, &[34]), "tensor matrix has tensor type tq1_0");
    assert_says(patched("matrix", 20, &[139]), "tensor type 139");
    assert_says(patched("matrix", 4, &[31]), "rows of 31 are not whole q8_0 blocks");
    assert_says(patched("matrix", 24, &[33]), "not aligned");
    assert_says(patched("matrix", 24, &(u64::MAX - 31).to_le_bytes()), "within tensor matrix");
    assert_says(patched("key", 0, b"8"), "the key key8 appears twice");
    let (metadata, tensors) = sample();
    assert_says(open_bytes(&encoded(&metadata, &[&tensors[..], &tensors].concat())), "vector appears twice");
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let (metadata, tensors) = sample();
    let bytes = encoded(&metadata, &tensors);
    let padding = tensors[2].data.len().next_multiple_of(32) - tensors[2].data.len();
    for len in 1..bytes.len() - padding {
        assert_says(open_bytes(&bytes[..len]), "truncated");
    }
}

#[test]
fn whatever_opens_after_random_damage_can_be_used() {
    let (metadata, tensors) = sample();
    let (whole, mut rng) = (encoded(&metadata, &tensors), fastrand::Rng::with_seed(1));
    let mut opened = 0;
    for _ in 0..2000 {
        let mut bytes = whole.clone();
        for _ in 0..rng.usize(1..4) {
            bytes[rng.usize(..whole.len())] = if rng.bool() { rng.u8(..) } else { rng.u8(..16) };
        }
        let Ok(model) = open_bytes(&bytes) else { continue };
        assert!(model.metadata().iter().all(|(_, value)| !value.to_string().contains('\n')));
        assert!(model.tensors().iter().all(|tensor| tensor.to_f32().len() == tensor.weight_count()));
        opened += 1;
    }
    assert!((200..1800).contains(&opened), "{opened}");
}

#[test]
fn tensors_cannot_share_their_data() {
    let tensor = |name, len| Tensor::from_f32(name, [len], BlockType::F32, &vec![0.0; len]);
    let mut bytes = encoded(&Metadata::new(), &[tensor("first", 256), tensor("twin", 256)]);
    let offset = bytes.windows(4).position(|window| window == b"twin").unwrap() + 4 + 4 + 8 + 4;
    bytes[offset..][..8].fill(0);
    assert_says(open_bytes(&bytes[..bytes.len() - 1024]), "overlap");
}
