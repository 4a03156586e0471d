//! No command replaces one of its inputs, or a file of another kind than it writes.

use dacapo_gguf::{Gguf, Metadata};

use crate::Folder;
use crate::sources::copy_checkpoint;

/// Every command that writes, with `OUT` for the output and the name under which [`with_every_kind`] keeps one.
const WRITERS: [(&str, &str); 7] = [
    ("quantize m.gguf OUT q8_0 1", "model.out"),
    ("convert checkpoint -o OUT", "model.out"),
    ("finetune -m m.gguf -f t.txt -c 16 --rank 2 --epochs 1 -o OUT", "adapter.out"),
    ("imatrix -m m.gguf -f t.txt -c 16 -o OUT", "imatrix.out"),
    ("logits -m m.gguf --tokens ids.json -o OUT", "logits.out"),
    ("perplexity -m m.gguf -f t.txt -c 8 --kl-divergence-base OUT", "base.out"),
    ("inspect -m m.gguf --profile -r 1 --trace OUT", "trace.out"),
];

fn with_every_kind() -> Folder {
    let folder = Folder::new();
    copy_checkpoint(&folder, "checkpoint");
    folder.write("ids.json", r#"{"tokens": [5]}"#);
    folder.write("t.txt", "a fugue ".repeat(8));
    for (command, name) in WRITERS {
        // An empty file and then the command's own earlier result may be replaced.
        folder.write(name, "");
        folder.run(&command.replace("OUT", name));
        folder.run(&command.replace("OUT", name));
    }
    folder
}

#[track_caller]
fn spares(folder: &Folder, command: &str, name: &str, cause: &str) {
    let before = folder.read(name);
    folder.refuses(&command.replace("OUT", name), &[name, cause, "another name"]);
    assert!(folder.read(name) == before, "{command} changed {name}");
}

#[test]
fn only_a_file_of_the_same_kind_is_replaced() {
    let folder = with_every_kind();
    folder.write("notes.txt", "a year's work");
    folder.write("cut.gguf", &folder.read("m.gguf")[..500]);
    folder.edit("run.checkpoint", |metadata, _| drop(metadata.insert("general.type", "checkpoint")));
    folder.edit("mmproj.gguf", |metadata, _| drop(metadata.insert("general.architecture", "clip")));
    let others = ["notes.txt", "cut.gguf", "run.checkpoint", "mmproj.gguf", "checkpoint/config.json"];
    for (command, own) in WRITERS {
        for name in WRITERS.map(|(_, name)| name).into_iter().chain(others).filter(|name| *name != own) {
            spares(&folder, command, name, " is ");
        }
    }
    // What `quantize` writes is of the kind that it reads.
    spares(&folder, "quantize mmproj.gguf OUT q8_0", "model.out", "a multimodal projector would replace it");
    // Training also writes beside its output.
    folder.write("new.checkpoint", folder.read("m.gguf"));
    folder.refuses(&WRITERS[2].0.replace("OUT", "new"), &["new.checkpoint", "no checkpoint"]);
}

#[test]
fn no_input_is_replaced_under_any_of_its_names() {
    let folder = with_every_kind();
    let whole = Gguf::open(folder.path("m.gguf")).unwrap();
    for (number, tensors) in (0_u16..).zip([&whole.tensors()[..2], &whole.tensors()[2..]]) {
        let mut metadata = if number == 0 { whole.metadata().clone() } else { Metadata::new() };
        metadata.insert("split.no", number);
        metadata.insert("split.count", 2_u16);
        dacapo_gguf::write(folder.path(&format!("s-0000{}-of-00002.gguf", number + 1)), &metadata, tensors)
            .unwrap();
    }
    let (first, second) = ("s-00001-of-00002.gguf", "s-00002-of-00002.gguf");
    for (command, input) in [
        (format!("quantize {first} OUT q8_0"), second),
        (format!("logits -m {first} --tokens ids.json -o OUT"), second),
        ("quantize m.gguf OUT q8_0".into(), "m.gguf"),
        ("quantize --imatrix imatrix.out m.gguf OUT q4_0".into(), "imatrix.out"),
        ("convert checkpoint -o OUT".into(), "checkpoint/config.json"),
        ("finetune -m m.gguf -f t.txt --lora adapter.out -o OUT".into(), "adapter.out"),
        ("imatrix -m m.gguf -f t.txt --lora-scaled adapter.out:2 -o OUT".into(), "adapter.out"),
        ("logits -m m.gguf --tokens ids.json -o OUT".into(), "ids.json"),
        ("inspect -m m.gguf --profile --trace OUT".into(), "m.gguf"),
        ("perplexity -m m.gguf -f t.txt -c 8 --kl-divergence-base OUT".into(), "t.txt"),
    ] {
        let mut names = vec![input.to_owned(), format!("checkpoint/../{input}"), "hard".into()];
        std::fs::hard_link(folder.path(input), folder.path("hard")).unwrap();
        #[cfg(unix)]
        {
            std::os::unix::fs::symlink(input, folder.path("soft")).unwrap();
            names.push("soft".into());
        }
        names.iter().for_each(|name| spares(&folder, &command, name, "is an input"));
        names[2..].iter().for_each(|link| std::fs::remove_file(folder.path(link)).unwrap());
    }
    spares(&folder, "quantize m.gguf OUT q8_0", first, "a part of a split model");
}
