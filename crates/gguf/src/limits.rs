//! What a file may declare. Each limit is far above any real model and is checked before allocating.

/// Metadata keys in one file.
pub const KEYS: u64 = 1 << 16;
/// Tensors in one model.
pub const TENSORS: u64 = 1 << 18;
/// Bytes in a key or a tensor name.
pub const NAME_BYTES: u64 = 1 << 16;
/// Bytes in one string value.
pub const STRING_BYTES: u64 = 1 << 26;
/// Elements in one array.
pub const ARRAY_LEN: u64 = 1 << 24;
/// Levels of arrays within arrays.
pub const ARRAY_DEPTH: u64 = 8;
/// Dimensions of a tensor.
pub const DIMENSIONS: u64 = 4;
/// Weights in one tensor.
pub const TENSOR_LEN: u64 = 1 << 40;
/// Bytes to which tensor data is aligned.
pub const ALIGNMENT: u64 = 1 << 24;
/// Blocks (layers) of a model.
pub const BLOCKS: usize = 1 << 12;
/// Tokens in a vocabulary.
pub const TOKENS: usize = 1 << 22;
/// Bytes in one token, which bounds how far the tokenizer looks ahead.
pub const TOKEN_BYTES: usize = 1 << 14;
/// Files that one model is split into.
pub const PARTS: u64 = 1 << 12;
