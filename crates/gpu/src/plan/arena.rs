//! Gives each buffer of a plan an offset, such that buffers that are alive together do not overlap.

use std::cmp::Reverse;
use std::ops::Range;

use crate::plan::launch::Launch;
use crate::plan::memory::ALIGNMENT;

pub struct Arena {
    pub offsets: Vec<usize>,
    pub bytes: usize,
}

impl Arena {
    /// First fit, the largest buffers first. A launch's inputs and outputs never share bytes.
    pub fn plan(launches: &[Launch], sizes: &[usize]) -> Self {
        let mut lives = vec![0..0; sizes.len()];
        for (index, launch) in launches.iter().enumerate() {
            for buffer in launch.buffers() {
                let life = &mut lives[buffer];
                *life = if life.end == 0 { index } else { life.start }..index + 1;
            }
        }
        let mut order: Vec<_> = (0..sizes.len()).filter(|&buffer| !lives[buffer].is_empty()).collect();
        order.sort_by_key(|&buffer| Reverse(sizes[buffer]));

        let mut arena = Self { offsets: vec![0; sizes.len()], bytes: 0 };
        let mut taken: Vec<Vec<Range<usize>>> = vec![Vec::new(); launches.len()]; // during each launch
        for buffer in order {
            let (size, during) =
                (sizes[buffer].next_multiple_of(ALIGNMENT), &mut taken[lives[buffer].clone()]);
            let mut others = during.concat();
            others.sort_unstable_by_key(|other| other.start);
            let skip = |start: usize, other: &Range<usize>| {
                if start + size <= other.start { start } else { start.max(other.end) }
            };
            let start = others.iter().fold(0, skip);
            during.iter_mut().for_each(|taken| taken.push(start..start + size));
            arena.offsets[buffer] = start;
            arena.bytes = arena.bytes.max(start + size);
        }
        arena
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::launch::Place;

    #[test]
    fn a_chain_reuses_what_it_has_finished_with() {
        let link = |from, to| {
            Launch::new("rowwise", 32)
                .pointer("float* from", Place::Buffer(from).at(0))
                .pointer("float* to", Place::Buffer(to).at(0))
        };
        let arena =
            Arena::plan(&[link(0, 1), link(1, 2), link(2, 3), link(3, 4)], &[512, 256, 200, 1024, 256]);
        assert_eq!(arena.offsets, [0, 512, 1024, 0, 1024]);
        assert_eq!(arena.bytes, 1280);
    }
}
