/// Why a vocabulary, a template or a request cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A tokenizer key is missing or has the wrong type.
    #[error(transparent)]
    Gguf(#[from] dacapo_gguf::Error),
    /// The file's tokenizer is damaged or of an unknown kind.
    #[error("{0}")]
    Vocabulary(String),
    /// The template does not parse, fails while it runs, or exceeds a limit.
    #[error("the chat template failed: {0}")]
    Template(String),
    /// The template itself called `raise_exception`.
    #[error("the chat template refuses this conversation: {0}")]
    Refused(String),
    /// Messages or tools are malformed. The text starts with the field.
    #[error("{0}")]
    Invalid(String),
    /// A schema or grammar is malformed, or asks for something that cannot be enforced.
    #[error("{0}")]
    Grammar(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
