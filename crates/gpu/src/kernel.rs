//! A kernel's whole source text: one of `kernels/*.cu` around the lines that lowering wrote for it.

use crate::Target;

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files! {
    "attend_groups.cu" "attend_rows.cu" "attend_spans.cu" "convolution.cu" "delta_net.cu" "delta_prepare.cu"
    "delta_scan.cu" "gather_experts.cu" "lookup.cu" "matmul.cu" "matvec.cu" "repack.cu" "rows.cu"
    "draw.cu" "sort_experts.cu" "stamp.cu"
    "adamw.cu" "attend_back_keys.cu" "attend_back_queries.cu" "gradient_norm.cu" "loss.cu" "loss_gradient.cu"
    "out_prod.cu" "pack_parameters.cu" "transpose.cu"
    "attend_back.cuh" "fresh_matrix.cuh" "low_rank.cuh" "optimizer.cuh" "out_prod_sides.cuh"
    "attention.cuh" "common.cuh" "delta_chunks.cuh" "product.cuh" "ptx.cuh" "query_tiles.cuh" "relay.cuh"
    "ring.cuh" "rows.cuh" "emulation.h" "fibers.h"
    "amdgcn.cuh" "attend_wmma.cu" "emulated_rdna.h" "rdna.cuh" "tile_sums.cuh"
    "formats/all.cuh" "formats/blocks32.cuh" "formats/floats.cuh" "formats/k_quants.cuh" "formats/tile.cuh"
    "formats/coded.cuh" "formats/small_k_quants.cuh" "formats/uneven.cuh"
};

#[cfg(test)]
pub fn names() -> impl Iterator<Item = &'static str> {
    FILES.iter().filter_map(|(name, _)| name.strip_suffix(".cu"))
}

/// All that is compiled in. Layers of the same shape have equal kernels, and so share one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// Of both the file and its entry point.
    pub name: &'static str,
    pub threads: usize,
    /// Further threads of a block, which only copy.
    pub helpers: usize,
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
            "#define HOPPER {}\n#define RDNA {}\nconstexpr int THREADS = {}, HELPERS = {}, SHARED_BYTES = {};\n",
            u8::from(target.hopper),
            target.rdna.unwrap_or(0),
            self.threads,
            self.helpers,
            self.shared_bytes
        );
        self.include(&format!("{}.cu", self.name), instructions, &mut Vec::new(), &mut text);
        text
    }

    fn include(&self, name: &str, instructions: &str, seen: &mut Vec<String>, text: &mut String) {
        let name = if name == "ptx.cuh" { instructions } else { name };
        if seen.iter().any(|earlier| earlier == name) {
            return;
        }
        seen.push(name.into());
        let file = match name {
            "launch.h" => &format!("{}struct Args {{\n{}}};", self.constants, self.fields),
            "codebooks.h" => &crate::codebooks::declarations(&self.constants),
            "row_program.h" => &format!(
                "#include \"rows.cuh\"\nDEV void row_program(const Args& args, int row, bool leader, float* scratch, \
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
