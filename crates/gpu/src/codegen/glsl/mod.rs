//! GLSL compute shaders, for Vulkan.
//!
//! A shader's source is its constants as macros, and then its file under `kernels/vulkan` with all includes
//! expanded. Two of those are generated: `args.h` and `row_program.h`.

mod arguments;
mod formats;
mod row_program;
mod views;

pub use arguments::WordSource;

use super::constants::{self, Declaration, Declarations};
use super::includes::{self, Files, files};
use crate::plan::launch::Kernel;
use crate::select::Shaders;
use crate::select::config::{AttentionKernel, KernelConfig, ProductConfig, ProductSegment, ProductShader};

pub const FILES: Files = files! { "vulkan", ".comp":
    "attention/attention.glsl" "attention/attention_decode.comp" "attention/attention_prefill.comp"
    "attention/top_blocks.comp"
    "common/common.glsl" "common/last_block.glsl" "common/matrix.glsl" "common/prefix_sum.glsl"
    "common/timestamp.comp"
    "gemm/gemm.comp" "gemm/gemv.comp" "gemm/integer_dots.glsl" "gemm/lora_up.comp" "gemm/matrix_step.glsl"
    "gemm/packed_step.glsl" "gemm/segment.glsl"
    "moe/moe_gather.comp" "moe/moe_sort.comp"
    "quant/formats.glsl" "quant/layout.glsl" "quant/lookup.comp" "quant/repack.comp" "quant/resident.glsl"
    "recurrent/convolution.comp" "recurrent/delta_net.comp"
    "rowwise/row_ops.glsl" "rowwise/rowwise.comp"
    "sampling/forward_tokens.comp" "sampling/job.glsl" "sampling/sample.comp" "sampling/sample_cut.comp"
    "sampling/sample_draw.comp" "sampling/score.comp"
};

/// One dispatch of a launch.
pub struct Shader {
    pub source: String,
    /// Its arguments, among the launch's words.
    pub words: Vec<WordSource>,
    /// If the push constants have no room for them, they are in memory, and only their address is pushed.
    pub is_pushed: bool,
    /// The blocks along the second axis, where they are not those of the launch.
    pub row_blocks: Option<usize>,
    /// About the multiply-adds of a block, if they are many.
    pub block_work: usize,
}

/// One for each segment of a product with weights, or else just one.
pub fn shaders(kernel: &Kernel, device: Shaders) -> Vec<Shader> {
    let KernelConfig::Product(config) = &kernel.config else {
        return vec![whole(kernel, device)];
    };
    let shader = |(index, segment): (usize, &ProductSegment)| {
        let multiplies = config.shader == ProductShader::Gemm;
        Shader {
            row_blocks: Some(segment.blocks),
            block_work: config.tokens * segment.block_rows * segment.columns,
            ..assemble(kernel, device, product(config, segment), segment.threads, index, multiplies)
        }
    };
    config.segments.iter().enumerate().map(shader).collect()
}

fn whole(kernel: &Kernel, device: Shaders) -> Shader {
    /// The context that a prefill's work is estimated for.
    const USUAL_KEYS: usize = 8192;
    let (mut constants, mut block_work) = (constants::of(&kernel.config), 0);
    match kernel.config {
        KernelConfig::Rowwise => constants = constants.value("SCRATCH_FLOATS", kernel.block.shared_bytes / 4),
        KernelConfig::Attention(config) if matches!(config.kernel, AttentionKernel::PrefillShader { .. }) => {
            block_work = 64 * USUAL_KEYS * (config.shape.key_dim + config.columns);
        }
        _ => {}
    }
    Shader { block_work, ..assemble(kernel, device, constants, kernel.block.threads, 0, block_work > 0) }
}

fn product(config: &ProductConfig, segment: &ProductSegment) -> Declarations {
    Declarations::default()
        .format(segment.format)
        .value(&format!("EPILOGUE_{:?}", segment.epilogue), true)
        .value("ROWS", segment.rows)
        .value("COLUMNS", segment.columns)
        .value("RANK", segment.lora_rank)
        .value("BLOCK_ROWS", segment.block_rows)
        .value("K_STEP", segment.k_step)
        .value("TOKENS", config.tokens)
        .value("HEADS", config.heads)
        .value("INPUT_HEADS", config.input_heads)
        .value("ROUTED", config.routed)
}

/// A shader that `multiplies` includes `common/matrix.glsl`.
fn assemble(
    kernel: &Kernel,
    device: Shaders,
    constants: Declarations,
    threads: usize,
    segment: usize,
    multiplies: bool,
) -> Shader {
    const ARGS: &str = "// args.h\n";
    let mut constants = constants
        .value("THREADS", threads)
        .value("SUBGROUP", device.subgroup)
        .value("COOPERATIVE", multiplies && device.matrix.is_some())
        .value("PACKED_HALVES", device.packed_halves)
        .value("INTEGER_DOTS", device.integer_dots)
        .value("ROUNDS_TO_EVEN", device.rounds_to_even)
        .value("UNROLLS", device.unrolls);
    if multiplies {
        let (team, [m, n, k]) = device.team();
        constants = constants.value("TEAM", team).value("TILE_M", m).value("TILE_N", n).value("TILE_K", k);
    }
    let mut text = String::from("#version 460\n");
    text.extend(constants.0.iter().map(define));

    let read = |name: &str| match name {
        "args.h" => ARGS.into(),
        "row_program.h" => row_program::define(kernel.row_program.as_ref().expect("it is row-wise")).into(),
        _ => FILES.read(name).into(),
    };
    includes::expand(FILES.path_of(kernel.name()), &read, &mut Vec::new(), &mut text);
    let (members, words) = arguments::used_in(&text, &kernel.parameters, segment);
    let is_pushed = 8 * words.len() <= device.push_constant_bytes;
    let source = text.replacen(ARGS, &arguments::declare(&members, is_pushed), 1);
    Shader { source, words, is_pushed, row_blocks: None, block_work: 0 }
}

/// The preprocessor has no booleans.
fn define(declaration: &Declaration) -> String {
    match declaration {
        Declaration::Value(name, value) => {
            format!("#define {name} {}\n", value.replace("true", "1").replace("false", "0"))
        }
        &Declaration::Format(format) => formats::describe(format).0.iter().map(define).collect(),
        Declaration::Alias(..) => unreachable!("only CUDA's kernels take types"),
    }
}
