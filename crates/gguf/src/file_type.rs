//! `general.file_type`, which names a file's mix of block types by llama.cpp's numbers.

use crate::block::BlockType;
use crate::file::Gguf;
use crate::metadata::Metadata;
use crate::tensor::Tensor;

const KEY: &str = "general.file_type";

#[rustfmt::skip]
const MIXES: &[(u32, &str)] = &[
    (0, "F32"), (1, "F16"), (2, "Q4_0"), (3, "Q4_1"), (7, "Q8_0"), (8, "Q5_0"), (9, "Q5_1"), (10, "Q2_K"),
    (11, "Q3_K_S"), (12, "Q3_K_M"), (13, "Q3_K_L"), (14, "Q4_K_S"), (15, "Q4_K_M"), (16, "Q5_K_S"), (17, "Q5_K_M"),
    (18, "Q6_K"), (21, "Q2_K_S"), (22, "IQ3_XS"), (27, "IQ3_M"), (29, "IQ2_M"), (32, "BF16"),
];

/// The name of the mix with this number, such as `Q4_K_M` for 15.
pub fn mix_name(number: u32) -> Option<&'static str> {
    MIXES.iter().find(|(known, _)| *known == number).map(|(_, name)| *name)
}

impl Metadata {
    /// States the file's mix. Panics unless the name, in either case, has a number.
    pub fn set_mix(&mut self, name: &str) {
        let found = MIXES.iter().find(|(_, known)| known.eq_ignore_ascii_case(name));
        self.insert(KEY, found.expect("dacapo writes only mixes that have a number").0);
    }
}

impl Gguf {
    /// The name of the mix that the file states, or else of the block type that holds most weights.
    pub fn mix(&self) -> String {
        let weights = |block_type: &BlockType| -> usize {
            self.tensors()
                .iter()
                .filter(|tensor| tensor.block_type == *block_type)
                .map(Tensor::weight_count)
                .sum()
        };
        let commonest = || BlockType::ALL.into_iter().max_by_key(weights).map_or("", BlockType::name);
        self.metadata().get(KEY).ok().flatten().and_then(mix_name).unwrap_or_else(commonest).to_uppercase()
    }
}
