use dacapo_graph::{Error, Result};

/// What lowering has to know about a GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// As the compiler spells it, such as `sm_90a`.
    pub(crate) architecture: String,
    pub(crate) multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub(crate) shared_bytes: usize,
    /// Whether kernels use warpgroup products, bulk copies and dependent launch.
    pub(crate) hopper: bool,
}

/// What the smallest supported GPUs give a block.
const LEAST_SHARED_BYTES: usize = 99 << 10;

impl Target {
    /// A typical card of each architecture, for compiling without one: A100, RTX 4090, H100, RTX 5090.
    pub const NAMES: [&str; 4] = ["sm_80", "sm_89", "sm_90a", "sm_120"];

    pub fn named(name: &str) -> Result<Self> {
        match name {
            "sm_80" => Ok(Self::new(80, 108, 163 << 10)),
            "sm_89" => Ok(Self::new(89, 128, LEAST_SHARED_BYTES)),
            "sm_90a" => Ok(Self::new(90, 132, 227 << 10)),
            "sm_120" => Ok(Self::new(120, 170, LEAST_SHARED_BYTES)),
            _ => Err(Error::Unsupported(format!(
                "unknown target {name}; use one of {}",
                Self::NAMES.join(", ")
            ))),
        }
    }

    pub(crate) fn new(capability: usize, multiprocessors: usize, shared_bytes: usize) -> Self {
        let hopper = capability == 90;
        let architecture = format!("sm_{capability}{}", if hopper { "a" } else { "" });
        Self { architecture, multiprocessors, shared_bytes, hopper }
    }

    /// The same card, held to the instructions and shared memory that every supported card has.
    pub fn portable(self) -> Self {
        Self { shared_bytes: LEAST_SHARED_BYTES, hopper: false, ..self }
    }

    /// The shared memory of a block that leaves room for one of the next kernel beside it.
    pub(crate) fn half_shared_bytes(&self) -> usize {
        self.shared_bytes.min(113 << 10)
    }
}
