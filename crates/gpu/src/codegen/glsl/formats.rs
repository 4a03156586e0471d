//! Describes a block type to `quant/layout.glsl` and `quant/formats.glsl`.

use dacapo_gguf::{BlockType, Coding, Field};

use crate::codegen::constants::Declarations;
use crate::select::tiles::{K_TILE, MatrixShape, ROW_TILE};

pub fn describe(format: BlockType) -> Declarations {
    let shape = MatrixShape { block_type: format, groups: 1, rows: ROW_TILE, k_tiles: 1 };
    let mut out = Declarations::default()
        .value(&format!("FORMAT_{format:?}"), true)
        .value("BLOCK_LEN", format.block_len())
        .value("BLOCK_BYTES", format.block_bytes())
        .value("TILE_LEN", K_TILE * shape.packed_k_tiles())
        .value("TILE_BYTES", shape.packed_k_tiles() * shape.k_tile_bytes() / ROW_TILE);
    if let Some(table) = format.table() {
        out = out.value("TABLE", table.map(|value| value.to_string()).join(", "));
    }
    match format.coding() {
        Some(coding) => codebook(out, coding),
        None => out,
    }
}

fn codebook(out: Declarations, coding: Coding) -> Declarations {
    let Coding { codebook, factor, unit, scale, index, index_high, signs, .. } = coding;
    let word = |values: &[i8; 4]| format!("{:#x}u", u32::from_le_bytes(values.map(i8::cast_unsigned)));
    let out = out
        .value("CODEBOOK", Vec::from_iter(codebook.as_chunks().0.iter().map(word)).join(","))
        .value("FACTOR", format_args!("{factor:?}"))
        .value("INDEX_SPAN", index.span)
        .value("INDEX_WIDTH", index.width)
        .value("SIGNS_WIDTH", signs.width);
    let fields =
        [("UNIT", unit), ("SCALE", scale), ("INDEX", index), ("INDEX_HIGH", index_high), ("SIGNS", signs)];
    fields.into_iter().fold(out, |out, (name, Field { span, width, start, step, period })| {
        out.value(name, format_args!("{span}, {width}, {start}, {step}, {period}"))
    })
}
