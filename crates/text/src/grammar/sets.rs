//! `uniqueItems` for arrays of scalars, which no context-free grammar can express.
//!
//! The grammar lets [`MARK`] follow the bracket that opens such a set, and nowhere else. So asking it about
//! that byte finds the sets in any syntax. Within one, tokens are removed from the mask if they repeat an
//! item, or if the grammar leaves no other way on than to repeat one.

use std::collections::{BTreeSet, HashMap, HashSet};

use llguidance::toktrie::{SimpleVob, TokTrie};

use super::json_schema::canonical;
use crate::reply::syntax::RAW_QUOTE;

/// No UTF-8 text has this byte.
pub(super) const MARK: u8 = 0xfe;
/// What can come next outside a string, but for whitespace and exponents, which are never needed.
const OUTSIDE_STRINGS: &[u8] = b"],\"<123456789-0.tfnruals";
/// A fraction could go on with zeros for ever and stay the same, so it counts as ended after these.
const IDLE_ZEROS: &[u8] = b"00000000";
/// An item that can go on for this many bytes is taken to have a way out.
const MAX_LOOKAHEAD: usize = 256;
/// So is every item once a mask has asked the grammar this often. The next mask goes on with the search.
const MAX_QUESTIONS: usize = 5000;

/// Questions to the grammar that leave it where it is.
pub(super) trait Lookahead {
    /// Whether these bytes may come next.
    fn allows(&mut self, bytes: &[u8]) -> bool;
    /// The only byte that can follow these, if there is no choice.
    fn forced_after(&mut self, bytes: &[u8]) -> Option<u8>;
}

/// Only such a token can both open a set and get to its second item.
pub(super) fn may_open_and_repeat(token: &[u8]) -> bool {
    token.iter().skip_while(|&&byte| byte != b'[').any(|&byte| byte == b',')
}

/// One reply's progress through its sets. They cannot nest, as their items are scalars.
#[derive(Clone, Default)]
pub(super) struct Sets {
    /// The [spelling](Cursor::spelling) of each item of the open set.
    seen: BTreeSet<Vec<u8>>,
    /// Starts of items that can only end as one that was seen.
    exhausted: HashSet<Vec<u8>>,
    cursor: Cursor,
    /// Asked of the grammar for the latest mask.
    questions: usize,
}

/// Where some more bytes lead. It is cheap to copy.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Cursor {
    is_inside: bool,
    /// Those bytes closed the set that [`Sets::seen`] is of.
    has_left: bool,
    /// The items that they completed.
    added: Vec<Vec<u8>>,
    item: Vec<u8>,
    in_json_string: bool,
    is_escaped: bool,
}

impl Cursor {
    fn in_string(&self) -> bool {
        self.in_json_string || self.item.starts_with(b"<") && !self.is_closed_string()
    }

    fn is_closed_string(&self) -> bool {
        match self.item.strip_prefix(RAW_QUOTE.as_bytes()) {
            Some(rest) => rest.trim_ascii_end().ends_with(RAW_QUOTE.as_bytes()),
            None => self.item.starts_with(b"\"") && !self.in_json_string,
        }
    }

    fn has_idle_zeros(&self) -> bool {
        !self.in_string() && self.item.contains(&b'.') && self.item.ends_with(IDLE_ZEROS)
    }

    /// The same text for equal items, and for the start of one as far as it can tell.
    fn spelling(&self) -> Vec<u8> {
        if self.in_string() {
            return self.item.clone();
        }
        let item = self.item.trim_ascii_end();
        let value = serde_json::from_slice(item.strip_suffix(b".").unwrap_or(item));
        value.map_or_else(|_| item.to_vec(), |value| canonical(&value).into_bytes())
    }
}

impl Sets {
    /// Moves past a token, before the grammar does.
    pub fn accept(&mut self, token: &[u8], grammar: &mut impl Lookahead) {
        self.cursor = self.after(token, grammar).unwrap_or_default();
        if std::mem::take(&mut self.cursor.has_left) || !self.cursor.is_inside {
            (self.seen, self.exhausted) = Default::default();
        }
        self.seen.extend(self.cursor.added.drain(..));
    }

    /// `openers` are the tokens that [`may_open_and_repeat`].
    pub fn narrow(
        &mut self,
        mask: &mut SimpleVob,
        trie: &TokTrie,
        openers: &[u32],
        grammar: &mut impl Lookahead,
    ) {
        let mut candidates = Vec::new();
        if self.cursor.in_string() {
            let item = &self.cursor.item;
            let rests: BTreeSet<&[u8]> = self.starting_with(item).map(|seen| &seen[item.len()..]).collect();
            let is_new = rests.is_empty() && !item.contains(&b'\\');
            // Most tokens neither end the string nor follow an earlier one.
            mask.iter_set_entries(|id| {
                let token = trie.token(id as u32);
                let may_end = token.iter().any(|byte| matches!(byte, b'"' | b'>'));
                let follows = || rests.range(token..).next().is_some_and(|rest| rest.starts_with(token));
                let matters = if is_new { may_end && token.contains(&b',') } else { may_end || follows() };
                if matters {
                    candidates.push(id as u32);
                }
            });
        } else if self.cursor.is_inside {
            mask.iter_set_entries(|id| candidates.push(id as u32));
        } else {
            candidates.extend(openers.iter().filter(|&&id| mask.is_allowed(id)));
        }
        self.questions = 0;
        let mut known = HashMap::new();
        for id in candidates {
            let token = trie.token(id);
            let has_way_on = self.after(token, grammar).is_some_and(|cursor| {
                !self.may_repeat(&cursor)
                    || self.can_differ(&cursor, &mut token.to_vec(), &mut known, grammar)
            });
            mask.set(id as usize, has_way_on);
        }
    }

