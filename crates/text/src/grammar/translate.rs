//! GBNF as Lark. GBNF has no lexer, and llguidance is fast only inside terminals, so every stretch
//! without recursion becomes one terminal.

use std::collections::HashMap;

use super::gbnf::{self, Expr};
use super::lark::{Lark, literal};
use crate::{Error, Result};

/// How deep rules and groups may refer to each other, which bounds every compiler's stack.
const MAX_DEPTH: usize = 500;

#[derive(Clone)]
struct Symbol {
    text: String,
    regular: bool,
}

struct Translator<'a> {
    lark: &'a mut Lark,
    bodies: &'a HashMap<&'a str, Expr>,
    /// A rule that is still being translated stands for itself, and so is recursive if it is met.
    symbols: HashMap<&'a str, Symbol>,
}

/// The name of a rule or terminal for the grammar's `root`.
pub(super) fn gbnf_rule(lark: &mut Lark, source: &str) -> Result<String> {
    let bodies = gbnf::parse(source)?.into_iter().collect();
    Ok(Translator { lark, bodies: &bodies, symbols: HashMap::new() }.rule("root", 0)?.text)
}

impl<'a> Translator<'a> {
    fn rule(&mut self, name: &'a str, depth: usize) -> Result<Symbol> {
        if let Some(symbol) = self.symbols.get(name) {
            return Ok(symbol.clone());
        }
        let body = self
            .bodies
            .get(name)
            .ok_or_else(|| Error::Grammar(format!("the GBNF does not define {name:?}")))?;
        let mut symbol = Symbol { text: self.lark.name("r"), regular: false };
        self.symbols.insert(name, symbol.clone());
        let body = self.expr(body, depth)?;
        if body.regular {
            symbol = Symbol { text: self.lark.terminal(&body.text), regular: true };
            self.symbols.insert(name, symbol.clone());
        } else {
            self.lark.define(&symbol.text, &body.text);
        }
        Ok(symbol)
    }

    fn expr(&mut self, expr: &'a Expr, depth: usize) -> Result<Symbol> {
        if depth > MAX_DEPTH {
            return Err(Error::Grammar("the GBNF's rules refer to each other too deeply".into()));
        }
        let regular = |text| Symbol { text, regular: true };
        Ok(match expr {
            Expr::Text(text) => regular(literal(text)),
            Expr::Class { negated, ranges } => {
                let range = |&(first, last): &(char, char)| {
                    format!(r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32)
                };
                regular(format!(
                    "/[{}{}]/",
                    if *negated { "^" } else { "" },
                    ranges.iter().map(range).collect::<String>()
                ))
            }
            Expr::Rule(name) => self.rule(name, depth + 1)?,
            Expr::Sequence(items) => self.joined(items, " ", depth)?,
            Expr::Choice(items) => self.joined(items, " | ", depth)?,
            Expr::Repeat { max: Some(0), .. } => regular(literal("")),
            Expr::Repeat { item, min, max } => {
                let item = self.expr(item, depth + 1)?;
                let max = max.map(|max| max.to_string()).unwrap_or_default();
                self.named(&format!("{}{{{min},{max}}}", item.text), item.regular)
            }
        })
    }

    fn joined(&mut self, items: &'a [Expr], separator: &str, depth: usize) -> Result<Symbol> {
        let symbols: Vec<Symbol> =
            items.iter().map(|item| self.expr(item, depth + 1)).collect::<Result<_>>()?;
        let join = |symbols: &[Symbol]| {
            symbols.iter().map(|symbol| &*symbol.text).collect::<Vec<_>>().join(separator)
        };
        let runs = symbols.chunk_by(|left, right| left.regular && right.regular);
        let runs: Vec<Symbol> = runs
            .map(|run| if let [one] = run { one.clone() } else { self.named(&join(run), true) })
            .collect();
        Ok(match &runs[..] {
            [] => Symbol { text: literal(""), regular: true },
            [one] => one.clone(),
            _ => self.named(&join(&runs), false),
        })
    }

    fn named(&mut self, body: &str, regular: bool) -> Symbol {
        Symbol { text: if regular { self.lark.terminal(body) } else { self.lark.rule(body) }, regular }
    }
}
