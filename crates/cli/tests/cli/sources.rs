//! `convert` and `-hf`. The downloads themselves are tested in the hub's crate.

use std::fs;

use crate::{Folder, testdata};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub fn copy_checkpoint(folder: &Folder, to: &str) {
    fs::create_dir_all(folder.path(to)).unwrap();
    for file in fs::read_dir(testdata("checkpoint")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        folder.copy(&format!("checkpoint/{name}"), &format!("{to}/{name}"));
    }
}

#[test]
fn a_checkpoint_in_the_cache_runs_as_its_conversion_does() {
    let folder = Folder::new();
    copy_checkpoint(&folder, "checkpoint");
    copy_checkpoint(&folder, &format!("hub/models--some--one/snapshots/{COMMIT}"));
    fs::create_dir(folder.path("hub/models--some--one/refs")).unwrap();
    folder.write("hub/models--some--one/refs/main", COMMIT);
    let run = |model: &str| folder.run(&format!("run {model} -p The -n 20 --ignore-eos --temp 0")).0;

    folder.run("convert checkpoint -o from-folder.gguf");
    folder.run("convert some/one -o from-repo.gguf --outtype q8_0");
    assert_eq!(run("-hf some/one"), run("-m from-folder.gguf"));
    assert_eq!(run("-hf some/one:Q8_0"), run("-m from-repo.gguf"));
    assert!(folder.read("from-repo.gguf").len() < folder.read("from-folder.gguf").len());
}

#[test]
fn wrong_sources_are_refused_and_leave_no_file() {
    let folder = Folder::new();
    copy_checkpoint(&folder, "checkpoint");
    let cases: [(&str, &[&str]); 8] = [
        ("run -p a", &["--model", "--hf-repo"]),
        ("run -p a -m m.gguf -hf some/one", &["--model", "--hf-repo"]),
        ("run -p a -hf nobody", &["USER/REPO"]),
        ("run -p a -hf some/one", &["some/one", "HF_HUB_OFFLINE"]),
        ("convert . -o out.gguf", &["config.json"]),
        ("convert checkpoint -o out.gguf --outtype q4_k_m", &["q4_k_m", "q8_0"]),
        ("convert checkpoint -o none/out.gguf", &["none/out.gguf", "folder"]),
        ("convert checkpoint -o checkpoint/model-00001-of-00002.safetensors", &[".gguf"]),
    ];
    for (command, words) in cases {
        folder.refuses(command, words);
    }
    assert!(!folder.path("out.gguf").exists());
}
