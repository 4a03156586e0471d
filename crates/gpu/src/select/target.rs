//! What selection knows about a GPU: its size, its capabilities, and the tuning of its generation.

use dacapo_graph::Profile;

/// What a driver reports about a device.
#[derive(Clone, Copy, Debug)]
pub struct Hardware<'a> {
    /// Such as `sm_90` or `gfx1151`.
    pub architecture: &'a str,
    pub size: Size,
}

impl Hardware<'_> {
    /// Such as 89, for NVIDIA's architectures.
    pub(super) fn compute_capability(self) -> Option<usize> {
        self.architecture.strip_prefix("sm_")?.trim_end_matches('a').parse().ok()
    }
}

/// What a driver does not report is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// NVIDIA's SMs, or AMD's compute units.
    pub multiprocessors: usize,
    /// The most shared memory that one block may have.
    pub shared_bytes: usize,
    pub l2_bytes: usize,
    /// Of the memory bus.
    pub gigabytes_per_second: usize,
    pub megahertz: usize,
}

impl Size {
    /// The bus's rate. Integrated GPUs report none or a wrong one, but all cards have at least 4 GB/s for each SM.
    pub(super) fn bytes_per_ns(self) -> usize {
        self.gigabytes_per_second.max(4 * self.multiprocessors)
    }
}

/// A GPU to compile and tune for. Each file in `generations` builds the targets of one generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// As the compiler spells it, such as `sm_90a` or `gfx1151`.
    pub(crate) architecture: String,
    pub(crate) size: Size,
    pub(crate) isa: Isa,
    pub(crate) capabilities: Capabilities,
    pub(crate) tuning: Tuning,
}

/// Decides the compiler and the header of instructions. Selection asks only for [`Target::shaders`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    Ptx,
    /// `rdna` is the version of the WMMA register layout: 3, which RDNA 3.5 has too, or 4.
    Amdgcn {
        rdna: u8,
    },
    Spirv(Shaders),
}

/// What Vulkan's shaders take from their device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shaders {
    /// Its threads: 8, 16, 32 or 64.
    pub subgroup: usize,
    /// M, N and K of its cooperative matrices, if they are used.
    pub matrix: Option<[usize; 3]>,
    /// Without cooperative matrices, the GEMM of quantized weights multiplies pairs of f16.
    pub packed_halves: bool,
    /// Dot products of four signed bytes are fast, and the GEMV uses them.
    pub integer_dots: bool,
    /// A shader can ask that conversions to f16 round to the nearest value.
    pub rounds_to_even: bool,
    /// A software device takes longer to compile unrolled loops than to run them.
    pub unrolls: bool,
    pub push_constant_bytes: usize,
}

/// The most that a Vulkan device's shaders use of what it has. The lesser paths are those of other devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arithmetic {
    F32,
    /// Pairs of f16, and dot products of bytes.
    Packed,
    /// Cooperative matrices too.
    Matrices,
}

impl Shaders {
    /// Whether the shaders can use such matrices. The smallest GEMM has eight sums for each thread.
    pub fn takes(subgroup: usize, tile @ [m, n, _]: [usize; 3]) -> bool {
        tile.iter().all(|size| [8, 16].contains(size)) && m * n <= 8 * subgroup && subgroup <= 4 * m
    }

    /// The threads that multiply a tile together, and its M, N and K, as in `common/matrix.glsl`.
    pub fn team(self) -> (usize, [usize; 3]) {
        self.matrix.map_or((16, [8, 16, 4]), |tile| (self.subgroup, tile))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub matrix_unit: MatrixUnit,
    /// `mma.sync` is faster with f16 accumulators than with f32 ones.
    pub fast_f16_sums: bool,
    /// Copies from global to shared memory can run in the background, as with `cp.async`. Without that,
    /// weights go straight to registers instead of through a pipeline.
    pub async_copy: bool,
    /// One thread can start a bulk copy that completes on an mbarrier.
    pub tma: bool,
    /// Programmatic dependent launch: a kernel may start while its predecessor still runs.
    pub pdl: bool,
    /// A launch can ask that all of its blocks are resident at once, so that they can wait for each other.
    pub cooperative_launch: bool,
}

/// The best tensor-core instruction that the kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnit {
    /// A warp's `mma.sync`, 16 x 8 x 16.
    Mma,
    /// A warpgroup's asynchronous `wgmma`. Such a device has `mma.sync` too.
    Wgmma,
    /// A wave's `v_wmma`, 16 x 16 x 16.
    Wmma,
}

