//! The only place that talks to a GPU. `interface` says what a driver must do, and each of `cuda`, `hip`,
//! `vulkan` and `emulator` does it.

mod collective;
pub mod cuda;
mod device;
#[cfg(feature = "emulation")]
pub mod emulator;
pub mod hip;
mod host_memory;
mod interface;
pub mod jit;
mod stream_queue;
pub mod vulkan;

pub use collective::{Collective, Communicator};
use dacapo_graph::{Error, Result};
pub use device::{Allocation, Device, PinnedAllocation};
pub use interface::{Call, CommandGraph, Driver, Function, Queue, RESERVED_BYTES};

use crate::select::{Isa, Target};

/// The compiler for a target, which need not be present.
pub fn compiler_for(target: &Target) -> Result<jit::Compiler> {
    Ok(match target.isa {
        Isa::Ptx => jit::Compiler::new(target.clone(), cuda::Nvrtc::open(&target.architecture)?),
        Isa::Amdgcn { .. } => jit::Compiler::new(target.clone(), hip::Hiprtc::open()?),
        Isa::Spirv(_) => {
            return Err(Error::Unsupported("only its driver compiles for a Vulkan device".into()));
        }
    })
}
