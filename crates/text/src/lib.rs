//! Tokenizers, chat templates, grammars and tool-call parsing. Internal to dacapo.

mod error;
mod template;
mod tokenizer;

pub use error::{Error, Result};
pub use template::ChatTemplate;
pub use tokenizer::{StreamDecoder, Tokenizer};
