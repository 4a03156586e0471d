//! Every token's bytes and kind, and the way back from bytes to a token.

use std::hash::BuildHasher;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;

/// SentencePiece's visible space.
pub(super) const SPACE_MARK: &str = "\u{2581}";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Reached by merging.
    Normal,
    /// Markup such as an end of turn, matched only when the caller asks.
    Control,
    /// Always matched whole, before any merging.
    UserDefined,
    /// `<0xNN>`, which spells what no other token can.
    Byte,
    /// Padding that text never produces.
    Unused,
}

impl Kind {
    /// From an entry of `tokenizer.ggml.token_type`.
    pub fn from_code(code: i32) -> Self {
        match code {
            2 | 3 => Self::Control,
            4 => Self::UserDefined,
            5 => Self::Unused,
            6 => Self::Byte,
            _ => Self::Normal,
        }
    }
}

/// How a file writes a token's bytes as text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Spelling {
    /// GPT-2's printable stand-in for each byte.
    ByteLevel,
    /// Plain characters, with [`SPACE_MARK`] for a space.
    SpaceMarks,
}

impl Spelling {
    pub fn append(self, text: &str, out: &mut Vec<u8>) {
        for c in text.chars() {
            let byte = match (self, c as u32) {
                (Self::SpaceMarks, 0x2581) => Some(b' '),
                (Self::SpaceMarks, code @ ..0x80) | (Self::ByteLevel, code @ ..0x100) => Some(code as u8),
                // The unprintable bytes, in order, follow U+00FF.
                (Self::ByteLevel, code @ 0x100..=0x120) => Some((code - 0x100) as u8),
                (Self::ByteLevel, code @ 0x121..=0x142) => Some((code - 0x121 + 0x7f) as u8),
                (Self::ByteLevel, 0x143) => Some(0xad),
                _ => None,
            };
            match byte {
                Some(byte) => out.push(byte),
                None => out.extend_from_slice(c.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
    }
}

/// Byte strings in one allocation.
struct Pieces {
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

impl Pieces {
    fn get(&self, id: u32) -> &[u8] {
        &self.bytes[self.offsets[id as usize]..self.offsets[id as usize + 1]]
    }
}

pub(super) struct Vocab {
    pieces: Pieces,
    kinds: Vec<Kind>,
    /// The normal and user-defined tokens, keyed by their bytes.
    index: HashTable<u32>,
    byte_tokens: [Option<u32>; 256],
}

impl Vocab {
    pub fn new(tokens: &[&str], mut kinds: Vec<Kind>, spelling: Spelling) -> Self {
        let mut pieces = Pieces { bytes: Vec::new(), offsets: vec![0] };
        let mut byte_tokens = [None; 256];
        for ((id, token), kind) in (0..).zip(tokens).zip(&mut kinds) {
            match (*kind, spelling) {
                // Ollama's converters call the byte tokens normal ones.
                (Kind::Byte, _) | (Kind::Normal, Spelling::SpaceMarks)
                    if let Some(byte) = parse_byte_token(token) =>
                {
                    *kind = Kind::Byte;
                    byte_tokens[usize::from(byte)] = Some(id);
                    pieces.bytes.push(byte);
                }
                (Kind::Normal, _) | (_, Spelling::SpaceMarks) => spelling.append(token, &mut pieces.bytes),
                _ => pieces.bytes.extend_from_slice(token.as_bytes()),
            }
            pieces.offsets.push(pieces.bytes.len());
        }

        let mut index = HashTable::with_capacity(tokens.len());
        let hash = |id: &u32| FxBuildHasher.hash_one(pieces.get(*id));
        for (id, _) in (0..).zip(&kinds).filter(|(_, kind)| matches!(kind, Kind::Normal | Kind::UserDefined))
        {
            index.entry(hash(&id), |&other| pieces.get(other) == pieces.get(id), hash).or_insert(id);
        }
        Self { pieces, kinds, index, byte_tokens }
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, id: u32) -> Option<Kind> {
        self.kinds.get(id as usize).copied()
    }

    pub fn piece(&self, id: u32) -> &[u8] {
        if (id as usize) < self.len() { self.pieces.get(id) } else { &[] }
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, Kind, &[u8])> {
        (0..).zip(&self.kinds).map(|(id, &kind)| (id, kind, self.pieces.get(id)))
    }

    pub fn find(&self, bytes: &[u8]) -> Option<u32> {
        self.index.find(FxBuildHasher.hash_one(bytes), |&id| self.pieces.get(id) == bytes).copied()
    }

    /// The token that spells one byte.
    pub fn find_byte(&self, byte: u8) -> Option<u32> {
        self.byte_tokens[usize::from(byte)].or_else(|| self.find(&[byte]))
    }
}

fn parse_byte_token(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}
