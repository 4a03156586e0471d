//! Declares a config as the constants and types that its kernel's first lines list.
//!
//! A format, an epilogue or an access pattern has the same name in the kernels as in Rust, so `Debug` spells it.

use std::fmt::Display;

use dacapo_gguf::BlockType;
use dacapo_graph::Mask;

use crate::select::config::{
    AttentionConfig, AttentionKernel, DeltaNetConfig, DeltaNetKernel, GemmConfig, GemvConfig, KernelConfig,
    OutProdConfig, OutProdLoader, SegmentConfig,
};

pub fn of(config: &KernelConfig) -> Declarations {
    let out = Declarations::default();
    match *config {
        KernelConfig::Gemv(ref config) => gemv(out, config),
        KernelConfig::Gemm(ref config) => gemm(out, config),
        KernelConfig::LoraUp(ref config) => {
            out.value("TOKENS", config.tokens).alias("Segments", segment_list(&config.segments))
        }
        KernelConfig::LoraDown(config) => {
            out.value("K_TILES", config.k_tiles).value("ADAPTERS", config.adapters).value("RANK", config.rank)
        }
        KernelConfig::LoraGradient(config) => {
            out.value("WIDTH", config.width).value("RANK", config.rank).value("RANK_FIRST", config.rank_first)
        }
        KernelConfig::MoeSort { experts, top_k } | KernelConfig::ExpertPairs { experts, top_k } => {
            out.value("EXPERTS", experts).value("TOP_K", top_k)
        }
        KernelConfig::MoeGather { columns, top_k, input_heads } => {
            out.value("COLUMNS", columns).value("TOP_K", top_k).value("INPUT_HEADS", input_heads)
        }
        KernelConfig::Attention(config) => attention(out, config),
        KernelConfig::TopBlocks { heads, key_dim, block, chosen } => {
            out.value("HEADS", heads).value("KEY_DIM", key_dim).value("BLOCK", block).value("CHOSEN", chosen)
        }
        KernelConfig::Convolution { channels, taps, rows_per_thread } => {
            out.value("CHANNELS", channels).value("TAPS", taps).value("ROWS_PER_THREAD", rows_per_thread)
        }
        KernelConfig::ConvolutionBackward { channels, taps } => {
            out.value("CHANNELS", channels).value("TAPS", taps)
        }
        KernelConfig::DeltaNet(config) => delta_net(out, config),
        KernelConfig::Lookup { format, columns, ngram } => {
            out.format(format).value("COLUMNS", columns).value("NGRAM", ngram)
        }
        KernelConfig::Repack { format } | KernelConfig::Transpose { format } => out.format(format),
        KernelConfig::Sampling(config) => out
            .value("COLUMNS", config.columns)
            .value("SLICES", config.slices)
            .value("MAX_RANKED", config.max_ranked),
        KernelConfig::Loss(config) | KernelConfig::LossGradient(config) => {
            out.value("VOCABULARY", config.vocabulary).value("CAPPED", config.capped)
        }
        KernelConfig::OutProd(config) => out_prod(out, config),
        KernelConfig::Rowwise
        | KernelConfig::ForwardTokens
        | KernelConfig::Timestamp
        | KernelConfig::Persistent
        | KernelConfig::Batch
        | KernelConfig::GemvPair
        | KernelConfig::SuffixSum
        | KernelConfig::PackParameters
        | KernelConfig::GradientNorm
        | KernelConfig::AdamW => out,
        KernelConfig::Product(_) => unreachable!("each of its segments has constants of its own"),
    }
}

fn gemv(out: Declarations, config: &GemvConfig) -> Declarations {
    out.value("TOKENS", config.tokens)
        .value("HEADS", config.heads)
        .value("INPUT_HEADS", config.input_heads)
        .value("ROUTED", config.routed)
        .value("EXPERTS", config.experts)
        .value("HAS_PROLOGUE", config.prologue_floats.is_some())
        .value("SCRATCH_FLOATS", config.prologue_floats.unwrap_or(0))
        .value("STREAMS_INPUT", config.streams_input)
        .value("PIPELINE_BYTES", config.pipeline_bytes)
        .value("REDUCE_TILES", config.reduce_tiles)
        .value("REDUCE_BUFFERS", config.reduce_buffers)
        .alias("Segments", segment_list(&config.segments))
        .value("K_TILES", config.k_tiles)
}

fn gemm(out: Declarations, config: &GemmConfig) -> Declarations {
    out.value("TOKENS", config.tokens)
        .value("INPUT_TILE_RATIO", config.input_tile_ratio)
        .value("HEADS", config.heads)
        .value("ROUTED", config.routed)
        .value("MUTABLE_WEIGHTS", config.mutable_weights)
        .value("SCALED", config.scaled)
        .value("F16_SUMS", config.f16_sums)
        .value("SPLIT_GRANULE", config.split_granule)
        .value("ALIGNED_SPLITS", config.aligned_splits)
        .value("WEIGHT_STAGES", config.weight_pipeline.stages)
        .value("WEIGHT_STAGE_BYTES", config.weight_pipeline.stage_bytes)
        .value("INPUT_STAGES", config.input_pipeline.stages)
        .value("INPUT_STAGE_BYTES", config.input_pipeline.stage_bytes)
        .alias("Segments", segment_list(&config.segments))
        .value("K_TILES", config.k_tiles)
}

fn segment_list(segments: &[SegmentConfig]) -> String {
    let segment = |(index, segment): (usize, &SegmentConfig)| {
        let SegmentConfig { format, epilogue, rows, k_step, work_tiles, lora_rank } = segment;
        format!("Segment<{index}, {format:?}, {epilogue:?}, {rows}, {k_step}, {work_tiles}, {lora_rank}>")
    };
    format!("SegmentList<{}>", segments.iter().enumerate().map(segment).collect::<Vec<_>>().join(", "))
}

