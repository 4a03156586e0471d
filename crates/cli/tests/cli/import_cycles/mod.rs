//! Within each folder of each crate, the files and subfolders must depend on each other in one direction only.
//!
//! A folder's own `mod.rs`, `lib.rs` or `main.rs` may both use its children and be used by them.

mod modules;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use self::modules::Crate;

/// For each module, the siblings that it or its descendants use, each with one of the uses.
type Dependencies = BTreeMap<String, BTreeMap<String, String>>;

fn dependencies(source: &Crate) -> Dependencies {
    let mut dependencies = Dependencies::new();
    for (from, module) in &source.0 {
        for path in &module.paths {
            for to in source.route(from, path) {
                let Some(level) = from.iter().zip(&to).position(|(a, b)| a != b) else { continue };
                let uses = dependencies.entry(from[..=level].join("::")).or_default();
                uses.entry(to[..=level].join("::"))
                    .or_insert_with(|| format!("{} uses {}", from.join("::"), path.join("::")));
            }
        }
    }
    dependencies
}

fn reaches(dependencies: &Dependencies, from: &str, to: &str) -> bool {
    let (mut seen, mut waiting) = (BTreeSet::from([from]), vec![from]);
    while let Some(module) = waiting.pop() {
        let used = dependencies.get(module).into_iter().flat_map(BTreeMap::keys).map(String::as_str);
        waiting.extend(used.filter(|used| seen.insert(used)));
    }
    seen.contains(to)
}

/// Every dependency that lies on a cycle, in the crate whose root is this file.
fn cycles(root: &Path) -> Vec<String> {
    let dependencies = dependencies(&Crate::read(root));
    let edges =
        dependencies.iter().flat_map(|(from, uses)| uses.iter().map(move |(to, why)| (from, to, why)));
    let on_cycles = edges.filter(|(from, to, _)| reaches(&dependencies, to, from));
    on_cycles.map(|(from, to, why)| format!("{from} -> {to} ({why})")).collect()
}

#[test]
fn no_crate_has_an_import_cycle() {
    let crates = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap();
    let (mut checked, mut report) = (0, BTreeSet::new());
    for entry in crates.map(Result::unwrap) {
        let roots = ["src/lib.rs", "src/main.rs"].map(|root| entry.path().join(root));
        for root in roots.iter().filter(|root| root.exists()) {
            checked += 1;
            report
                .extend(cycles(root).iter().map(|edge| format!("{}: {edge}\n", entry.file_name().display())));
        }
    }
    assert!(checked > 10, "only {checked} crates were found");
    assert!(report.is_empty(), "these imports form cycles:\n{}", String::from_iter(report));
}

fn cycles_among(files: &[(&str, &str)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, source) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, source).unwrap();
    }
    cycles(&folder.path().join("lib.rs"))
}

#[test]
fn a_cycle_is_found_however_it_is_spelled() {
    let with = |low| {
        cycles_among(&[
            (
                "lib.rs",
                "mod high; mod low; mod middle; pub use high::{High, High as Alias}; pub use high::all::*;",
            ),
            ("high/mod.rs", "pub mod all { pub struct Any; } mod inner; pub use inner::High;"),
            ("high/inner.rs", "pub struct High(crate::middle::Middle);"),
            ("middle.rs", "use anyhow::anyhow; use super::low; pub struct Middle(low::Low);"),
            ("low.rs", low),
        ])
    };
    for low in [
        "use crate::high::High;",
        "use crate::High;",
        "use crate::{Alias as Other};",
        "use crate::Any;",
        "use super::*; fn make(_: High) {}",
        "fn make() { use crate::High; }",
        "fn make() -> Vec<super::High> {}",
        "fn make() { assert!(size_of::<crate::High>() > 0); }",
    ] {
        let found = with(low);
        let edges: Vec<_> = found.iter().map(|edge| edge.split_once(" (").unwrap().0).collect();
        assert_eq!(edges, ["high -> middle", "low -> high", "middle -> low"], "{low}");
    }
    for low in
        ["pub struct Low;", "/// [`crate::High`]\nstruct Low;", "#[cfg(test)] mod tests { use crate::High; }"]
    {
        assert_eq!(with(low), [""; 0], "{low}");
    }
}

#[test]
fn a_cycle_within_a_folder_is_found() {
    let found = cycles_among(&[
        ("lib.rs", "mod plan;"),
        ("plan/mod.rs", "mod fuse; mod lower; use fuse::Fused; struct Shared(Fused);"),
        ("plan/fuse.rs", "use super::{Shared, lower::lower}; pub struct Fused;"),
        ("plan/lower.rs", "pub fn lower(_: super::Fused) {}"),
    ]);
    let expected = [
        "plan::fuse -> plan::lower (plan::fuse uses super::lower::lower)",
        "plan::lower -> plan::fuse (plan::lower uses super::Fused)",
    ];
    assert_eq!(found, expected);
}
