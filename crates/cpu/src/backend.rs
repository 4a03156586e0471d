//! The CPU as a [`Backend`].

use std::sync::Arc;

use dacapo_graph::{
    Backend, Device, Error, Graph, InterpretedTrainer, Limits, MemoryNeeds, OutProd, OutProdBackend, Profile,
    Resident, Result, Trainer,
};

use crate::executor::{Blueprint, Model};
use crate::kernels::dispatch::{self, Kernels};
use crate::kernels::gemm::out_prod;
use crate::layout::weights::{WeightLayout, Weights};
use crate::sys::host::{self, DEVICE_NAME};
use crate::sys::pool::ThreadPool;

/// The environment variable that names the instruction set to use instead of the best one.
pub const INSTRUCTION_SET_VARIABLE: &str = "DACAPO_CPU_ISA";

const MAX_THREADS: usize = 1024;

/// This machine's processor. Clones share their threads.
#[derive(Clone)]
pub struct Cpu {
    kernels: Arc<dyn Kernels>,
    pool: Arc<ThreadPool>,
}

impl Cpu {
    /// Without a count, there is a thread for each physical core that the process may use.
    pub fn new(threads: Option<usize>) -> Result<Self> {
        let forced = std::env::var_os(INSTRUCTION_SET_VARIABLE).filter(|name| !name.is_empty());
        let best = Self::instruction_sets()[0];
        Self::with_instruction_set(
            threads,
            &forced.as_ref().map_or(best.into(), |name| name.to_string_lossy()),
        )
    }

    /// Uses one of [`Self::instruction_sets`].
    pub fn with_instruction_set(threads: Option<usize>, name: &str) -> Result<Self> {
        let found =
            dispatch::available().into_iter().find(|kernels| kernels.name().eq_ignore_ascii_case(name));
        let kernels = found.ok_or_else(|| {
            Error::Device(format!(
                "this CPU has no kernels named {name:?}; set {INSTRUCTION_SET_VARIABLE} to {}, or unset it",
                Self::instruction_sets().join(" or ")
            ))
        })?;
        let threads = threads.unwrap_or_else(host::cores);
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Device(format!(
                "cannot run on {threads} threads; give -t from 1 to {MAX_THREADS}"
            )));
        }
        let pool = ThreadPool::new(threads).map_err(|error| {
            Error::Device(format!("cannot start {threads} threads ({error}); ask for fewer with -t"))
        })?;
        Ok(Self { kernels, pool: Arc::new(pool) })
    }

    /// Those that this machine runs, best first.
    pub fn instruction_sets() -> Vec<&'static str> {
        dispatch::available().iter().map(|kernels| kernels.name()).collect()
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        let threads = self.threads();
        let plural = if threads == 1 { "" } else { "s" };
        let description =
            format!("{} ({}, {threads} thread{plural})", host::processor(), self.kernels.name());
        Device { name: DEVICE_NAME.into(), description }
    }

    fn free_memory(&self) -> Option<u64> {
        host::free_memory()
    }

    fn preferred_micro_batch(&self, profile: Profile) -> Option<usize> {
        // An expert sees only a small share of the tokens, which must pay for unpacking its weights.
        Some(if profile.experts { 1024 } else { 512 })
    }

    fn memory_needs(&self, graph: &Graph, limits: &Limits) -> Result<MemoryNeeds> {
        let layout = WeightLayout::of(graph);
        let blueprint = Blueprint::new(graph, &layout, limits, self.threads());
        Ok(MemoryNeeds {
            weights: (layout.bytes + layout.mapped_bytes) as u64,
            caches: blueprint.cache_bytes() as u64,
            scratch: blueprint.scratch_bytes() as u64,
        })
    }

    fn load(&self, graph: Arc<Graph>) -> Result<Arc<dyn Resident>> {
        let weights = Weights::load(
            &graph,
            &|block_type, rows, tile| self.kernels.repack(block_type, rows, tile),
            &self.pool,
        )?;
        Ok(Arc::new(Model { kernels: self.kernels.clone(), pool: self.pool.clone(), graph, weights }))
    }

    fn trainer(&self, graph: Arc<Graph>, tokens: usize) -> Result<Box<dyn Trainer>> {
        let needed = InterpretedTrainer::bytes(&graph, tokens);
        match self.free_memory() {
            Some(free) if free < needed => {
                Err(Error::OutOfMemory { device: DEVICE_NAME.into(), needed, free })
            }
            _ => Ok(Box::new(InterpretedTrainer::new(graph, tokens, self.threads(), out_prod::compute)?)),
        }
    }
}

impl OutProdBackend for Cpu {
    fn out_prod(&self, product: &OutProd) -> Result<Vec<f32>> {
        Ok(out_prod::compute(product))
    }
}

#[cfg(test)]
mod tests {
    use dacapo_conformance::ops;

    use super::*;
    use crate::kernels::dispatch::set;
    use crate::simd::{Pair, Portable};

    #[test]
    fn the_paths_of_avx512_match_the_reference_on_any_processor() {
        let wide = Pair(Portable::<true>);
        let cpu =
            Cpu { kernels: set("roomy", Portable, wide, wide), pool: Arc::new(ThreadPool::new(2).unwrap()) };
        for case in ops::tests().iter().filter(|case| case.is_small()) {
            let verdict = case.test(&cpu).unwrap();
            assert!(verdict.passed(), "{case}: {verdict}");
        }
    }
}
