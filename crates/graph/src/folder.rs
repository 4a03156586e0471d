//! Where dacapo keeps what it has learnt about this machine.

use std::path::PathBuf;

/// `DACAPO_CACHE`, or else `dacapo` in the user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let standard = || {
        set("XDG_CACHE_HOME")
            .or_else(|| set("LOCALAPPDATA"))
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))
    };
    set("DACAPO_CACHE").or_else(|| Some(standard()?.join("dacapo")))
}
