//! A context-free grammar under construction, and its translation to llguidance's.
//!
//! Its terminals, or lexemes, are regular expressions. The lexer matches them greedily and never backtracks.
//! A parametric rule has 64 bits of state, which choose among its alternatives.

use std::collections::HashMap;

use llguidance::api::GrammarInit;
use llguidance::derivre::RegexAst;
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::earley::{Grammar, ParamCond, ParamExpr, SymbolProps};

use super::regexes::{Regex, Regexes, too_complex};
use super::sets::MARK;
use crate::{Error, Result};

/// llguidance numbers its symbols with 16 bits, and a lexeme that can be empty takes two.
const MAX_SYMBOLS: usize = 32_000;
/// The rest is kept for the headers of calls.
const MAX_SYMBOLS_OF_SCHEMAS: usize = 24_000;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Symbol(usize);

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Alternative {
    pub condition: ParamCond,
    /// Each with its state, or [`ParamExpr::Null`] if it is not parametric.
    pub symbols: Vec<(Symbol, ParamExpr)>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Definition {
    Lexeme(Regex),
    Rule { parametric: bool, alternatives: Vec<Alternative> },
}

pub(super) struct Rules {
    pub regexes: Regexes,
    pub has_sets: bool,
    definitions: Vec<Definition>,
    /// Equal definitions share one symbol.
    known: HashMap<Definition, Symbol>,
}

impl Rules {
    pub fn new() -> Self {
        Self { regexes: Regexes::new(), has_sets: false, definitions: Vec::new(), known: HashMap::new() }
    }

    pub fn lexeme(&mut self, regex: Regex) -> Symbol {
        if regex == Regex::EMPTY_STRING { self.sequence([]) } else { self.shared(Definition::Lexeme(regex)) }
    }

    /// The alternative to an array by which it is known as a [set](super::sets). It is never generated.
    pub fn set_mark(&mut self) -> Symbol {
        self.has_sets = true;
        let mark = self.regexes.build(RegexAst::ByteLiteral(vec![b'[', MARK]));
        self.lexeme(mark)
    }

    pub fn sequence(&mut self, symbols: impl Into<Vec<Symbol>>) -> Symbol {
        self.choice([symbols.into()])
    }

    pub fn choice(&mut self, sequences: impl IntoIterator<Item = Vec<Symbol>>) -> Symbol {
        self.rule(false, unconditional(sequences))
    }

    pub fn rule(&mut self, parametric: bool, alternatives: Vec<Alternative>) -> Symbol {
        self.shared(Definition::Rule { parametric, alternatives })
    }

    /// A rule that is defined later, so that it can refer to itself.
    pub fn declare(&mut self) -> Symbol {
        self.definitions.push(Definition::Rule { parametric: false, alternatives: Vec::new() });
        Symbol(self.definitions.len() - 1)
    }

    pub fn define(&mut self, symbol: Symbol, sequences: impl IntoIterator<Item = Vec<Symbol>>) {
        self.definitions[symbol.0] =
            Definition::Rule { parametric: false, alternatives: unconditional(sequences) };
    }

    pub fn define_parametric(&mut self, symbol: Symbol, alternatives: Vec<Alternative>) {
        self.definitions[symbol.0] = Definition::Rule { parametric: true, alternatives };
    }

    fn shared(&mut self, definition: Definition) -> Symbol {
        *self.known.entry(definition).or_insert_with_key(|definition| {
            self.definitions.push(definition.clone());
            Symbol(self.definitions.len() - 1)
        })
    }

    /// Takes a number of rules that is logarithmic in the counts. `min` must not be above `max`.
    pub fn repeat(&mut self, item: Symbol, min: u64, max: Option<u64>) -> Symbol {
        let rest = match max {
            Some(max) => self.at_most(item, max - min),
            None => {
                // An Earley parser takes constant time for each step of left recursion.
                let many = self.declare();
                self.define(many, [vec![], vec![many, item]]);
                many
            }
        };
        let (mut symbols, mut power) = (Vec::new(), item);
        for bit in 0..u64::BITS - min.leading_zeros() {
            symbols.extend((min >> bit & 1 == 1).then_some(power));
            power = self.sequence([power, power]);
        }
        symbols.push(rest);
        self.sequence(symbols)
    }

    fn at_most(&mut self, item: Symbol, count: u64) -> Symbol {
        if count == 0 {
            self.sequence([])
        } else if count.is_multiple_of(2) {
            let rest = self.at_most(item, count - 1);
            self.choice([vec![], vec![item, rest]])
        } else {
            let pair = self.sequence([item, item]);
            let pairs = self.at_most(pair, count / 2);
            self.choice([vec![pairs], vec![pairs, item]])
        }
    }

    /// Adds the rules of one schema or grammar, within its share of the budget. If that fails, or if
    /// llguidance would fail on them, none of them stay.
    pub fn transaction(&mut self, add: impl FnOnce(&mut Self) -> Result<Symbol>) -> Result<Symbol> {
        let first = self.definitions.len();
        self.regexes.renew_budget();
        let added = add(self).and_then(|symbol| self.check_from(first).map(|()| symbol));
        if added.is_err() {
            for definition in self.definitions.drain(first..) {
                self.known.remove(&definition);
            }
        }
        added
    }

    /// Fails if the rules or the work so far are past their limits.
    pub fn check_size(&mut self) -> Result<()> {
        if self.definitions.len() > MAX_SYMBOLS_OF_SCHEMAS {
            Err(too_complex())
        } else {
            self.regexes.spend(0)
        }
    }

    fn check_from(&mut self, first: usize) -> Result<()> {
        self.check_size()?;
        for definition in &self.definitions[first..] {
            if let Definition::Lexeme(regex) = definition {
                self.regexes.is_empty(*regex)?;
            }
        }
        Ok(())
    }

    /// The grammar of what `start` can reach.
    pub fn finish(self, start: Symbol) -> Result<GrammarInit> {
        if self.definitions.len() > MAX_SYMBOLS {
            return Err(too_complex());
        }
        let failed = |error: &dyn std::fmt::Display| Error::Grammar(error.to_string());
        let mut lexer = LexerSpec::new().map_err(|error| failed(&error))?;
        lexer.regex_builder = self.regexes.into_builder();
        lexer.setup_lexeme_class(RegexAst::NoMatch).map_err(|error| failed(&error))?;
        let mut grammar = Grammar::new(None);
        let top = grammar.fresh_symbol_ext("start", SymbolProps { is_start: true, ..SymbolProps::default() });

        let (mut indices, mut pending) = (HashMap::new(), Vec::new());
        let mut index_of = |symbol: Symbol, grammar: &mut Grammar, pending: &mut Vec<_>| {
            *indices.entry(symbol).or_insert_with(|| {
                let parametric =
                    matches!(self.definitions[symbol.0], Definition::Rule { parametric: true, .. });
                let properties = SymbolProps { parametric, ..SymbolProps::default() };
                let index = grammar.fresh_symbol_ext(&format!("s{}", symbol.0), properties);
                pending.push((index, &self.definitions[symbol.0]));
                index
            })
        };
        let start = index_of(start, &mut grammar, &mut pending);
        grammar.add_rule(top, vec![start]).map_err(|error| failed(&error))?;
        while let Some((index, definition)) = pending.pop() {
            let added = match definition {
                Definition::Lexeme(regex) => lexer
                    .add_greedy_lexeme(String::new(), RegexAst::ExprRef(*regex), false, None, usize::MAX)
                    .and_then(|lexeme| grammar.make_terminal(index, lexeme, &lexer)),
                Definition::Rule { alternatives, .. } => alternatives.iter().try_for_each(|alternative| {
                    let symbols = alternative.symbols.iter();
                    let symbols = symbols
                        .map(|(symbol, state)| (index_of(*symbol, &mut grammar, &mut pending), state.clone()))
                        .collect();
                    grammar.add_rule_ext(index, alternative.condition.clone(), symbols)
                }),
            };
            added.map_err(|error| failed(&error))?;
        }
        Ok(GrammarInit::Internal(grammar, lexer))
    }
}

fn unconditional(sequences: impl IntoIterator<Item = Vec<Symbol>>) -> Vec<Alternative> {
    let alternative = |symbols: Vec<Symbol>| Alternative {
        condition: ParamCond::True,
        symbols: symbols.into_iter().map(|symbol| (symbol, ParamExpr::Null)).collect(),
    };
    sequences.into_iter().map(alternative).collect()
}
