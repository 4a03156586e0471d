//! A model as a typed graph, and what a back end must do to run one. Internal to dacapo.
//!
//! A model file describes one token's computation through a [`Builder`]. The resulting [`Graph`]
//! knows nothing of batch sizes, context lengths or devices: those arrive with each [`Step`].

mod adapter;
mod backend;
mod builder;
mod capacity;
pub mod check;
mod draw;
mod error;
mod folder;
mod gradients;
mod graph;
mod op;
mod out_prod;
mod passes;
mod reference;
mod split;
mod step;
mod tensor;
mod training;
mod weight;

pub use adapter::LowRank;
pub use backend::{Backend, Counters, Device, Executor, MemoryNeeds, Resident, Task};
pub use builder::Builder;
pub use capacity::{capacities, capacity};
pub use draw::{Adjustment, Draw, Drawn};
pub use error::{Error, Result};
pub use folder::cache_folder;
pub use graph::{CacheId, Graph, KvCache, Node, NodeId, Profile, Rows, Shape, StateId, WeightId, Window};
pub use op::{Binary, Op, Pairing, Rope, Training, Unary};
pub use out_prod::{OutProd, Repeated, Strided};
pub use reference::{Interpreted, Reference};
pub use split::{Host, HostExecutor, Offload, Pair, Split};
pub use step::{Limits, NO_PAGE, PAGE_TOKENS, Span, StateSlots, Step};
pub use tensor::{Cached, Indices, Tensor};
pub use training::{Batch, Example, NO_TARGET, Trainer, TrainingState, Update};
pub use weight::Weight;
