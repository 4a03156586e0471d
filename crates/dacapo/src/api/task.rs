//! What a profile of a step lists.

use std::time::Duration;

/// One entry of a step's plan: a kernel launch, or a piece of work for the CPU's threads. The texts
/// are for people, and change as the kernels do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Task {
    /// The operations that it covers.
    pub operations: Vec<String>,
    /// The kernel and its sizes.
    pub detail: String,
    /// The bytes that it has to read and write at least.
    pub bytes: u64,
    /// Its mean time, if it was timed.
    pub time: Option<Duration>,
}

impl Task {
    pub(crate) fn new(dacapo_graph::Task { ops, detail, bytes, time }: dacapo_graph::Task) -> Self {
        Self { operations: ops.into_iter().map(String::from).collect(), detail, bytes, time }
    }
}
