//! Plain arrays, which the compiler vectorises with whatever every processor of the target has.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{Dot, LANES, Lanes, Simd};

/// `LIKE_AVX512` makes kernels take the paths of that set, so that any machine can test them.
#[derive(Clone, Copy)]
pub struct Portable<const LIKE_AVX512: bool = false>;

type Floats = [f32; LANES];
type Words = [u32; LANES];
type Pairs = [i16; 2 * LANES];

macro_rules! inlined {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result $body
    )*};
}

#[inline(always)]
fn zip<T: Copy, const N: usize>(mut a: [T; N], b: [T; N], combine: impl Fn(T, T) -> T) -> [T; N] {
    for i in 0..N {
        a[i] = combine(a[i], b[i]);
    }
    a
}

fn dot_of_bytes(unsigned: u32, signed: u32) -> u32 {
    let bytes = unsigned.to_le_bytes().into_iter().zip(signed.to_le_bytes());
    bytes.map(|(unsigned, signed)| i32::from(unsigned) * i32::from(signed as i8)).sum::<i32>() as u32
}

/// Without branches or tables, so that it vectorises.
#[inline(always)]
fn widen(half: u16) -> f32 {
    const REBIAS: f32 = (1u128 << (127 - 15)) as f32;
    let (sign, magnitude) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7fff) << 13);
    let not_finite = if half & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits((f32::from_bits(magnitude) * REBIAS).to_bits() | not_finite | sign)
}

impl<const LIKE_AVX512: bool> Lanes for Portable<LIKE_AVX512> {
    const REGISTERS: usize = if LIKE_AVX512 { 64 } else { 8 };
    const DOT: Dot = Dot { in_pairs: !LIKE_AVX512, signed: false };
    const UNROLL: bool = false;
    type Floats = Floats;
    type Words = Words;
    type Values = Floats;
    type Halves = [u16; LANES];

    #[inline(never)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    inlined! {
        fn prefetch(_address: *const u8) -> () {}

        fn splat(value: f32) -> Floats { [value; LANES] }
        fn add(a: Floats, b: Floats) -> Floats { zip(a, b, |a, b| a + b) }
        fn sub(a: Floats, b: Floats) -> Floats { zip(a, b, |a, b| a - b) }
        fn mul(a: Floats, b: Floats) -> Floats { zip(a, b, |a, b| a * b) }
        fn div(a: Floats, b: Floats) -> Floats { zip(a, b, |a, b| a / b) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { Self.add(Self.mul(a, b), c) }
        fn max(a: Floats, b: Floats) -> Floats { zip(a, b, |a, b| if a > b { a } else { b }) }
        fn min(a: Floats, b: Floats) -> Floats { zip(a, b, |a, b| if a < b { a } else { b }) }
        fn swap(values: Floats, distance: usize) -> Floats { from_fn(|i| values[i ^ distance]) }

        fn widen_f16(bits: [u16; LANES]) -> Floats { bits.map(widen) }
        fn widen_bf16(bits: [u16; LANES]) -> Floats { bits.map(|bits| f32::from_bits(u32::from(bits) << 16)) }
        fn round_to_f16(values: Floats) -> [u16; LANES] { values.map(|value| f16::from_f32(value).to_bits()) }
        fn to_floats(words: Words) -> Floats { words.map(|word| word as i32 as f32) }

        fn splat_word(word: u32) -> Words { [word; LANES] }
        fn and(a: Words, b: Words) -> Words { zip(a, b, |a, b| a & b) }
        fn xor(a: Words, b: Words) -> Words { zip(a, b, |a, b| a ^ b) }
        fn shift_left(words: Words, bits: usize) -> Words { words.map(|word| word << bits) }
        fn shift_right(words: Words, bits: usize) -> Words { words.map(|word| word >> bits) }
        fn shift_right_signed(words: Words, bits: usize) -> Words { words.map(|word| (word as i32 >> bits) as u32) }
        fn add_words(a: Words, b: Words) -> Words { zip(a, b, u32::wrapping_add) }
        fn max_words(a: Words, b: Words) -> Words { zip(a, b, |a, b| (a as i32).max(b as i32) as u32) }
        fn add_pairs(a: Words, b: Words) -> Words { cast::<Pairs, _>(zip(cast(a), cast(b), i16::wrapping_add)) }
        fn translate(table: [u8; 16], bytes: Words) -> Words {
            cast(cast::<_, [u8; 4 * LANES]>(bytes).map(|byte| table[usize::from(byte & 15)]))
        }
        fn dot(sums: Words, weights: Words, inputs: Words) -> Words {
            if LIKE_AVX512 {
                return Self.add_words(sums, zip(weights, inputs, dot_of_bytes));
            }
            let products: Pairs = zip(cast(weights), cast(inputs), |weights: i16, inputs| {
                ((weights & 0xff) * (inputs << 8 >> 8)).wrapping_add((weights >> 8 & 0xff) * (inputs >> 8))
            });
            Self.add_pairs(sums, cast(products))
        }
        fn pair_products(a: Words, b: Words) -> Words {
            let (low, high) = (|word: u32| i32::from(word as i16), |word: u32| word as i32 >> 16);
            zip(a, b, |a, b| (low(a) * low(b)).wrapping_add(high(a) * high(b)) as u32)
        }
    }
}

impl Simd for Portable {
    inlined! {
        fn round_to_bytes(values: [Floats; 4]) -> Words {
            // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
            cast(cast::<_, [f32; 4 * LANES]>(values).map(|value| (value + 12_582_912.0).to_bits() as u8))
        }
    }
}
