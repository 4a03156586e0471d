//! AVX2 with FMA and F16C: x86 since Haswell and Zen. With AVX-VNNI too: Intel since Alder Lake.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Dot, LANES, Lanes, Simd, intrinsics};

#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

impl<const VNNI: bool> Lanes for Avx2<VNNI> {
    const REGISTERS: usize = 16;
    const DOT: Dot = Dot { in_pairs: !VNNI, signed: false };
    type Floats = __m256;
    type Words = __m256i;
    type Values = [f32; LANES];
    type Halves = [u16; LANES];

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn call_with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes from `detect`, which found these instructions.
        unsafe { if VNNI { call_with_vnni(body) } else { call(body) } }
    }

    #[inline(always)]
    fn pin(self, value: __m256i) -> __m256i {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn pinned(mut value: __m256i) -> __m256i {
            // SAFETY: there are no instructions.
            unsafe { asm!("/* {} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
            value
        }
        // SAFETY: `self` comes from `detect`, which found these instructions.
        unsafe { pinned(value) }
    }

    intrinsics! {
        fn prefetch(address: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn splat(value: f32) -> __m256 { _mm256_set1_ps(value) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn sub(a: __m256, b: __m256) -> __m256 { _mm256_sub_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn swap(values: __m256, distance: usize) -> __m256 {
            match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(values),
                2 => _mm256_permute_ps::<0b01_00_11_10>(values),
                _ => _mm256_permute2f128_ps::<1>(values, values),
            }
        }

        fn widen_f16(bits: [u16; LANES]) -> __m256 { _mm256_cvtph_ps(cast(bits)) }
        fn widen_bf16(bits: [u16; LANES]) -> __m256 {
            cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(bits))))
        }
        fn round_to_f16(values: __m256) -> [u16; LANES] {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values))
        }
        fn to_floats(words: __m256i) -> __m256 { _mm256_cvtepi32_ps(words) }

        fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(words: __m256i, bits: usize) -> __m256i {
            _mm256_sllv_epi32(words, _mm256_set1_epi32(bits as i32))
        }
        fn shift_right(words: __m256i, bits: usize) -> __m256i {
            _mm256_srlv_epi32(words, _mm256_set1_epi32(bits as i32))
        }
        fn shift_right_signed(words: __m256i, bits: usize) -> __m256i {
            _mm256_srav_epi32(words, _mm256_set1_epi32(bits as i32))
        }
        fn add_words(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn max_words(a: __m256i, b: __m256i) -> __m256i { _mm256_max_epi32(a, b) }
        fn spread_byte(words: __m256i, index: usize) -> __m256i {
            let lane_starts = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0404_0404, 0x0808_0808, 0x0c0c_0c0c));
            let sources = _mm256_add_epi8(lane_starts, _mm256_set1_epi8(index as i8));
            _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(words, sources))
        }
        fn add_pairs(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi16(a, b) }
        fn pair_products(a: __m256i, b: __m256i) -> __m256i { _mm256_madd_epi16(a, b) }
        fn translate(table: [u8; 16], bytes: __m256i) -> __m256i {
            _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(cast(table)), bytes)
        }
        fn gather(table: &[i8], indices: __m256i) -> __m256i {
            let last = i32::try_from(table[4..].len() / 4).unwrap_or(i32::MAX);
            let indices = _mm256_and_si256(indices, _mm256_set1_epi32(last));
            _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices)
        }
        fn dot(sums: __m256i, weights: __m256i, inputs: __m256i) -> __m256i {
            if VNNI {
                _mm256_dpbusd_avx_epi32(sums, weights, inputs)
            } else {
                _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs))
            }
        }
    }
}

impl Simd for Avx2<false> {
    intrinsics! {
        fn round_to_bytes(values: [__m256; 4]) -> __m256i {
            let low = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
            let high = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2]), _mm256_cvtps_epi32(values[3]));
            // Packing works within each 128-bit half, which leaves the words out of order.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order)
        }
    }
}