    /// None if the token repeats an item.
    fn after(&self, token: &[u8], grammar: &mut impl Lookahead) -> Option<Cursor> {
        let mut cursor = self.cursor.clone();
        for (at, &byte) in token.iter().enumerate() {
            if !cursor.is_inside {
                cursor.is_inside = byte == b'[' && grammar.allows(&[&token[..=at], &[MARK]].concat());
            } else if !self.push(&mut cursor, byte) {
                return None;
            }
        }
        Some(cursor)
    }

    /// Moves within a set. Returns false if the byte repeats an item.
    fn push(&self, cursor: &mut Cursor, byte: u8) -> bool {
        let in_string = cursor.in_string();
        if !in_string && (byte.is_ascii_whitespace() || b",]".contains(&byte)) {
            let spelling = cursor.spelling();
            if self.has(cursor, &spelling) {
                return false;
            }
            match byte {
                b']' => *cursor = Cursor { has_left: true, ..Cursor::default() },
                b',' => {
                    cursor.added.push(spelling);
                    cursor.item.clear();
                }
                // A raw string goes on after its quote unless a delimiter follows.
                _ if cursor.item.starts_with(b"<") => cursor.item.push(byte),
                _ => {}
            }
            return true;
        }
        // No exponent makes another number of zero.
        if !in_string && b"eE".contains(&byte) && cursor.spelling() == b"0" {
            return false;
        }
        cursor.item.push(byte);
        if cursor.item.starts_with(b"\"") {
            cursor.in_json_string ^= byte == b'"' && !cursor.is_escaped;
            cursor.is_escaped = byte == b'\\' && !cursor.is_escaped;
        }
        let has_ended = cursor.is_closed_string() || cursor.has_idle_zeros();
        !(has_ended && self.has(cursor, &cursor.spelling()))
    }

    fn has(&self, cursor: &Cursor, spelling: &Vec<u8>) -> bool {
        cursor.added.contains(spelling) || !cursor.has_left && self.seen.contains(spelling)
    }

    /// Whether the item so far is the start of an earlier one.
    fn may_repeat(&self, cursor: &Cursor) -> bool {
        let start = cursor.spelling();
        cursor.added.iter().any(|item| item.starts_with(&start))
            || !cursor.has_left && self.starting_with(&start).next().is_some()
    }

    fn starting_with<'a>(&'a self, start: &'a Vec<u8>) -> impl Iterator<Item = &'a Vec<u8>> {
        self.seen.range::<Vec<u8>, _>(start..).take_while(|item| item.starts_with(start))
    }

    /// Whether the grammar lets the item that `path` leads into become a new one.
    fn can_differ(
        &mut self,
        cursor: &Cursor,
        path: &mut Vec<u8>,
        known: &mut HashMap<Cursor, bool>,
        grammar: &mut impl Lookahead,
    ) -> bool {
        if !cursor.has_left && self.exhausted.contains(&cursor.item) {
            return false;
        }
        if path.len() > MAX_LOOKAHEAD {
            return true;
        }
        if let Some(&can_differ) = known.get(cursor) {
            return can_differ;
        }
        let forced = cursor.in_string().then(|| grammar.forced_after(path)).flatten();
        let bytes = match cursor.item.first() {
            _ if forced.is_some() => Vec::from_iter(forced),
            _ if cursor.in_string() => {
                // Two guesses settle most strings. Following earlier items next spares asking about every
                // byte of a start that all values share.
                let earlier = self.starting_with(&cursor.item).filter_map(|seen| seen.get(cursor.item.len()));
                let earlier = BTreeSet::from_iter(earlier.copied());
                [b'a', b'1'].into_iter().chain(earlier).chain(b'\t'..MARK).collect()
            }
            Some(b't' | b'f') => [OUTSIDE_STRINGS, b"e"].concat(),
            _ => OUTSIDE_STRINGS.to_vec(),
        };
        let can_differ = bytes.into_iter().any(|byte| {
            self.questions += 1;
            if self.questions > MAX_QUESTIONS {
                return true;
            }
            let mut next = cursor.clone();
            path.push(byte);
            let can_differ = grammar.allows(path)
                && self.push(&mut next, byte)
                && (next.item.is_empty()
                    || !self.may_repeat(&next)
                    || self.can_differ(&next, path, known, grammar));
            path.pop();
            can_differ
        });
        if !can_differ && !cursor.has_left && cursor.added.is_empty() {
            self.exhausted.insert(cursor.item.clone());
        }
        known.insert(cursor.clone(), can_differ);
        can_differ
    }
}
