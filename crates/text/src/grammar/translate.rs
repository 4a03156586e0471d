//! GBNF as rules. GBNF has no lexer, and llguidance is fast only inside lexemes, so every stretch
//! without recursion becomes one lexeme.

use std::collections::HashMap;

use super::gbnf::{self, Expr};
use super::regexes::{Regex, check_source};
use super::rules::{Rules, Symbol};
use crate::{Error, Result};

/// How deep rules and groups may refer to each other, which bounds every compiler's stack.
const MAX_DEPTH: usize = 500;

#[derive(Clone, Copy)]
enum Item {
    Regular(Regex),
    Recursive(Symbol),
}

impl Item {
    fn regex(&self) -> Option<Regex> {
        if let Self::Regular(regex) = self { Some(*regex) } else { None }
    }
}

struct Translator<'a> {
    rules: &'a mut Rules,
    bodies: &'a HashMap<&'a str, Expr>,
    /// A rule that is still being translated is recursive if it is met. It gets a symbol then.
    items: HashMap<&'a str, Option<Item>>,
}

/// The symbol for the grammar's `root`.
pub(super) fn gbnf_rule(rules: &mut Rules, source: &str) -> Result<Symbol> {
    check_source(source.len())?;
    let bodies = gbnf::parse(source)?.into_iter().collect();
    let mut translator = Translator { rules, bodies: &bodies, items: HashMap::new() };
    let root = translator.rule("root", 0)?;
    Ok(translator.symbol(root))
}

impl<'a> Translator<'a> {
    fn rule(&mut self, name: &'a str, depth: usize) -> Result<Item> {
        if let Some(item) = self.items.get_mut(name) {
            return Ok(*item.get_or_insert_with(|| Item::Recursive(self.rules.declare())));
        }
        let body = self
            .bodies
            .get(name)
            .ok_or_else(|| Error::Grammar(format!("the GBNF does not define {name:?}")))?;
        self.items.insert(name, None);
        let item = self.expr(body, depth)?;
        if let Some(Some(Item::Recursive(declared))) = self.items.insert(name, Some(item)) {
            let body = self.symbol(item);
            self.rules.define(declared, [vec![body]]);
        }
        Ok(item)
    }

    fn expr(&mut self, expr: &'a Expr, depth: usize) -> Result<Item> {
        if depth > MAX_DEPTH {
            return Err(Error::Grammar("the GBNF's rules refer to each other too deeply".into()));
        }
        self.rules.check_size()?;
        Ok(match expr {
            Expr::Text(text) => Item::Regular(self.rules.regexes.literal(text)),
            Expr::Class { negated, ranges } => {
                let range = |&(first, last): &(char, char)| {
                    format!(r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32)
                };
                let ranges: String = ranges.iter().map(range).collect();
                let class =
                    self.rules.regexes.parse(&format!("[{}{ranges}]", if *negated { "^" } else { "" }));
                let invalid = "the GBNF has a character class that is empty, or has a range in reverse";
                Item::Regular(class.ok_or_else(|| Error::Grammar(invalid.into()))?)
            }
            Expr::Rule(name) => self.rule(name, depth + 1)?,
            Expr::Sequence(items) => self.joined(items, false, depth)?,
            Expr::Choice(items) => self.joined(items, true, depth)?,
            Expr::Repeat { max: Some(0), .. } => Item::Regular(Regex::EMPTY_STRING),
            Expr::Repeat { item, min, max } => match self.expr(item, depth + 1)? {
                Item::Regular(regex) => Item::Regular(self.rules.regexes.repeat(regex, *min, *max)),
                Item::Recursive(symbol) => {
                    Item::Recursive(self.rules.repeat(symbol, (*min).into(), max.map(u64::from)))
                }
            },
        })
    }

    fn joined(&mut self, exprs: &'a [Expr], is_choice: bool, depth: usize) -> Result<Item> {
        let items: Vec<Item> = exprs.iter().map(|expr| self.expr(expr, depth + 1)).collect::<Result<_>>()?;
        let mut runs = Vec::new();
        for run in items.chunk_by(|left, right| left.regex().and(right.regex()).is_some()) {
            let mut regexes = run.iter().filter_map(Item::regex);
            runs.push(match run {
                [one] => *one,
                _ if is_choice => Item::Regular(self.rules.regexes.or(regexes)),
                // Joining copies the left side, so the budget is checked at every step.
                _ => Item::Regular(regexes.try_rfold(Regex::EMPTY_STRING, |rest, regex| {
                    self.rules.check_size().map(|()| self.rules.regexes.concat([regex, rest]))
                })?),
            });
        }
        Ok(match runs[..] {
            [] => Item::Regular(Regex::EMPTY_STRING),
            [one] => one,
            _ => {
                let symbols: Vec<Symbol> = runs.into_iter().map(|item| self.symbol(item)).collect();
                Item::Recursive(match is_choice {
                    true => self.rules.choice(symbols.into_iter().map(|symbol| vec![symbol])),
                    false => self.rules.sequence(symbols),
                })
            }
        })
    }

    fn symbol(&mut self, item: Item) -> Symbol {
        match item {
            Item::Regular(regex) => self.rules.lexeme(regex),
            Item::Recursive(symbol) => symbol,
        }
    }
}
