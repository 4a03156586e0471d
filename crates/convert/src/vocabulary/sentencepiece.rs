//! `tokenizer.model`: the few fields of SentencePiece's protocol buffer that a GGUF file needs.

use dacapo_gguf::limits::TOKENS;

use super::{Kind, Token};

// Field numbers, from sentencepiece_model.proto.
const MODEL_PIECE: u64 = 1;
const MODEL_NORMALIZER: u64 = 3;
const PIECE_TEXT: u64 = 1;
const PIECE_SCORE: u64 = 2;
const PIECE_TYPE: u64 = 3;
const NORMALIZER_SPACE_PREFIX: u64 = 3;

/// The tokens with their ids, and whether a space is put before each text.
pub fn parse(bytes: &[u8]) -> Result<(Vec<(usize, Token)>, bool), String> {
    match model(bytes).filter(|(tokens, _)| !tokens.is_empty()) {
        Some((tokens, _)) if tokens.len() > TOKENS => Err(format!("it has more than {TOKENS} tokens")),
        parsed => parsed.ok_or_else(|| "it is truncated or not a SentencePiece model".into()),
    }
}

fn model(mut bytes: &[u8]) -> Option<(Vec<(usize, Token)>, bool)> {
    let (mut tokens, mut space_prefix) = (Vec::new(), true);
    while !bytes.is_empty() && tokens.len() <= TOKENS {
        match field(&mut bytes)? {
            (MODEL_PIECE, Field::Bytes(message)) => tokens.push((tokens.len(), piece(message)?)),
            (MODEL_NORMALIZER, Field::Bytes(mut message)) => {
                while !message.is_empty() {
                    if let (NORMALIZER_SPACE_PREFIX, Field::Integer(flag)) = field(&mut message)? {
                        space_prefix = flag != 0;
                    }
                }
            }
            _ => {}
        }
    }
    Some((tokens, space_prefix))
}

fn piece(mut bytes: &[u8]) -> Option<Token> {
    let mut token = Token { text: String::new(), score: 0.0, kind: Kind::Normal };
    while !bytes.is_empty() {
        match field(&mut bytes)? {
            (PIECE_TEXT, Field::Bytes(text)) => token.text = str::from_utf8(text).ok()?.into(),
            (PIECE_SCORE, Field::Bytes(score)) => token.score = f32::from_le_bytes(score.try_into().ok()?),
            (PIECE_TYPE, Field::Integer(number)) => {
                let kinds =
                    [Kind::Normal, Kind::Unknown, Kind::Control, Kind::UserDefined, Kind::Unused, Kind::Byte];
                token.kind = kinds.into_iter().find(|&kind| kind as u64 == number)?;
            }
            _ => {}
        }
    }
    Some(token)
}

enum Field<'a> {
    Integer(u64),
    Bytes(&'a [u8]),
}

/// Takes one field off the front of `bytes`, with its number.
fn field<'a>(bytes: &mut &'a [u8]) -> Option<(u64, Field<'a>)> {
    let tag = varint(bytes)?;
    let len = match tag & 7 {
        0 => return Some((tag >> 3, Field::Integer(varint(bytes)?))),
        1 => 8,
        2 => usize::try_from(varint(bytes)?).ok()?,
        5 => 4,
        _ => return None,
    };
    Some((tag >> 3, Field::Bytes(bytes.split_off(..len)?)))
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
