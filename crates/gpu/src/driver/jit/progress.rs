//! Lets the program say that kernels are being compiled, which can hold up a first step for seconds.

use std::sync::{Mutex, PoisonError};

struct Watch {
    watcher: fn(usize, usize),
    started: usize,
    finished: usize,
}

static WATCH: Mutex<Watch> = Mutex::new(Watch { watcher: |_, _| {}, started: 0, finished: 0 });

/// `watcher` hears how many compilations this process has started and finished, whenever either changes.
pub fn watch_compilation(watcher: fn(usize, usize)) {
    WATCH.lock().unwrap_or_else(PoisonError::into_inner).watcher = watcher;
}

fn count(started: usize, finished: usize) {
    let mut watch = WATCH.lock().unwrap_or_else(PoisonError::into_inner);
    watch.started += started;
    watch.finished += finished;
    (watch.watcher)(watch.started, watch.finished);
}

/// Finishes when it is dropped.
pub struct Compilation(());

impl Compilation {
    pub fn start() -> Self {
        count(1, 0);
        Self(())
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        count(0, 1);
    }
}
