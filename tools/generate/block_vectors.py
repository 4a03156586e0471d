"""Write testdata/blocks.gguf: every block type as Python's gguf package reads and writes it.

    TYPE.blocks   random bytes of that type, so that every bit of a block matters
    TYPE.decoded  what the package decodes them to
    TYPE.encoded  what it encodes the tensor `values` to, for the types that it can encode

It also writes the codebooks that crates/gguf compiles in, from the package's.

Needs the gguf package.
"""

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, quants
from numpy.typing import NDArray

from tools.lib.paths import ROOT, TESTDATA

ENCODED = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4")
CODEBOOKS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
TYPES = (*ENCODED, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "IQ1_M", *CODEBOOKS)
ROWS, COLUMNS = 3, 256


def random_blocks(kind: GGMLQuantizationType, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Random blocks, less those whose scales happen to be infinite or not numbers."""
    length, size = GGML_QUANT_SIZES[kind]
    count = ROWS * COLUMNS // length
    blocks = rng.integers(0, 256, (4 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        finite = np.isfinite(quants.dequantize(blocks, kind)).all(axis=1)
    kept: NDArray[np.uint8] = blocks[finite][:count].reshape(ROWS, -1)
    return kept


def main() -> None:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((ROWS, COLUMNS), np.float32)
    values[0, :32] = 0
    values[0, 32:64] = 0.75

    writer = GGUFWriter(TESTDATA / "blocks.gguf", "none")
    writer.add_tensor("values", values)
    for name in TYPES:
        kind = GGMLQuantizationType[name]
        blocks = random_blocks(kind, rng)
        writer.add_tensor(f"{name}.blocks", blocks, raw_dtype=kind)
        writer.add_tensor(f"{name}.decoded", quants.dequantize(blocks, kind))
        if name in ENCODED:
            writer.add_tensor(f"{name}.encoded", quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    for name in CODEBOOKS:
        entries = bytes.fromhex(getattr(quants, name).grid_hex.decode())
        (ROOT / "crates/gguf/src/block/codebooks" / f"{name.lower()}.bin").write_bytes(entries)


if __name__ == "__main__":
    main()
