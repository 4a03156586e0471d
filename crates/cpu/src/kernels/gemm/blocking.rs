//! How much of a product is taken at once.

use crate::simd::Wide;

/// The most that any [`Blocking`] has.
pub const ABREAST: usize = 2;
pub const STREAMS: usize = 4;

/// The most inputs that pass by a tile at once.
pub const BATCH: usize = 72;

#[derive(Clone, Copy)]
pub struct Blocking {
    /// The tiles that share each load of an input.
    pub abreast: usize,
    /// The inputs that share each load of weights. Each takes two vectors for each tile.
    pub together: usize,
    /// Few inputs are bound by memory, which a core reads faster from this many places at once.
    pub streams: usize,
    /// How far ahead each stream is fetched, in bytes.
    pub ahead: usize,
}

impl Blocking {
    /// Measured on Zen 5, where four streams, or 1,024 bytes ahead, cost a tenth or more.
    pub const ROOMY: Self = Self { abreast: ABREAST, together: 6, streams: ABREAST, ahead: 4096 };
    /// Measured on Zen 3, where four streams gave 20 GB/s and one 13, and 2,048 bytes ahead cost 15%.
    pub const CRAMPED: Self = Self { abreast: 1, together: 3, streams: STREAMS, ahead: 512 };
    /// For weights that are floats, with any instruction set.
    pub const FLOATS: Self = Self { abreast: 1, together: 3, streams: STREAMS, ahead: 1024 };

    /// For quantized weights.
    pub const fn of<S: Wide>() -> Self {
        match (S::ROOMY, S::UNROLL) {
            (true, _) => Self::ROOMY,
            (false, true) => Self::CRAMPED,
            (false, false) => Self { together: 1, ..Self::CRAMPED },
        }
    }
}
