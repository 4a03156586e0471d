//! Every kernel, with all that is compiled into it. Layers with equal configs share one compiled kernel, so
//! a config holds no address and no live count.

use dacapo_gguf::BlockType;
use dacapo_graph::{Mask, Scan};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum KernelConfig {
    Gemv(GemvConfig),
    /// Two independent GEMVs side by side.
    GemvPair,
    Gemm(GemmConfig),
    LoraUp(LoraUpConfig),
    /// The shaders that stand for those four.
    Product(ProductConfig),
    MoeSort {
        experts: usize,
        top_k: usize,
    },
    MoeGather {
        columns: usize,
        top_k: usize,
        input_heads: usize,
    },
    Attention(AttentionConfig),
    TopBlocks {
        heads: usize,
        key_dim: usize,
        block: usize,
        chosen: usize,
    },
    Convolution {
        channels: usize,
        taps: usize,
        rows_per_thread: usize,
    },
    DeltaNet(DeltaNetConfig),
    /// A row program by itself.
    Rowwise,
    Lookup {
        format: BlockType,
        columns: usize,
        /// The most tokens that a head hashes, or zero in a lookup by token.
        ngram: usize,
    },
    Repack {
        format: BlockType,
    },
    Sampling(SamplingConfig),
    ForwardTokens,
    Timestamp,
    /// Several kernels with grid barriers between them.
    Persistent,
    /// One kernel on several sets of arguments.
    Batch,
    LoraDown(LoraDownConfig),
    LoraGradient(LoraGradientConfig),
    Loss(LossConfig),
    LossGradient(LossConfig),
    OutProd(OutProdConfig),
    ExpertPairs {
        experts: usize,
        top_k: usize,
    },
    ConvolutionBackward {
        channels: usize,
        taps: usize,
    },
    SuffixSum,
    Transpose {
        format: BlockType,
    },
    PackParameters,
    GradientNorm,
    AdamW,
}

impl KernelConfig {
    /// The name of the kernel's file and entry point.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Gemv(_) => "gemv",
            Self::GemvPair => "gemv_pair",
            Self::Gemm(config) => match config.kernel {
                GemmKernel::WarpSpecialized => "gemm",
                GemmKernel::Multistage => "gemm_multistage",
            },
            Self::LoraUp(_) => "lora_up",
            Self::Product(config) => match config.shader {
                ProductShader::Gemv => "gemv",
                ProductShader::Gemm => "gemm",
                ProductShader::LoraUp => "lora_up",
            },
            Self::MoeSort { .. } => "moe_sort",
            Self::MoeGather { .. } => "moe_gather",
            Self::Attention(config) => match config.kernel {
                AttentionKernel::Decode { .. } => "attention_decode",
                AttentionKernel::DecodeMla { .. } => "attention_decode_mla",
                AttentionKernel::Merge { .. } => "attention_merge",
                AttentionKernel::PrefillWgmma { .. } => "attention_prefill_wgmma",
                AttentionKernel::PrefillMma { .. } => "attention_prefill_mma",
                AttentionKernel::PrefillWmma { .. } => "attention_prefill_wmma",
                AttentionKernel::PrefillShader { .. } => "attention_prefill",
                AttentionKernel::BackwardDq { .. } => "attention_backward_dq",
                AttentionKernel::BackwardDkv { .. } => "attention_backward_dkv",
            },
            Self::TopBlocks { .. } => "top_blocks",
            Self::Convolution { .. } => "convolution",
            Self::DeltaNet(config) => match config.kernel {
                DeltaNetKernel::Recurrent { .. } => "delta_net",
                DeltaNetKernel::Prepare => "delta_prepare",
                DeltaNetKernel::Scan { .. } => "delta_scan",
                DeltaNetKernel::Backward { .. } => "delta_backward",
                DeltaNetKernel::BackwardMerge => "delta_backward_merge",
            },
            Self::Rowwise => "rowwise",
            Self::Lookup { .. } => "lookup",
            Self::Repack { .. } => "repack",
            Self::Sampling(config) => match config.kernel {
                SamplingKernel::Sample => "sample",
                SamplingKernel::Cut => "sample_cut",
                SamplingKernel::Draw => "sample_draw",
                SamplingKernel::Score => "score",
            },
            Self::ForwardTokens => "forward_tokens",
            Self::Timestamp => "timestamp",
            Self::Persistent => "persistent",
            Self::Batch => "batch",
            Self::LoraDown(_) => "lora_down",
            Self::LoraGradient(_) => "lora_gradient",
            Self::Loss(_) => "loss",
            Self::LossGradient(_) => "loss_gradient",
            Self::OutProd(_) => "out_prod",
            Self::ExpertPairs { .. } => "expert_pairs",
            Self::ConvolutionBackward { .. } => "convolution_backward",
            Self::SuffixSum => "suffix_sum",
            Self::Transpose { .. } => "transpose",
            Self::PackParameters => "pack_parameters",
            Self::GradientNorm => "gradient_norm",
            Self::AdamW => "adamw",
        }
    }

    /// The block types of the weight matrices that it reads or writes.
    pub fn formats(&self) -> Vec<BlockType> {
        match self {
            Self::Gemv(GemvConfig { segments, .. }) | Self::Gemm(GemmConfig { segments, .. }) => {
                segments.iter().map(|segment| segment.format).collect()
            }
            &(Self::Lookup { format, .. } | Self::Repack { format } | Self::Transpose { format })
            | &Self::OutProd(OutProdConfig { a: OutProdLoader::Resident { format }, .. }) => vec![format],
            _ => Vec::new(),
        }
    }
}

