//! CUDA C++, which NVRTC, hipRTC and the emulator's g++ all compile.
//!
//! A kernel's source is its file under `kernels/cuda` with all includes expanded. Four of those are generated:
//!
//! | Include | Holds |
//! |---|---|
//! | `launch.h` | The config's constants and types, and `struct Args` |
//! | `row_program.h` | The function `row_program` |
//! | `codebooks.h` | The IQ formats that the config names |
//! | `phases.h` | The kernels that a persistent one, a pair or a batch runs |

mod arguments;
mod codebooks;
mod files;
mod row_program;

pub use files::FILES;

use super::constants::{self, Declaration};
use super::includes;
use crate::plan::launch::Kernel;
use crate::select::config::KernelConfig;
use crate::select::{Block, Isa, MatrixUnit, Target};

/// Every kernel includes this header for its instructions. Other compilers get another in its place.
const PTX: &str = "arch/ptx.cuh";

/// For the target's own compiler.
pub fn source(kernel: &Kernel, target: &Target) -> String {
    let instructions = match target.isa {
        Isa::Ptx => PTX,
        Isa::Amdgcn { .. } => "arch/amdgcn.cuh",
        Isa::Spirv(_) => unreachable!("Vulkan runs shaders"),
    };
    assemble(kernel, target, instructions)
}

/// For a host compiler, which emulates the target's instructions.
#[cfg(feature = "emulation")]
pub fn emulated_source(kernel: &Kernel, target: &Target) -> String {
    assemble(kernel, target, "emulation/emulation.h")
}

fn assemble(kernel: &Kernel, target: &Target, instructions: &'static str) -> String {
    let mut text = preamble(kernel.block, target);
    expand(kernel, instructions, Vec::new(), &mut text);
    text
}

/// Appends the kernel's file, without the includes that are `seen` already.
fn expand(kernel: &Kernel, instructions: &'static str, mut seen: Vec<String>, text: &mut String) {
    let read = |name: &str| match name {
        "phases.h" => phases(&kernel.phases, instructions).into(),
        "launch.h" => (declare(&kernel.config) + &arguments::declare(&kernel.parameters)).into(),
        "row_program.h" => row_program::define(kernel.row_program.as_ref()).into(),
        "codebooks.h" => codebooks::declare(&kernel.config).into(),
        PTX => FILES.read(instructions).into(),
        _ => FILES.read(name).into(),
    };
    includes::expand(FILES.path_of(kernel.name()), &read, &mut seen, text);
}

fn declare(config: &KernelConfig) -> String {
    let line = |declaration| match declaration {
        Declaration::Value(name, value) => format!("constexpr auto {name} = {value};\n"),
        Declaration::Alias(name, type_name) => format!("using {name} = {type_name};\n"),
        Declaration::Format(format) => format!("using Format = {format:?};\n"),
    };
    constants::of(config).0.into_iter().map(line).collect()
}

fn phases(phases: &[Kernel], instructions: &'static str) -> String {
    let (mut text, mut members, mut visits) = (String::new(), String::new(), String::new());
    for (index, phase) in phases.iter().enumerate() {
        text += &format!("namespace phase{index} {{\n");
        expand(phase, instructions, vec!["common/common.cuh".into()], &mut text);
        text += "}\n";
        members += &format!("  phase{index}::Args args{index};\n");
        visits += &format!("  visit(phases.args{index});\n");
    }
    format!(
        "{text}struct Phases {{\n{members}}};\n\
         template <class Visit> DEV void for_each_phase(const Phases& phases, Visit visit) {{\n{visits}}}"
    )
}

fn preamble(Block { threads, producer_threads, shared_bytes }: Block, target: &Target) -> String {
    let capabilities = target.capabilities;
    let [wgmma, tma, pdl] =
        [capabilities.matrix_unit == MatrixUnit::Wgmma, capabilities.tma, capabilities.pdl].map(u8::from);
    let rdna = match target.isa {
        Isa::Ptx | Isa::Spirv(_) => 0,
        Isa::Amdgcn { rdna } => rdna,
    };
    format!(
        "#define HAS_WGMMA {wgmma}\n#define HAS_TMA {tma}\n#define HAS_PDL {pdl}\n#define RDNA {rdna}\n\
         constexpr int THREADS = {threads}, PRODUCER_THREADS = {producer_threads}, SHARED_BYTES = {shared_bytes};\n"
    )
}
