//! Text that is piped or redirected into `chat` and `run`.

mod writer;

use std::io::{self, BufRead, IsTerminal, Seek};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use encoding_rs::{DecoderResult, UTF_8};

use crate::files::{self, MAX_INPUT_BYTES};

/// How long a pipe may stay silent before it is asked who could write to it.
const PATIENCE: Duration = Duration::from_secs(2);

/// All of standard input, if it has text that is meant for this command.
pub fn text() -> Result<Option<String>> {
    if io::stdin().is_terminal() || is_partly_read() || !has_input() {
        return Ok(None);
    }
    Ok(Some(files::read_text("-".as_ref())?).filter(|text| !text.trim().is_empty()))
}

/// In `while read line; do dacapo ...; done < file`, the rest of the file is the loop's.
fn is_partly_read() -> bool {
    same_file::Handle::stdin().and_then(|input| input.as_file().stream_position()).is_ok_and(|at| at > 0)
}

/// Waits for the first byte, unless the pipe is one that the caller merely left open.
fn has_input() -> bool {
    let (sender, arrived) = mpsc::channel();
    std::thread::spawn(move || {
        sender.send(io::stdin().lock().fill_buf().is_ok_and(|bytes| !bytes.is_empty()))
    });
    match arrived.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) if writer::is_in_pipeline() => {
            report!("note: waiting for the text on standard input");
            arrived.recv().unwrap_or(false)
        }
        Err(_) => {
            report!("note: standard input is open but silent, so it is not read; `-f -` waits for it");
            false
        }
        Ok(has_input) => has_input,
    }
}

/// Calls `take` with each line as soon as it is whole, until that returns false. A CR or an LF ends a line,
/// so a CRLF gives an empty one too.
pub fn for_each_line(mut input: impl BufRead, mut take: impl FnMut(&str) -> Result<bool>) -> Result<()> {
    const UNREADABLE: &str = "standard input is neither UTF-8 nor UTF-16 with a byte-order mark; send UTF-8";
    let (mut decoder, mut pending) = (UTF_8.new_decoder(), String::new());
    loop {
        let bytes = input.fill_buf().context("cannot read standard input")?;
        let (is_last, scanned) = (bytes.is_empty(), pending.len());
        pending.reserve(decoder.max_utf8_buffer_length_without_replacement(bytes.len()).unwrap_or(0));
        let (outcome, read) = decoder.decode_to_string_without_replacement(bytes, &mut pending, is_last);
        input.consume(read);
        let is_text = !matches!(outcome, DecoderResult::Malformed(..));
        if is_last && is_text {
            pending.push('\n');
        }
        if let Some(end) = pending[scanned..].rfind(['\r', '\n']) {
            for line in pending.drain(..=scanned + end).as_str().split_terminator(['\r', '\n']) {
                ensure!(!line.contains('\0'), UNREADABLE);
                if !take(line)? {
                    return Ok(());
                }
            }
        }
        ensure!(is_text, UNREADABLE);
        let limit = MAX_INPUT_BYTES >> 20;
        ensure!(
            pending.len() as u64 <= MAX_INPUT_BYTES,
            "a line is longer than {limit} MiB; send a part of it"
        );
        if is_last {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8], piece: usize) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        for_each_line(io::BufReader::with_capacity(piece, bytes), |line| {
            lines.extend(Some(line.to_owned()).filter(|line| !line.is_empty()));
            Ok(true)
        })?;
        Ok(lines)
    }

    #[test]
    fn lines_are_the_same_however_they_are_saved_and_cut() {
        let text = "\u{feff}Café\rtwo\r\n\n𝄞 three\nfour";
        let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), &text.as_bytes()[3..], &little, &big] {
            for piece in [1, 3, 100] {
                assert_eq!(lines(bytes, piece).unwrap(), ["Café", "two", "𝄞 three", "four"]);
            }
        }
        for bytes in [&little[2..], b"Caf\xe9\n", b"Caf\xc3"] {
            assert!(lines(bytes, 100).unwrap_err().to_string().contains("send UTF-8"));
        }
    }
}
