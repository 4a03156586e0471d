//! The `dacapo` binary as a user meets it, on the tiny models of testdata.

#[cfg(target_os = "linux")]
mod amd;
mod bad_input;
mod bench;
mod embed;
mod file_defaults;
mod finetune;
mod generation;
mod guides;
mod images;
mod import_cycles;
mod interrupted;
mod llama_flags;
mod measures;
mod merge;
#[cfg(target_os = "linux")]
mod nvidia;
mod ollama;
mod outputs;
mod piped;
mod preference;
mod quantize;
mod report;
mod snapshots;
mod sources;
mod training_data;
mod tune;
mod variables;
mod vulkan;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use dacapo_gguf::{Gguf, Metadata, Tensor};
use tempfile::TempDir;

fn testdata(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata").join(path)
}

/// A scratch folder that commands run in. It starts with the Llama fixture as `m.gguf`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.copy("fixtures/llama.gguf", "m.gguf");
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn copy(&self, source: &str, name: &str) {
        self.write(name, std::fs::read(testdata(source)).unwrap());
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// Writes a changed copy of `m.gguf`.
    fn edit(&self, name: &str, change: impl FnOnce(&mut Metadata, &mut Vec<Tensor>)) {
        let file = Gguf::open(self.path("m.gguf")).unwrap();
        let (mut metadata, mut tensors) = (file.metadata().clone(), file.tensors().to_vec());
        change(&mut metadata, &mut tensors);
        dacapo_gguf::write(self.path(name), &metadata, &tensors).unwrap();
    }

    /// `arguments` are split at spaces. Any GPU and the hub are hidden, so that results depend on neither.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dacapo"));
        command.args(arguments.split(' ')).current_dir(self.0.path());
        command.env("CUDA_VISIBLE_DEVICES", "").env("LLAMA_ARG_THREADS", "1");
        command.env("DACAPO_CACHE", self.path("cache")).env("DACAPO_HIP", self.path("rocm"));
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.path("hub"));
        command
    }

    /// Standard output and standard error of a command that must succeed.
    fn run(&self, arguments: &str) -> (String, String) {
        succeeded(self.command(arguments).output().unwrap())
    }

    /// The command must exit with 1, print no result, and say all of `words`.
    #[track_caller]
    fn refuses(&self, arguments: &str, words: &[&str]) {
        self.refuses_under(&[], arguments, words);
    }

    /// Likewise, with some variables set.
    #[track_caller]
    fn refuses_under(&self, variables: &[(&str, &str)], arguments: &str, words: &[&str]) {
        let output = self.command(arguments).envs(variables.iter().copied()).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{arguments}: {message}");
        assert_eq!(String::from_utf8_lossy(&output.stdout), "", "{arguments}");
        assert!(words.iter().all(|word| message.contains(word)), "{arguments}: {message}");
    }
}

#[track_caller]
fn succeeded(output: Output) -> (String, String) {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    assert!(output.status.success(), "{}: {}", output.status, text(output.stderr));
    (text(output.stdout), text(output.stderr))
}
