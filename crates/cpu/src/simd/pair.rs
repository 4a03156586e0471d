//! Two vectors side by side, as one of `N` lanes.

use bytemuck::cast;

use super::{Dot, Lanes};

#[derive(Clone, Copy)]
pub struct Pair<L, const N: usize>(pub L);

/// The arguments before the semicolon are vectors, and the others go to both halves.
macro_rules! on_both {
    ($(fn $name:ident($($vector:ident: $kind:ident),*; $($shared:ident: $type:ty),*) -> $result:ident;)*) => {$(
        #[inline(always)]
        fn $name(self, $($vector: Self::$kind,)* $($shared: $type),*) -> Self::$result {
            [self.0.$name($($vector[0],)* $($shared),*), self.0.$name($($vector[1],)* $($shared),*)]
        }
    )*};
}

impl<L: Lanes, const N: usize> Lanes for Pair<L, N> {
    const REGISTERS: usize = L::REGISTERS / 2;
    const DOT: Dot = L::DOT;
    const UNROLL: bool = L::UNROLL;
    type Floats = [L::Floats; 2];
    type Words = [L::Words; 2];
    type Values = [f32; N];
    type Halves = [u16; N];

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.enabled(body)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    on_both! {
        fn splat(; value: f32) -> Floats;
        fn add(a: Floats, b: Floats;) -> Floats;
        fn sub(a: Floats, b: Floats;) -> Floats;
        fn mul(a: Floats, b: Floats;) -> Floats;
        fn div(a: Floats, b: Floats;) -> Floats;
        fn mul_add(a: Floats, b: Floats, c: Floats;) -> Floats;
        fn max(a: Floats, b: Floats;) -> Floats;
        fn min(a: Floats, b: Floats;) -> Floats;
        fn to_floats(words: Words;) -> Floats;
        fn splat_word(; word: u32) -> Words;
        fn and(a: Words, b: Words;) -> Words;
        fn xor(a: Words, b: Words;) -> Words;
        fn shift_left(words: Words; bits: usize) -> Words;
        fn shift_right(words: Words; bits: usize) -> Words;
        fn shift_right_signed(words: Words; bits: usize) -> Words;
        fn add_words(a: Words, b: Words;) -> Words;
        fn max_words(a: Words, b: Words;) -> Words;
        fn add_pairs(a: Words, b: Words;) -> Words;
        fn pair_products(a: Words, b: Words;) -> Words;
        fn spread_byte(words: Words; index: usize) -> Words;
        fn pin(value: Words;) -> Words;
    }

    #[inline(always)]
    fn dot(self, sums: Self::Words, weights: Self::Words, inputs: Self::Words) -> Self::Words {
        let low = self.0.pin(self.0.dot(sums[0], weights[0], inputs[0]));
        [low, self.0.dot(sums[1], weights[1], inputs[1])]
    }

    #[inline(always)]
    fn translate(self, table: [u8; 16], [low, high]: Self::Words) -> Self::Words {
        [self.0.translate(table, low), self.0.translate(table, high)]
    }

    #[inline(always)]
    fn gather(self, table: &[i8], [low, high]: Self::Words) -> Self::Words {
        [self.0.gather(table, low), self.0.gather(table, high)]
    }

    #[inline(always)]
    fn swap(self, [low, high]: Self::Floats, distance: usize) -> Self::Floats {
        if distance == L::COUNT {
            [high, low]
        } else {
            [self.0.swap(low, distance), self.0.swap(high, distance)]
        }
    }

    #[inline(always)]
    fn widen_f16(self, bits: [u16; N]) -> Self::Floats {
        let [low, high]: [L::Halves; 2] = cast(bits);
        [self.0.widen_f16(low), self.0.widen_f16(high)]
    }

    #[inline(always)]
    fn widen_bf16(self, bits: [u16; N]) -> Self::Floats {
        let [low, high]: [L::Halves; 2] = cast(bits);
        [self.0.widen_bf16(low), self.0.widen_bf16(high)]
    }

    #[inline(always)]
    fn round_to_f16(self, [low, high]: Self::Floats) -> [u16; N] {
        cast([self.0.round_to_f16(low), self.0.round_to_f16(high)])
    }
}
