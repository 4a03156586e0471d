//! llama.cpp's mixes: a block type for most matrices, and wider ones where errors cost most.

use std::fmt;
use std::str::FromStr;

use dacapo_gguf::BlockType::{self, BF16, F16, F32, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0};

use crate::role::Role;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    Small,
    Medium,
    Large,
}
use Size::{Large, Medium, Small};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    pub(crate) name: &'static str,
    pub(crate) base: BlockType,
    size: Size,
}

#[rustfmt::skip]
const MIXES: [(&str, BlockType, Size); 18] = [
    ("Q2_K_S", Q2K, Small), ("Q2_K", Q2K, Medium),
    ("Q3_K_S", Q3K, Small), ("Q3_K_M", Q3K, Medium), ("Q3_K_L", Q3K, Large),
    ("Q4_K_S", Q4K, Small), ("Q4_K_M", Q4K, Medium),
    ("Q5_K_S", Q5K, Small), ("Q5_K_M", Q5K, Medium), ("Q6_K", Q6K, Medium),
    ("Q4_0", Q4_0, Medium), ("Q4_1", Q4_1, Medium), ("Q5_0", Q5_0, Medium), ("Q5_1", Q5_1, Medium),
    ("Q8_0", Q8_0, Medium), ("F16", F16, Medium), ("BF16", BF16, Medium), ("F32", F32, Medium),
];

/// What the mixes ask of a model.
pub struct Traits {
    /// The GQA ratio: query heads for each KV head.
    pub sharing: usize,
    pub experts: usize,
    pub layers: usize,
    pub has_imatrix: bool,
}

/// A matrix, which is number `index` of the `count` that have its role.
pub struct Place {
    pub role: Role,
    pub index: usize,
    pub count: usize,
    pub columns: usize,
}

impl Mix {
    pub(crate) fn choose(self, model: &Traits, place: &Place) -> BlockType {
        let Place { role, index, count, columns } = *place;
        let (early, mix) = (index < count / 8, (self.base, self.size));
        // The first and last eighth of the layers, and every third layer between them.
        let favoured = early || index >= 7 * count / 8 || (index - count / 8) % 3 == 2;
        // In a MoE model with eight large experts, attention is a small share of the size, so it gets more bits.
        let generous = model.experts == 8;
        let chosen = match (role, mix) {
            (_, (F32 | F16 | BF16 | Q8_0, _)) => self.base,
            (Role::Head, _) if columns.is_multiple_of(self.base.block_len()) => Q6K,
            (Role::Head, _) => Q8_0,
            (Role::Keys | Role::Values, _) if generous => Q8_0,
            (Role::AttentionOutput, (Q2K, Medium) | (Q3K, Small | Medium) | (Q4K, _)) if generous => Q5K,
            (Role::AttentionOutput, _) if generous => self.base,

            (Role::Values, (Q2K, _)) if model.sharing >= 4 => Q4K,
            (Role::Values, (Q3K, Medium)) if index < 2 => Q5K,
            (Role::Values, (Q4K, Small)) if index < 4 => Q5K,
            (Role::Down, (Q2K, Small)) if early => Q4K,
            (Role::Down, (Q3K, Medium)) if index < count / 16 => Q5K,
            (Role::Down, (Q4K, Small)) if early => Q5K,
            (Role::Down, (Q4_0, _)) if early && model.has_imatrix => Q4_1,
            (Role::Down, (Q5_0, _)) if early && model.has_imatrix => Q5_1,
            (Role::Values | Role::Down, (Q4K | Q5K, Medium)) if favoured => Q6K,
            (Role::Values | Role::Down | Role::AttentionOutput, (Q2K, Medium)) => Q3K,
            (Role::Values | Role::Down | Role::AttentionOutput, (Q3K, Medium)) => Q4K,
            (Role::Values | Role::Down | Role::AttentionOutput, (Q3K, Large)) => Q5K,
            _ => self.base,
        };
        // In dense 70B models GQA makes the value projections small, so more bits cost little.
        let is_70b = model.layers == 80 && model.sharing > 1 && model.experts == 0;
        if role == Role::Values && is_70b && matches!(chosen, Q3K | Q4K) { Q5K } else { chosen }
    }
}

/// The type itself if such rows are whole blocks of it, or else the nearest with shorter blocks that is no coarser.
pub fn fitting(wanted: BlockType, columns: usize) -> BlockType {
    let shorter = match wanted {
        Q2K | Q3K => Q4_0,
        Q4K => Q5_0,
        Q5K => Q5_1,
        _ => Q8_0,
    };
    [wanted, shorter].into_iter().find(|stored| columns.is_multiple_of(stored.block_len())).unwrap_or(F16)
}

/// Reads the name of a block type that a model can be quantized to.
pub fn writable_type(name: &str) -> Result<BlockType, String> {
    let mut types = MIXES.map(|(_, base, _)| base).to_vec();
    types.dedup();
    types.iter().copied().find(|stored| stored.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names: Vec<_> = types.iter().map(|stored| stored.name()).collect();
        format!("dacapo cannot quantize to {name}; choose one of {}", names.join(", "))
    })
}

impl FromStr for Mix {
    type Err = String;

    /// A name in any case, or its number. `Q4_K` stands for `Q4_K_M`.
    fn from_str(text: &str) -> Result<Self, String> {
        let upper = text.parse().ok().and_then(dacapo_gguf::mix_name).unwrap_or(text).to_uppercase();
        let is_named = |name: &str| name == upper || name.strip_suffix("_M") == Some(&upper);
        let found = MIXES.into_iter().find(|(name, ..)| is_named(name));
        found.map(|(name, base, size)| Self { name, base, size }).ok_or_else(|| {
            format!(
                "dacapo cannot quantize to {text}; choose one of {}",
                MIXES.map(|(name, ..)| name).join(", ")
            )
        })
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name)
    }
}
