//! The text files that go with a model, as editors save them.

use std::borrow::Cow;

/// UTF-8 or UTF-16, with or without a byte-order mark. The error says why `bytes` are neither.
pub fn decode_text(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?.into(),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?.into(),
        // Text has no NULs, so one beside the first character gives away UTF-16 without a mark.
        [1..=255, 0, ..] => utf16(bytes, u16::from_le_bytes)?.into(),
        [0, 1..=255, ..] => utf16(bytes, u16::from_be_bytes)?.into(),
        _ => Cow::Borrowed(utf8(bytes)?.trim_start_matches('\u{feff}')),
    };
    if text.contains('\0') {
        return Err("it has NUL characters, as binary files and UTF-32 do".into());
    }
    Ok(text)
}

/// The text with `\n` for the line ends of Windows and of old Macs.
pub fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn utf8(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        format!("line {line} is neither UTF-8 nor UTF-16")
    })
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, &'static str> {
    let (units, []) = bytes.as_chunks() else {
        return Err("it starts as UTF-16 but ends within a character");
    };
    let characters = char::decode_utf16(units.iter().copied().map(unit));
    let text: Result<String, _> = characters.skip_while(|first| *first == Ok('\u{feff}')).collect();
    text.map_err(|_| "it starts as UTF-16 but has a broken character")
}
