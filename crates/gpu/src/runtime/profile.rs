//! Times each launch of a plan while it is replayed.

use std::time::Duration;

use dacapo_graph::{Result, Task};

use crate::driver::{Allocation, Queue};
use crate::plan::launch::Launch;

/// Each of the `launches` that `start` queues writes its start time into `timestamps`, and the last one does
/// nothing else. So a launch's time runs from the end of its predecessor to its own end.
pub fn time(
    queue: &mut dyn Queue,
    mut start: impl FnMut(&mut dyn Queue) -> Result<()>,
    launches: &[Launch],
    (timestamps, nanoseconds_per_tick): (&Allocation, f64),
    repeats: usize,
) -> Result<Vec<Task>> {
    let mut tasks: Vec<_> = launches[..launches.len() - 1].iter().map(Launch::task).collect();
    start(queue)?; // to warm up
    for _ in 0..repeats {
        start(queue)?;
        let starts: &[u64] = bytemuck::cast_slice(queue.download(timestamps.address, timestamps.bytes)?);
        for (task, pair) in tasks.iter_mut().zip(starts.windows(2)) {
            *task.time.get_or_insert_default() +=
                Duration::from_nanos(pair[1].saturating_sub(pair[0])).mul_f64(nanoseconds_per_tick);
        }
    }
    tasks.iter_mut().for_each(|task| task.time = task.time.map(|total| total.div_f64(repeats as f64)));
    Ok(tasks)
}
