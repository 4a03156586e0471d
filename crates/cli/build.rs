//! Records the commit that `bench` reports.

use std::path::Path;
use std::process::Command;

fn git(arguments: &[&str]) -> Option<String> {
    // A packaged crate or a source archive may lie within somebody else's repository.
    Path::new("../../.git").exists().then_some(())?;
    let output =
        Command::new("git").args(arguments).output().ok().filter(|output| output.status.success())?;
    Some(String::from_utf8(output.stdout).ok()?.trim().to_owned())
}

/// The commit that `cargo package` noted.
fn packaged_commit() -> Option<String> {
    let note = std::fs::read_to_string(".cargo_vcs_info.json").ok()?;
    Some(note.split_once(r#""sha1": ""#)?.1.get(..7)?.to_owned())
}

fn main() {
    let commit = packaged_commit().or_else(|| git(&["rev-parse", "--short", "HEAD"]));
    println!("cargo::rustc-env=DACAPO_COMMIT={}", commit.as_deref().unwrap_or("unknown"));
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"]).filter(|log| Path::new(log).exists());
    println!("cargo::rerun-if-changed={}", log.as_deref().unwrap_or("build.rs"));
}
