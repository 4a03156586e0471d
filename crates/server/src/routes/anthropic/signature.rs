//! With `thinking.display` set to `omitted`, the reasoning travels in a block's signature, which clients
//! send back. It is encoded, not encrypted.

use base64::prelude::{BASE64_STANDARD, Engine as _};

const PREFIX: &str = "dacapo:";

pub fn seal(reasoning: &str) -> String {
    if reasoning.is_empty() { String::new() } else { PREFIX.to_owned() + &BASE64_STANDARD.encode(reasoning) }
}

/// None for another server's signature.
pub fn open(signature: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(signature.strip_prefix(PREFIX)?).ok()?).ok()
}
