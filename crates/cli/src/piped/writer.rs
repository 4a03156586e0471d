//! Tells a slow command before `|` from a pipe that whoever started the program left open and may never write to.

use std::fs;
use std::path::{Path, PathBuf};

/// Whether another command of a pipeline writes to standard input. A shell closes both ends of such a pipe,
/// whereas a launcher keeps the end that writes. Without Linux's `/proc` the answer is yes, so no text is lost.
pub fn is_in_pipeline() -> bool {
    let Ok(input) = fs::read_link("/proc/self/fd/0") else { return true };
    // A socket's two ends have different names, so its writer cannot be found.
    if input.to_string_lossy().starts_with("socket:") {
        return false;
    }
    let mut process = PathBuf::from("/proc/self");
    // Scripts and wrappers in between hold only the end that reads.
    while let Some(parent) = parent_of(&process) {
        match ends_held(&parent, &input) {
            Some(ends) if ends.is_empty() => return true,
            Some(ends) if ends.iter().all(fs::Permissions::readonly) => process = parent,
            _ => return false,
        }
    }
    false
}

fn parent_of(process: &Path) -> Option<PathBuf> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    Some(Path::new("/proc").join(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim()))
}

/// The permissions of a descriptor's link say whether it was opened for writing.
fn ends_held(process: &Path, pipe: &Path) -> Option<Vec<fs::Permissions>> {
    let descriptors = fs::read_dir(process.join("fd")).ok()?.flatten();
    let ends = descriptors.filter(|link| fs::read_link(link.path()).is_ok_and(|target| target == pipe));
    ends.map(|link| Some(link.metadata().ok()?.permissions())).collect()
}
