//! The time of each launch within a plan as it is replayed.

use std::time::Duration;

use dacapo_graph::{Result, Task};

use crate::driver::{Allocation, Queue};
use crate::plan::launch::Launch;

/// The `launches` that `start` queues note their starts in `stamps`, and the last one does nothing else. So a
/// launch's time runs from when its predecessor has finished to when it has itself.
pub fn time(
    queue: &mut dyn Queue,
    mut start: impl FnMut(&mut dyn Queue) -> Result<()>,
    launches: &[Launch],
    stamps: &Allocation,
    repeats: usize,
) -> Result<Vec<Task>> {
    let mut tasks: Vec<_> = launches[..launches.len() - 1].iter().map(task).collect();
    start(queue)?; // to warm up
    for _ in 0..repeats {
        start(queue)?;
        let starts: &[u64] = bytemuck::cast_slice(queue.download(stamps.address, stamps.bytes)?);
        for (task, pair) in tasks.iter_mut().zip(starts.windows(2)) {
            *task.time.get_or_insert_default() += Duration::from_nanos(pair[1].saturating_sub(pair[0]));
        }
    }
    tasks.iter_mut().for_each(|task| task.time = task.time.map(|total| total.div_f64(repeats as f64)));
    Ok(tasks)
}

pub fn task(launch: &Launch) -> Task {
    Task { ops: launch.ops.clone(), detail: launch.detail(), bytes: launch.bytes as u64, time: None }
}
