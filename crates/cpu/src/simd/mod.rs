//! The seam between kernels and instruction sets.
//!
//! Kernels are written once over [`Simd`]. Another instruction set is a file that implements it and
//! a line in [`available`].

#[cfg(target_arch = "x86_64")]
mod avx2;
mod portable;

use std::sync::Arc;

use bytemuck::{Pod, cast};

pub use self::portable::Portable;
use crate::kernels::Kernels;

/// The kernels that this processor runs, best first.
pub fn available() -> Vec<Arc<dyn Kernels>> {
    let mut sets: Vec<Arc<dyn Kernels>> = vec![Arc::new(Portable)];
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = avx2::Avx2::detect() {
        sets.push(Arc::new(avx2));
    }
    sets.reverse();
    sets
}

pub const LANES: usize = 8;

/// A value for each row of a tile.
pub type Column<S> = [<S as Simd>::Floats; 2];

/// Compiles a block for the instruction set `$s`. What it calls must be `#[inline(always)]`, closures
/// included, or else be a function that uses this macro itself.
macro_rules! vectorized {
    ($s:expr, $body:expr) => {
        $s.enabled(
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// `for $index in 0..8`, with constant indices where [`Simd::UNROLL`] asks for them.
macro_rules! eight_times {
    ($simd:ident, |$index:ident| $body:expr) => {
        if const { $simd::UNROLL } {
            eight_times!(@ $index, $body, 0 1 2 3 4 5 6 7);
        } else {
            for $index in 0..8 {
                $body
            }
        }
    };
    (@ $index:ident, $body:expr, $($value:literal)*) => {$({
        let $index: usize = $value;
        $body
    })*};
}
pub(crate) use eight_times;

/// Operations on eight lanes. Holding a value of the type proves that the processor has them.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether unrolled kernels are worth their size and their time to compile.
    const UNROLL: bool = true;
    type Floats: Pod;
    /// A lane is an i32, a pair of i16 or four bytes, as each operation says.
    type Words: Pod;

    /// See [`vectorized`].
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R;
    /// A hint, for which any address will do.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once or twice.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Lane `i` takes lane `i ^ distance`, for a distance of 1, 2 or 4.
    fn swap(self, values: Self::Floats, distance: usize) -> Self::Floats;

    fn widen_f16(self, bits: [u16; LANES]) -> Self::Floats;
    fn widen_bf16(self, bits: [u16; LANES]) -> Self::Floats;
    fn round_to_f16(self, values: Self::Floats) -> [u16; LANES];
    /// The nearest i8 of each of 32 values, in order.
    fn round_to_bytes(self, values: [Self::Floats; 4]) -> Self::Words;
    fn to_floats(self, words: Self::Words) -> Self::Floats;

    fn splat_word(self, word: u32) -> Self::Words;
    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn xor(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, words: Self::Words, bits: usize) -> Self::Words;
    /// Fills with zeros.
    fn shift_right(self, words: Self::Words, bits: usize) -> Self::Words;
    fn add_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn max_words(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Both i16 of each lane become its `index`th byte, taken as signed.
    fn spread_byte(self, words: Self::Words, index: usize) -> Self::Words;
    /// Wraps around.
    fn add_pairs(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Wraps around.
    fn sub_pairs(self, a: Self::Words, b: Self::Words) -> Self::Words;
    /// Each i16 is the dot product of its two bytes of each operand, which must fit.
    fn byte_products(self, unsigned: Self::Words, signed: Self::Words) -> Self::Words;
    /// Each i32 is the dot product of its pairs.
    fn pair_products(self, a: Self::Words, b: Self::Words) -> Self::Words;

    /// Adds each lane's four byte products to a partial sum, which only [`Self::settle`] reads. Here it
    /// is a pair of i16 that may wrap around; a set with a four-byte dot product overrides both.
    #[inline(always)]
    fn dot(self, partial: Option<Self::Words>, unsigned: Self::Words, signed: Self::Words) -> Self::Words {
        let products = self.byte_products(unsigned, signed);
        match partial {
            Some(partial) => self.add_pairs(partial, products),
            None => products,
        }
    }

    /// As i32, `scale * (partial - both halves of excess)`, where `scale` is in both halves of its
    /// lane. Each half of the difference must fit an i16.
    #[inline(always)]
    fn settle(self, partial: Self::Words, excess: u32, scale: Self::Words) -> Self::Words {
        self.pair_products(self.sub_pairs(partial, self.splat_word(excess)), scale)
    }

    /// Changes nothing, but keeps the compiler from reordering sums until they overflow the registers.
    #[inline(always)]
    fn pin(self, value: Self::Words) -> Self::Words {
        value
    }

    #[inline(always)]
    fn splat_byte(self, byte: u8) -> Self::Words {
        self.splat_word(u32::from_le_bytes([byte; 4]))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn lanes(self, values: Self::Floats) -> [f32; LANES] {
        cast(values)
    }
}
