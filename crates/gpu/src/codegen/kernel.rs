//! A kernel's whole source text: one of `kernels/*.cu` around the lines that lowering wrote for it.

use crate::Target;

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../../kernels/cuda/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files! {
    "attention/attention_prefill_wgmma.cu" "attention/attention_decode.cu" "attention/attention_prefill_mma.cu" "recurrent/convolution.cu" "recurrent/delta_net.cu" "recurrent/delta_prepare.cu"
    "recurrent/delta_scan.cu" "moe/moe_gather.cu" "quant/lookup.cu" "gemm/gemm.cu" "gemm/gemv.cu" "quant/repack.cu" "rowwise/rowwise.cu"
    "sampling/sample.cu" "moe/moe_sort.cu" "common/timestamp.cu"
    "train/adamw.cu" "train/attention_backward_dkv.cu" "train/attention_backward_dq.cu" "train/gradient_norm.cu" "train/loss.cu" "train/loss_gradient.cu"
    "train/out_prod.cu" "train/pack_parameters.cu" "train/transpose.cu"
    "train/attention_backward.cuh" "gemm/f16_matrix.cuh" "gemm/lora.cuh" "train/optimizer.cuh" "train/out_prod_inputs.cuh"
    "attention/attention.cuh" "common/common.cuh" "recurrent/delta_chunks.cuh" "gemm/epilogue.cuh" "arch/ptx.cuh" "attention/prefill.cuh" "common/pdl.cuh"
    "common/pipeline.cuh" "rowwise/row_ops.cuh" "emulation/emulation.h" "emulation/fibers.h"
    "arch/amdgcn.cuh" "attention/attention_prefill_wmma.cu" "emulation/emulated_rdna.h" "arch/rdna.cuh" "common/accumulator.cuh"
    "quant/formats.cuh" "quant/blocks32.cuh" "quant/floats.cuh" "quant/k_quants.cuh" "quant/layout.cuh"
    "quant/codebook.cuh" "quant/small_k_quants.cuh" "quant/nonlinear.cuh"
};

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter_map(|(name, _)| name.rsplit('/').next()?.strip_suffix(".cu"))
}

/// All that is compiled in. Layers of the same shape have equal kernels, and so share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Of both the file and its entry point.
    pub name: &'static str,
    pub threads: usize,
    /// Further threads of a block, which only copy.
    pub producer_threads: usize,
    pub shared_bytes: usize,
    /// Declarations of constants and types.
    pub constants: String,
    /// The members of `Args`.
    pub fields: String,
    /// The body of `row_program`, if the kernel runs one.
    pub row_program: String,
}

impl Kernel {
    /// `instructions` is the file that stands for `ptx.cuh`.
    pub fn source(&self, target: &Target, instructions: &str) -> String {
        let mut text = format!(
            "#define HAS_WGMMA {0}\n#define HAS_TMA {0}\n#define HAS_PDL {0}\n#define RDNA {1}\nconstexpr int THREADS = {2}, PRODUCER_THREADS = {3}, SHARED_BYTES = {4};\n",
            u8::from(target.hopper),
            target.rdna.unwrap_or(0),
            self.threads,
            self.producer_threads,
            self.shared_bytes
        );
        let file = format!("/{}.cu", self.name);
        let (path, _) = FILES.iter().find(|(path, _)| path.ends_with(&file)).expect("every kernel is listed");
        self.include(path, instructions, &mut Vec::new(), &mut text);
        text
    }

    fn include(&self, name: &str, instructions: &str, seen: &mut Vec<String>, text: &mut String) {
        let name = if name == "arch/ptx.cuh" { instructions } else { name };
        if seen.iter().any(|earlier| earlier == name) {
            return;
        }
        seen.push(name.into());
        let file = match name {
            "launch.h" => &format!("{}struct Args {{\n{}}};", self.constants, self.fields),
            "codebooks.h" => &crate::codegen::codebooks::declarations(&self.constants),
            "row_program.h" => &format!(
                "#include \"rowwise/row_ops.cuh\"\nDEV void row_program(const Args& args, int row, bool leader, float* scratch, \
                 const Operand& staged = {{}}, int staged_row = 0) {{\n{}}}",
                self.row_program
            ),
            _ => FILES.iter().find(|(known, _)| *known == name).expect("kernels include only listed files").1,
        };
        for line in file.lines().filter(|line| *line != "#pragma once") {
            match line.strip_prefix("#include \"") {
                Some(included) => self.include(included.trim_end_matches('"'), instructions, seen, text),
                None => text.extend([line, "\n"]),
            }
        }
    }
}
