use std::path::PathBuf;

use crate::Folder;

/// Of the Llama fixture on the reference device, with a micro-batch of 2048.
const VERSION_1: &str = "profiles/5fb1c3b513a9c4414ae62f682328a810.json";

/// The micro-batch that `inspect` reports, and its notes.
fn resolved(folder: &Folder, flags: &str) -> (usize, String) {
    let (out, notes) = folder.run(&format!("inspect -c 4096 {flags}"));
    (out.split("micro-batch ").nth(1).unwrap().split(',').next().unwrap().parse().unwrap(), notes)
}

fn with_version_1() -> (Folder, String) {
    let (folder, name) = (Folder::new(), format!("cache/{VERSION_1}"));
    std::fs::create_dir_all(folder.path("cache/profiles")).unwrap();
    folder.copy(VERSION_1, &name);
    (folder, name)
}

#[test]
fn tuning_times_each_size_and_stores_one_that_auto_then_uses() {
    let folder = Folder::new();
    let (out, _) = folder.run("tune -m m.gguf -p 1100");
    let lines: Vec<Vec<_>> = out.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!((lines.len(), lines[0][1], lines[1][1]), (3, "512", "1024"), "{out}");
    assert_eq!(format!("{},", resolved(&folder, "-m m.gguf").0), lines[2][3]);

    // Whichever size won, it is this file that decides.
    let stored: Vec<PathBuf> =
        folder.path("cache/profiles").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let mut profile: serde_json::Value = serde_json::from_slice(&std::fs::read(&stored[0]).unwrap()).unwrap();
    assert_eq!((stored.len(), profile["version"].as_u64()), (1, Some(1)));
    profile["micro_batch"] = 700.into();
    std::fs::write(&stored[0], profile.to_string()).unwrap();
    let (row, _) = folder.run("bench -m m.gguf -t 1 -p 800 -n 0 -r 1 --no-warmup -o jsonl");
    assert!(row.contains("\"n_ubatch\":700"), "{row}");
}

#[test]
fn a_version_1_profile_holds_for_its_device_and_shape_under_any_path() {
    let (folder, _) = with_version_1();
    folder.copy("fixtures/llama.gguf", "renamed.gguf");
    folder.copy("fixtures/qwen2.gguf", "other.gguf");
    for (flags, expected) in [
        ("-m m.gguf --device reference", 2048),
        ("-m renamed.gguf --device reference", 2048),
        ("-m m.gguf --device reference -b 1000", 1000),
        ("-m m.gguf --device reference -ub 4000", 4000),
        ("-m m.gguf --device cpu", 512),
        ("-m other.gguf --device reference", 512),
    ] {
        let (size, notes) = resolved(&folder, flags);
        assert!(size == expected && !notes.contains("profile"), "{flags}: {size}, {notes}");
    }
}

#[test]
fn a_damaged_or_foreign_profile_is_ignored_with_a_warning() {
    let (folder, name) = with_version_1();
    let good = String::from_utf8(folder.read(&name)).unwrap();
    for (text, cause) in [
        (String::new(), "damaged"),
        (good[..good.len() - 4].to_owned(), "damaged"),
        ("[".repeat(100_000), "damaged"),
        (good.replace(": 2048", ": 0"), "damaged"),
        (good.replace(": 2048", ": 99999999999"), "damaged"),
        (good.replace("\"version\": 1", "\"version\": 2"), "version 2"),
        (good.replace("reference", "CUDA0"), "another device"),
        (good.replace("\"model\": \"", "\"model\": \"0"), "another model"),
    ] {
        folder.write(&name, text);
        let (size, notes) = resolved(&folder, "-m m.gguf --device reference");
        assert!(size == 512 && notes.contains("is ignored") && notes.contains(cause), "{size}, {notes}");
    }
    assert!(!resolved(&folder, "-m m.gguf --device reference -ub 8").1.contains("profile"));
}

#[test]
fn a_short_prompt_or_an_unwritable_cache_is_an_error() {
    let folder = Folder::new();
    folder.refuses("tune -m m.gguf -p 100", &["-p 512"]);
    folder.write("cache", "a file");
    let output = folder.command("tune -m m.gguf -p 512").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("set DACAPO_CACHE"));
}
