/// Turns tokens' bytes into text as they arrive, holding back a character until it is whole.
///
/// The joined output equals `String::from_utf8_lossy` of the joined input.
#[derive(Clone, Debug, Default)]
pub struct StreamDecoder {
    partial: Vec<u8>,
}

impl StreamDecoder {
    pub fn new() -> Self {
        Self::default()
    }

    /// The characters that `bytes` completes, which may be none.
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.partial.extend_from_slice(bytes);
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_complete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.partial.drain(..whole).as_slice()).into_owned()
    }

    /// U+FFFD if the bytes ended inside a character, and otherwise nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.partial)).into_owned()
    }
}