impl MatrixUnit {
    /// The fewest tokens that one instruction multiplies.
    pub fn min_tokens(self) -> usize {
        match self {
            Self::Mma | Self::Wgmma => 8,
            Self::Wmma => 16,
        }
    }
}

/// The numbers that come from measurements or from the size of the register file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The most tokens in a GEMM's tile.
    pub max_gemm_tokens: usize,
    pub gemm_costs: GemmCosts,
    /// The weights that an SM must have requested and not yet received to saturate the memory bus. Without
    /// TMA, that is the size of the whole pipeline.
    pub gemv_bytes_in_flight: usize,
    /// The most shared memory of a decoding kernel's block. On large SMs it leaves room for a block of the next.
    pub decode_shared_bytes: usize,
    /// The most rows in a streamed tile of attention's backward pass.
    pub max_attention_backward_rows: usize,
    pub micro_batch: Option<MicroBatch>,
}

/// The model that ranks a GEMM's tilings, in clock cycles of one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GemmCosts {
    /// Dequantizing and multiplying one K tile.
    pub k_tile: Cycles,
    /// The same in the multistage kernel, which has twice the rows. Without this cost that kernel is not used.
    pub multistage_k_tile: Option<Cycles>,
    /// The latency of one K tile, however few its tokens.
    pub min_k_tile: usize,
    /// An SM's share of the memory bandwidth.
    pub bytes_per_cycle: usize,
    pub epilogue: Cycles,
    /// Stream-K's fixup of a tile, and what each of the tile's splits adds to that.
    pub fixup: Cycles,
    pub fixup_per_split: Cycles,
}

/// A cost that grows with a tile's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cycles {
    pub fixed: usize,
    pub per_token: usize,
}

impl Cycles {
    pub fn at(self, tokens: usize) -> usize {
        self.fixed + self.per_token * tokens
    }
}

/// The tokens in a prefill step that run fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MicroBatch {
    /// `dense` has pairs of a largest model width and its tokens, by rising width.
    Measured { moe: usize, dense: &'static [(usize, usize)] },
    /// A dense model's tokens times its width come to about `dense_values`.
    Derived { moe: usize, dense_values: usize },
}

impl Target {
    pub(super) fn new(hardware: Hardware<'_>, isa: Isa, capabilities: Capabilities, tuning: Tuning) -> Self {
        Self { architecture: hardware.architecture.into(), size: hardware.size, isa, capabilities, tuning }
    }

    pub fn is_amd(&self) -> bool {
        matches!(self.isa, Isa::Amdgcn { .. })
    }

    /// If it is a Vulkan device.
    pub(crate) fn shaders(&self) -> Option<Shaders> {
        if let Isa::Spirv(shaders) = self.isa { Some(shaders) } else { None }
    }

    /// Of a block. Its warps or subgroups are at most 32.
    pub(crate) fn max_threads(&self) -> usize {
        self.shaders().map_or(1024, |shaders| (32 * shaders.subgroup).min(512))
    }

    /// The fewest threads of a block: a warp, or a subgroup if that is larger.
    pub(crate) fn min_threads(&self) -> usize {
        self.shaders().map_or(32, |shaders| shaders.subgroup.max(32))
    }

    /// The micro-batch that such a model runs best at, where that is known.
    pub fn preferred_micro_batch(&self, profile: Profile) -> Option<usize> {
        match self.tuning.micro_batch? {
            MicroBatch::Measured { moe, .. } | MicroBatch::Derived { moe, .. } if profile.experts => {
                Some(moe)
            }
            MicroBatch::Measured { dense, .. } => {
                dense.iter().find(|&&(max_width, _)| profile.width <= max_width).map(|&(_, tokens)| tokens)
            }
            MicroBatch::Derived { dense_values, .. } => {
                Some(1 << (dense_values / profile.width.max(1)).clamp(512, 4096).ilog2())
            }
        }
    }

    /// Whether grid barriers stand in for PDL. Only a GEMV with a pipeline has anything to do while it waits.
    pub(crate) fn merges_launches(&self) -> bool {
        let Capabilities { async_copy, pdl, cooperative_launch, .. } = self.capabilities;
        cooperative_launch && async_copy && !pdl
    }

    /// A part of this GPU.
    pub(crate) fn with_multiprocessors(&self, multiprocessors: usize) -> Self {
        Self { size: Size { multiprocessors, ..self.size }, ..self.clone() }
    }

    pub(crate) fn decode_shared_bytes(&self) -> usize {
        self.size.shared_bytes.min(self.tuning.decode_shared_bytes)
    }
}
