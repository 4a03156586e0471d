//! The size of each allocation of an executor. They are fixed when it starts, and no step outgrows them.

use dacapo_graph::{Entry, Limits, Result};

use super::bucket::Bucket;
use super::fusion::Fused;
use super::layout::{CacheLayout, InputLayout, MatrixId, StepLayout};
use super::lower::{Plan, lower};
use super::program::Program;
use super::region::{FLAG_BYTES, PREFETCH_TOKEN_BYTES, Region};
use super::sampling::{MAX_ROUTE_BYTES, Sampler};
use crate::select::Target;
use crate::select::gemm::tiled;

pub struct MemorySizes {
    pub caches: usize,
    pub arena: usize,
    pub logits: usize,
    pub step: usize,
    pub inputs: usize,
    pub samples: usize,
    /// The two slots that streamed weights pass through.
    pub streaming_slots: usize,
}

impl MemorySizes {
    pub fn new(program: &Program, target: &Target, limits: &Limits) -> Result<Self> {
        let graph = &program.plain.graph;
        let (mut arena, sampler) = (0, Sampler::new(graph, limits));
        let largest @ [prefill, decode, _] = Bucket::largest(limits);
        let buckets = largest.into_iter().chain(Bucket::largest_rewindable(limits));
        let blocks = graph.drafting().filter(|drafting| drafting.is_block()).map(|_| prefill);
        let drafting =
            graph.drafting().map(|_| decode).into_iter().chain(blocks).map(|it| (Entry::DraftHead, it));
        for (entry, bucket) in buckets.map(|bucket| (Entry::Model, bucket)).chain(drafting) {
            arena =
                arena.max(lower(program.fused(entry, bucket, limits), target, limits, bucket)?.arena.size);
        }
        Ok(Self {
            caches: CacheLayout::new(graph, limits).bytes,
            // A smaller bucket may use Stream-K where the largest ones do not.
            arena: arena + tiled::max_workspace_bytes(target),
            logits: 4 * limits.outputs * graph.output_width(),
            step: StepLayout::max_bytes(limits) + limits.sequences * MAX_ROUTE_BYTES,
            inputs: InputLayout::new(graph, limits).bytes,
            samples: sampler.map_or(0, |sampler| sampler.bytes()),
            streaming_slots: program
                .streaming(limits.tokens, limits)
                .map_or(0, |fused| 2 * slot_bytes(fused)),
        })
    }

    /// All but the caches.
    pub fn scratch(&self) -> usize {
        let fixed = FLAG_BYTES + PREFETCH_TOKEN_BYTES;
        self.arena + self.logits + self.step + self.inputs + self.samples + self.streaming_slots + fixed
    }
}

/// A plan for the steps of `bucket` that fits the arena of [`MemorySizes`].
///
/// Lowering every bucket beforehand would take too long, so the arena is sized for the largest ones. If a smaller
/// bucket needs more than that, its steps run in the largest bucket of their kind.
pub fn plan_within(
    program: &Program,
    target: &Target,
    limits: &Limits,
    (entry, bucket): (Entry, Bucket),
    arena_bytes: usize,
) -> Result<Plan> {
    let plan = |bucket: Bucket| lower(program.fused(entry, bucket, limits), target, limits, bucket);
    let own = plan(bucket)?;
    if own.arena.size <= arena_bytes { Ok(own) } else { plan(bucket.largest_of_kind(limits)) }
}

/// The most streamed weights that one launch needs.
fn slot_bytes(fused: &Fused) -> usize {
    let streamed = |matrices: &mut dyn Iterator<Item = MatrixId>| -> usize {
        let regions = matrices.map(|matrix| fused.weights[matrix].tiles.region);
        regions.filter_map(Region::streamed).map(|matrix| fused.weights.streamed[matrix]).sum()
    };
    let of_launches = fused.gemms.iter().flat_map(|gemm| {
        [
            streamed(&mut gemm.segments.iter().map(|segment| segment.matrix)),
            streamed(&mut gemm.up_projections.iter().map(|up| up.matrix)),
        ]
    });
    of_launches.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use dacapo_graph::{capacities, capacity};
    use dacapo_models::fixtures::Fixture;

    use super::*;

    fn every_bucket(limits: &Limits) -> Vec<Bucket> {
        let mut buckets = Vec::new();
        for tokens in capacities(limits.tokens) {
            for outputs in [0].into_iter().chain(capacities(tokens.min(limits.outputs))) {
                buckets.push(Bucket { tokens, outputs, decode: false });
                let may_decode = tokens <= capacity(limits.sequences);
                buckets.extend(may_decode.then_some(Bucket { tokens, outputs, decode: true }));
            }
        }
        buckets
    }

    #[test]
    fn no_bucket_outgrows_the_arena() {
        let graph = dacapo_models::build(&Fixture::load("qwen35moe").file).unwrap().graph;
        let pages = vec![8; graph.pools.len()];
        let limits = Limits {
            tokens: 40,
            sequences: 5,
            outputs: 6,
            context: 64,
            pages,
            state_slots: 5,
            rewind_tokens: 6,
            deterministic: false,
        };
        let (program, target) = (Program::whole(Arc::new(graph)), Target::named("sm_90a").unwrap());
        let arena = MemorySizes::new(&program, &target, &limits).unwrap().arena;
        for bucket in every_bucket(&limits) {
            let own = plan_within(&program, &target, &limits, (Entry::Model, bucket), arena).unwrap();
            assert!(own.bucket == bucket && own.arena.size <= arena, "{bucket:?}");

            // What would run if the bucket's own plan did not fit.
            let other = plan_within(&program, &target, &limits, (Entry::Model, bucket), 0).unwrap();
            let Bucket { tokens, outputs, decode } = other.bucket;
            assert!(
                Bucket::largest(&limits).contains(&other.bucket) && other.arena.size <= arena,
                "{bucket:?}"
            );
            assert!(tokens >= bucket.tokens && outputs >= bucket.outputs, "{bucket:?}");
            assert!((outputs == 0) == (bucket.outputs == 0) && (bucket.decode || !decode), "{bucket:?}");
        }
    }
}
