//! Sizes `rowwise/rowwise.cu`, and limits the row programs that run as another kernel's prologue.

use super::config::KernelConfig;
use super::selected::Selected;
use super::target::Target;

/// The most values that each block of a kernel may read for its prologue.
pub const MAX_PROLOGUE_READS: usize = 16 << 10;

/// One block for each of `tokens`. `width` is that of the program's widest row.
pub fn select(width: usize, tokens: usize, target: &Target) -> Selected {
    // Eight values a thread are good both for one token's latency and for a full bucket's occupancy.
    let max_threads = if width > 1 << 14 { 1024 } else { 512 };
    let threads = width
        .div_ceil(8)
        .next_power_of_two()
        .clamp(target.min_threads(), max_threads.min(target.max_threads()));
    Selected::new(KernelConfig::Rowwise, threads).grid([tokens, 1, 1])
}
