//! Where dacapo keeps what it has learnt about this machine.

use std::path::PathBuf;

use etcetera::base_strategy::{BaseStrategy, Windows, Xdg};

/// `DACAPO_CACHE`, or else `dacapo` under `XDG_CACHE_HOME`, `LOCALAPPDATA` or `~/.cache`, on every system.
pub fn cache_folder() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    if let Some(folder) = variable("DACAPO_CACHE") {
        return Some(folder.into());
    }
    let is_windows = variable("XDG_CACHE_HOME").is_none() && variable("LOCALAPPDATA").is_some();
    let base = if is_windows { Windows::new().ok()?.cache_dir() } else { Xdg::new().ok()?.cache_dir() };
    Some(base.join("dacapo"))
}
