//! Where things lie within the regions that outlive a launch.

mod inputs;
mod kv;
mod parameters;
mod step;
mod weights;

pub use inputs::{InputLayout, Upload};
pub use kv::{CacheLayout, EntryLayout, EntryVector};
pub use parameters::ParameterLayout;
pub use step::StepLayout;
pub use weights::{Contents, Matrix, MatrixId, WeightLayout};
