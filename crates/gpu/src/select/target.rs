use dacapo_graph::{Error, Profile, Result};

/// What lowering has to know about a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// As the compiler spells it, such as `sm_90a` or `gfx1151`.
    pub(crate) architecture: String,
    /// Or AMD's compute units.
    pub(crate) multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub(crate) shared_bytes: usize,
    /// Whether kernels use warpgroup products, bulk copies and dependent launch.
    pub(crate) hopper: bool,
    /// The generation of an AMD GPU's matrix instructions: 3, which RDNA 3.5 has too, or 4.
    pub(crate) rdna: Option<u8>,
}

/// What the smallest supported NVIDIA GPUs give a block.
const LEAST_SHARED_BYTES: usize = 99 << 10;
const RDNA_SHARED_BYTES: usize = 64 << 10;

impl Target {
    /// A typical card of each architecture, for compiling without one: A100, RTX 4090, H100, RTX 5090,
    /// RX 7900 XTX, Radeon 890M, Radeon 8060S, RX 9070 XT.
    pub const NAMES: [&str; 8] =
        ["sm_80", "sm_89", "sm_90a", "sm_120", "gfx1100", "gfx1150", "gfx1151", "gfx1201"];

    pub fn named(name: &str) -> Result<Self> {
        let target = match name {
            "sm_80" => Some(Self::new(80, 108, 163 << 10)),
            "sm_89" => Some(Self::new(89, 128, LEAST_SHARED_BYTES)),
            "sm_90a" => Some(Self::new(90, 132, 227 << 10)),
            "sm_120" => Some(Self::new(120, 170, LEAST_SHARED_BYTES)),
            "gfx1100" => Self::amd(name, 96),
            "gfx1150" => Self::amd(name, 16),
            "gfx1151" => Self::amd(name, 40),
            "gfx1201" => Self::amd(name, 64),
            _ => None,
        };
        target.ok_or_else(|| {
            Error::Unsupported(format!("unknown target {name}; use one of {}", Self::NAMES.join(", ")))
        })
    }

    pub(crate) fn new(capability: usize, multiprocessors: usize, shared_bytes: usize) -> Self {
        let hopper = capability == 90;
        let architecture = format!("sm_{capability}{}", if hopper { "a" } else { "" });
        Self { architecture, multiprocessors, shared_bytes, hopper, rdna: None }
    }

    /// None unless it is of RDNA 3, 3.5 or 4.
    pub(crate) fn amd(architecture: &str, multiprocessors: usize) -> Option<Self> {
        let rdna = match architecture.get(..architecture.len().checked_sub(1)?)? {
            "gfx110" | "gfx115" => Some(3),
            "gfx120" => Some(4),
            _ => return None,
        };
        let architecture = architecture.into();
        Some(Self { architecture, multiprocessors, shared_bytes: RDNA_SHARED_BYTES, hopper: false, rdna })
    }

    pub fn is_amd(&self) -> bool {
        self.rdna.is_some()
    }

    /// The micro-batch that such a model runs best at, where that is known.
    pub fn preferred_micro_batch(&self, profile: Profile) -> Option<usize> {
        if self.is_amd() {
            // As measured with llama.cpp on gfx1151, where 512 starves the experts' products.
            return self.architecture.starts_with("gfx115").then_some(2048);
        }
        // As measured on an H100. An expert sees only its share of the tokens, so it takes many to fill a tile.
        // Dense models are fastest with the most tokens whose rows still pass from kernel to kernel through L2.
        Some(match profile.width {
            _ if profile.experts => 8192,
            ..=1536 => 4096,
            1537..=3072 => 2048,
            3073..=4096 => 1024,
            _ => 512,
        })
    }

    /// The same card, held to the instructions and shared memory that every supported card has.
    pub fn portable(self) -> Self {
        Self { shared_bytes: self.shared_bytes.min(LEAST_SHARED_BYTES), hopper: false, ..self }
    }

    /// The shared memory of a block that leaves room for one of the next kernel beside it.
    pub(crate) fn half_shared_bytes(&self) -> usize {
        self.shared_bytes.min(113 << 10)
    }
}
