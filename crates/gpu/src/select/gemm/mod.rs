//! Chooses between the GEMV, the tiled GEMM and an MoE layer's grouped GEMM.

mod desc;
pub mod gemv;
pub mod moe;
pub(super) mod shaders;
pub mod tiled;

pub use desc::{GemmDesc, SegmentDesc};

use super::target::Target;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GemmKind {
    Gemv { tokens: usize },
    Gemm(tiled::Tiling),
    GroupedGemm(tiled::Tiling),
}

pub fn kind(desc: &GemmDesc, target: &Target) -> GemmKind {
    if desc.routed {
        return moe::grouped_tile(desc, target).map_or(GemmKind::Gemv { tokens: 1 }, |tokens| {
            GemmKind::GroupedGemm(tiled::grouped_tiling(desc, tokens, target))
        });
    }
    let tokens = desc.tokens.next_power_of_two();
    if !desc.deterministic && !desc.training && gemv::fits(desc, tokens, target) {
        GemmKind::Gemv { tokens }
    } else {
        GemmKind::Gemm(tiled::tiling(desc, target.tuning.max_gemm_tokens, target))
    }
}

#[cfg(test)]
mod tests {
    use dacapo_gguf::BlockType;

    use super::*;
    use crate::select::config::{Epilogue, GemmKernel, KernelConfig};
    use crate::select::tiles::MatrixShape;

    /// 4096 x 4096 in Q4_K, for each of `experts`.
    fn square(tokens: usize, experts: usize) -> GemmDesc {
        let matrix = MatrixShape { block_type: BlockType::Q4K, groups: experts, rows: 4096, k_tiles: 64 };
        GemmDesc {
            segments: vec![SegmentDesc { matrix, epilogue: Epilogue::Plain, lora_rank: 0 }],
            tokens,
            k_tiles: matrix.k_tiles,
            heads: experts.min(8),
            input_heads: 1,
            routed: experts > 1,
            deterministic: false,
            training: false,
        }
    }

    #[test]
    fn decode_takes_the_gemv_and_prefill_the_gemm() {
        for target in Target::names().into_iter().map(|name| Target::named(name).unwrap()) {
            assert_eq!(kind(&square(1, 1), &target), GemmKind::Gemv { tokens: 1 });
            assert_eq!(kind(&square(1, 128), &target), GemmKind::Gemv { tokens: 1 });
            assert!(matches!(kind(&square(512, 1), &target), GemmKind::Gemm(_)));
            assert!(matches!(
                kind(&square(512, 128), &target),
                GemmKind::GroupedGemm(tiled::Tiling { tokens: 64, .. })
            ));
        }
    }

    #[test]
    fn only_mma_sync_takes_the_multistage_kernel_and_only_for_many_tokens() {
        let takes = |name, desc| match kind(&desc, &Target::named(name).unwrap()) {
            GemmKind::Gemm(tiling) | GemmKind::GroupedGemm(tiling) => tiling.kernel == GemmKernel::Multistage,
            GemmKind::Gemv { .. } => false,
        };
        assert!(takes("sm_89", square(1024, 1)) && takes("sm_80", square(1024, 128)));
        assert!(
            !takes("sm_89", square(32, 1)) && !takes("sm_89", GemmDesc { training: true, ..square(1024, 1) })
        );
        assert!(!takes("sm_90a", square(1024, 1)) && !takes("gfx1151", square(1024, 1)));
    }

    #[test]
    fn only_a_geforce_sums_in_f16_and_never_for_deterministic_results() {
        let sums_in_f16 = |name, desc: GemmDesc| {
            let target = Target::named(name).unwrap();
            let GemmKind::Gemm(tiling) = kind(&desc, &target) else { panic!("{desc:?}") };
            let input = tiled::InputLayout { rows: desc.tokens, tile: tiling.tokens, scaled: false };
            let selected = tiled::select(&desc, tiling, input, &target);
            matches!(selected.config, KernelConfig::Gemm(config) if config.f16_sums)
        };
        assert!(sums_in_f16("rtx3060", square(512, 1)) && sums_in_f16("rtx5090", square(512, 1)));
        assert!(!sums_in_f16("a100", square(512, 1)));
        assert!(!sums_in_f16("rtx3060", GemmDesc { deterministic: true, ..square(512, 1) }));
    }

    #[test]
    fn stream_k_fills_an_idle_gpu_unless_results_must_be_deterministic() {
        let splits = |desc| match kind(&desc, &Target::named("sm_90a").unwrap()) {
            GemmKind::Gemm(tiling) => tiling.max_splits,
            other => panic!("{other:?}"),
        };
        assert!(splits(square(32, 1)) > 1);
        assert_eq!(splits(GemmDesc { deterministic: true, ..square(32, 1) }), 1);
        assert_eq!(splits(GemmDesc { deterministic: true, ..square(1, 1) }), 1);
    }
}
