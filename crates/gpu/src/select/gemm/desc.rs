//! A GEMM as selection sees it.

use crate::select::config::{Epilogue, SegmentConfig};
use crate::select::tiles::MatrixShape;

/// One input times one or more matrices, which share a launch.
#[derive(Clone, Debug)]
pub struct GemmDesc {
    pub segments: Vec<SegmentDesc>,
    /// The bucket's capacity.
    pub tokens: usize,
    pub k_tiles: usize,
    /// Of each result: one, or one for each head's matrix, or one for each chosen expert.
    pub heads: usize,
    pub input_heads: usize,
    /// An MoE router chooses each head's matrix.
    pub routed: bool,
    /// A token's result must not depend on `tokens`, so no choice that orders a sum may.
    pub deterministic: bool,
    pub training: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct SegmentDesc {
    pub matrix: MatrixShape,
    pub epilogue: Epilogue,
    pub lora_rank: usize,
}

impl GemmDesc {
    pub fn matrices(&self) -> impl Iterator<Item = MatrixShape> + Clone {
        self.segments.iter().map(|segment| segment.matrix)
    }

    /// The matrices in each segment: its experts or heads.
    pub fn groups(&self) -> usize {
        self.segments[0].matrix.groups
    }

    /// The most weights that it reads.
    pub fn weight_bytes(&self) -> usize {
        self.routed_pairs().min(self.groups()) * self.matrices().map(MatrixShape::group_bytes).sum::<usize>()
    }

    /// The pairs of a token and one of its chosen experts.
    pub fn routed_pairs(&self) -> usize {
        self.tokens * self.heads
    }
}

impl SegmentDesc {
    pub fn config(self, k_step: usize, work_tiles: usize) -> SegmentConfig {
        let Self { matrix: MatrixShape { block_type: format, rows, .. }, epilogue, lora_rank } = self;
        SegmentConfig { format, epilogue, rows, k_step, work_tiles, lora_rank }
    }
}
