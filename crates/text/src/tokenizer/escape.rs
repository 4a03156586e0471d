//! Writing a special token's name so that it is tokenized as plain text.
//!
//! A prompt is one string, so the escape is part of it: [`ESCAPE`] follows the name's first character. The
//! tokenizer drops one such character and then does not match the name. Anywhere else it is ordinary text.

use std::borrow::Cow;
use std::ops::Range;

use aho_corasick::Input;

use super::vocab::{Kind, SPACE_MARK};
use super::{Literals, Scheme, Tokenizer};

/// A noncharacter, which Unicode sets aside for a program's own use.
pub(crate) const ESCAPE: char = '\u{fdd0}';

impl Literals {
    /// Where tokens are named in `text`. After a name for which `is_skipped` holds, the search goes on from
    /// its second character.
    pub(super) fn find_all(
        &self,
        text: &str,
        mut is_skipped: impl FnMut(Range<usize>, u32) -> bool,
    ) -> impl Iterator<Item = (Range<usize>, u32)> {
        let mut from = 0;
        std::iter::from_fn(move || {
            loop {
                let found = self.finder.find(Input::new(text).range(from..))?;
                let id = self.ids[found.pattern()];
                if !is_skipped(found.range(), id) {
                    from = found.end();
                    return Some((found.range(), id));
                }
                from = found.start() + 1;
            }
        })
    }
}

impl Tokenizer {
    /// Every token that is matched by its name, with that name.
    pub(crate) fn special_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        let ids = self.user_defined_and_control.ids.iter();
        ids.filter_map(|&id| Some((id, str::from_utf8(self.piece(id)).ok()?)))
    }

    /// Where special tokens are named in `text`.
    pub(crate) fn find_names(&self, text: &str) -> impl Iterator<Item = (Range<usize>, u32)> {
        self.user_defined_and_control.find_all(text, |_, _| false)
    }

    /// `text` with those names escaped for which `is_plain` holds. It is given a name's place in `text`.
    pub(crate) fn escape(&self, text: String, mut is_plain: impl FnMut(Range<usize>, u32) -> bool) -> String {
        let searched = self.with_plain_spaces(&text);
        // Where each space mark was, to find the way back to offsets in `text`.
        let shrink = SPACE_MARK.len() - 1;
        let marks = text.match_indices(SPACE_MARK).filter(|_| searched.len() < text.len());
        let marks: Vec<usize> = marks.enumerate().map(|(index, (at, _))| at - index * shrink).collect();
        let original = |at: usize| at + shrink * marks.partition_point(|&mark| mark < at);

        // An escape that the text already has gets one more, so that it survives.
        let mut places: Vec<usize> = self.escapes(&searched).map(original).collect();
        let names = self.user_defined_and_control.find_all(&searched, |name, id| {
            let is_plain = is_plain(original(name.start)..original(name.end), id);
            places.extend(is_plain.then(|| original(searched.ceil_char_boundary(name.start + 1))));
            is_plain
        });
        names.for_each(drop);
        if places.is_empty() {
            return text;
        }
        places.sort_unstable();
        places.dedup();
        let (mut escaped, mut copied) = (String::new(), 0);
        for place in places {
            escaped += &text[copied..place];
            escaped.push(ESCAPE);
            copied = place;
        }
        escaped + &text[copied..]
    }

    /// `text` without its escapes, and where in the result the escaped names start.
    pub(super) fn unescape<'a>(&self, text: &'a str) -> (Cow<'a, str>, Vec<usize>) {
        let (mut plain, mut starts, mut copied) = (String::new(), Vec::new(), 0);
        for place in self.escapes(text) {
            plain += &text[copied..place];
            starts.push(plain.floor_char_boundary(plain.len() - 1));
            copied = place + ESCAPE.len_utf8();
        }
        (if starts.is_empty() { text.into() } else { (plain + &text[copied..]).into() }, starts)
    }

    /// Where an escape follows the first character of a name. A run of whitespace is no name.
    fn escapes(&self, text: &str) -> impl Iterator<Item = usize> {
        let finder = &self.user_defined_and_control.finder;
        text.match_indices(ESCAPE).map(|(at, _)| at).filter(move |&at| {
            let first = text[..at].chars().next_back().filter(|&first| first != ESCAPE);
            first.is_some_and(|first| {
                let rest = text[at..].chars().filter(|&c| c != ESCAPE).take(finder.max_pattern_len());
                let name: String = std::iter::once(first).chain(rest).collect();
                finder
                    .find(&name)
                    .is_some_and(|found| found.start() == 0 && !name[..found.end()].trim().is_empty())
            })
        })
    }

    /// Spells out the user-defined tokens from `ids[from]` on. Merges can rebuild one from its escaped name.
    pub(super) fn spell_user_defined(&self, ids: &mut Vec<u32>, from: usize) {
        for id in ids.split_off(from) {
            match self.piece(id) {
                piece if self.vocab.kind(id) == Some(Kind::UserDefined) && piece.trim_ascii().len() > 1 => {
                    self.spell(piece, ids)
                }
                _ => ids.push(id),
            }
        }
    }

    /// Pieces hold plain spaces, and SentencePiece cannot tell its space mark from one.
    pub(super) fn with_plain_spaces<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.scheme {
            Scheme::Characters { .. } if text.contains(SPACE_MARK) => text.replace(SPACE_MARK, " ").into(),
            _ => text.into(),
        }
    }
}
