//! A schema's `pattern`, in ECMAScript's syntax, as the set of strings in which it finds a match.
//!
//! Anchors and lookaheads become intersections with what follows them.

use crate::grammar::regexes::{Regex, Regexes};

const MAX_NESTING: usize = 64;
const SPACE: &str = r"\t-\r \x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}";
/// An item can be a Unicode property with hundreds of ranges.
const WORK_PER_CLASS_ITEM: usize = 50;
const TOO_COMPLEX: &str = "it is too complex";
const MALFORMED: &str = "it is no valid regular expression";

/// Why a pattern cannot be enforced.
type Result<T> = std::result::Result<T, &'static str>;

enum Node {
    /// Anything without an assertion.
    Plain(Regex),
    Start,
    End,
    Lookahead {
        holds: bool,
        body: Box<Node>,
    },
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
}

/// A character, or the source of a class of them.
enum Atom {
    Char(char),
    Class(String),
}

pub(super) fn compile(source: &str, regexes: &mut Regexes) -> Result<Regex> {
    let mut parser = Parser { rest: source, regexes, ignores_case: false, dot_matches_all: false };
    let node = parser.choice(0)?;
    if !parser.rest.is_empty() {
        return Err(MALFORMED);
    }
    let any = regexes.any_text;
    let [at_start, later] = [true, false].map(|at_start| node.followed_by(any, at_start, regexes));
    if at_start == later {
        return Ok(regexes.concat([any, later]));
    }
    let skipped = regexes.fixed("(?s:.+)");
    let later = regexes.concat([skipped, later]);
    Ok(regexes.or([at_start, later]))
}

impl Node {
    /// The texts that start with a match, and whose remainder is in `rest`.
    fn followed_by(&self, rest: Regex, at_start: bool, regexes: &mut Regexes) -> Regex {
        match self {
            Self::Plain(regex) => regexes.concat([*regex, rest]),
            Self::Start if at_start => rest,
            Self::Start => Regex::NO_MATCH,
            Self::End => regexes.and(rest, Regex::EMPTY_STRING),
            Self::Lookahead { holds, body } => {
                let ahead = body.followed_by(regexes.any_text, at_start, regexes);
                if *holds { regexes.and(rest, ahead) } else { regexes.without(rest, ahead) }
            }
            Self::Sequence(nodes) => {
                let is_assertion = |node: &&Self| {
                    matches!(
                        node,
                        Self::Start | Self::End | Self::Lookahead { .. } | Self::Plain(Regex::EMPTY_STRING)
                    )
                };
                let first_consumer = nodes.iter().take_while(is_assertion).count();
                nodes.iter().enumerate().rfold(rest, |rest, (index, node)| {
                    node.followed_by(rest, at_start && index <= first_consumer, regexes)
                })
            }
            Self::Choice(nodes) => {
                let branches: Vec<_> =
                    nodes.iter().map(|node| node.followed_by(rest, at_start, regexes)).collect();
                regexes.or(branches)
            }
        }
    }

    fn plain(&self) -> Option<Regex> {
        if let Self::Plain(regex) = self { Some(*regex) } else { None }
    }
}

