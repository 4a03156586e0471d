//! The released surface as text, so that no change to it goes unnoticed.

mod api;
mod help;

use std::path::Path;

#[track_caller]
fn compare(name: &str, found: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/snapshots").join(name);
    if std::env::var_os("DACAPO_UPDATE_SNAPSHOTS").is_some() {
        std::fs::write(&path, found).unwrap();
    }
    let kept = std::fs::read_to_string(&path).unwrap();
    let same = kept.lines().zip(found.lines()).take_while(|(kept, found)| kept == found).count();
    assert_eq!(
        found.lines().nth(same),
        kept.lines().nth(same),
        "{name} differs from line {} on; if that is meant, run `DACAPO_UPDATE_SNAPSHOTS=1 cargo test --test cli snapshots`",
        same + 1
    );
}
