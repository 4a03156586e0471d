//! NEON with the dot product extension: Apple's processors, Cortex-A55, A75 and later, and Neoverse.
//!
//! Instructions that have no stable intrinsic are written as assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;

use super::{Dot, LANES, Lanes, Pair, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction is enabled, and touches only its operands.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Lanes for Neon {
    const REGISTERS: usize = 32;
    const DOT: Dot = Dot { in_pairs: false, signed: true };
    type Floats = float32x4_t;
    type Words = int32x4_t;
    type Values = [f32; 4];
    type Halves = [u16; 4];

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes from `detect`, which found these instructions.
        unsafe { call(body) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) -> () {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }

        fn splat(value: f32) -> float32x4_t { vdupq_n_f32(value) }
        fn add(a: float32x4_t, b: float32x4_t) -> float32x4_t { vaddq_f32(a, b) }
        fn sub(a: float32x4_t, b: float32x4_t) -> float32x4_t { vsubq_f32(a, b) }
        fn mul(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmulq_f32(a, b) }
        fn div(a: float32x4_t, b: float32x4_t) -> float32x4_t { vdivq_f32(a, b) }
        fn mul_add(a: float32x4_t, b: float32x4_t, c: float32x4_t) -> float32x4_t { vfmaq_f32(c, a, b) }
        fn max(a: float32x4_t, b: float32x4_t) -> float32x4_t { vmaxq_f32(a, b) }
        fn min(a: float32x4_t, b: float32x4_t) -> float32x4_t { vminq_f32(a, b) }
        fn swap(values: float32x4_t, distance: usize) -> float32x4_t {
            if distance == 1 { vrev64q_f32(values) } else { vextq_f32::<2>(values, values) }
        }

        fn widen_f16(bits: [u16; 4]) -> float32x4_t {
            let values;
            asm!(
                "fcvtl {:v}.4s, {:v}.4h",
                lateout(vreg) values, in(vreg) vld1_u16(bits.as_ptr()),
                options(pure, nomem, nostack),
            );
            values
        }
        fn widen_bf16(bits: [u16; 4]) -> float32x4_t {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(bits.as_ptr())))
        }
        fn round_to_f16(values: float32x4_t) -> [u16; 4] {
            let bits: uint16x4_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) bits, in(vreg) values, options(pure, nomem, nostack));
            transmute::<uint16x4_t, [u16; 4]>(bits)
        }
        fn to_floats(words: int32x4_t) -> float32x4_t { vcvtq_f32_s32(words) }

        fn splat_word(word: u32) -> int32x4_t { vdupq_n_s32(word as i32) }
        fn and(a: int32x4_t, b: int32x4_t) -> int32x4_t { vandq_s32(a, b) }
        fn xor(a: int32x4_t, b: int32x4_t) -> int32x4_t { veorq_s32(a, b) }
        fn shift_left(words: int32x4_t, bits: usize) -> int32x4_t { vshlq_s32(words, vdupq_n_s32(bits as i32)) }
        fn shift_right(words: int32x4_t, bits: usize) -> int32x4_t {
            vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(words), vdupq_n_s32(-(bits as i32))))
        }
        fn shift_right_signed(words: int32x4_t, bits: usize) -> int32x4_t {
            vshlq_s32(words, vdupq_n_s32(-(bits as i32)))
        }
        fn add_words(a: int32x4_t, b: int32x4_t) -> int32x4_t { vaddq_s32(a, b) }
        fn max_words(a: int32x4_t, b: int32x4_t) -> int32x4_t { vmaxq_s32(a, b) }
        fn add_pairs(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_s16(vaddq_s16(vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b)))
        }
        fn pair_products(a: int32x4_t, b: int32x4_t) -> int32x4_t {
            let (a, b) = (vreinterpretq_s16_s32(a), vreinterpretq_s16_s32(b));
            vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b))
        }
        fn translate(table: [u8; 16], bytes: int32x4_t) -> int32x4_t {
            vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(bytes)))
        }
        fn dot(sums: int32x4_t, weights: int32x4_t, inputs: int32x4_t) -> int32x4_t {
            signed_dot(sums, weights, inputs)
        }
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn round_to_i16([low, high]: [float32x4_t; 2]) -> int16x8_t {
    vqmovn_high_s32(vqmovn_s32(vcvtnq_s32_f32(low)), vcvtnq_s32_f32(high))
}

impl Simd for Pair<Neon, LANES> {
    intrinsics! {
        fn round_to_bytes(values: [[float32x4_t; 2]; 4]) -> [int32x4_t; 2] {
            let low = vqmovn_high_s16(vqmovn_s16(round_to_i16(values[0])), round_to_i16(values[1]));
            let high = vqmovn_high_s16(vqmovn_s16(round_to_i16(values[2])), round_to_i16(values[3]));
            [vreinterpretq_s32_s8(low), vreinterpretq_s32_s8(high)]
        }
    }
}