fn attention(out: Declarations, AttentionConfig { shape, columns, kernel }: AttentionConfig) -> Declarations {
    let out = out.value("COLUMNS", columns);
    let out = match kernel {
        AttentionKernel::Decode { heads, pages_ahead, has_prologue } => {
            out.value("HEADS", heads).value("PAGES_AHEAD", pages_ahead).value("HAS_PROLOGUE", has_prologue)
        }
        AttentionKernel::DecodeMla { heads, splits } => out.value("HEADS", heads).value("SPLITS", splits),
        AttentionKernel::Merge { splits } => out.value("SPLITS", splits),
        AttentionKernel::PrefillWgmma { keys, key_stages, value_stages } => {
            out.value("KEYS", keys).value("KEY_STAGES", key_stages).value("VALUE_STAGES", value_stages)
        }
        AttentionKernel::PrefillMma { keys, query_registers, f16_sums } => {
            out.value("KEYS", keys).value("QUERY_REGISTERS", query_registers).value("F16_SUMS", f16_sums)
        }
        AttentionKernel::PrefillWmma { keys } => out.value("KEYS", keys),
        AttentionKernel::PrefillShader { key_step, keeps_queries } => {
            out.value("KEY_STEP", key_step).value("KEEPS_QUERIES", keeps_queries)
        }
        AttentionKernel::BackwardDq { streamed_rows } | AttentionKernel::BackwardDkv { streamed_rows } => {
            out.value("STREAMED", streamed_rows)
        }
    };
    let bits = |stored: BlockType| 8 * stored.block_bytes() / stored.block_len();
    out.value("KV_HEADS", shape.kv_heads)
        .value("GROUP", shape.group)
        .value("KEY_DIM", shape.key_dim)
        .value("VALUE_DIM", shape.value_dim)
        .value("LATENT", shape.latent)
        .value("KEY_BITS", bits(shape.key_type))
        .value("VALUE_BITS", bits(shape.value_type))
        .value("BF16_KEYS", shape.key_type == BlockType::BF16)
        .value("BF16_VALUES", shape.value_type == BlockType::BF16)
        .value("CAPPED", shape.capped)
        .value("SINKS", shape.sinks)
        .value("BIAS_EXTENT", shape.bias_extent)
        .value("SPARSE_WIDTH", shape.sparse_width)
        .value("BLOCK_MASK", shape.mask == Mask::Block)
        .value("BY_SPAN", shape.mask == Mask::BySpan)
        .value("RADIUS", if let Mask::Bidirectional { radius } = shape.mask { radius } else { 0 })
}

fn delta_net(out: Declarations, config: DeltaNetConfig) -> Declarations {
    let shape = |out: Declarations| {
        out.value("DELTA_RULE", config.scan.delta_rule)
            .value("KEY_RUN", config.scan.run)
            .value("KEY_HEADS", config.key_heads)
            .value("KEY_DIM", config.key_dim)
            .value("VALUE_DIM", config.value_dim)
    };
    match config.kernel {
        DeltaNetKernel::Recurrent { stage_tokens } => shape(out.value("STAGE_TOKENS", stage_tokens)),
        DeltaNetKernel::Backward { stage_tokens, by_keys } => {
            shape(out).value("STAGE_TOKENS", stage_tokens).value("BY_KEYS", by_keys)
        }
        DeltaNetKernel::Prepare | DeltaNetKernel::BackwardMerge => shape(out),
        DeltaNetKernel::Scan { stages } => shape(out).value("STAGES", stages),
    }
}

fn out_prod(out: Declarations, config: OutProdConfig) -> Declarations {
    let (tile, k) = (config.tile, config.tile.k);
    let loader = |loader, width: usize| match loader {
        OutProdLoader::Strided { is_f32, access } => {
            format!("Strided<{k}, {width}, {}, {access:?}>", if is_f32 { "float" } else { "u16" })
        }
        OutProdLoader::Operand { padded_width, top_k, heads } => {
            format!("OperandRows<{k}, {width}, {padded_width}, {top_k}, {heads}>")
        }
        OutProdLoader::Resident { format } => format!("ResidentRows<{k}, {width}, {format:?}>"),
    };
    out.value("TILE_M", tile.m)
        .value("TILE_N", tile.n)
        .value("TILE_K", k)
        .value("DEPTH", tile.depth)
        .value("BUFFERS", tile.buffers)
        .value("WARPS_M", tile.warps_m)
        .value("WARPS_N", tile.warps_n)
        .value("N_FIRST", config.n_first)
        .value("PAIRS", config.pairs)
        .value("ACCUMULATE", config.accumulate)
        .value("GROUPED", matches!(config.a, OutProdLoader::Operand { top_k: 1.., .. }))
        .alias("A", loader(config.a, tile.m))
        .alias("B", loader(config.b, tile.n))
}

pub enum Declaration {
    Value(String, String),
    Alias(&'static str, String),
    Format(BlockType),
}

#[derive(Default)]
pub struct Declarations(pub Vec<Declaration>);

impl Declarations {
    fn with(mut self, declaration: Declaration) -> Self {
        self.0.push(declaration);
        self
    }

    pub fn value(self, name: &str, value: impl Display) -> Self {
        self.with(Declaration::Value(name.into(), value.to_string()))
    }

    fn alias(self, name: &'static str, type_name: impl Display) -> Self {
        self.with(Declaration::Alias(name, type_name.to_string()))
    }

    pub fn format(self, format: BlockType) -> Self {
        self.with(Declaration::Format(format))
    }
}
