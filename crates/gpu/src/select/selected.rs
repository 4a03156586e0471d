//! The result of selection: a kernel's config, and the shape of its launch.

use super::config::KernelConfig;
use super::target::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The threads that compute.
    pub threads: usize,
    /// Further threads, which only fill a pipeline.
    pub producer_threads: usize,
    pub shared_bytes: usize,
}

impl Block {
    pub fn all_threads(self) -> usize {
        self.threads + self.producer_threads
    }
}

#[derive(Clone, Debug)]
pub struct Selected {
    pub config: KernelConfig,
    pub block: Block,
    pub grid: [usize; 3],
    /// The blocks that have work. It differs from `grid` only after [`Self::with_pdl_overlap`].
    pub work_grid: [usize; 3],
    /// It has one block for each SM, and shares the SMs with the launches before and after it.
    pub overlaps: bool,
    /// Global memory for partial results, as Stream-K and split-KV need it.
    pub workspace_bytes: usize,
}

impl Selected {
    /// One block without shared memory.
    pub fn new(config: KernelConfig, threads: usize) -> Self {
        let block = Block { threads, producer_threads: 0, shared_bytes: 0 };
        Self { config, block, grid: [1; 3], work_grid: [1; 3], overlaps: false, workspace_bytes: 0 }
    }

    pub(super) fn grid(self, grid: [usize; 3]) -> Self {
        Self { grid, work_grid: grid, ..self }
    }

    pub(super) fn producer_warps(mut self, warps: usize) -> Self {
        self.block.producer_threads = 32 * warps;
        self
    }

    pub(super) fn shared_bytes(mut self, bytes: usize) -> Self {
        self.block.shared_bytes = bytes;
        self
    }

    pub(super) fn workspace_bytes(self, workspace_bytes: usize) -> Self {
        Self { workspace_bytes, ..self }
    }

    /// Flattens the grid for `common/pdl.cuh`. Under PDL a small grid is padded to one block for each SM.
    /// Shaders keep their three axes.
    pub(super) fn with_pdl_overlap(self, target: &Target) -> Self {
        if target.shaders().is_some() {
            return self;
        }
        let (blocks, multiprocessors) = (self.work_grid.iter().product(), target.size.multiprocessors);
        let overlaps = target.capabilities.pdl && blocks <= multiprocessors;
        Self { grid: [if overlaps { multiprocessors } else { blocks }, 1, 1], overlaps, ..self }
    }
}
