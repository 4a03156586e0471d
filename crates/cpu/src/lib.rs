//! The CPU back end: vector kernels and a thread pool. Internal to dacapo.
//!
//! Loading repacks each quantized matrix into tiles. An executor lowers the graph once into a plan of stages, and
//! a step gives the stages to the thread pool in turn. A module may use those listed above it, never those below:
//!
//! | Module | What it holds |
//! |---|---|
//! | `sys` | The machine's cores and memory, the work-stealing thread pool, memory mappings |
//! | `simd` | The vector traits, and a file for each instruction set |
//! | `layout` | Weight tiles, the paged KV cache, recurrent states, an executor's memory |
//! | `kernels` | `quant`, `gemm` (GEMV and MoE too), `attention`, `recurrent` and `rowwise` |
//! | `plan` | Lowering, fusion into stages, and the placement of values |
//! | `executor`, `backend` | Running steps, and the [`Cpu`] itself |
//!
//! Every sum is taken in an order that depends on the model and the token's position alone, so a
//! token's logits have the same bits whatever the threads, the micro-batch and the rest of the step.
//! The one exception is the delta net's chunked form, which
//! [`Limits::deterministic`](dacapo_graph::Limits::deterministic) turns off.

#![allow(unsafe_code)]

mod backend;
mod executor;
mod kernels;
mod layout;
mod plan;
mod simd;
mod sys;

pub use backend::{Cpu, INSTRUCTION_SET_VARIABLE};
