//! The arguments of a call that a token limit or a stop string cut short.

use serde_json::Value;

/// The longest escape in a JSON string, a surrogate pair.
const MAX_ESCAPE_BYTES: usize = 12;

/// The object that `start` is the start of, as far as it got. A cut string keeps its text.
pub(super) fn completed(start: &str) -> Option<Value> {
    // The brackets that are still open, and the end of the last whole item or opening bracket.
    let (mut closers, mut whole) = (Vec::new(), 0);
    let (mut string_start, mut is_escaped) = (None, false);
    for (at, c) in start.char_indices() {
        match c {
            _ if is_escaped => is_escaped = false,
            '\\' => is_escaped = true,
            '"' => string_start = string_start.xor(Some(at + 1)),
            _ if string_start.is_some() => {}
            '{' | '[' => {
                closers.push(if c == '{' { '}' } else { ']' });
                whole = at + 1;
            }
            '}' | ']' => {
                closers.pop();
                whole = at + 1;
            }
            ',' => whole = at,
            _ => {}
        }
    }
    let closers: String = closers.iter().rev().collect();
    let closed =
        |end: usize, quote: &str| serde_json::from_str(&[start.get(..end)?, quote, &closers].concat()).ok();
    let with_last_value = match string_start {
        Some(first) => (first..=start.len()).rev().take(MAX_ESCAPE_BYTES).find_map(|end| closed(end, "\"")),
        None => closed(start.len(), ""),
    };
    with_last_value.or_else(|| closed(whole, ""))
}
