//! Downloads models into the Hugging Face cache. Internal to dacapo.
//!
//! The hub is asked for the latest files first. The cache stands in when the hub cannot be had.

mod cache;
mod choice;
mod client;
mod download;
mod error;
mod name;
mod progress;
mod resolve;
mod settings;

pub use error::Error;
pub use name::{BadName, ModelName, Repo};
pub use progress::{Progress, Stage};
pub use settings::Hub;

use error::Result;
