//! Turns a fused graph into the launches of one bucket. It touches no driver.

mod adapters;
mod attention;
mod attention_gradient;
mod experts;
mod handover;
mod lookup;
mod materialize;
mod matmul;
mod matvec;
mod product;
mod recurrent;
mod relay;
mod row_program;
mod training;

use std::collections::HashMap;

use dacapo_graph::{Error, Graph, Limits, NodeId, Op, Result, Rows};

use crate::Target;
use crate::plan::arena::Arena;
use crate::plan::bucket::Bucket;
use crate::plan::fusion::{Fused, Unit};
use crate::plan::launch::{F32Rows, Launch, Operand, Place, Pointer};
use crate::plan::memory::CacheLayout;
use crate::plan::step_data::StepLayout;
use materialize::Requirement;

/// The most blocks along a grid's second and third axes.
const GRID_LIMIT: usize = 65_535;

pub struct Lowered {
    pub launches: Vec<Launch>,
    pub arena: Arena,
}

pub fn lower(fused: &Fused, target: &Target, limits: &Limits, bucket: Bucket) -> Result<Lowered> {
    let graph = &*fused.graph;
    let mut lowering = Lowering {
        fused,
        graph,
        target,
        bucket,
        deterministic: limits.deterministic,
        spans: bucket.spans(limits),
        step: StepLayout::new(bucket, limits),
        caches: CacheLayout::new(graph, limits),
        launches: Vec::new(),
        buffers: Vec::new(),
        done: vec![false; graph.nodes.len()],
        stored: HashMap::new(),
        operands: HashMap::new(),
        written: HashMap::new(),
        sortings: HashMap::new(),
    };
    fused.units.iter().try_for_each(|&unit| lowering.unit(unit))?;

    // A step without outputs has skipped the attention that would have asked for the last cache entries.
    let appends =
        graph.ids().filter(|&id| matches!(graph[id].op, Op::Append(_))).map(Requirement::Append).collect();
    lowering.materialize(Rows::Tokens, appends);
    if bucket.outputs > 0 {
        lowering.materialize(Rows::Outputs, vec![Requirement::F32Rows(graph.logits())]);
    }
    lowering.launches.iter().try_for_each(|launch| check_fits(launch, target))?;
    Ok(Lowered { arena: Arena::plan(&lowering.launches, &lowering.buffers), launches: lowering.launches })
}

fn check_fits(launch: &Launch, target: &Target) -> Result<()> {
    let remedy = if launch.kernel.shared_bytes > target.shared_bytes {
        "needs more shared memory than this GPU has; run the model with --device cpu"
    } else if launch.grid[1..].iter().any(|&blocks| blocks > GRID_LIMIT) {
        "needs more blocks than a launch can have; use a smaller micro-batch (-ub)"
    } else {
        return Ok(());
    };
    Err(Error::Unsupported(format!("{} {remedy}", launch.detail())))
}

struct Lowering<'a> {
    fused: &'a Fused,
    graph: &'a Graph,
    target: &'a Target,
    bucket: Bucket,
    /// A row's results must not depend on the bucket, so every choice that orders a sum has to ignore it.
    deterministic: bool,
    spans: usize,
    step: StepLayout,
    caches: CacheLayout,
    launches: Vec<Launch>,
    /// The size of each [`Place::Buffer`].
    buffers: Vec<usize>,
    /// The nodes that a launch so far computes, or that the launch in the making will.
    done: Vec<bool>,
    /// The nodes whose values are in memory.
    stored: HashMap<NodeId, F32Rows>,
    /// By a product's input: the operand that an earlier launch wrote for it.
    operands: HashMap<NodeId, Operand>,
    /// Every node that has become an operand, which the backward pass reads instead of its f32 rows.
    written: HashMap<NodeId, Operand>,
    /// By the node that chooses the experts.
    sortings: HashMap<NodeId, experts::Sorting>,
}

impl Lowering<'_> {
    fn unit(&mut self, unit: Unit) -> Result<()> {
        let nodes = match &unit {
            Unit::Lookup(node, _) | Unit::Single(node) => std::slice::from_ref(node),
            &Unit::FusedGemm(index) => &self.fused.products[index].nodes,
        };
        if self.capacity(nodes[0]) == 0 {
            return Ok(());
        }
        nodes.iter().for_each(|node| self.done[node.0] = true);
        let launch = match unit {
            Unit::Lookup(node, matrix) => self.lookup(node, &self.fused.weights[matrix]),
            Unit::FusedGemm(index) => self.product(&self.fused.products[index]),
            Unit::Single(node) => match self.graph[node].op {
                Op::Attention { cache, scale, cap } => self.attention(node, cache, scale, cap)?,
                Op::Convolution { taps, state } => self.convolution(node, taps, state),
                Op::DeltaNet { state } => self.delta_net(node, state)?,
                Op::HostOffload(part) => self.handover(node, part),
                Op::Training(op) => self.training(node, op)?,
                _ => unreachable!("no other operation is a unit by itself"),
            },
        };
        self.launches.push(launch.covers(nodes.iter().map(|&node| self.graph[node].op.name()), 0));
        Ok(())
    }

    /// The rows that the bucket has room for.
    fn capacity(&self, node: NodeId) -> usize {
        self.bucket.rows(self.graph[node].rows)
    }

    fn launch(&self, name: &'static str, threads: usize, rows: Rows) -> Launch {
        Launch::new(name, threads).pointer("const RowInfo* rows", self.step.rows(rows))
    }

    fn buffer(&mut self, bytes: usize) -> Pointer {
        self.buffers.push(bytes);
        Place::Buffer(self.buffers.len() - 1).at(0)
    }

    /// Room for rows of `width` values, the first of which are `node`'s.
    fn room_for(&mut self, node: NodeId, width: usize) -> F32Rows {
        let first = if node == self.graph.logits() {
            Place::Logits.at(0)
        } else {
            self.buffer(4 * self.capacity(node) * width)
        };
        F32Rows { first, stride: width }
    }

    /// Gives `node` a place in memory, for the launch in the making to write.
    fn store(&mut self, node: NodeId) -> F32Rows {
        let values = self.room_for(node, self.graph[node].shape.width());
        self.stored.insert(node, values);
        values
    }

    /// Where a node's rows are, if they or the rows that they are a plain piece of are in memory.
    fn values(&self, id: NodeId) -> Option<F32Rows> {
        let node = &self.graph[id];
        self.stored.get(&id).copied().or_else(|| match node.op {
            Op::Reshape => self.values(node.inputs[0]),
            Op::Slice { start } if node.shape.heads == 1 => Some(self.values(node.inputs[0])?.skip(start)),
            _ => None,
        })
    }

    /// Room for `rows` rows of `width` halves.
    fn operand(&mut self, rows: usize, width: usize, tile: usize, scaled: bool) -> Operand {
        let rows = rows.next_multiple_of(tile);
        Operand { values: self.buffer(2 * rows * width), scales: scaled.then(|| self.buffer(4 * rows)), tile }
    }

    /// What a node's f32 rows take.
    fn bytes_of(&self, node: NodeId) -> usize {
        4 * self.capacity(node) * self.graph[node].shape.width()
    }
}

/// Kernels move the values of a head 32 at a time.
fn check_head_sizes(what: &str, sizes: [usize; 2], most: usize) -> Result<()> {
    match sizes.into_iter().find(|size| !size.is_multiple_of(32) || *size > most) {
        None => Ok(()),
        Some(size) => Err(Error::Unsupported(format!(
            "on a GPU the heads of {what} must be a multiple of 32 up to {most}, not {size}; run the model with --device cpu"
        ))),
    }
}
