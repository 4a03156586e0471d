//! A custom tool's Lark grammar as a regular expression, which a string argument can be held to.
//!
//! Without recursion the two are equally strong, and they write choices, groups and repetitions alike.
//! So a rule is translated token by token, with the rules that it names written out in their places.

use std::collections::HashMap;

const MAX_BYTES: usize = 16 << 10;
/// Also what ends the expansion of a recursive rule.
const MAX_DEPTH: usize = 16;

/// The terminals of Lark's `common` module that are short regular expressions.
const COMMON: [(&str, &str); 12] = [
    ("LF", r"\n"),
    ("CR", r"\r"),
    ("NEWLINE", r"(?:\r?\n)+"),
    ("WS", r"[ \t\f\r\n]+"),
    ("WS_INLINE", r"[ \t]+"),
    ("DIGIT", "[0-9]"),
    ("HEXDIGIT", "[0-9a-fA-F]"),
    ("INT", "[0-9]+"),
    ("SIGNED_INT", "[+-]?[0-9]+"),
    ("LETTER", "[a-zA-Z]"),
    ("WORD", "[a-zA-Z]+"),
    ("CNAME", "[_a-zA-Z][_a-zA-Z0-9]*"),
];

/// None if the grammar is recursive or large, or uses more of Lark, such as `%ignore`.
pub fn regex(grammar: &str) -> Option<String> {
    if grammar.len() > MAX_BYTES {
        return None;
    }
    let mut rules: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in grammar.lines().map(str::trim) {
        if line.starts_with('|') {
            rules.last_mut()?.1.push(line);
        } else if !(line.is_empty() || is_comment(line) || line.starts_with("%import common")) {
            let (name, body) = line.trim_start_matches(['?', '!']).split_once(':')?;
            rules.push((Some(name.trim()).filter(|name| name.chars().all(is_in_name))?, vec![body]));
        }
    }
    let mut translator = Translator { rules: rules.into_iter().collect(), regex: String::new() };
    translator.rule("start", 0)?;
    Some(translator.regex)
}

fn is_comment(text: &str) -> bool {
    text.starts_with("//") || text.starts_with('#')
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn split_name(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c| !is_in_name(c)).unwrap_or(text.len()))
}

struct Translator<'a> {
    /// The lines of each rule.
    rules: HashMap<&'a str, Vec<&'a str>>,
    regex: String,
}

impl Translator<'_> {
    fn rule(&mut self, name: &str, depth: usize) -> Option<()> {
        self.regex += "(?:";
        match self.rules.get(name).cloned() {
            _ if depth > MAX_DEPTH || self.regex.len() > MAX_BYTES => return None,
            None => self.regex += COMMON.iter().find(|(common, _)| *common == name)?.1,
            Some(lines) => {
                for line in lines {
                    let mut rest = line.trim_start();
                    while !rest.is_empty() && !is_comment(rest) {
                        rest = self.token(rest, depth)?.trim_start();
                    }
                }
            }
        }
        self.regex += ")";
        Some(())
    }

    /// Translates the first token of `text`, and gives the text after it.
    fn token<'t>(&mut self, text: &'t str, depth: usize) -> Option<&'t str> {
        let (first, rest) = text.split_at_checked(1)?;
        let (regex, rest) = match first {
            "\"" | "/" => {
                let mut escaped = false;
                let len = rest.find(|c: char| {
                    let closes = !escaped && first.starts_with(c);
                    escaped = !escaped && c == '\\';
                    closes
                })?;
                let (flags, after) = split_name(&rest[len + 1..]);
                let inner = if first == "/" { rest[..len].into() } else { literal(&text[..len + 2])? };
                (format!("(?{flags}:{inner})"), after)
            }
            "(" => ("(?:".into(), rest),
            "[" => ("(?:(?:".into(), rest),
            "]" => (")?)".into(), rest),
            ")" | "|" | "?" | "*" | "+" => (first.into(), rest),
            // An alias only names a node of the parse tree.
            "-" => return Some(split_name(rest.strip_prefix('>')?.trim_start()).1),
            _ => {
                let (name, after) = split_name(text);
                return self.rule(Some(name).filter(|name| !name.is_empty())?, depth + 1).map(|()| after);
            }
        };
        self.regex += &regex;
        Some(rest)
    }
}

fn literal(quoted: &str) -> Option<String> {
    let escape = |c: char| if r"\.+*?()|[]{}^$".contains(c) { format!("\\{c}") } else { c.to_string() };
    Some(serde_json::from_str::<String>(quoted).ok()?.chars().map(escape).collect())
}
