//! What a caller hears while a model is fetched.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Another process is at work on the same file.
    Wait,
    Download,
    Convert,
    /// The cached copy is used although it may be out of date. The progress's `name` says why.
    Fallback,
}

/// How far the work on the file `name` has come, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    pub stage: Stage,
    pub name: &'a str,
    pub done: u64,
    pub total: u64,
}
