//! What changes from one replay of a plan to the next.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::ir::{Drafting, Entry, Graph, InputId};

/// Positions in a page of the KV cache. It is also the granularity at which a prefix can be shared.
pub const PAGE_TOKENS: usize = 16;

/// In a block table, a page that was released because no window reaches it any more.
pub const NO_PAGE: u32 = u32::MAX;

/// The most that an executor will be asked for. Its memory follows from this alone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Tokens in a step: the micro-batch.
    pub tokens: usize,
    /// Spans in a step.
    pub sequences: usize,
    /// Rows of logits from a step.
    pub outputs: usize,
    /// Positions in a sequence.
    pub context: usize,
    /// Pages in each of [`Graph::pools`].
    pub pages: Vec<usize>,
    /// Slots of recurrent state.
    pub state_slots: usize,
    /// Tokens in a step that can be [rewound](crate::Executor::rewind). It is 0 if none will be.
    pub rewind_tokens: usize,
    /// A token's results must have the same bits whatever the other rows of its step, and however its
    /// sequence was cut into steps.
    pub deterministic: bool,
}

impl Limits {
    /// Whether an executor keeps what a [`Rewind`] of this step needs. It does for a step that can verify drafts.
    pub fn can_rewind(&self, step: Step<'_>) -> bool {
        let tokens = step.tokens();
        tokens <= self.rewind_tokens && step.outputs() == tokens && step.spans.len() < tokens
    }
}

/// Where a span's recurrent state comes from and goes to. The two may be the same slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateSlots {
    /// `None` starts from zeros.
    pub from: Option<u32>,
    /// No other span of the step may read or write this slot.
    pub to: u32,
}

/// The values of a [`TokenInput`](crate::TokenInput) for some positions of a sequence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InputRows {
    pub input: InputId,
    pub positions: Range<usize>,
    /// A row for each of the positions, or one for them all.
    pub values: Arc<[f32]>,
}

impl InputRows {
    /// The row for one of its positions. `width` is the input's.
    pub fn row(&self, position: usize, width: usize) -> &[f32] {
        &self.values[self.row_range(position, width)]
    }

    /// Where that row is among the values.
    pub fn row_range(&self, position: usize, width: usize) -> Range<usize> {
        let row = if self.values.len() == width { 0 } else { position - self.positions.start };
        row * width..(row + 1) * width
    }
}

/// Consecutive tokens of one sequence: a chunk of its prefill, or the tokens that it decodes.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub tokens: &'a [u32],
    /// The position of the first token.
    pub position: usize,
    /// Logits are wanted for this many tokens at the span's end.
    pub outputs: usize,
    /// For each pool, the sequence's block table: position `p` lives in entry `p / PAGE_TOKENS`.
    pub pages: &'a [Vec<u32>],
    /// Ignored if the graph has no state.
    pub state: StateSlots,
    /// They may cover other positions of the sequence too. Of two that cover the same one, the first counts.
    pub inputs: &'a [InputRows],
    /// Whether its tokens see each other where attention leaves that [to the span](crate::Mask::BySpan).
    pub bidirectional: bool,
}

/// A [`Span`] that owns its data.
#[derive(Serialize, Deserialize)]
pub struct OwnedSpan {
    pub tokens: Vec<u32>,
    pub position: usize,
    pub outputs: usize,
    pub pages: Vec<Vec<u32>>,
    pub state: StateSlots,
    pub inputs: Vec<InputRows>,
    pub bidirectional: bool,
}

impl OwnedSpan {
    pub fn as_span(&self) -> Span<'_> {
        let Self { ref tokens, position, outputs, ref pages, state, ref inputs, bidirectional } = *self;
        Span { tokens, position, outputs, pages, state, inputs, bidirectional }
    }
}

impl<'a> Span<'a> {
    /// What it brings of an input for a position.
    pub fn input(&self, input: InputId, position: usize) -> Option<&'a InputRows> {
        self.inputs.iter().find(|rows| rows.input == input && rows.positions.contains(&position))
    }

    /// The position after the last token.
    pub fn end(&self) -> usize {
        self.position + self.tokens.len()
    }
}

