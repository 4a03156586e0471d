//! Conversations, and the prompts that a model's template makes of them.

use serde_json::{Map, json};

use crate::{Error, Model, Result};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// `system`, `user` or `assistant`, or another role that the template knows.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// A turn of `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

impl Model {
    /// The prompt that asks for the assistant's next turn, ready for
    /// [`Tokenizer::encode`](crate::Tokenizer::encode).
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<String> {
        let messages =
            messages.iter().map(|Message { role, content }| json!({"role": role, "content": content}));
        let variables =
            [("messages".into(), messages.collect()), ("add_generation_prompt".into(), true.into())];
        self.template()?.render(&Map::from_iter(variables)).map_err(Error::template)
    }
}
