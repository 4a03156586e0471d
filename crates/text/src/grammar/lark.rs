//! Writing grammars in llguidance's dialect of Lark.
//!
//! Upper-case names are terminals, which are regular and matched greedily; lower-case names are rules.

use serde_json::Value;

use crate::reply::syntax::MAX_GAP;

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

#[derive(Default)]
pub(super) struct Lark {
    source: String,
    names: usize,
}

impl Lark {
    /// A name that nothing else has.
    pub fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.source.extend([name, ": ", body, "\n"]);
    }

    pub fn rule(&mut self, body: &str) -> String {
        self.named("r", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.named("T", body)
    }

    fn named(&mut self, prefix: &str, body: &str) -> String {
        let name = self.name(prefix);
        self.define(&name, body);
        name
    }

    pub fn len(&self) -> usize {
        self.source.len()
    }

    pub fn finish(mut self, start: &str) -> String {
        self.define("start", start);
        self.source
    }
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn gap() -> String {
    format!(r"/[ \n\t]{{0,{MAX_GAP}}}/")
}

/// Literals with a gap between each two.
pub(super) fn spaced(parts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let literals: Vec<String> = parts.into_iter().map(|part| literal(part.as_ref())).collect();
    literals.join(&format!(" {} ", gap()))
}

/// Any text in which `mark` does not occur.
pub(super) fn text_without(mark: &str) -> String {
    format!("({ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT}))", literal(mark))
}
