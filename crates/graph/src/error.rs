/// What can go wrong while a graph is built, loaded or run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The sizes that a model file states do not agree with each other.
    #[error("the model's sizes do not fit together: {0}; the file may be damaged, so download it again")]
    Shape(String),
    /// A step breaks the limits that its executor was made with.
    #[error("invalid step: {0}")]
    Step(String),
    /// A back end cannot run this graph. The text names the remedy.
    #[error("{0}")]
    Unsupported(String),
    /// A device or its driver is missing or has failed. The text names the remedy.
    #[error("{0}")]
    Device(String),
    #[error(
        "{device} has {} MiB free but {} MiB are needed; use a smaller context (-c), micro-batch (-ub) or model",
        free >> 20,
        needed.div_ceil(1 << 20)
    )]
    OutOfMemory { device: String, needed: u64, free: u64 },
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
