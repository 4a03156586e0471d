//! Shapes a launch for `pdl.cuh`.

use super::Lowering;
use crate::plan::launch::{Argument, Launch, Place, Word};

/// Three blocks of this size do not fit one of Hopper's multiprocessors.
const SEAT_BYTES: usize = 77 << 10;

impl Lowering<'_> {
    /// Lays `grid` out in a line. Where kernels overlap, a small one is padded to a block for each multiprocessor.
    pub(super) fn with_pdl_overlap(&self, launch: Launch, grid: [usize; 3]) -> Launch {
        let (blocks, seats) = (grid.iter().product(), self.target.multiprocessors);
        let launch = launch.field("LinearGrid grid", grid.into_iter().flat_map(Argument::words));
        if self.target.hopper && blocks <= seats {
            launch.grid([seats, 1, 1]).shared(SEAT_BYTES)
        } else {
            launch.grid([blocks, 1, 1])
        }
    }

    /// The `Baton` of the launch in the making.
    pub(super) fn prefetch_token(&self) -> Vec<Word> {
        let turn = self.launches.iter().filter(|launch| launch.kernel.name == "gemv").count();
        [vec![Word::Pointer(Place::PrefetchTokens.at(0))], turn.words()].concat()
    }
}