/// What a GEMM does to a segment's accumulators before it stores them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Epilogue {
    Plain,
    /// Soft-capping.
    Capped,
    /// SwiGLU over interleaved gate and up rows.
    SiluGated,
    /// GeGLU, likewise.
    GeluGated,
    /// SwiGLU with biases, clamps and factors, which are the segment's arguments.
    ClampedGated,
    /// `cap(gate) * sigmoid(gate) * cap(up)`, with soft caps that are the segment's arguments.
    CappedGated,
    /// `max(x, 0)^2`, for an MLP without a gate.
    SquaredRelu,
    /// `gelu(x + bias)`, likewise.
    Gelu,
    GeluErf,
}

/// One of the matrices that a GEMV or GEMM multiplies its input by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentConfig {
    pub format: BlockType,
    pub epilogue: Epilogue,
    pub rows: usize,
    /// The K tiles in one iteration of the main loop.
    pub k_step: usize,
    /// The work tiles that its rows are partitioned into.
    pub work_tiles: usize,
    /// Of the LoRA adapter that it adds or is a factor of, or zero.
    pub lora_rank: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GemvConfig {
    pub segments: Vec<SegmentConfig>,
    pub k_tiles: usize,
    /// The tokens that a block multiplies at once.
    pub tokens: usize,
    pub heads: usize,
    pub input_heads: usize,
    /// Each head multiplies by the expert that an MoE router chose for it.
    pub routed: bool,
    pub experts: usize,
    /// The scratch of the prologue, if the kernel computes its own input.
    pub prologue_floats: Option<usize>,
    /// The input passes through shared memory in pieces, as it is too large to stay there.
    pub streams_input: bool,
    pub pipeline_bytes: usize,
    /// The row tiles whose partial sums the warps reduce together.
    pub reduce_tiles: usize,
    /// With two, one fills while the other is reduced.
    pub reduce_buffers: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    pub kernel: GemmKernel,
    pub segments: Vec<SegmentConfig>,
    pub k_tiles: usize,
    /// The tokens in a tile.
    pub tokens: usize,
    /// How many such tiles one tile of the input's layout holds.
    pub input_tile_ratio: usize,
    pub heads: usize,
    /// A grouped GEMM: the input is sorted by expert, and each tile has one expert's tokens.
    pub routed: bool,
    /// The previous kernel may have written the weights, so they cannot be prefetched.
    pub mutable_weights: bool,
    /// The input has a scale for each row.
    pub scaled: bool,
    /// The tensor cores add in f16, as `gemm/sums.cuh` describes.
    pub f16_sums: bool,
    /// Stream-K splits fall on multiples of this many K tiles.
    pub split_granule: usize,
    /// Stream-K splits only the last wave's tiles, and all at the same places.
    pub aligned_splits: bool,
    pub weight_pipeline: Pipeline,
    pub input_pipeline: Pipeline,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LoraUpConfig {
    pub segments: Vec<SegmentConfig>,
    /// The tokens in a tile.
    pub tokens: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ProductConfig {
    pub shader: ProductShader,
    pub segments: Vec<ProductSegment>,
    /// Of a block.
    pub tokens: usize,
    pub heads: usize,
    pub input_heads: usize,
    pub routed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProductShader {
    Gemv,
    Gemm,
    LoraUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductSegment {
    pub format: BlockType,
    pub epilogue: Epilogue,
    pub rows: usize,
    /// In whole K tiles.
    pub columns: usize,
    pub lora_rank: usize,
    pub threads: usize,
    pub block_rows: usize,
    pub blocks: usize,
    /// The columns in one iteration of the main loop.
    pub k_step: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoraDownConfig {
    pub k_tiles: usize,
    pub adapters: usize,
    pub rank: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoraGradientConfig {
    pub width: usize,
    pub rank: usize,
    /// The ranks are the factor's columns.
    pub rank_first: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GemmKernel {
    /// Producer warps fill the pipelines, and each consumer warp has one row tile.
    WarpSpecialized,
    /// All warps fill the input's pipeline, and each has two row tiles. It is for large tiles on `mma.sync`.
    Multistage,
}

impl GemmKernel {
    pub fn warp_row_tiles(self) -> usize {
        match self {
            Self::WarpSpecialized => 1,
            Self::Multistage => 2,
        }
    }
}

/// Stages of shared memory that are filled ahead of their use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pipeline {
    pub stages: usize,
    pub stage_bytes: usize,
}

impl Pipeline {
    pub fn bytes(self) -> usize {
        self.stages * self.stage_bytes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionConfig {
    pub shape: AttentionShape,
    /// The columns of the result that one block computes.
    pub columns: usize,
    pub kernel: AttentionKernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionShape {
    pub kv_heads: usize,
    /// The query heads that share a KV head, as in GQA.
    pub group: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// MLA: the values are the first columns of the keys.
    pub latent: bool,
    pub key_type: BlockType,
    pub value_type: BlockType,
    /// The scores are soft-capped.
    pub capped: bool,
    pub sinks: bool,
    /// The distances that have a bias, or zero.
    pub bias_extent: usize,
    /// The length of a list of positions, or zero unless the attention is sparse.
    pub sparse_width: usize,
    pub mask: Mask,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionKernel {
    /// `heads` of a group share one pass over the KV cache.
    Decode {
        heads: usize,
        pages_ahead: usize,
        has_prologue: bool,
    },
    /// The same for MLA. It leaves up to `splits` partial results for each query.
    DecodeMla {
        heads: usize,
        splits: usize,
    },
    /// Combines those.
    Merge {
        splits: usize,
    },
    /// In all three, `keys` is the size of a KV tile.
    PrefillWgmma {
        keys: usize,
        key_stages: usize,
        value_stages: usize,
    },
    PrefillMma {
        keys: usize,
        query_registers: bool,
        f16_sums: bool,
    },
    PrefillWmma {
        keys: usize,
    },
    /// Vulkan's. It stages `key_step` columns of the keys at a time, and of the queries too unless it keeps them.
    PrefillShader {
        key_step: usize,
        keeps_queries: bool,
    },
    /// In both, the other side passes in tiles of `streamed_rows`.
    BackwardDq {
        streamed_rows: usize,
    },
    BackwardDkv {
        streamed_rows: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeltaNetConfig {
    pub scan: Scan,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub kernel: DeltaNetKernel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DeltaNetKernel {
    /// Token after token. A stage of shared memory holds the inputs of `stage_tokens`.
    Recurrent { stage_tokens: usize },
    /// The part of the chunked form that needs no state.
    Prepare,
    /// The part that carries the state from chunk to chunk.
    Scan { stages: usize },
    /// The backward pass's scans, over the state's columns or over its rows.
    Backward { stage_tokens: usize, by_keys: bool },
    /// Combines their results.
    BackwardMerge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SamplingConfig {
    pub kernel: SamplingKernel,
    /// Of the logits.
    pub columns: usize,
    pub slices: usize,
    pub max_ranked: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SamplingKernel {
    Sample,
    Cut,
    Draw,
    Score,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LossConfig {
    pub vocabulary: usize,
    pub capped: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OutProdConfig {
    pub tile: OutProdTile,
    /// The inputs were swapped, so the result is stored transposed.
    pub n_first: bool,
    /// Neighbouring results can be stored as one `float2`.
    pub pairs: bool,
    pub accumulate: bool,
    pub a: OutProdLoader,
    pub b: OutProdLoader,
}

/// A block's tile, and how its warps divide it. Warps beyond `warps_m * warps_n` split K.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OutProdTile {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The K tiles that are prefetched into registers.
    pub depth: usize,
    /// In shared memory: one or two.
    pub buffers: usize,
    pub warps: usize,
    pub warps_m: usize,
    pub warps_n: usize,
}

/// How an input of `out_prod` is read. `train/out_prod_inputs.cuh` has a type for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum OutProdLoader {
    /// F32, or else F16.
    Strided {
        is_f32: bool,
        access: Access,
    },
    Operand {
        padded_width: usize,
        /// In a grouped OUT_PROD, the experts of a row, and otherwise zero.
        top_k: usize,
        heads: usize,
    },
    Resident {
        format: BlockType,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// 16 bytes at a time.
    Vectors,
    /// Likewise, and past L1, as no other block reads them.
    VectorsOnce,
    Scalars,
    /// Neighbouring lanes go along K, which is the contiguous axis.
    ScalarsAlongK,
}
