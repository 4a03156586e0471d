//! Runs plans on a device.

pub mod draws;
pub mod executor;
pub mod lone_product;
pub mod profile;
pub mod repack;
pub mod replay;
pub mod run_ahead;
pub mod streaming;
pub mod training;
