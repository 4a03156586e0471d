//! Sizes the causal convolution, and chooses between the gated delta rule's recurrent and chunked forms.

use dacapo_graph::{Scan, Shape};

use super::config::{DeltaNetConfig, DeltaNetKernel, KernelConfig};
use super::selected::Selected;
use super::target::Target;

const THREADS: usize = 256;
/// Tokens in a chunk of `recurrent/delta_chunks.cuh`, and the size of a chunk's matrices there.
const CHUNK_TOKENS: usize = 64;
const CHUNK_MATRICES_BYTES: usize = 20 * 512 + 8 * CHUNK_TOKENS;
/// Up to this many tokens, the recurrent form ends before a chunk could be prepared.
const MAX_RECURRENT_TOKENS: usize = 16;

/// `decode` says that every span has one token.
pub fn convolution(channels: usize, taps: usize, tokens: usize, decode: bool) -> Selected {
    let rows_per_thread = if decode || tokens <= 128 { 1 } else { 8 };
    Selected::new(KernelConfig::Convolution { channels, taps, rows_per_thread }, THREADS).grid([
        channels.div_ceil(THREADS),
        tokens.div_ceil(rows_per_thread),
        1,
    ])
}

pub fn convolution_backward(channels: usize, taps: usize, tokens: usize) -> Selected {
    Selected::new(KernelConfig::ConvolutionBackward { channels, taps }, THREADS).grid([
        channels.div_ceil(THREADS),
        tokens,
        1,
    ])
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetDesc {
    pub scan: Scan,
    pub keys: Shape,
    pub values: Shape,
    /// The bucket's capacity, in tokens and in sequences.
    pub tokens: usize,
    pub spans: usize,
    /// Every span has one token.
    pub decode: bool,
    /// A token's result must not depend on where chunks begin.
    pub deterministic: bool,
}

pub enum DeltaNet {
    Recurrent(Box<Selected>),
    Chunked(Box<ChunkedDeltaNet>),
}

pub struct ChunkedDeltaNet {
    pub prepare: Selected,
    pub scan: Selected,
    /// The two buffers that the first kernel leaves for the second.
    pub qk_tiles_bytes: usize,
    pub chunk_matrices_bytes: usize,
}

pub fn delta_net(desc: &DeltaNetDesc, target: &Target) -> DeltaNet {
    let stages = (target.size.shared_bytes - 64) / (desc.qk_tiles_bytes() + CHUNK_MATRICES_BYTES);
    let is_prefill = !desc.decode && desc.tokens > MAX_RECURRENT_TOKENS;
    if is_prefill && stages > 0 && !desc.deterministic && target.shaders().is_none() {
        DeltaNet::Chunked(Box::new(chunked(desc, stages.min(3), target)))
    } else {
        DeltaNet::Recurrent(Box::new(recurrent(desc, target)))
    }
}

fn recurrent(desc: &DeltaNetDesc, target: &Target) -> Selected {
    const COLUMNS: usize = THREADS / 8;
    let shared_bytes = |tokens: usize| 2 * tokens * 4 * (2 * desc.keys.dim + COLUMNS + 4);
    let stage_tokens =
        [16, 8].into_iter().find(|&tokens| shared_bytes(tokens) <= target.size.shared_bytes).unwrap_or(4);
    desc.on(DeltaNetKernel::Recurrent { stage_tokens }, THREADS)
        .grid([desc.values.dim / COLUMNS, desc.values.heads, desc.spans])
        .shared_bytes(shared_bytes(stage_tokens))
        .with_pdl_overlap(target)
}

fn chunked(desc: &DeltaNetDesc, stages: usize, target: &Target) -> ChunkedDeltaNet {
    let DeltaNetDesc { keys, values, .. } = *desc;
    // Each span may end in a chunk that it does not fill.
    let chunks = desc.tokens.div_ceil(CHUNK_TOKENS) + desc.spans - 1;
    let triangular_system_bytes = 4 * CHUNK_TOKENS * (CHUNK_TOKENS + 4);
    let prepare = desc
        .on(DeltaNetKernel::Prepare, 2 * CHUNK_TOKENS)
        .grid([values.heads, chunks, 1])
        .shared_bytes((2 * 2 * CHUNK_TOKENS * keys.dim).max(triangular_system_bytes) + 8 * CHUNK_TOKENS);

    // A warp has 16 columns. Smaller blocks run faster, as long as they need no more waves.
    let waves = |warps: &usize| (values.width() / (16 * warps)).div_ceil(target.size.multiprocessors);
    let warps = [2, 4]
        .into_iter()
        .filter(|warps| values.dim.is_multiple_of(16 * warps))
        .min_by_key(waves)
        .unwrap_or(2);
    let scan = desc
        .on(DeltaNetKernel::Scan { stages }, 32 * warps)
        .producer_warps(1)
        .grid([values.dim / (16 * warps), values.heads, desc.spans])
        .shared_bytes(stages * (desc.qk_tiles_bytes() + CHUNK_MATRICES_BYTES + 16));
    ChunkedDeltaNet {
        prepare,
        scan,
        qk_tiles_bytes: chunks * keys.heads * desc.qk_tiles_bytes(),
        chunk_matrices_bytes: chunks * values.heads * CHUNK_MATRICES_BYTES,
    }
}

/// The scans by values and by keys, their merge, and the sum that gives the log decays' gradients.
pub fn delta_net_backward(desc: &DeltaNetDesc, target: &Target) -> [Selected; 4] {
    const LINES: usize = THREADS / 8;
    let DeltaNetDesc { keys, values, .. } = *desc;
    let scan = |by_keys, lines: usize, dim: usize| {
        let shared_bytes = |tokens: usize| 2 * tokens * 4 * (3 * dim + 2 * LINES + 4);
        // Two blocks share an SM, as each waits for its own shuffles most of the time.
        let fits = |&tokens: &usize| 2 * shared_bytes(tokens) < target.size.shared_bytes;
        let stage_tokens = [16, 8].into_iter().find(fits).unwrap_or(4);
        desc.on(DeltaNetKernel::Backward { stage_tokens, by_keys }, THREADS)
            .grid([lines / LINES, values.heads, 2 * desc.spans])
            .shared_bytes(shared_bytes(stage_tokens))
    };
    [
        scan(false, values.dim, keys.dim),
        scan(true, keys.dim, values.dim),
        desc.on(DeltaNetKernel::BackwardMerge, THREADS).grid([desc.tokens, 1, 1]),
        Selected::new(KernelConfig::SuffixSum, 32).grid([values.heads, desc.spans, 1]),
    ]
}

impl DeltaNetDesc {
    /// One chunk's queries, keys and the keys' rounding errors, for one head in f16.
    fn qk_tiles_bytes(&self) -> usize {
        3 * 2 * CHUNK_TOKENS * self.keys.dim
    }

    fn on(&self, kernel: DeltaNetKernel, threads: usize) -> Selected {
        let (key_heads, key_dim, value_dim) = (self.keys.heads, self.keys.dim, self.values.dim);
        Selected::new(
            KernelConfig::DeltaNet(DeltaNetConfig { scan: self.scan, key_heads, key_dim, value_dim, kernel }),
            threads,
        )
    }
}
