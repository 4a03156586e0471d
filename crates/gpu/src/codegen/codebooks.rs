//! Writes out the formats that have a codebook, from their description in `dacapo_gguf`, for `formats/codebook.cuh`.

use dacapo_gguf::{BlockType, Coding, Field};

/// Only those that `constants` name, as the tables would slow every kernel's compilation.
pub fn declarations(constants: &str) -> String {
    let declare = |block_type: BlockType| {
        let name = format!("{block_type:?}");
        let is_named = constants.split(|c: char| !c.is_ascii_alphanumeric()).any(|word| word == name);
        Some(declaration(&name, &block_type.coding().filter(|_| is_named)?))
    };
    BlockType::ALL.into_iter().filter_map(declare).collect()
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
