//! Compiles a model's kernels into the cache, with no GPU.

use std::collections::HashSet;
use std::sync::Arc;

use dacapo_graph::{Graph, Limits, Result};
use rayon::prelude::*;

use crate::backend::preferred_micro_batch;
use crate::bucket::Bucket;
use crate::draws::Draws;
use crate::driver::nvrtc::Compiler;
use crate::fusion::Fused;
use crate::launch::{Launch, Place};
use crate::lower::lower;
use crate::step_data::StepLayout;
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

/// Covers loading, and the [usual](Bucket::usual) steps of up to `micro_batch` tokens and `sequences` sequences.
pub fn compile_ahead(
    graph: Arc<Graph>,
    target: &Target,
    micro_batch: Option<usize>,
    sequences: usize,
) -> Result<Vec<KernelReport>> {
    let tokens = micro_batch.unwrap_or(preferred_micro_batch(graph.profile()));
    let limits = limits_for(&graph, tokens, sequences);
    compile(&launches_of(graph, target, &limits, &Bucket::usual(&limits))?, target)
}

/// No kernel depends on the sizes of the caches.
fn limits_for(graph: &Graph, tokens: usize, sequences: usize) -> Limits {
    let pages = vec![1; graph.pools.len()];
    Limits {
        tokens,
        sequences,
        outputs: sequences.min(tokens),
        context: tokens,
        pages,
        state_slots: sequences,
        deterministic: false,
    }
}

fn launches_of(
    graph: Arc<Graph>,
    target: &Target,
    limits: &Limits,
    buckets: &[Bucket],
) -> Result<Vec<Launch>> {
    let fused = Fused::new(graph);
    let pieces = fused.weights.matrices.iter().flat_map(|matrix| repack::pieces(&fused.graph, matrix));
    let mut launches: Vec<Launch> = pieces.map(|piece| piece.launch).collect();
    let (draws, layout) = (Draws::new(&fused.graph, limits), StepLayout::new(buckets[0], limits));
    launches.extend((draws.most_rows() > 0).then(|| draws.launch(1, Place::Step.at(0), layout)));
    for &bucket in buckets {
        launches.extend(lower(&fused, target, limits, bucket)?.launches);
    }
    Ok(launches)
}

fn compile(launches: &[Launch], target: &Target) -> Result<Vec<KernelReport>> {
    let compiler = Compiler::open(target.clone())?;
    let mut seen = HashSet::new();
    let distinct: Vec<_> = launches.iter().filter(|launch| seen.insert(&launch.kernel)).collect();
    let report = |launch: &&Launch| {
        let log = compiler.compile(&launch.kernel)?.log;
        Ok(KernelReport {
            detail: launch.detail(),
            threads: launch.kernel.threads + launch.kernel.helpers,
            shared_bytes: launch.kernel.shared_bytes,
            registers: number_before(&log, " registers"),
            spilled_bytes: number_before(&log, " bytes spill stores"),
            serialized: log.contains("instructions are serialized"),
        })
    };
    distinct.par_iter().with_max_len(1).map(report).collect()
}

fn number_before(log: &str, words: &str) -> usize {
    log.match_indices(words)
        .filter_map(|(at, _)| log[..at].rsplit(' ').next()?.parse().ok())
        .max()
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use dacapo_gguf::BlockType;
    use dacapo_graph::check::ops;
    use dacapo_models::fixtures::{Fixture, training_graph};

    use super::*;
    use crate::training::Blueprint;

    /// The first launch of each kernel file with each set of block types, for a token and for a prompt.
    fn sample_launches(target: &Target) -> Vec<Launch> {
        let product_of = |stored: BlockType| {
            let is_wanted = |case: &ops::Case| case.params.starts_with(&format!("type_a={stored},m=333,"));
            ops::tests().into_iter().find(is_wanted).expect("every block type has a product").graph().unwrap()
        };
        let odd_heads = ops::tests().into_iter().find(|case| case.params.starts_with("hsk=96,hsv=96"));
        let models = ["qwen35moe", "deepseek2", "gemma3n"]
            .map(|name| dacapo_models::build(&Fixture::load(name).file).unwrap().graph);
        let wide_heads =
            ops::tests().into_iter().find(|case| case.params.starts_with("hsk=128,hsv=128,nh=8"));
        let quantized =
            ops::tests().into_iter().find(|case| case.params.starts_with("type_k=q8_0,type_v=q8_0,hsk=128"));
        let attention = [odd_heads, wide_heads, quantized].map(|case| case.unwrap().graph().unwrap());
        let mut launches = vec![Launch::new("stamp", 32)];
        for graph in BlockType::ALL.map(product_of).into_iter().chain(attention).chain(models) {
            let limits = Limits { outputs: 512, ..limits_for(&graph, 512, 1) };
            let buckets =
                [(1, true), (512, false)].map(|(tokens, decode)| Bucket { tokens, outputs: tokens, decode });
            launches.extend(launches_of(Arc::new(graph), target, &limits, &buckets).unwrap());
        }
        let trained = training_graph(&Fixture::load("gemma2"));
        launches.extend(Blueprint::new(trained, target, 512).unwrap().lowered.launches);
        let mut seen = HashSet::new();
        launches.retain(|launch| {
            let types: Vec<_> =
                BlockType::ALL.into_iter().filter(|stored| launch.sizes.contains(stored.name())).collect();
            let ops = if launch.kernel.name == "rows" {
                &launch.ops[..]
            } else {
                &launch.ops[launch.ops.len().saturating_sub(1)..]
            };
            seen.insert((launch.kernel.name, format!("{types:?}{ops:?}")))
        });
        launches
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn every_kernel_compiles_for_every_target() {
        for name in Target::NAMES {
            let target = Target::named(name).unwrap();
            let launches = sample_launches(&target);
            let covered: BTreeSet<_> = launches.iter().map(|launch| launch.kernel.name).collect();
            let missing: Vec<_> = crate::kernel::names().filter(|name| !covered.contains(name)).collect();
            assert_eq!(missing, if target.hopper { &[][..] } else { &["attend_groups"] }, "{name}");
            for report in compile(&launches, &target).unwrap() {
                assert!(report.registers > 0 && !report.serialized, "{name}: {report:?}");
            }
        }
    }
}
