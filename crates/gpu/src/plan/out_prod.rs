//! Sizes `out_prod.cu`.

use dacapo_graph::{Error, OutProd, Result};

use crate::Target;
use crate::plan::fusion::K_TILE;
use crate::plan::launch::{Argument, F32Rows, Launch, Operand, Pointer, Word};
use crate::plan::weights::Matrix;

/// Where a side's values are. `out_prod_inputs.cuh` has a type for each.
pub enum Source<'a> {
    /// F32, or else F16. Strides count values: along the width, the terms and the batch's two axes.
    Strided { first: Pointer, is_f32: bool, strides: [usize; 4] },
    /// A row for each term.
    Operand(Operand),
    /// A row for each term and a group for each entry, so many of them along the inner axis.
    Resident(&'a Matrix, usize),
}

impl From<F32Rows> for Source<'_> {
    fn from(F32Rows { first, stride }: F32Rows) -> Self {
        Self::Strided { first, is_f32: true, strides: [1, stride, 0, 0] }
    }
}

pub struct OutProdInput<'a> {
    pub source: Source<'a>,
    pub width: usize,
    /// How many neighbouring entries of the result share one of this side's.
    pub repeats: [usize; 2],
}

/// For each entry, `out[m, n]` is the sum over the terms of `a[m] * b[n]`.
pub struct Contraction<'a> {
    pub a: OutProdInput<'a>,
    pub b: OutProdInput<'a>,
    pub terms: usize,
    /// Where the device has the count of terms, if `terms` is only a bound.
    pub live_k: Option<Pointer>,
    pub entries: [usize; 2],
    pub out: Pointer,
    pub adds: bool,
}

/// A block's share, and how its warps divide that. Those left over divide the terms.
#[derive(Clone, Copy)]
struct Tile {
    m: usize,
    n: usize,
    terms: usize,
    /// How many times so many terms are on their way.
    depth: usize,
    /// In shared memory: one or two.
    buffers: usize,
    warps: usize,
    warps_m: usize,
    warps_n: usize,
}

/// With few terms, only the latency counts.
const SHALLOW: Tile =
    Tile { m: 64, n: 16, terms: 16, depth: 1, buffers: 1, warps: 4, warps_m: 4, warps_n: 1 };
/// A narrow side leaves few tiles, each of which must keep many loads in flight.
const NARROW: Tile =
    Tile { m: 64, n: 16, terms: 256, depth: 2, buffers: 1, warps: 16, warps_m: 1, warps_n: 1 };
const WIDE: Tile =
    Tile { m: 128, n: 128, terms: 64, depth: 2, buffers: 2, warps: 16, warps_m: 4, warps_n: 4 };

impl Tile {
    fn shared_bytes(self) -> usize {
        let staged = 256 + self.buffers * self.terms * (2 * (self.m + self.n) + 32);
        match self.warps / (self.warps_m * self.warps_n) {
            1 => staged,
            warps_along_terms => staged.max(4 * warps_along_terms * self.m * self.n),
        }
    }
}

impl OutProdInput<'_> {
    /// Its type in the kernel, and its words. It meets `other_tiles` tiles of the other side.
    fn describe(&self, terms: usize, wide: usize, other_tiles: usize) -> (String, Vec<Word>) {
        // Narrow tiles measure slower that way.
        let is_read_once = wide == WIDE.m && other_tiles == 1 && self.repeats == [1, 1];
        let (kind, first, scales, strides) = match self.source {
            Source::Strided { first, is_f32, strides } => {
                let sizes = [self.width, first.offset / 4, strides[1], strides[2], strides[3]];
                let is_aligned = is_f32 && sizes.iter().all(|size| size.is_multiple_of(4));
                let access = match strides {
                    [1, ..] if is_aligned && is_read_once => "VectorsOnce",
                    [1, ..] if is_aligned => "Vectors",
                    [across, 1, ..] if across > 1 => "ScalarsAlongK",
                    _ => "Scalars",
                };
                let value = if is_f32 { "float" } else { "u16" };
                (format!("Strided<{terms}, {wide}, {value}, {access}>"), first, None, strides)
            }
            Source::Operand(Operand { values, scales, tile }) => {
                let padded = self.width.next_multiple_of(K_TILE);
                (
                    format!("OperandRows<{terms}, {wide}, {padded}>"),
                    values,
                    scales,
                    [0, tile.ilog2() as usize, 0, 0],
                )
            }
            Source::Resident(matrix, inner) => {
                let strides = [0, matrix.chunks, matrix.row_tiles(), inner * matrix.row_tiles()];
                (
                    format!("ResidentRows<{terms}, {wide}, {}>", matrix.format()),
                    matrix.tiles,
                    Some(matrix.inverse_scales),
                    strides,
                )
            }
        };
        let counts = [self.width, self.repeats[0], self.repeats[1]];
        let numbers = strides.into_iter().chain(counts).map(|number| Word::Bits(number as u64));
        (kind, [Word::Pointer(first), scales.into()].into_iter().chain(numbers).collect())
    }
}

