//! Gives each buffer of a plan an offset, such that buffers that are alive together do not overlap.

use std::ops::Range;

use crate::launch::Launch;
use crate::memory::ALIGNMENT;

pub struct Arena {
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl Arena {
    /// First fit, in launch order. A launch's inputs and outputs never share bytes.
    pub fn plan(launches: &[Launch], sizes: &[usize]) -> Self {
        let mut last_use = vec![0; sizes.len()];
        for (index, launch) in launches.iter().enumerate() {
            launch.buffers().for_each(|buffer| last_use[buffer] = index);
        }
        let mut arena = Self { offsets: vec![0; sizes.len()], bytes: 0 };
        let mut alive: Vec<(Range<usize>, usize)> = Vec::new(); // by offset
        for (index, launch) in launches.iter().enumerate() {
            alive.retain(|&(_, buffer)| last_use[buffer] >= index);
            for buffer in launch.buffers() {
                if alive.iter().any(|&(_, placed)| placed == buffer) {
                    continue;
                }
                let size = sizes[buffer].next_multiple_of(ALIGNMENT);
                let end_before = |at: usize| at.checked_sub(1).map_or(0, |before| alive[before].0.end);
                let at = (0..alive.len())
                    .find(|&at| end_before(at) + size <= alive[at].0.start)
                    .unwrap_or(alive.len());
                let start = end_before(at);
                alive.insert(at, (start..start + size, buffer));
                arena.offsets[buffer] = start;
                arena.bytes = arena.bytes.max(start + size);
            }
        }
        arena
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launch::Place;

    #[test]
    fn a_chain_reuses_what_it_has_finished_with() {
        let link = |from, to| {
            Launch::new("rows", 32)
                .pointer("float* from", Place::Buffer(from).at(0))
                .pointer("float* to", Place::Buffer(to).at(0))
        };
        let arena =
            Arena::plan(&[link(0, 1), link(1, 2), link(2, 3), link(3, 4)], &[512, 256, 200, 1024, 256]);
        assert_eq!(arena.offsets, [0, 512, 0, 256, 0]);
        assert_eq!(arena.bytes, 1280);
    }
}
