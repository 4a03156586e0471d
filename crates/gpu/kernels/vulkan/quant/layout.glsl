// The resident layout of weight matrices.
//
// A matrix is row tiles of 16 rows, and a row tile is packed tiles of TILE_LEN columns: 64, or one block if
// that is longer. A row's part of a packed tile has the file's bytes, but with the first HEADER_BYTES of each
// block moved to the end, so that the quants are aligned. The 16 rows are interleaved in vectors of 16 bytes,
// and what is left of each follows. Floats are f16, times a power of two for each row.
//
// A row's entry in `inverse_scales` is the factor of its products. The low byte instead holds the exponent of
// the gain that brings its dequantized weights into f16's range.
// Constants: FORMAT_<name>, BLOCK_LEN, BLOCK_BYTES (in the file), TILE_LEN, TILE_BYTES (of a row).
#pragma once

#if defined(FORMAT_F32) || defined(FORMAT_F16) || defined(FORMAT_BF16)
#define IS_FLOAT 1
#else
#define IS_FLOAT 0
#endif

#if defined(FORMAT_MXFP4)
#define HEADER_BYTES 1
#elif defined(FORMAT_Q8_0) || defined(FORMAT_Q4_0) || defined(FORMAT_IQ4NL) || defined(FORMAT_Q1_0) || \
    defined(FORMAT_Q2_0)
#define HEADER_BYTES 2
#elif defined(FORMAT_Q4_1) || defined(FORMAT_NVFP4)
#define HEADER_BYTES 4
#elif defined(FORMAT_Q5_0)
#define HEADER_BYTES 6
#elif defined(FORMAT_Q5_1) || defined(FORMAT_IQ4XS)
#define HEADER_BYTES 8
#else
#define HEADER_BYTES 0
#endif

// A group is 16 consecutive weights of a row.
const uint TILE_GROUPS = TILE_LEN / 16;
const uint VECTOR_BYTES = TILE_BYTES / 16 * 16, REST_BYTES = TILE_BYTES % 16;

float row_factor(uint entry) { return uintBitsToFloat(entry & ~255u); }
float row_gain(uint entry) { return uintBitsToFloat((entry & 255u) << 23); }
