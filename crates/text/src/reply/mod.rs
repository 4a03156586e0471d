//! How models write reasoning and tool calls, and the parser that separates them from the answer.

mod arguments;
mod parser;
mod scan;
pub(crate) mod syntax;
pub(crate) mod tools;

pub(crate) use parser::{Calls, Reasoning};
pub use parser::{Delta, ReplyParser};
pub(crate) use syntax::is_reply_markup;
