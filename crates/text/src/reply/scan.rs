//! Looking for marks in text whose end has not arrived.

use super::syntax::{ID, MAX_GAP, MAX_ID_BYTES};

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

/// As [`before`], for the first `mark` that `counts`, given the text before and after it.
pub(super) fn before_first(text: &str, mark: &str, counts: impl Fn(&str, &str) -> Match) -> (usize, bool) {
    let mut from = 0;
    loop {
        let (len, found) = before(&text[from..], mark);
        let at = from + len;
        if !found {
            return (at, false);
        }
        from = at + mark.len();
        match counts(&text[..at], &text[from..]) {
            Match::Whole(_) => return (at, true),
            Match::Partial(_) => return (at, false),
            Match::No => {}
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Match {
    /// With the length in bytes.
    Whole(usize),
    /// The text ran out after this many parts.
    Partial(usize),
    No,
}

/// The best of several attempts to match the same text.
pub(super) fn any(matches: impl IntoIterator<Item = Match>) -> Match {
    let rank = |found: &Match| match found {
        Match::Whole(_) => 2,
        Match::Partial(_) => 1,
        Match::No => 0,
    };
    matches.into_iter().max_by_key(rank).unwrap_or(Match::No)
}

/// Matches `parts` at the start of `text`, allowing a gap before each.
pub(super) fn sequence(text: &str, parts: impl IntoIterator<Item = impl AsRef<str>>) -> Match {
    let mut rest = text;
    for (index, part) in parts.into_iter().enumerate() {
        let (start, part) = (rest.trim_start_matches(is_gap), part.as_ref());
        let after = if part == ID { after_id(start) } else { start.strip_prefix(part) };
        match after {
            _ if rest.len() - start.len() > MAX_GAP => return Match::No,
            Some(after) => rest = after,
            None if start.is_empty() || part != ID && part.starts_with(start) => {
                return Match::Partial(index);
            }
            None => return Match::No,
        }
    }
    Match::Whole(text.len() - rest.len())
}

/// An id is never a sequence's last part, so the next part waits if more of it may come.
fn after_id(text: &str) -> Option<&str> {
    let after = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-');
    (1..=MAX_ID_BYTES).contains(&(text.len() - after.len())).then_some(after)
}
