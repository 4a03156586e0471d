//! The kernels, each written once for every instruction set.

pub mod attention;
pub mod dispatch;
pub mod fast_path;
pub mod frame;
pub mod gemm;
mod math;
pub mod quant;
mod recurrent;
mod rowwise;
pub mod stage;
