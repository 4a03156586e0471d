//! Constraints on a reply: JSON schemas, GBNF and tool calls, all written as one Lark grammar.

mod arguments;
mod calls;
mod constraint;
mod gbnf;
mod lark;
mod schema;
mod translate;

use serde_json::Value;

pub use constraint::{Constraint, GrammarCompiler};
use lark::{Lark, literal, text_without};

use crate::reply::{Calls, Reasoning};
use crate::{Error, ReplyParser, Result};

const MAX_SOURCE_BYTES: usize = 1 << 20;

/// A form that text must have.
#[derive(Clone, Debug, PartialEq)]
pub enum Shape {
    /// JSON that matches this schema.
    Json(Value),
    /// A sentence of this GBNF grammar, from its rule `root`.
    Gbnf(String),
}

/// A grammar that is not yet tied to a vocabulary.
#[derive(Clone)]
pub struct Grammar {
    source: String,
    /// If present, the grammar applies from where this parser sees a call start.
    trigger: Option<ReplyParser>,
    optional: bool,
}

impl Grammar {
    /// For a text that has `shape` from its first byte.
    pub fn new(shape: &Shape) -> Result<Self> {
        Self::reply(Reasoning::Off, None, Some(shape))
    }

    /// True for calls that the model may choose to make, with no strict tool. Nothing is promised of
    /// those, so the reply can go ahead without a grammar that fails to compile.
    pub fn is_optional(&self) -> bool {
        self.optional
    }

    /// For any reasoning, and then either calls or an answer of the given shape.
    pub(crate) fn reply(reasoning: Reasoning, calls: Option<&Calls>, shape: Option<&Shape>) -> Result<Self> {
        let mut lark = Lark::default();
        let mut answers = Vec::new();
        if let Some(calls) = calls {
            answers.push(calls::calls_rule(&mut lark, calls, shape.is_some())?);
        }
        match shape {
            Some(Shape::Json(schema)) => answers.push(lark.rule(&schema::json_rule(schema, false)?)),
            Some(Shape::Gbnf(source)) => {
                check_size(source.len())?;
                answers.push(translate::gbnf_rule(&mut lark, source)?);
            }
            None => {}
        }
        let mut thought = |open: &str, close: &str| {
            lark.terminal(&format!(
                r"{} {} {} /\n{{0,2}}/",
                literal(open),
                text_without(close),
                literal(close)
            ))
        };
        let thought = match reasoning {
            Reasoning::Off => String::new(),
            Reasoning::Optional(marks) => thought(marks.open, marks.close) + "?",
            Reasoning::Open(marks) => thought("", marks.close),
        };
        Self::finish(lark, &format!("{thought} ({})", answers.join(" | ")))
    }

    /// For a free reply whose calls, should it make any, are well formed.
    pub(crate) fn once_calling(calls: &Calls, parser: ReplyParser) -> Result<Option<Self>> {
        let optional = !calls.tools.iter().any(|tool| tool.strict);
        let mut lark = Lark::default();
        match calls::calls_rule(&mut lark, calls, true).and_then(|start| Self::finish(lark, &start)) {
            Ok(grammar) => Ok(Some(Self { trigger: Some(parser), optional, ..grammar })),
            Err(_) if optional => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn finish(lark: Lark, start: &str) -> Result<Self> {
        check_size(lark.len())?;
        Ok(Self { source: lark.finish(start), trigger: None, optional: false })
    }
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_SOURCE_BYTES {
        return Err(Error::Grammar(format!("the grammar is larger than {} MiB", MAX_SOURCE_BYTES >> 20)));
    }
    Ok(())
}
