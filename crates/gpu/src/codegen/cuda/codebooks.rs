//! Declares the IQ formats for `quant/codebook.cuh`, from their description in `dacapo_gguf`.

use dacapo_gguf::{BlockType, Coding, Field};

use crate::select::config::KernelConfig;

/// Only those that the config uses, as the tables would slow every kernel's compilation.
pub fn declare(config: &KernelConfig) -> String {
    let used = config.formats();
    let declare = |format: BlockType| Some(declaration(&format!("{format:?}"), &format.coding()?));
    BlockType::ALL.into_iter().filter(|format| used.contains(format)).filter_map(declare).collect()
}

fn declaration(name: &str, coding: &Coding) -> String {
    let Coding { bytes, codebook, factor, unit, scale, index, index_high, signs } = *coding;
    // The kernels read values as unsigned.
    let bias = if codebook.iter().any(|&value| value < 0) { 16 } else { 0 };
    let words = codebook
        .as_chunks::<8>()
        .0
        .iter()
        .map(|values| u64::from_le_bytes(values.map(|value| (value + bias) as u8)));
    let words: Vec<_> = words.map(|word| format!("{word:#x}")).collect();
    let fields =
        [("Unit", unit), ("Scale", scale), ("Index", index), ("IndexHigh", index_high), ("Signs", signs)];
    let fields = fields.map(|(role, Field { span, width, start, step, period })| {
        format!("  using {role} = Field<{span}, {width}, {start}, {step}, {period}>;\n")
    });
    format!(
        "struct {name}Coding {{
  static constexpr int BLOCK_BYTES = {bytes}, BIAS = {bias};
  static constexpr float FACTOR = {factor};
{fields}  DEV static const u64* codebook() {{
    static const u64 ENTRIES[] = {{{words}}};
    return ENTRIES;
  }}
}};
using {name} = Coded<{name}Coding>;
",
        fields = fields.concat(),
        words = words.join(",")
    )
}
