//! Overlaps the host with the GPU: a lone sequence's next decode step starts before the host has read its token.
//!
//! If another step comes instead, the guess has only written an entry of the KV cache that nobody owns. Recurrent
//! state could not be taken back like that, and only the scheduler can give a new page.

use dacapo_graph::{Graph, Limits, NO_PAGE, PAGE_TOKENS, Span, Step};

/// The step that most likely follows, with a token that the device has yet to fill in.
pub fn guess<'a>(step: Step<'a>, graph: &Graph, limits: &Limits) -> Option<Span<'a>> {
    let &[span @ Span { tokens: &[_], outputs: 1, .. }] = step.spans else { return None };
    let position = span.end();
    let has_room = position < limits.context && !position.is_multiple_of(PAGE_TOKENS);
    (has_room && graph.states.is_empty()).then_some(Span { tokens: &[0], position, ..span })
}

/// What a step that was started on a guess has computed.
pub struct Started {
    token: u32,
    position: usize,
    pages: Vec<Vec<u32>>,
}

impl Started {
    pub fn new(guess: Span<'_>, token: u32) -> Self {
        Self { token, position: guess.position, pages: guess.pages.to_vec() }
    }

    /// Whether `step` is the one that was started. Pages that have since left a sliding window were not read.
    pub fn is(&self, step: Step<'_>) -> bool {
        let [span] = step.spans else { return false };
        let same_pages = |(now, then): (&Vec<u32>, &Vec<u32>)| {
            now.iter().zip(then).all(|(now, then)| now == then || *now == NO_PAGE)
        };
        (span.tokens, span.position, span.outputs) == (&[self.token][..], self.position, 1)
            && span.pages.iter().zip(&self.pages).all(same_pages)
    }
}
