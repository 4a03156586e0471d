//! Tiny graphs that compare a back end with the reference, or time it, one operation at a time.
//!
//! A back end may compile a kernel for each shape. So a case keeps one shape and feeds it steps of
//! several sizes, and sizes are spread over the cases instead of being crossed.

mod attention;
mod case;
mod expert_models;
mod feed;
mod gemm;
mod gradients;
mod inputs;
mod out_prod;
mod recurrent;
mod rowwise;
mod sampling;
mod selection;
mod sparse;

use std::fmt;
use std::time::Duration;

pub use case::{Case, Timing, Verdict};
pub use expert_models::{ExpertModelReport, check_expert_model};
pub use selection::is_sampled;

use dacapo_graph::{Error, OutProdBackend, Result};

/// Whatever `dacapo ops` can run.
pub trait Check: Send + Sync {
    /// The name of the operation under test.
    fn op(&self) -> &'static str;
    fn params(&self) -> String;
    /// Whether it is little enough work for a GPU's kernels emulated on the host.
    fn is_small(&self) -> bool;
    /// Whether only training needs what it checks.
    fn is_training(&self) -> bool {
        false
    }
    fn test(&self, backend: &dyn OutProdBackend) -> Result<Verdict>;

    fn time(&self, _backend: &dyn OutProdBackend, _duration: Duration) -> Result<Timing> {
        Err(Error::Unsupported("this case cannot be timed".into()))
    }
}

impl fmt::Display for dyn Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({})", self.op(), self.params())
    }
}

fn boxed(cases: Vec<impl Check + 'static>) -> impl Iterator<Item = Box<dyn Check>> {
    cases.into_iter().map(|case| Box::new(case) as Box<dyn Check>)
}

/// [`tests`], then the cases of sampling and of OUT_PROD, which run outside any graph.
pub fn all_tests() -> Vec<Box<dyn Check>> {
    boxed(tests()).chain(boxed(sampling::tests())).chain(boxed(out_prod::tests())).collect()
}

pub fn all_benchmarks() -> Vec<Box<dyn Check>> {
    boxed(benchmarks()).chain(boxed(out_prod::benchmarks())).collect()
}

/// The cases that check gradients, and the optimizer.
pub fn gradients() -> Vec<Box<dyn Check>> {
    boxed(gradients::tests()).collect()
}

/// The few of [`all_tests`] and [`gradients`] that together reach every kernel and block type.
pub fn sample() -> Vec<Box<dyn Check>> {
    let training = gradients().into_iter().filter(selection::is_sampled_training);
    all_tests().into_iter().filter(is_sampled).chain(training).collect()
}

/// The cases that check results.
pub fn tests() -> Vec<Case> {
    [rowwise::tests, gemm::tests, attention::tests, sparse::tests, recurrent::tests]
        .iter()
        .flat_map(|cases| cases())
        .collect()
}

/// The cases worth timing: real models' shapes, each with one step.
fn benchmarks() -> Vec<Case> {
    let lists = [rowwise::benchmarks, gemm::benchmarks, attention::benchmarks, recurrent::benchmarks];
    lists.iter().flat_map(|cases| cases()).collect()
}

/// Limits on the NMSE, by what a fast back end may round.
mod limit {
    /// Only the order of f32 arithmetic differs.
    pub const EXACT: f64 = 1e-7;
    /// Results pass through f16, or come from an approximate exponential or sine.
    pub const HALF: f64 = 1e-6;
    /// Attention and the delta net: queries, keys, values and the weights between them are all rounded to f16.
    pub const TOKEN_MIXER: f64 = 2e-5;
    /// One operand is rounded to eight bits.
    pub const GEMM: f64 = 1e-4;
    /// The operands of several consecutive GEMMs are rounded to eight bits, and some have outliers.
    pub const CHAINED_GEMMS: f64 = 5e-4;
}

#[cfg(test)]
#[test]
fn every_mark_of_the_sample_chooses_a_case() {
    let names: Vec<_> = sample().iter().map(ToString::to_string).collect();
    for mark in selection::MARKS.iter().chain(selection::TRAINING_MARKS) {
        assert!(names.iter().any(|name| name.contains(mark)), "{mark}");
    }
}
