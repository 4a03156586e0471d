//! Tiny graphs that compare a back end with the reference, or time it, one operation at a time.
//!
//! A back end may compile a kernel for each shape. So a case keeps one shape and feeds it steps of
//! several sizes, and sizes are spread over the cases instead of being crossed.

mod attention;
mod case;
mod feed;
mod inputs;
mod products;
mod recurrent;
mod rowwise;

pub use case::{Case, Timing, Verdict};

/// The cases that check results.
pub fn tests() -> Vec<Case> {
    [rowwise::tests, products::tests, attention::tests, recurrent::tests]
        .iter()
        .flat_map(|cases| cases())
        .collect()
}

/// The cases worth timing: real models' shapes, each with one step.
pub fn benchmarks() -> Vec<Case> {
    let lists = [rowwise::benchmarks, products::benchmarks, attention::benchmarks, recurrent::benchmarks];
    lists.iter().flat_map(|cases| cases()).collect()
}

/// Limits on the NMSE, by what a fast back end may round.
mod limit {
    /// Only the order of f32 arithmetic differs.
    pub const EXACT: f64 = 1e-7;
    /// Results pass through f16, or come from an approximate exponential or sine.
    pub const HALF: f64 = 1e-6;
    /// Queries, keys, values and the weights between them are all rounded to f16.
    pub const MIXER: f64 = 2e-5;
    /// One operand is rounded to eight bits.
    pub const PRODUCT: f64 = 1e-4;
    /// Several are, one after another, and some have outliers.
    pub const PRODUCTS: f64 = 5e-4;
}
