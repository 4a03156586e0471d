//! A graph as a list of stages, with a place for every value. One plan serves steps of every size.
//!
//! A stage is one job for the threads. Work that stays within a row is fused: a thread takes a row
//! through all the stage's instructions, and values that no other stage reads never leave its
//! scratch. Products that do not depend on each other also share a stage.

mod lower;
mod place;
mod profile;

use crate::kernels::stage::{Buffer, Stage};

pub struct Plan {
    pub stages: Vec<Stage>,
    pub logits: Buffer,
    pub arena_words: usize,
    /// What each thread needs for the buffers whose home is [`Location::Thread`].
    pub thread_words: usize,
}
