//! Where the integer kernels get a block's weights from: its tile, or a copy that is already unpacked.

use std::marker::PhantomData;

use super::formats::{Block, Format, OFFSET_PAIRS};
use crate::simd::{Column, Simd, eight_times};
use crate::tile::{STEPS, unpack_levels};

/// One block of a tile, as [`Format`] gives it. `side` picks eight of its rows.
pub trait Source<S: Simd>: Copy {
    fn levels(self, group: usize, step: usize, side: usize) -> S::Words;
    fn scale(self, group: usize, run: usize, side: usize) -> S::Words;
    fn offsets(self, pair: usize, side: usize) -> S::Words;
    /// That of the levels (0) or of the offsets (1).
    fn unit(self, index: usize, side: usize) -> S::Floats;
}

#[derive(Clone, Copy)]
pub struct Packed<'a, S, F> {
    sides: [Block<'a, S>; 2],
    format: PhantomData<F>,
}

impl<'a, S: Simd, F: Format> Packed<'a, S, F> {
    #[inline(always)]
    pub fn new(s: S, bytes: &'a [u8]) -> Self {
        Self { sides: [Block::new::<F>(s, bytes, 0), Block::new::<F>(s, bytes, 1)], format: PhantomData }
    }
}

impl<S: Simd, F: Format> Source<S> for Packed<'_, S, F> {
    #[inline(always)]
    fn levels(self, group: usize, step: usize, side: usize) -> S::Words {
        let block = self.sides[side];
        unpack_levels(block.s, F::BITS, step, |word| block.word(F::SCALE_WORDS + group * F::BITS + word))
    }

    #[inline(always)]
    fn scale(self, group: usize, run: usize, side: usize) -> S::Words {
        F::scale(self.sides[side], group, run)
    }

    #[inline(always)]
    fn offsets(self, pair: usize, side: usize) -> S::Words {
        F::offsets(self.sides[side], pair)
    }

    #[inline(always)]
    fn unit(self, index: usize, side: usize) -> S::Floats {
        self.sides[side].unit(index)
    }
}

/// One group. A block's first groups also hold what belongs to all of it.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Unpacked<S: Simd> {
    levels: [[S::Words; 2]; STEPS],
    scales: [[S::Words; 2]; 2],
    offsets: [S::Words; 2],
    units: [Column<S>; 2],
}

impl<S: Simd> Unpacked<S> {
    pub fn zero(_: S) -> Self {
        let (words, floats) = bytemuck::Zeroable::zeroed();
        Self { levels: [words; STEPS], scales: [words; 2], offsets: words, units: floats }
    }

    #[inline(always)]
    pub fn fill<F: Format>(&mut self, block: Packed<'_, S, F>, group: usize) {
        eight_times!(S, |step| {
            self.levels[step] = [block.levels(group, step, 0), block.levels(group, step, 1)];
        });
        if F::GROUPS > 1 {
            for run in 0..STEPS / F::RUN {
                self.scales[run] = [block.scale(group, run, 0), block.scale(group, run, 1)];
            }
            if F::OFFSET && group < OFFSET_PAIRS.len() {
                self.offsets = [block.offsets(group, 0), block.offsets(group, 1)];
            }
        }
        if group == 0 {
            for index in 0..F::UNITS {
                self.units[index] = [block.unit(index, 0), block.unit(index, 1)];
            }
        }
    }
}

impl<S: Simd> Source<S> for &[Unpacked<S>] {
    #[inline(always)]
    fn levels(self, group: usize, step: usize, side: usize) -> S::Words {
        self[group].levels[step][side]
    }

    #[inline(always)]
    fn scale(self, group: usize, run: usize, side: usize) -> S::Words {
        self[group].scales[run % 2][side]
    }

    #[inline(always)]
    fn offsets(self, pair: usize, side: usize) -> S::Words {
        self[pair].offsets[side]
    }

    #[inline(always)]
    fn unit(self, index: usize, side: usize) -> S::Floats {
        self[0].units[index][side]
    }
}
