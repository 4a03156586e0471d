//! Compiles a model's kernels into the cache, with no GPU.

use std::collections::HashSet;
use std::sync::Arc;

use dacapo_graph::{Graph, Limits, Result};
use rayon::prelude::*;

use crate::bucket::Bucket;
use crate::driver::nvrtc::Compiler;
use crate::fusion::Fused;
use crate::launch::Launch;
use crate::lower::lower;
use crate::{Target, repack};

#[derive(Clone, Debug)]
pub struct KernelReport {
    pub detail: String,
    pub threads: usize,
    pub shared_bytes: usize,
    pub registers: usize,
    /// What each thread moves to local memory for want of registers.
    pub spilled_bytes: usize,
    /// The compiler could not keep tensor-core work in flight.
    pub serialized: bool,
}

/// Covers loading, prompts of every size and batches of decoding sequences within `limits`.
/// `progress` hears how many kernels there are whenever one is finished.
pub fn compile_ahead(
    graph: Arc<Graph>,
    target: &Target,
    limits: &Limits,
    progress: impl Fn(usize) + Sync,
) -> Result<Vec<KernelReport>> {
    let compiler = Compiler::open(target.clone())?;
    let fused = Fused::new(graph);
    let pieces = fused.weights.matrices.iter().flat_map(|matrix| repack::pieces(&fused.graph, matrix));
    let mut launches: Vec<Launch> = pieces.map(|piece| piece.launch).collect();
    for bucket in Bucket::usual(limits) {
        launches.extend(lower(&fused, target, limits, bucket)?.launches);
    }
    let mut seen = HashSet::new();
    let distinct: Vec<_> = launches.iter().filter(|launch| seen.insert(&launch.kernel)).collect();
    let report = |launch: &&Launch| {
        let log = compiler.compile(&launch.kernel)?.log;
        progress(distinct.len());
        Ok(KernelReport {
            detail: launch.detail(),
            threads: launch.kernel.threads + launch.kernel.helpers,
            shared_bytes: launch.kernel.shared_bytes,
            registers: number_before(&log, " registers"),
            spilled_bytes: number_before(&log, " bytes spill stores"),
            serialized: log.contains("instructions are serialized"),
        })
    };
    distinct.par_iter().map(report).collect()
}

fn number_before(log: &str, words: &str) -> usize {
    log.match_indices(words)
        .filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok())
        .max()
        .unwrap_or(0)
}

pub fn listing(
    graph: Arc<Graph>,
    limits: &Limits,
    tokens: usize,
    outputs: usize,
    decode: bool,
    compile: bool,
) -> String {
    let target = Target::named(&std::env::var("TARGET").unwrap_or("sm_90a".into())).unwrap();
    let launches =
        lower(&Fused::new(graph), &target, limits, Bucket { tokens, outputs, decode }).unwrap().launches;
    let mut seen = HashSet::new();
    let distinct: Vec<_> = launches.iter().filter(|launch| seen.insert(&launch.kernel)).collect();
    let line = |l: &&Launch| {
        let log = if compile {
            Compiler::open(target.clone()).unwrap().compile(&l.kernel).map_or_else(
                |e| {
                    eprintln!("{e}");
                    std::process::exit(1)
                },
                |c| c.log,
            )
        } else {
            String::new()
        };
        let n = launches.iter().filter(|o| o.kernel == l.kernel).count();
        format!(
            "{n:3} {} {:?}x{} {}K r{} spill{} {} {}\n",
            l.detail(),
            l.grid,
            l.kernel.threads,
            l.kernel.shared_bytes >> 10,
            number_before(&log, " registers"),
            number_before(&log, " bytes spill stores"),
            if log.contains("serialized") { "SERIAL" } else { "" },
            l.ops.join(",")
        )
    };
    distinct.par_iter().map(line).collect()
}