struct Parser<'a> {
    rest: &'a str,
    regexes: &'a mut Regexes,
    ignores_case: bool,
    dot_matches_all: bool,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn next(&mut self) -> Result<char> {
        let c = self.rest.chars().next().ok_or(MALFORMED)?;
        self.rest = &self.rest[c.len_utf8()..];
        Ok(c)
    }

    /// The text before `end`, which is passed too.
    fn until(&mut self, end: &str) -> Result<&'a str> {
        let text;
        (text, self.rest) = self.rest.split_once(end).ok_or(MALFORMED)?;
        Ok(text)
    }

    fn choice(&mut self, depth: usize) -> Result<Node> {
        let mut branches = Vec::new();
        while branches.is_empty() || self.eat("|") {
            let mut nodes = Vec::new();
            while !self.rest.is_empty() && !self.rest.starts_with(['|', ')']) {
                self.regexes.spend(1).map_err(|_| TOO_COMPLEX)?;
                let node = self.term(depth)?;
                nodes.push(self.quantified(node)?);
            }
            branches.push(match nodes.iter().map(Node::plain).collect::<Option<Vec<_>>>() {
                Some(parts) => Node::Plain(self.regexes.concat(parts)),
                None => Node::Sequence(nodes),
            });
        }
        Ok(match branches.iter().map(Node::plain).collect::<Option<Vec<_>>>() {
            Some(branches) => Node::Plain(self.regexes.or(branches)),
            None => Node::Choice(branches),
        })
    }

    fn quantified(&mut self, node: Node) -> Result<Node> {
        let (min, max) = match () {
            _ if self.eat("*") => (0, None),
            _ if self.eat("+") => (1, None),
            _ if self.eat("?") => (0, Some(1)),
            _ => match self.counts() {
                Some(counts) => counts,
                None => return Ok(node),
            },
        };
        // A lazy quantifier matches the same strings.
        self.eat("?");
        match node {
            _ if max.is_some_and(|max| max < min) => Err(MALFORMED),
            Node::Plain(regex) => Ok(Node::Plain(self.regexes.repeat(regex, min, max))),
            _ if (min, max) == (0, Some(1)) => Ok(Node::Choice(vec![node, Node::Plain(Regex::EMPTY_STRING)])),
            _ => Err("it repeats an anchor or a lookahead"),
        }
    }

    /// A brace that starts no counts is an ordinary character.
    fn counts(&mut self) -> Option<(u32, Option<u32>)> {
        let inside = self.rest.strip_prefix('{')?;
        let after = inside.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let counts = &inside[..inside.len() - after.len()];
        let (min, max) = counts.split_once(',').unwrap_or((counts, counts));
        let counts = (min.parse().ok()?, if max.is_empty() { None } else { Some(max.parse().ok()?) });
        self.rest = after.strip_prefix('}')?;
        Some(counts)
    }

    fn term(&mut self, depth: usize) -> Result<Node> {
        let atom = match self.next()? {
            '^' => return Ok(Node::Start),
            '$' => return Ok(Node::End),
            '\\' if self.eat("A") => return Ok(Node::Start),
            '\\' if self.eat("z") || self.eat("Z") => return Ok(Node::End),
            '\\' if self.rest.starts_with(['b', 'B']) => return Err("it has a word boundary"),
            '(' => return self.group(depth + 1),
            '*' | '+' | '?' => return Err(MALFORMED),
            '\\' => self.escape()?,
            '[' => self.class()?,
            '.' if self.dot_matches_all => Atom::Class("(?s:.)".into()),
            '.' => Atom::Class(r"[^\n\r\x{2028}\x{2029}]".into()),
            c => Atom::Char(c),
        };
        Ok(Node::Plain(match atom {
            Atom::Char(c) if !self.ignores_case => self.regexes.literal(c.encode_utf8(&mut [0; 4])),
            _ => {
                let flags = if self.ignores_case { "(?i)" } else { "" };
                self.regexes.parse(&format!("{flags}{}", atom.source())).ok_or(MALFORMED)?
            }
        }))
    }

    fn group(&mut self, depth: usize) -> Result<Node> {
        if depth > MAX_NESTING {
            return Err("it nests too deeply");
        }
        let (outer_flags, mut holds) = ((self.ignores_case, self.dot_matches_all), None);
        match () {
            _ if self.eat("?=") => holds = Some(true),
            _ if self.eat("?!") => holds = Some(false),
            _ if self.eat("?<=") || self.eat("?<!") => return Err("it has a lookbehind"),
            _ if self.eat("?<") || self.eat("?P<") => _ = self.until(">")?,
            _ if self.eat("?") => loop {
                match self.next()? {
                    'i' => self.ignores_case = true,
                    's' => self.dot_matches_all = true,
                    ':' => break,
                    ')' => return Ok(Node::Plain(Regex::EMPTY_STRING)),
                    _ => return Err("it has a flag other than i and s"),
                }
            },
            _ => {}
        }
        let body = self.choice(depth)?;
        (self.ignores_case, self.dot_matches_all) = outer_flags;
        match holds {
            _ if !self.eat(")") => Err(MALFORMED),
            Some(holds) => Ok(Node::Lookahead { holds, body: Box::new(body) }),
            None => Ok(body),
        }
    }

    fn class(&mut self) -> Result<Atom> {
        let negated = self.eat("^");
        let mut items = String::new();
        while !self.eat("]") {
            self.regexes.spend(WORK_PER_CLASS_ITEM).map_err(|_| TOO_COMPLEX)?;
            let first = self.class_atom()?;
            items += &first.source();
            if matches!(first, Atom::Char(_)) && !self.rest.starts_with("-]") && self.eat("-") {
                let last = self.class_atom()?;
                items += if matches!(last, Atom::Char(_)) { "-" } else { r"\-" };
                items += &last.source();
            }
        }
        Ok(Atom::Class(match (negated, items.is_empty()) {
            (true, true) => "(?s:.)".into(),
            (false, true) => r"[^\s\S]".into(),
            _ => format!("[{}{items}]", if negated { "^" } else { "" }),
        }))
    }

    fn class_atom(&mut self) -> Result<Atom> {
        match self.next()? {
            '\\' => self.escape(),
            // pydantic's patterns are the `regex` crate's, which has named classes.
            '[' if self.is_at_class_name() => Ok(Atom::Class(format!("[[{}:]]", self.until(":]")?))),
            c => Ok(Atom::Char(c)),
        }
    }

    fn is_at_class_name(&self) -> bool {
        let name = self.rest.strip_prefix(':');
        name.is_some_and(|name| name.trim_start_matches(|c: char| c.is_ascii_lowercase()).starts_with(":]"))
    }

    fn escape(&mut self) -> Result<Atom> {
        let c = self.next()?;
        let class =
            |items: &str| Atom::Class(format!("[{}{items}]", if c.is_uppercase() { "^" } else { "" }));
        Ok(match c {
            'd' | 'D' => class("0-9"),
            'w' | 'W' => class("0-9A-Za-z_"),
            's' | 'S' => class(SPACE),
            'p' | 'P' if self.eat("{") => class(&format!(r"\p{{{}}}", self.until("}")?)),
            'p' | 'P' => class(&format!(r"\p{}", self.next()?)),
            'n' => Atom::Char('\n'),
            'r' => Atom::Char('\r'),
            't' => Atom::Char('\t'),
            'f' => Atom::Char('\x0c'),
            'v' => Atom::Char('\x0b'),
            'b' => Atom::Char('\x08'),
            '0' => Atom::Char('\0'),
            'x' | 'u' => {
                let mut code = self.hex(if c == 'x' { 2 } else { 4 })?;
                if (0xd800..0xdc00).contains(&code) && self.eat(r"\u") {
                    code = 0x10000 + ((code & 0x3ff) << 10 | self.hex(4)? & 0x3ff);
                }
                Atom::Char(char::from_u32(code).ok_or("it has half of a surrogate pair")?)
            }
            '1'..='9' | 'k' => return Err("it has a backreference"),
            _ if c.is_ascii_alphabetic() => return Err("it has an unknown escape"),
            _ => Atom::Char(c),
        })
    }

    fn hex(&mut self, len: usize) -> Result<u32> {
        let digits;
        if self.eat("{") {
            digits = self.until("}")?;
        } else {
            (digits, self.rest) = self.rest.split_at_checked(len).ok_or(MALFORMED)?;
        }
        u32::from_str_radix(digits, 16).map_err(|_| MALFORMED)
    }
}

impl Atom {
    /// In the syntax of the `regex` crate, inside a class or outside.
    fn source(&self) -> String {
        match self {
            Self::Char(c) => format!(r"\x{{{:x}}}", *c as u32),
            Self::Class(source) => source.clone(),
        }
    }
}
