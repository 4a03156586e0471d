//! Incremental detokenization: from generated tokens to text that is safe to show.

use dacapo_text::{StreamDecoder, Tokenizer};

use super::stop::StopFilter;

pub struct Detokenizer {
    control_text: bool,
    decoder: StreamDecoder,
    stops: StopFilter,
}

impl Detokenizer {
    pub fn new(stops: Vec<String>, control_text: bool) -> Self {
        Self { control_text, decoder: StreamDecoder::new(), stops: StopFilter::new(stops) }
    }

    /// The text to show after a token, and the stop string that ends it, if one does. `None` is a token
    /// without text. The last token brings all that was held back.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        token: Option<u32>,
        is_last: bool,
    ) -> (String, Option<String>) {
        let shown = token.filter(|&token| self.control_text || !tokenizer.is_control(token));
        let mut text = self.decoder.push(shown.map_or(&[], |token| tokenizer.piece(token)));
        if is_last {
            text += &self.decoder.finish();
        }
        match self.stops.push(&text) {
            (text, None) if is_last => (text + &self.stops.finish(), None),
            outcome => outcome,
        }
    }
}
