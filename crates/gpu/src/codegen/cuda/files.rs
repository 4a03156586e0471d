//! The kernels' files.

use crate::codegen::includes::{Files, files};

pub const FILES: Files = files! { "cuda", ".cu":
    "arch/amdgcn.cuh" "arch/ptx.cuh" "arch/rdna.cuh"
    "attention/attention.cuh" "attention/attention_decode.cu" "attention/attention_decode_mla.cu"
    "attention/attention_merge.cu" "attention/split_kv.cuh" "attention/attention_prefill_mma.cu"
    "attention/attention_prefill_wgmma.cu" "attention/attention_prefill_wmma.cu" "attention/prefill.cuh"
    "attention/prefill_scheduler.cuh" "attention/top_blocks.cu"
    "common/accumulator.cuh" "common/batch.cu" "common/common.cuh" "common/pdl.cuh" "common/persistent.cu"
    "common/pipeline.cuh" "common/timestamp.cu" "common/vectors.cuh"
    "emulation/emulated_rdna.h" "emulation/emulation.h" "emulation/fibers.h"
    "gemm/epilogue.cuh" "gemm/f16_matrix.cuh" "gemm/gemm.cu" "gemm/gemm_multistage.cu" "gemm/scheduler.cuh"
    "gemm/gemv.cu" "gemm/gemv_input.cuh" "gemm/gemv_pair.cu" "gemm/gemv_shared.cuh" "gemm/gemv_weights.cuh"
    "gemm/lora.cuh" "gemm/lora_up.cu" "gemm/sums.cuh"
    "moe/moe_gather.cu" "moe/moe_sort.cu"
    "quant/blocks32.cuh" "quant/codebook.cuh" "quant/floats.cuh" "quant/formats.cuh" "quant/k_quants.cuh"
    "quant/layout.cuh" "quant/lookup.cu" "quant/low_bit.cuh" "quant/nonlinear.cuh" "quant/repack.cu"
    "quant/small_k_quants.cuh"
    "recurrent/convolution.cu" "recurrent/delta_chunks.cuh" "recurrent/delta_net.cu"
    "recurrent/delta_prepare.cu" "recurrent/delta_scan.cu"
    "rowwise/row_ops.cuh" "rowwise/rowwise.cu"
    "sampling/forward_tokens.cu" "sampling/job.cuh" "sampling/sample.cu" "sampling/sample_cut.cu"
    "sampling/sample_draw.cu" "sampling/score.cu"
    "train/adamw.cu" "train/attention_backward.cuh" "train/attention_backward_dkv.cu"
    "train/attention_backward_dq.cu" "train/convolution_backward.cu" "train/delta_backward.cu"
    "train/delta_backward_merge.cu" "train/expert_pairs.cu" "train/gradient_norm.cu"
    "train/lora_down.cu" "train/lora_gradient.cu" "train/loss.cu" "train/loss_gradient.cu"
    "train/optimizer.cuh" "train/out_prod.cu" "train/out_prod_inputs.cuh" "train/pack_parameters.cu"
    "train/suffix_sum.cu" "train/transpose.cu"
};
