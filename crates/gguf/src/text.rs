//! The text files that go with a model, as editors save them.

use std::borrow::Cow;

/// Decodes UTF-8, or the UTF-16 that a byte-order mark announces. The error says why `bytes` are neither.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        return Err(
            "it has NUL characters, as UTF-16 without a byte-order mark, UTF-32 and binary files do".into()
        );
    }
    if is_malformed {
        let line =
            1 + text.split('\n').take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
        return Err(format!("line {line} is not valid {}", encoding.name()));
    }
    Ok(text)
}

/// The text with `\n` for the line ends of Windows and of old Macs.
pub fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}
