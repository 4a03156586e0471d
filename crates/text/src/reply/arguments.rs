//! Rewriting a call's arguments as JSON while they stream.

use serde_json::Value;

use super::scan::{Match, before, is_gap, sequence};
use super::syntax::{Arguments, Tags};
use super::tools::Tool;

/// What a reader did with the text so far.
pub(super) enum Step {
    /// It used this many bytes, perhaps none, and can go on.
    Took(usize),
    Wait,
    /// The arguments ended after this many bytes.
    Done(usize),
}

#[derive(Clone, Default)]
pub(super) struct ArgumentReader {
    /// The open brackets, innermost last.
    brackets: Vec<char>,
    in_string: bool,
    escaped: bool,
    expects_key: bool,
    /// The tagged argument whose value comes next.
    key: Option<String>,
}

impl ArgumentReader {
    pub fn step(&mut self, syntax: &Arguments, tool: &Tool, text: &str, json: &mut String) -> Step {
        match syntax {
            _ if text.is_empty() => Step::Wait,
            Arguments::Json => self.json(text, json),
            Arguments::Tagged(tags) if self.key.is_some() => self.tagged_value(tags, tool, text, json),
            Arguments::Tagged(tags) => self.tagged_key(tags, text, json),
            Arguments::Quoted(quote) if self.in_string => self.raw_string(text, "", quote, json),
            Arguments::Quoted(quote) => self.quoted(quote, text, json),
        }
    }

    fn json(&mut self, text: &str, json: &mut String) -> Step {
        for (at, c) in text.char_indices() {
            json.push(c);
            match c {
                _ if self.escaped => self.escaped = false,
                '\\' if self.in_string => self.escaped = true,
                '"' => self.in_string = !self.in_string,
                _ if !self.in_string && self.closes_all(c) => return Step::Done(at + 1),
                _ => {}
            }
        }
        Step::Took(text.len())
    }

    /// Follows brackets, and says whether `c` closes the outermost.
    fn closes_all(&mut self, c: char) -> bool {
        match c {
            '{' | '[' => self.brackets.push(c),
            '}' | ']' => drop(self.brackets.pop()),
            _ => return false,
        }
        self.brackets.is_empty()
    }

    fn tagged_key(&mut self, tags: &Tags, text: &str, json: &mut String) -> Step {
        let key_start = match sequence(text, [tags.before_key]) {
            Match::Whole(len) => len,
            Match::Partial(_) => return Step::Wait,
            Match::No => {
                json.push_str(if self.brackets.is_empty() { "{}" } else { "}" });
                return Step::Done(0);
            }
        };
        let Some(key_len) = text[key_start..].find(tags.after_key[0]) else { return Step::Wait };
        let (key, rest) = text[key_start..].split_at(key_len);
        let Match::Whole(tags_len) = sequence(rest, tags.after_key) else { return Step::Wait };
        let value = &rest[tags_len..];
        if value.len() < tags.padding.len() {
            return Step::Wait;
        }

        json.push_str(if self.brackets.is_empty() { "{" } else { ", " });
        json.push_str(&format!("{}: ", Value::from(key)));
        self.brackets = vec!['{'];
        self.key = Some(key.to_owned());
        Step::Took(text.len() - value.strip_prefix(tags.padding).unwrap_or(value).len())
    }

    fn tagged_value(&mut self, tags: &Tags, tool: &Tool, text: &str, json: &mut String) -> Step {
        if self.in_string {
            return self.raw_string(text, tags.padding, tags.after_value, json);
        }
        let types = tool.types_of(self.key.as_deref().unwrap_or_default());
        if types == ["string"] {
            return self.open_string(0, json);
        }
        let Some(end) = text.find(tags.after_value) else { return Step::Wait };
        let raw = text[..end].strip_suffix(tags.padding).unwrap_or(&text[..end]);
        let admits =
            |value: &Value| !types.contains(&"string") || types.iter().any(|name| has_type(value, name));
        let value = literal(raw).filter(|value| !value.is_string() && admits(value));
        json.push_str(&value.unwrap_or_else(|| raw.into()).to_string());
        self.key = None;
        Step::Took(end + tags.after_value.len())
    }

    fn quoted(&mut self, quote: &str, text: &str, json: &mut String) -> Step {
        match text.chars().next().unwrap_or_default() {
            c if is_gap(c) => Step::Took(1),
            c @ ('{' | '}' | '[' | ']' | ',' | ':') => {
                json.push(c);
                let done = self.closes_all(c);
                self.expects_key = c != ':' && self.brackets.last() == Some(&'{');
                if done { Step::Done(1) } else { Step::Took(1) }
            }
            _ if text.starts_with(quote) => self.open_string(quote.len(), json),
            _ => {
                let ends: &[char] = if self.expects_key { &[':'] } else { &[',', '}', ']'] };
                let Some(end) = text.find(ends) else { return Step::Wait };
                let word = text[..end].trim_end();
                let value = if self.expects_key { None } else { literal(word) };
                json.push_str(&value.unwrap_or_else(|| word.into()).to_string());
                Step::Took(end)
            }
        }
    }

    fn open_string(&mut self, len: usize, json: &mut String) -> Step {
        self.in_string = true;
        json.push('"');
        Step::Took(len)
    }

    /// Escapes a string's text up to `close`, less the padding before it.
    fn raw_string(&mut self, text: &str, padding: &str, close: &str, json: &mut String) -> Step {
        let (end, closed) = before(text, close);
        let certain = text[..end].strip_suffix(padding).unwrap_or(&text[..end]);
        let escaped = Value::from(certain).to_string();
        json.push_str(&escaped[1..escaped.len() - usize::from(!closed)]);
        if closed {
            (self.in_string, self.key) = (false, None);
            Step::Took(end + close.len())
        } else if certain.is_empty() {
            Step::Wait
        } else {
            Step::Took(certain.len())
        }
    }
}

/// JSON, or one of the Python words that templates print for earlier calls.
fn literal(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text => serde_json::from_str(text).ok(),
    }
}

fn has_type(value: &Value, name: &str) -> bool {
    name == super::tools::type_name(value) || name == "number" && value.is_number()
}
