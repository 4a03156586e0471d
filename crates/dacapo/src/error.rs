/// What can go wrong. Every message names the cause and a remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The model file is missing, damaged or of a kind that is not supported.
    #[error("{0}")]
    Model(String),
    /// The device is missing, cannot run the model, or has failed.
    #[error("{0}")]
    Device(String),
    /// The device has too little memory for what was asked of it.
    #[error("{0}")]
    OutOfMemory(String),
    /// An option or a request has a value that makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// The chat template is missing or broken, or refuses the conversation.
    #[error("{0}")]
    Template(String),
    /// The prompt does not fit into the context, or leaves no room for an answer.
    #[error("the prompt has {tokens} tokens, too many for the context of {context}; shorten it or raise -c")]
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the prompt.
        tokens: usize,
        /// The longest sequence that the session holds.
        context: usize,
    },
    /// A [`Format`](crate::Format) cannot be enforced, or a [`Constraint`](crate::Constraint) failed
    /// or allowed no token.
    #[error("the output cannot meet its constraint: {0}")]
    Constraint(String),
    /// A file of dacapo's own cannot be written.
    #[error("{0}")]
    Storage(String),
    /// The model computed logits that are NaN or infinite.
    #[error(
        "the model's logits are NaN or infinite; its weights are probably damaged, so download or \
         convert it again"
    )]
    NotANumber,
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

// These are no `From` implementations, which would make the internal crates' errors public.
impl Error {
    pub(crate) fn model(error: impl std::fmt::Display) -> Self {
        Self::Model(error.to_string())
    }

    pub(crate) fn template(error: impl std::fmt::Display) -> Self {
        Self::Template(error.to_string())
    }

    pub(crate) fn text(error: dacapo_text::Error) -> Self {
        match error {
            dacapo_text::Error::Invalid(message) => Self::Invalid(message),
            dacapo_text::Error::Grammar(message) => Self::Constraint(message),
            _ => Self::template(error),
        }
    }

    pub(crate) fn backend(error: dacapo_graph::Error) -> Self {
        match error {
            dacapo_graph::Error::Shape(_) => Self::model(error),
            dacapo_graph::Error::OutOfMemory { .. } => Self::OutOfMemory(error.to_string()),
            _ => Self::Device(error.to_string()),
        }
    }
}
