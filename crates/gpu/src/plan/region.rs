//! Addresses before anything is allocated: an offset within a named region.

/// Of every buffer and matrix.
pub const ALIGNMENT: usize = 256;
/// The size of [`Region::Flags`]. It is more than any launch uses.
pub const FLAG_BYTES: usize = 64 << 10;
/// The size of [`Region::PrefetchTokens`], as `common/pdl.cuh` indexes it.
pub const PREFETCH_TOKEN_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Weights,
    /// One of the matrices that are on the device only while a launch needs them.
    Streamed(usize),
    /// Rows of the file on their way to the resident layout.
    Staging,
    /// The KV cache and the recurrent state.
    Caches,
    /// The step's tokens, positions and block tables.
    Step,
    /// What its spans bring for their tokens.
    Inputs,
    Logits,
    /// The sampler's results, parameters and workspaces.
    Samples,
    /// Counters that blocks synchronise through. Every kernel leaves them at zero.
    Flags,
    /// Where a GEMV's blocks tell those of the next GEMV that they may start to prefetch.
    PrefetchTokens,
    /// Training's parameters, gradients and optimizer state.
    Parameters,
    /// Lives in the arena, from the first launch that names it to the last.
    Buffer(usize),
}

impl Region {
    pub fn streamed(self) -> Option<usize> {
        if let Self::Streamed(matrix) = self { Some(matrix) } else { None }
    }

    pub fn at(self, offset: usize) -> Pointer {
        Pointer { region: self, offset }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub region: Region,
    pub offset: usize,
}

impl Pointer {
    pub fn plus(self, bytes: usize) -> Self {
        self.region.at(self.offset + bytes)
    }
}

/// Hands out consecutive aligned pieces of a region whose contents never move.
#[derive(Clone)]
pub struct Cursor {
    region: Region,
    pub bytes: usize,
    /// Of each piece.
    pub starts: Vec<usize>,
}

impl Cursor {
    pub fn new(region: Region) -> Self {
        Self { region, bytes: 0, starts: Vec::new() }
    }

    pub fn take(&mut self, bytes: usize) -> Pointer {
        let start = self.bytes;
        self.bytes = (start + bytes).next_multiple_of(ALIGNMENT);
        self.starts.push(start);
        self.region.at(start)
    }
}
