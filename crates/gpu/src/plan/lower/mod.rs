//! Turns a fused graph into the launches of one bucket.
//!
//! For each unit, lowering materializes the inputs, describes the work to [`crate::select`], and binds the
//! selected kernel's arguments. Then the buffers between the launches get their offsets in the arena.

mod attention;
mod attention_backward;
mod context;
mod exchange;
mod gemm;
mod gemm_input;
mod gemv;
mod logit_chunks;
mod lookup;
mod lora;
mod materialize;
mod moe;
mod offload;
mod recurrent;
mod recurrent_backward;
mod requirement;
mod row_program;
#[cfg(test)]
mod tests;
mod top_blocks;
mod training;

use context::Lowering;
use dacapo_graph::{ArenaLayout, Error, Lifetime, Limits, Op, Recurrence, Result, Rows};
use requirement::Requirement;

use super::bucket::Bucket;
use super::fusion::{Alone, Fused, Unit};
use super::launch::Launch;
use super::region::{ALIGNMENT, Region};
use super::{overlap, rewind};
use crate::select::Target;

/// The most blocks along a grid's second and third axes, and in Vulkan along its first too.
const MAX_GRID_BLOCKS: usize = 65_535;

/// All that one bucket's steps do on the device.
pub struct Plan {
    pub bucket: Bucket,
    pub launches: Vec<Launch>,
    /// If its steps can be rewound, the launches that do that: those of its recurrences.
    pub rewind: Vec<Launch>,
    /// The offset of each [`Region::Buffer`].
    pub arena: ArenaLayout,
}

pub fn lower(fused: &Fused, target: &Target, limits: &Limits, bucket: Bucket) -> Result<Plan> {
    let (graph, mut lowering) = (&*fused.graph, Lowering::new(fused, target, limits, bucket));
    let is_chunked = |&unit: &Unit| {
        fused.logits.as_ref().is_some_and(|logits| logits.nodes.contains(&fused.nodes_of(unit)[0].0))
    };
    for units in fused.units.chunk_by(|one, next| is_chunked(one) == is_chunked(next)) {
        let lower_units =
            |lowering: &mut Lowering<'_>| units.iter().try_for_each(|&unit| lower_unit(lowering, unit));
        match &fused.logits {
            Some(logits) if is_chunked(&units[0]) => lowering.in_chunks(logits, lower_units)?,
            _ => lower_units(&mut lowering)?,
        }
    }

    // A step without outputs skips the last attention, but must still write that layer's KV cache.
    let appends = graph.ids().filter(|&id| matches!(graph[id].op, Op::Append(_)));
    lowering.materialize(Rows::Tokens, appends.map(Requirement::Append).collect());
    if bucket.outputs > 0 {
        lowering.materialize(Rows::Outputs, vec![Requirement::F32Rows(graph.logits())]);
    }
    let Lowering { mut launches, buffers, mut recurrences, mut recurrence_inputs, .. } = lowering;
    overlap::reserve_shared_memory(&mut launches, target);
    if !bucket.is_rewindable(limits) {
        recurrences.clear();
        recurrence_inputs.clear();
    }
    let recurrences = recurrences.into_iter().map(|index| launches[index].clone());
    let rewind =
        if target.shaders().is_some() { recurrences.collect() } else { rewind::launches(recurrences) };
    launches.iter().try_for_each(|launch| check_fits(launch, target))?;
    Ok(Plan { bucket, arena: arena(&launches, &buffers, &recurrence_inputs), rewind, launches })
}

fn lower_unit(lowering: &mut Lowering<'_>, unit: Unit) -> Result<()> {
    let (fused, graph) = (lowering.fused, lowering.graph);
    let nodes = fused.nodes_of(unit);
    if lowering.capacity(nodes[0]) == 0 {
        return Ok(());
    }
    nodes.iter().for_each(|node| lowering.done[node.0] = true);
    let launch = match unit {
        Unit::Gemm(index) => lowering.gemm(&fused.gemms[index]),
        Unit::UpProjections(index) => lowering.up_projections(&fused.gemms[index]),
        Unit::Alone(node, op) => match op {
            Alone::Lookup(table) => lowering.lookup(node, table),
            Alone::Attention(scores) => lowering.attention(node, scores)?,
            Alone::TopBlocks { cache, block } => lowering.top_blocks(node, cache, block),
            Alone::Recurrence(Recurrence::Convolution { taps, state }) => {
                lowering.convolution(node, taps, state)
            }
            Alone::Recurrence(Recurrence::LinearAttention { state, scan }) => {
                lowering.delta_net(node, state, scan)?
            }
            Alone::HostOffload(subgraph) => lowering.host_offload(node, subgraph),
            Alone::Exchange(exchange) => lowering.exchange(node, exchange),
            Alone::Input => {
                return Err(Error::Unsupported("a GPU cannot run the host's side of a split model".into()));
            }
            Alone::Loss { cap } => lowering.loss(node, cap),
            Alone::LossGradient { cap } => lowering.loss_gradient(node, cap),
            Alone::OutProd(parameter) => lowering.out_prod(node, parameter)?,
            Alone::TransposedInPlace(weight) => lowering.transposed_in_place(node, weight)?,
            Alone::AttentionGradient(scores) => lowering.attention_backward(node, scores),
            Alone::ConvolutionGradient(taps) => lowering.convolution_backward(node, taps),
            Alone::LinearAttentionGradient(scan) => lowering.delta_net_backward(node, scan),
        },
    };
    lowering.launches.push(launch.covers(nodes.iter().map(|&node| graph[node].op.name())));
    Ok(())
}

fn check_fits(launch: &Launch, target: &Target) -> Result<()> {
    let remedy = if launch.kernel.block.shared_bytes > target.size.shared_bytes {
        "needs more shared memory than this GPU has; run the model with --device cpu"
    } else if launch.grid[usize::from(target.shaders().is_none())..]
        .iter()
        .any(|&blocks| blocks > MAX_GRID_BLOCKS)
    {
        "needs more blocks than a launch can have; use a smaller micro-batch (-ub)"
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(format!("{} {remedy}", launch.detail())))
}

/// A buffer is alive during every launch that names it, so a launch's inputs and outputs never overlap.
/// Those that are `kept` share their memory with no other.
fn arena(launches: &[Launch], sizes: &[usize], kept: &[Region]) -> ArenaLayout {
    let mut lifetimes: Vec<_> = sizes.iter().map(|&size| Lifetime { live: 0..0, size }).collect();
    for (index, launch) in launches.iter().enumerate() {
        for region in launch.regions() {
            if let Region::Buffer(buffer) = region {
                lifetimes[buffer].use_at(index);
            }
        }
    }
    for region in kept {
        if let Region::Buffer(buffer) = *region {
            lifetimes[buffer].live = 0..launches.len();
        }
    }
    ArenaLayout::first_fit(&lifetimes, ALIGNMENT)
}
