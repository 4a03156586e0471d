//! The launches that rewind recurrent state. Each layer's are short and need no other's result, so equal ones run at once.

use super::launch::Launch;
use crate::select::config::{DeltaNetKernel, KernelConfig};

/// The most that every driver takes as a kernel's arguments.
const MAX_ARGUMENT_BYTES: usize = 4096;

/// `recurrences` are those of a step.
pub fn launches(recurrences: impl Iterator<Item = Launch>) -> Vec<Launch> {
    let mut batches: Vec<Vec<Launch>> = Vec::new();
    for launch in recurrences {
        let has_room = |batch: &&mut Vec<Launch>| {
            (&batch[0].kernel, batch[0].grid) == (&launch.kernel, launch.grid)
                && 8 * launch.words.len() * (batch.len() + 1) <= MAX_ARGUMENT_BYTES
        };
        match batches.iter_mut().find(has_room).filter(|_| has_two_axes(&launch)) {
            Some(batch) => batch.push(launch),
            None => batches.push(vec![launch]),
        }
    }
    batches.into_iter().map(batched).collect()
}

fn has_two_axes(launch: &Launch) -> bool {
    match launch.kernel.config {
        KernelConfig::Convolution { .. } => true,
        KernelConfig::DeltaNet(config) => matches!(config.kernel, DeltaNetKernel::Recurrent { .. }),
        _ => false,
    }
}

fn batched(mut batch: Vec<Launch>) -> Launch {
    let ([x, y, _], count) = (batch[0].grid, batch.len());
    if count == 1 {
        return batch.remove(0);
    }
    let mut launch = Launch::of_phases(KernelConfig::Batch, batch);
    launch.kernel.phases.truncate(1);
    launch.kernel.parameters[0].len = Some(count);
    Launch { grid: [x, y, count], overlaps: false, reserved_bytes: 0, ..launch }
}
