//! Looking for marks in text whose end has not arrived.

use super::syntax::MAX_GAP;

pub(super) fn is_gap(c: char) -> bool {
    matches!(c, ' ' | '\n' | '\t')
}

/// How much of `text` certainly comes before `mark`, and whether the whole mark follows it.
pub(super) fn before(text: &str, mark: &str) -> (usize, bool) {
    match text.find(mark) {
        Some(at) => (at, true),
        None => (text.len() - (1..mark.len()).rfind(|&len| text.ends_with(&mark[..len])).unwrap_or(0), false),
    }
}

pub(super) enum Match {
    /// With the length in bytes.
    Whole(usize),
    /// The text ran out after this many parts.
    Partial(usize),
    No,
}

/// Matches `parts` at the start of `text`, allowing a gap before each.
pub(super) fn sequence(text: &str, parts: impl IntoIterator<Item = impl AsRef<str>>) -> Match {
    let mut rest = text;
    for (index, part) in parts.into_iter().enumerate() {
        let start = rest.trim_start_matches(is_gap);
        match start.strip_prefix(part.as_ref()) {
            _ if rest.len() - start.len() > MAX_GAP => return Match::No,
            Some(after) => rest = after,
            None if part.as_ref().starts_with(start) => return Match::Partial(index),
            None => return Match::No,
        }
    }
    Match::Whole(text.len() - rest.len())
}
