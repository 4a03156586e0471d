//! The CPU back end: vector kernels and a thread pool. Internal to dacapo.
//!
//! Loading interleaves each quantized matrix into [tiles](tile). An executor lowers the graph once into a
//! [plan](plan) of stages, and a step hands the stages to the [pool](pool) in turn.
//!
//! Every sum is taken in an order that depends on the model and the token's position alone, so a
//! token's logits have the same bits whatever the threads, the micro-batch and the rest of the step.
//! The one exception is the delta net's chunked form, which [`Limits::deterministic`] turns off.

#![allow(unsafe_code)]

mod backend;
mod executor;
mod kernels;
mod layout;
mod plan;
mod simd;
mod sys;

pub use backend::{Cpu, INSTRUCTION_SET_VARIABLE};
