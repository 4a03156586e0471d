//! Reading GBNF, llama.cpp's grammar notation.

use crate::{Error, Result};

const MAX_NESTING: usize = 128;

pub(super) enum Expr {
    Text(String),
    /// One character of these ranges, or of none of them.
    Class {
        negated: bool,
        ranges: Vec<(char, char)>,
    },
    Rule(String),
    Sequence(Vec<Expr>),
    Choice(Vec<Expr>),
    Repeat {
        item: Box<Expr>,
        min: u32,
        max: Option<u32>,
    },
}

/// Each rule's name and body, in order.
pub(super) fn parse(source: &str) -> Result<Vec<(&str, Expr)>> {
    let mut parser = Parser { source, rest: source };
    let mut rules = Vec::new();
    while parser.peek().is_some() {
        let name = parser.name();
        if name.is_empty() || !parser.eat("::=") {
            return Err(parser.expected("a rule such as `root ::= \"yes\" | \"no\"`"));
        }
        rules.push((name, parser.choice(0)?));
    }
    Ok(rules)
}

#[derive(Clone, Copy)]
struct Parser<'a> {
    source: &'a str,
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn expected(&self, what: &str) -> Error {
        let line = 1 + self.source[..self.source.len() - self.rest.len()].matches('\n').count();
        let found: String = self.rest.chars().take(20).collect();
        Error::Grammar(format!("line {line} of the GBNF needs {what}, but has {found:?}"))
    }

    /// The next character after whitespace and comments.
    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        while self.rest.starts_with('#') {
            self.rest = self.rest.trim_start_matches(|c| c != '\n').trim_start();
        }
        self.rest.chars().next()
    }

    fn eat(&mut self, text: &str) -> bool {
        self.peek();
        self.eat_here(text)
    }

    fn eat_here(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn run_of(&mut self, accepts: fn(char) -> bool) -> &'a str {
        self.peek();
        let run;
        (run, self.rest) = self.rest.split_at(self.rest.find(|c| !accepts(c)).unwrap_or(self.rest.len()));
        run
    }

    fn name(&mut self) -> &'a str {
        self.run_of(|c| c.is_ascii_alphanumeric() || c == '-' || c == '_')
    }

    fn number(&mut self) -> Result<Option<u32>> {
        let digits = self.run_of(|c| c.is_ascii_digit());
        (!digits.is_empty()).then(|| digits.parse().map_err(|_| self.expected("a smaller count"))).transpose()
    }

    fn at_next_rule(mut self) -> bool {
        !self.name().is_empty() && self.eat("::=")
    }

    fn choice(&mut self, depth: usize) -> Result<Expr> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.eat("|") {
            let mut items = Vec::new();
            while !matches!(self.peek(), None | Some('|' | ')')) && !self.at_next_rule() {
                items.push(self.repeated(depth)?);
            }
            alternatives.push(Expr::Sequence(items));
        }
        Ok(Expr::Choice(alternatives))
    }

    fn repeated(&mut self, depth: usize) -> Result<Expr> {
        let mut item = self.atom(depth)?;
        for _ in 0..2 {
            let (min, max) = match () {
                _ if self.eat("*") => (0, None),
                _ if self.eat("+") => (1, None),
                _ if self.eat("?") => (0, Some(1)),
                _ if self.eat("{") => {
                    let min = self.number()?.unwrap_or(0);
                    let max = if self.eat(",") { self.number()? } else { Some(min) };
                    if max.is_some_and(|max| max < min) || !self.eat("}") {
                        return Err(self.expected("counts such as {2}, {2,} or {2,5}"));
                    }
                    (min, max)
                }
                _ => break,
            };
            item = Expr::Repeat { item: Box::new(item), min, max };
        }
        Ok(item)
    }

    fn atom(&mut self, depth: usize) -> Result<Expr> {
        if self.eat("\"") {
            let mut text = String::new();
            while !self.eat_here("\"") {
                text.push(self.character()?);
            }
            Ok(Expr::Text(text))
        } else if self.eat("[") {
            let negated = self.eat_here("^");
            let mut ranges = Vec::new();
            while !self.eat_here("]") {
                let first = self.character()?;
                let is_range = !self.rest.starts_with("-]") && self.eat_here("-");
                ranges.push((first, if is_range { self.character()? } else { first }));
            }
            Ok(Expr::Class { negated, ranges })
        } else if self.eat(".") {
            Ok(Expr::Class { negated: false, ranges: vec![('\0', char::MAX)] })
        } else if self.eat("(") {
            if depth == MAX_NESTING {
                return Err(self.expected(&format!("at most {MAX_NESTING} nested groups")));
            }
            let group = self.choice(depth + 1)?;
            if self.eat(")") { Ok(group) } else { Err(self.expected("a closing parenthesis")) }
        } else {
            match self.name() {
                "" => Err(self.expected("a string, a character class, a group or a rule's name")),
                name => Ok(Expr::Rule(name.to_owned())),
            }
        }
    }

    fn character(&mut self) -> Result<char> {
        let mut chars = self.rest.chars();
        let c = match chars.next().ok_or_else(|| self.expected("a closing quote or bracket"))? {
            '\\' => match chars.next() {
                Some('n') => Some('\n'),
                Some('r') => Some('\r'),
                Some('t') => Some('\t'),
                Some(base @ ('x' | 'u' | 'U')) => {
                    let len = if base == 'x' {
                        2
                    } else if base == 'u' {
                        4
                    } else {
                        8
                    };
                    (0..len)
                        .try_fold(0, |code, _| Some(code << 4 | chars.next()?.to_digit(16)?))
                        .and_then(char::from_u32)
                }
                other => other.filter(char::is_ascii_punctuation),
            },
            c => Some(c),
        };
        let c = c.ok_or_else(|| self.expected("a valid escape"))?;
        self.rest = chars.as_str();
        Ok(c)
    }
}
