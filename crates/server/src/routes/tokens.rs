//! `/tokenize` and `/detokenize`.

use dacapo::Tokenizer;
use serde_json::{Value, json};

use crate::App;
use crate::engine::Engine;
use crate::error::Result;
use crate::fields::Field;
use crate::prompt::far_beyond;

/// A reply costs about a hundred bytes of memory for each token, and several times that with pieces.
const MAX_TOKENS: usize = 1 << 20;

pub fn tokenize(_: &App, Engine { tokenizer, .. }: &Engine, body: &Field) -> Result<Value> {
    let content = body.at("content");
    let (add_bos, parse_special) =
        (body.at("add_special").flag()?, body.at("parse_special").get()?.unwrap_or(true));
    let text = content.require()?;
    check_text(&content, tokenizer, text)?;
    let ids = tokenizer.encode_bytes(text.as_bytes(), add_bos, parse_special);
    check_count(&content, ids.len())?;
    let with_piece = |id: u32| {
        let piece = tokenizer.piece(id);
        json!({"id": id, "piece": str::from_utf8(piece).map_or(piece.into(), Value::from)})
    };
    let tokens: Value =
        if body.at("with_pieces").flag()? { ids.into_iter().map(with_piece).collect() } else { ids.into() };
    Ok(json!({"tokens": tokens}))
}

pub fn detokenize(_: &App, engine: &Engine, body: &Field) -> Result<Value> {
    let (field, vocabulary) = (body.at("tokens"), engine.model.info().vocabulary);
    let ids: Vec<u32> = field.require()?;
    check_count(&field, ids.len())?;
    match ids.iter().find(|&&id| id as usize >= vocabulary) {
        Some(id) => Err(field.error(&format!("holds {id}, which is outside the vocabulary of {vocabulary}"))),
        None => Ok(json!({"content": engine.tokenizer.decode(&ids)})),
    }
}

pub fn check_text(field: &Field, tokenizer: &Tokenizer, text: &str) -> Result<()> {
    check_count(field, far_beyond(MAX_TOKENS, tokenizer, text).unwrap_or(0))
}

fn check_count(field: &Field, tokens: usize) -> Result<()> {
    if tokens > MAX_TOKENS {
        return Err(field.error(&format!("has more than {MAX_TOKENS} tokens; send it in parts")));
    }
    Ok(())
}
