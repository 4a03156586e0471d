//! `tokenizer.model`: the few fields of SentencePiece's protocol buffer that a GGUF file needs.
//!
//! The field numbers and defaults are those of `sentencepiece_model.proto`.

use dacapo_gguf::limits::TOKENS;
use prost::Message;

use super::{Kind, Token};

#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "3")]
    normalizer_spec: Option<NormalizerSpec>,
}

/// A [`Model`] whose pieces take no memory, so that they can be counted before they are decoded.
#[derive(Message)]
struct Outline {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<()>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

#[derive(Message)]
struct NormalizerSpec {
    #[prost(bool, optional, tag = "3")]
    add_dummy_prefix: Option<bool>,
}

/// The tokens with their ids, and whether a space is put before each text.
pub fn parse(bytes: &[u8]) -> Result<(Vec<(usize, Token)>, bool), String> {
    const DAMAGED: &str = "it is truncated or not a SentencePiece model";
    match Outline::decode(bytes).map_err(|_| DAMAGED)?.pieces.len() {
        0 => return Err(DAMAGED.into()),
        1..=TOKENS => {}
        _ => return Err(format!("it has more than {TOKENS} tokens")),
    }
    let model = Model::decode(bytes).map_err(|_| DAMAGED)?;
    let tokens: Option<_> =
        model.pieces.into_iter().enumerate().map(|(id, piece)| Some((id, token(piece)?))).collect();
    let space_prefix = model.normalizer_spec.and_then(|spec| spec.add_dummy_prefix).unwrap_or(true);
    Ok((tokens.ok_or(DAMAGED)?, space_prefix))
}

fn token(Piece { text, score, kind }: Piece) -> Option<Token> {
    let kinds = [Kind::Normal, Kind::Unknown, Kind::Control, Kind::UserDefined, Kind::Unused, Kind::Byte];
    let number = kind.unwrap_or(Kind::Normal as i32);
    Some(Token { text, score, kind: kinds.into_iter().find(|&kind| kind as i32 == number)? })
}
