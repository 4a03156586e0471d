//! From a graph to a list of typed launches. All of it is plain data: it needs no device and holds no source text.
//!
//! [`fusion`] groups a model's nodes once, and [`lower`] turns the groups into the launches of one [`bucket`].

pub mod argument;
pub mod bucket;
pub mod fusion;
pub mod launch;
pub mod layout;
pub mod lower;
pub mod memory;
pub mod out_prod;
mod overlap;
pub mod persistent;
pub mod program;
pub mod region;
pub mod repack;
mod rewind;
pub mod row_ir;
pub mod sampling;
pub mod training;
