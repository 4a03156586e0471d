//! The test checkpoint with one file replaced. The input is that file's name, a newline and its content.
#![no_main]

use std::fs;

use dacapo_convert::{Options, SMALL_FILES};
use dacapo_fuzz::testdata;
use dacapo_gguf::Gguf;

const SHARD: &str = "model-00001-of-00002.safetensors";

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let content_of = |name: &str| input.strip_prefix(name.as_bytes())?.strip_prefix(b"\n");
    let mut names = SMALL_FILES.iter().chain(&[SHARD]);
    let Some((&name, content)) = names.find_map(|name| Some((name, content_of(name)?))) else { return };

    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    for entry in fs::read_dir(testdata("checkpoint")).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    if name == SHARD {
        // Only the header is replaced.
        let whole = fs::read(path(SHARD)).unwrap();
        let (len, rest) = whole.split_first_chunk().unwrap();
        let weights = &rest[u64::from_le_bytes(*len) as usize..];
        fs::write(path(SHARD), [&(content.len() as u64).to_le_bytes(), content, weights].concat()).unwrap();
    } else {
        fs::write(path(name), content).unwrap();
    }
    if name == "tokenizer.model" {
        fs::remove_file(path("tokenizer.json")).unwrap();
    }

    let out = path("out.gguf");
    match dacapo_convert::convert(folder.path(), &out, &Options::default(), &mut |_, _| ()) {
        Ok(()) => drop(Gguf::open(out).unwrap()),
        Err(_) => assert!(!out.exists()),
    }
});
