//! Double-buffered weight streaming. The host's weights wait in pinned memory, already in the device's layout,
//! and pass through two slots on the device: one fills while a GEMM reads the other.

use dacapo_graph::{Error, Result};

use super::upload::repack;
use crate::driver::{Allocation, Device, PinnedAllocation, Queue};
use crate::plan::fusion::Fused;
use crate::plan::launch::Launch;
use crate::plan::region::Region;
use crate::plan::repack::pieces;

#[derive(Clone, Copy)]
pub struct Transfer {
    /// As in [`Region::Streamed`].
    matrix: usize,
    pub to: u64,
    pub from: u64,
    pub bytes: usize,
}

/// The matrices that one launch needs.
pub struct Fetch {
    pub launch: usize,
    pub transfers: Vec<Transfer>,
}

/// Where a launch finds a streamed matrix.
pub fn address(fetches: &[Fetch], launch: usize, matrix: usize) -> u64 {
    let mut own = fetches.iter().filter(|fetch| fetch.launch == launch).flat_map(|fetch| &fetch.transfers);
    own.find(|copy| copy.matrix == matrix).expect("every streamed matrix is fetched").to
}

/// Each streamed matrix, with its size.
pub struct PinnedWeights(Vec<(PinnedAllocation, usize)>);

impl PinnedWeights {
    /// The device packs them, in `slots`.
    pub fn new(device: &Device, queue: &mut dyn Queue, fused: &Fused, slots: &Allocation) -> Result<Self> {
        let pin = |&bytes: &usize| Ok((device.allocate_pinned(bytes)?, bytes));
        let pinned = fused.weights.streamed.iter().map(pin).collect::<Result<Vec<_>>>().map_err(|_| {
            Error::Device(format!(
                "cannot pin {} MiB of host memory for long prompts; free some, or use -ub 16, which streams nothing",
                fused.weights.streamed.iter().sum::<usize>() >> 20
            ))
        })?;
        for matrix in &fused.weights.matrices {
            let Some((to, bytes)) = matrix.tiles.region.streamed().map(|index| &pinned[index]) else {
                continue;
            };
            repack(device, queue, &pieces(&fused.graph, matrix), slots.address)?;
            queue.copy_async(to.address, slots.address, *bytes)?;
            queue.join_copies()?;
            queue.finish()?;
            for weight in matrix.contents.weights().into_iter().map(|id| &fused.graph[id]) {
                (0..weight.groups).for_each(|group| weight.release(group, 0..weight.rows));
            }
        }
        Ok(Self(pinned))
    }

    /// The launches that need streamed weights use the two slots alternately.
    pub fn fetches(&self, launches: &[Launch], slots: &Allocation) -> Vec<Fetch> {
        let mut fetches = Vec::new();
        for (index, launch) in launches.iter().enumerate() {
            let mut matrices: Vec<_> = launch.regions().filter_map(Region::streamed).collect();
            matrices.sort_unstable();
            matrices.dedup();
            let mut end = slots.address + (fetches.len() % 2 * slots.bytes / 2) as u64;
            let transfer = |matrix: usize| {
                let ((from, bytes), to) = (&self.0[matrix], end);
                end += *bytes as u64;
                Transfer { matrix, to, from: from.address, bytes: *bytes }
            };
            if !matrices.is_empty() {
                fetches
                    .push(Fetch { launch: index, transfers: matrices.into_iter().map(transfer).collect() });
            }
        }
        fetches
    }
}
