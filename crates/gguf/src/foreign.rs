//! Recognises the files that people mistake for a GGUF model.

use crate::error::Problem;

const DOWNLOAD: &str = "download the model's .gguf file, for example with `-hf USER/REPO`";
const CONVERT: &str = "convert its folder with `dacapo convert DIR -o OUT.gguf`";

/// Says what a file that lacks GGUF's magic number is instead.
pub fn identify(bytes: &[u8]) -> Problem {
    let head = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head).trim_ascii_start();
    let starts_with_any = |magics: &[&[u8]]| magics.iter().any(|magic| bytes.starts_with(magic));

    let (what, remedy) = if text.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer", "run `git lfs pull`, or download the model with `-hf USER/REPO`")
    } else if text.starts_with(b"<") && text.windows(4).any(|word| word == b"html") {
        ("an HTML web page", DOWNLOAD)
    } else if matches!(bytes, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) {
        ("a safetensors file", CONVERT)
    } else if starts_with_any(&[b"lmgg", b"fmgg", b"tjgg", b"algg"]) {
        ("in the legacy GGML format", DOWNLOAD)
    } else if starts_with_any(&[b"PK\x03\x04", b"\x80\x02"]) {
        ("a zip archive or a PyTorch checkpoint", DOWNLOAD)
    } else if starts_with_any(&[b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ"]) {
        ("a compressed file", "unpack it first")
    } else if text.starts_with(b"{") {
        ("a JSON file", DOWNLOAD)
    } else if head.iter().all(|&byte| byte == 0) {
        ("a file that starts with zeros, as an incomplete download does", "download it again")
    } else {
        ("some other kind of file", DOWNLOAD)
    };
    Problem::Foreign { what, remedy }
}
