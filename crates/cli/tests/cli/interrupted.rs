//! A limit on a file's size kills a process in mid-write or, with its signal ignored, is a full disk.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::Folder;
use crate::sources::copy_checkpoint;

#[test]
fn neither_a_full_disk_nor_a_kill_leaves_a_trace() {
    let folder = Folder::new();
    copy_checkpoint(&folder, "checkpoint");
    folder.copy("fixtures/llama.json", "tokens.json");
    folder.copy("perplexity.txt", "text");
    let commands = [
        "quantize m.gguf out q8_0",
        "convert checkpoint -o out",
        "imatrix -m m.gguf --device cpu -f text -c 16 --chunks 1 -o out",
        "logits -m m.gguf --device cpu --tokens tokens.json -o out",
    ];
    for command in commands {
        folder.run(command);
        let old = folder.read("out");
        for (trap, status) in [("trap '' XFSZ", Some(1)), ("ulimit -c 0", None)] {
            let script = format!("{trap}; ulimit -f 4; exec \"$0\" {command}");
            let mut shell = Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_dacapo")]).current_dir(folder.path(""));
            let output = shell.output().unwrap();
            assert_eq!(output.status.code(), status, "{command}");
            assert_eq!(String::from_utf8_lossy(&output.stderr).contains("has room"), status.is_some());
            assert!(folder.read("out") == old, "{command}");
            assert_eq!(folder.path("").read_dir().unwrap().count(), 5, "{command}");
        }
        std::fs::remove_file(folder.path("out")).unwrap();
    }
}