impl Contraction<'_> {
    pub fn launch(mut self, target: &Target) -> Result<Launch> {
        // Tiles are long along m, and a resident matrix can only lie that way.
        let swapped = self.b.width > self.a.width
            && self.a.width < WIDE.m
            && !matches!(self.a.source, Source::Resident(..));
        if swapped {
            std::mem::swap(&mut self.a, &mut self.b);
        }
        let (m, n, tile) = (self.a.width, self.b.width, self.tile(target));
        let blocks = self.blocks(tile);
        if [m, n, self.terms, blocks].into_iter().any(|count| count > i32::MAX as usize - 1024) {
            return Err(Error::Unsupported(format!(
                "an {} of {m} x {n} x {} in {:?} entries is past what one launch can count; split the batch",
                OutProd::NAME,
                self.terms,
                self.entries
            )));
        }
        let (a, a_words) = self.a.describe(tile.terms, tile.m, n.div_ceil(tile.n));
        let (b, b_words) = self.b.describe(tile.terms, tile.n, m.div_ceil(tile.m));
        Ok(Launch::new("out_prod", 32 * tile.warps)
            .constant("TILE_M", tile.m)
            .constant("TILE_N", tile.n)
            .constant("TILE_K", tile.terms)
            .constant("DEPTH", tile.depth)
            .constant("BUFFERS", tile.buffers)
            .constant("WARPS_M", tile.warps_m)
            .constant("WARPS_N", tile.warps_n)
            .constant("N_FIRST", swapped)
            .constant("PAIRS", !swapped && m.is_multiple_of(2) && self.out.offset.is_multiple_of(8))
            .constant("ACCUMULATE", self.adds)
            .alias("A", a)
            .alias("B", b)
            .grid([blocks, 1, 1])
            .shared(tile.shared_bytes())
            .field("OutProdInput a", a_words)
            .field("OutProdInput b", b_words)
            .field("alignas(8) u32 inner_batch", self.entries[0].words())
            .argument("k", self.terms)
            .pointer("const int* live_k", self.live_k)
            .pointer("float* out", self.out)
            .sizes(format!("{m} x {n}")))
    }

    fn blocks(&self, tile: Tile) -> usize {
        let tiles = [self.a.width.div_ceil(tile.m), self.b.width.div_ceil(tile.n)];
        tiles.into_iter().chain(self.entries).fold(1, usize::saturating_mul)
    }

    fn tile(&self, target: &Target) -> Tile {
        let may_halve = matches!(self.a.source, Source::Strided { .. } | Source::Operand(_));
        match (self.terms, self.b.width) {
            (..=32, ..=64) => SHALLOW,
            (_, ..=64) if may_halve && 2 * self.blocks(NARROW) <= target.multiprocessors => {
                Tile { m: 32, ..NARROW }
            }
            (_, ..=64) => NARROW,
            _ if WIDE.shared_bytes() > target.shared_bytes => Tile { terms: 32, ..WIDE },
            _ => WIDE,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::launch::Place;

    #[test]
    fn more_blocks_than_a_grid_holds_are_refused() {
        let launch = |entries| {
            let side = || OutProdInput {
                source: F32Rows { first: Place::Staging.at(0), stride: 4 }.into(),
                width: 4,
                repeats: [1; 2],
            };
            let out = Place::Logits.at(0);
            let product =
                Contraction { a: side(), b: side(), terms: 1, live_k: None, entries, out, adds: false };
            product.launch(&Target::named("sm_90a").unwrap())
        };
        assert_eq!(launch([1 << 15, 1 << 15]).unwrap().grid, [1 << 30, 1, 1]);
        for entries in [[1 << 16, 1 << 16], [(1 << 32) + 1, 1], [1 << 40, 1 << 40]] {
            assert!(launch(entries).unwrap_err().to_string().contains("split the batch"));
        }
    }
}
