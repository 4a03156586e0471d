//! A model as a typed graph, and what a back end must do to run one. Internal to dacapo.
//!
//! A model file describes one token's computation through a [`Builder`]. The resulting [`Graph`]
//! knows nothing of batch sizes, context lengths or devices: those arrive with each [`Step`].
//!
//! A module may use those listed above it, never those below:
//!
//! | Module | What it holds |
//! |---|---|
//! | `arena`, `capacity` | The memory planner and the batch-size buckets that back ends share |
//! | `ir` | The graph, its operations and their classes |
//! | `step`, `sampling` | What an executor is given: packed sequences, and how to sample from their logits |
//! | `builder` | The tensors that model files compute with |
//! | `passes` | LoRA adapters, gradients, padded heads, and the splits between a device and its host or among ranks |
//! | `backend` | The traits that a back end implements |
//! | `parallel` | Several devices as one back end, in one process or in several |
//! | `reference` | The plain f32 definition of every operation |

mod arena;
mod backend;
mod builder;
mod capacity;
mod error;
mod folder;
mod ir;
mod parallel;
mod passes;
mod reference;
mod sampling;
mod step;

pub use arena::{ArenaLayout, Lifetime};
pub use backend::{
    AsyncExecutor, Backend, Batch, CacheAccess, CachePart, Counters, Device, DeviceRows, Example, Executor,
    Forwarded, Health, Host, HostExecutor, Measurement, MemoryNeeds, NO_TARGET, OutProd, OutProdBackend,
    Peers, Resident, Share, SplitBackend, Strided, Task, Trainer, TrainingState, Update,
};
pub use builder::{Builder, Cached, Indices, Positions, Tensor};
pub use capacity::{capacities, capacity};
pub use error::{Error, Result};
pub use folder::cache_folder;
pub use ir::{
    Binary, CacheId, DraftHead, Drafting, Entry, Exchange, Extras, Graph, InputId, KvCache, Mask,
    NORMAL_LOGIT, NgramHash, NgramHead, Node, NodeId, Op, OpClass, Pairing, Profile, Recurrence, Rope, RowOp,
    Rows, Scan, Shape, StateId, TokenInput, Training, Unary, Weight, WeightId, Window,
};
pub use parallel::{Group, Membership, Parallelism};
pub use passes::{HeadSizes, LogitNodes, LowRank, Offload, Split};
pub use reference::{InterpretedTrainer, Reference};
pub use sampling::{Adjustment, Reading, Readout, SampleParams, Sampled, Score, Scores, has_broken_logit};
pub use step::{InputRows, Limits, NO_PAGE, OwnedSpan, PAGE_TOKENS, Rewind, Span, StateSlots, Step};
