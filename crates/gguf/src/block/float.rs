//! Plain floats, as blocks of one weight.

use half::bf16;

use super::{Block, read_f16, write_f16};

pub struct F32;

impl Block for F32 {
    const LEN: usize = 1;
    const BYTES: usize = 4;

    #[inline]
    fn decode(block: &[u8], out: &mut [f32]) {
        out[0] = f32::from_le_bytes([block[0], block[1], block[2], block[3]]);
    }

    #[inline]
    fn encode(values: &[f32], block: &mut [u8]) {
        block.copy_from_slice(&values[0].to_le_bytes());
    }
}

pub struct F16;

impl Block for F16 {
    const LEN: usize = 1;
    const BYTES: usize = 2;

    #[inline]
    fn decode(block: &[u8], out: &mut [f32]) {
        out[0] = read_f16(block);
    }

    #[inline]
    fn encode(values: &[f32], block: &mut [u8]) {
        write_f16(values[0], block);
    }
}

pub struct BF16;

impl Block for BF16 {
    const LEN: usize = 1;
    const BYTES: usize = 2;

    #[inline]
    fn decode(block: &[u8], out: &mut [f32]) {
        out[0] = f32::from_le_bytes([0, 0, block[0], block[1]]);
    }

    #[inline]
    fn encode(values: &[f32], block: &mut [u8]) {
        block.copy_from_slice(&bf16::from_f32(values[0]).to_le_bytes());
    }
}
