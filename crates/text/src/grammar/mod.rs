//! Constraints on a reply: JSON schemas, GBNF and tool calls, all as one grammar for llguidance's parser.
//!
//! `json_schema` turns a schema into forms, and `notation` and `tags` write those as rules in a model's syntax.

mod calls;
mod constraint;
mod gbnf;
mod json_schema;
mod members;
mod notation;
mod regexes;
mod rules;
mod sets;
mod tags;
mod translate;

use llguidance::api::GrammarInit;
use serde_json::Value;

pub use constraint::{Constraint, GrammarCompiler};
use members::Options;
use notation::Notation;
use rules::{Rules, Symbol};

use crate::Result;
use crate::reply::{Calls, Reasoning, ReplyParser};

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
    rules: GrammarInit,
    has_sets: bool,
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
        let (mut rules, mut answers) = (Rules::new(), Vec::new());
        if let Some(shape) = shape {
            answers.push(vec![rules.transaction(|rules| shape_rule(rules, shape))?]);
        }
        if let Some(calls) = calls {
            answers.push(vec![calls::calls_rule(&mut rules, calls, shape.is_some())?]);
        }
        let thoughts = match reasoning {
            Reasoning::Off => vec![vec![]],
            Reasoning::Optional(marks) => vec![vec![], vec![thought(&mut rules, marks.open, marks.close)]],
            Reasoning::Open(marks) => vec![vec![thought(&mut rules, "", marks.close)]],
        };
        let start = [rules.choice(thoughts), rules.choice(answers)];
        let start = rules.sequence(start);
        Ok(Self { has_sets: rules.has_sets, rules: rules.finish(start)?, trigger: None, optional: false })
    }

    /// For a free reply whose calls, should it make any, are well formed.
    pub(crate) fn once_calling(calls: &Calls, parser: ReplyParser) -> Result<Self> {
        let mut rules = Rules::new();
        let start = calls::calls_rule(&mut rules, calls, true)?;
        let optional = !calls.tools.iter().any(|tool| tool.strict);
        Ok(Self { has_sets: rules.has_sets, rules: rules.finish(start)?, trigger: Some(parser), optional })
    }
}

fn shape_rule(rules: &mut Rules, shape: &Shape) -> Result<Symbol> {
    match shape {
        Shape::Json(schema) => {
            let forms = json_schema::forms(schema, false, &mut rules.regexes)?;
            // Schemas put an explanation before its conclusion on purpose, and the model may not see them.
            Notation::new(rules, &forms, None, Options { keeps_order: true, lenient: false }).root()
        }
        Shape::Gbnf(source) => translate::gbnf_rule(rules, source),
    }
}

fn thought(rules: &mut Rules, open: &str, close: &str) -> Symbol {
    let regexes = &mut rules.regexes;
    let (open, close) = (regexes.literal(open), regexes.literal(close));
    let parts = [open, regexes.not_containing(regexes.any_text, close), close, regexes.fixed(r"\n{0,2}")];
    let thought = regexes.concat(parts);
    rules.lexeme(thought)
}
