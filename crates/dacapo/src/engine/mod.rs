//! The generation loop: continuous batching of requests over one paged KV cache.

mod draft_model;
mod kv;
mod request_state;
mod sampling;
mod scheduler;
mod session;
mod speculation;
mod start;
mod stop;
mod warm_up;

pub use session::{Session, Stats};
