//! The GGUF file format and its block types. Internal to dacapo.