/// Cuts a span of the last step short, as far as its recurrent state is concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rewind {
    /// Where the span starts among the step's tokens.
    pub first_row: usize,
    /// The state is to be that after this many of its tokens.
    pub tokens: usize,
    /// The step must have left the first of these as it was.
    pub state: StateSlots,
}

impl Rewind {
    /// Refuses what would make a kernel leave its buffers. The last step had `rows` tokens, or 0 if it cannot be rewound.
    pub fn validate(spans: &[Self], rows: usize, limits: &Limits) -> Result<()> {
        require((1..=limits.sequences).contains(&spans.len()), || "it rewinds no spans, or too many".into())?;
        let mut end = 0;
        for &Self { first_row, tokens, state } in spans {
            require(first_row >= end && tokens > 0 && first_row + tokens <= rows, || {
                format!("{tokens} tokens from row {first_row} on cannot be rewound")
            })?;
            let last_slot = state.to.max(state.from.unwrap_or(0)) as usize;
            require(last_slot < limits.state_slots, || format!("state slot {last_slot} does not exist"))?;
            end = first_row + tokens;
        }
        Ok(())
    }
}

/// The tokens of several sequences, packed. No sequence has two spans.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    pub spans: &'a [Span<'a>],
}

impl Step<'_> {
    pub fn tokens(&self) -> usize {
        self.spans.iter().map(|span| span.tokens.len()).sum()
    }

    pub fn outputs(&self) -> usize {
        self.spans.iter().map(|span| span.outputs).sum()
    }

    /// Like [`validate`](Self::validate), for either entry of the graph.
    pub fn validate_for(&self, entry: Entry, graph: &Graph, limits: &Limits) -> Result<()> {
        let suits = |drafting: Drafting| drafting.is_block() || self.tokens() == self.spans.len();
        require(entry == Entry::Model || graph.drafting().is_some_and(suits), || {
            "the graph has no draft head that takes such spans".into()
        })?;
        self.validate(graph, limits)
    }

    /// Refuses a step that would make a kernel leave its buffers. Every executor calls this first.
    pub fn validate(&self, graph: &Graph, limits: &Limits) -> Result<()> {
        let counts = [
            ("tokens", self.tokens(), limits.tokens),
            ("sequences", self.spans.len(), limits.sequences),
            ("outputs", self.outputs(), limits.outputs),
        ];
        for (what, count, limit) in counts {
            require(count <= limit, || format!("{count} {what} exceed the limit of {limit}"))?;
        }
        require(!self.spans.is_empty(), || "it has no tokens".into())?;
        let token_limit = graph.token_limit();
        let context = limits.context.min(graph.max_context.unwrap_or(usize::MAX));
        for span in self.spans {
            require(!span.tokens.is_empty() && span.outputs <= span.tokens.len(), || {
                format!("a span of {} tokens has {} outputs", span.tokens.len(), span.outputs)
            })?;
            require(span.end() <= context, || {
                format!("position {} is past the context of {context}", span.end() - 1)
            })?;
            for &token in span.tokens {
                require((token as usize) < token_limit, || {
                    format!("token {token} is outside the vocabulary of {token_limit}")
                })?;
            }
            for InputRows { input, positions, values } in span.inputs {
                let fits =
                    |width: usize| [width, width.saturating_mul(positions.len())].contains(&values.len());
                require(graph.inputs.get(input.0).is_some_and(|input| fits(input.width)), || {
                    format!("{} values do not fit input {} at {positions:?}", values.len(), input.0)
                })?;
            }
            for (pool, (window, &count)) in graph.pools.iter().zip(&limits.pages).enumerate() {
                let seen = window.first_seen(span.position) / PAGE_TOKENS..span.end().div_ceil(PAGE_TOKENS);
                let pages = span.pages.get(pool).and_then(|table| table.get(seen));
                require(
                    pages.is_some_and(|pages| pages.iter().all(|&page| (page as usize) < count)),
                    || format!("a span lacks a page of pool {pool}"),
                )?;
            }
            let last_slot = span.state.to.max(span.state.from.unwrap_or(0)) as usize;
            require(graph.states.is_empty() || last_slot < limits.state_slots, || {
                format!("state slot {last_slot} does not exist")
            })?;
        }
        Ok(())
    }
}

fn require(holds: bool, mistake: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Step(mistake())) }
}
