//! Shares out a stage's products. Plain, per-head and expert products differ only in which heads of
//! which rows meet each group of a weight, so all become batches of such slots.

mod block_dot;
mod blocking;
mod float;
mod operands;
pub mod out_prod;
mod quantized;

use std::ops::Range;

use dacapo_graph::{Graph, Limits, Node, Op, WeightId};

use self::blocking::{BATCH, Blocking};
use self::operands::Operands;
use self::quantized::Loops;
use super::frame::Frame;
use super::quant::formats::with_format;
use super::stage::{Action, Instruction, Kind, Stage};
use crate::layout::weights::tiles;
use crate::simd::{InstructionSet, Simd, Wide};

/// This many inputs are bound by memory.
const FEW: usize = 8;

/// Slots that meet one group of one weight. The group is cut into as many equal parts as [`Blocking`]
/// reads at once, and an item of work is a tile from each.
struct Batch {
    instruction: usize,
    group: usize,
    slots: Range<usize>,
    items: Range<usize>,
}

pub struct Batches {
    batches: Vec<Batch>,
    /// `(group, row * heads + head)`, for each head of each row of each product's output.
    slots: Vec<(u32, u32)>,
}

fn weight_of(node: &Node) -> WeightId {
    let (Op::MatMul(id) | Op::ExpertMatMul(id)) = node.op else { unreachable!("not a product") };
    id
}

impl Batches {
    pub fn new(graph: &Graph, stages: &[Stage], limits: &Limits) -> Self {
        let (mut most_slots, mut most_batches) = (0, 0);
        for stage in stages.iter().filter(|stage| stage.kind == Kind::Products) {
            let (mut slots, mut groups) = (0, 0);
            for instruction in &stage.instructions {
                if let Action::Node(id) = instruction.action {
                    slots += limits.tokens * graph[id].shape.heads;
                    groups += graph[weight_of(&graph[id])].groups;
                }
            }
            (most_slots, most_batches) =
                (most_slots.max(slots), most_batches.max(groups + slots / BATCH + 1));
        }
        Self { batches: Vec::with_capacity(most_batches), slots: Vec::with_capacity(most_slots) }
    }

    /// Returns the number of items.
    fn fill(&mut self, frame: &Frame<'_>, stage: &Stage, quantized: Blocking) -> usize {
        self.batches.clear();
        self.slots.clear();
        let mut items = 0;
        for (index, instruction) in stage.instructions.iter().enumerate() {
            let (node, mut start) = (frame.node(instruction), self.slots.len());
            let weight = &frame.graph[weight_of(node)];
            let (heads, tiles) = (node.shape.heads, tiles(weight));
            let Blocking { abreast, together, streams, .. } =
                if weight.block_type.block_len() == 1 { Blocking::FLOATS } else { quantized };
            let experts = matches!(node.op, Op::ExpertMatMul(_)).then(|| frame.input(instruction, 1));
            for row in 0..frame.origins(stage.rows).len() {
                let group =
                    |head| experts.map_or(head as u32, |experts| experts.part(row, head, 1)[0] as u32);
                self.slots.extend((0..heads).map(|head| (group(head), (row * heads + head) as u32)));
            }
            self.slots[start..].sort_unstable();
            for slots in self.slots[start..].chunk_by(|a, b| a.0 == b.0) {
                for slots in
                    slots.chunks(slots.len().div_ceil(slots.len().div_ceil(BATCH)).next_multiple_of(together))
                {
                    let (group, slots) = (slots[0].0 as usize, start..start + slots.len());
                    start = slots.end;
                    let end = items + tiles.div_ceil(if slots.len() <= FEW { streams } else { abreast });
                    self.batches.push(Batch { instruction: index, group, slots, items: items..end });
                    items = end;
                }
            }
        }
        items
    }
}

pub fn run<S: Simd, W: Wide, I: Wide>(
    set: InstructionSet<S, W, I>,
    frame: &Frame<'_>,
    stage: &Stage,
    lists: &mut Batches,
) {
    let items = lists.fill(frame, stage, Blocking::of::<I>());
    let Batches { batches, slots } = &*lists;
    frame.pool.run(items, &|items, _| {
        let first = batches.partition_point(|batch| batch.items.end <= items.start);
        for batch in batches[first..].iter().take_while(|batch| batch.items.start < items.end) {
            let Range { start, end } = batch.items;
            let own = items.start.max(start) - start..items.end.min(end) - start;
            multiply(
                set,
                frame,
                &stage.instructions[batch.instruction],
                batch,
                &slots[batch.slots.clone()],
                own,
            );
        }
    });
}

fn multiply<S: Simd, W: Wide, I: Wide>(
    set: InstructionSet<S, W, I>,
    frame: &Frame<'_>,
    instruction: &Instruction,
    batch: &Batch,
    slots: &[(u32, u32)],
    items: Range<usize>,
) {
    let node = frame.node(instruction);
    let (id, heads) = (weight_of(node), node.shape.heads);
    let (x, x_heads) = (frame.input(instruction, 0), frame.graph[node.inputs[0]].shape.heads);
    let weight = &frame.graph[id];
    let loops = with_format!(weight.block_type, F => Some(Loops::<I>::of::<F>()), _ => None);
    let words =
        weight.columns / weight.block_type.block_len() * loops.as_ref().map_or(1, |loops| loops.words);
    let mut inputs = [&[][..]; BATCH];
    for (input, &(_, slot)) in inputs.iter_mut().zip(slots) {
        let (row, head) = (slot as usize / heads, slot as usize % heads);
        *input = x.part(row, head % x_heads * words, words);
    }
    let tiles = frame.weights.tiles(frame.graph, id, batch.group);
    let operands = Operands {
        inputs: &inputs[..slots.len()],
        row_count: weight.rows,
        row_bytes: weight.row_bytes(),
        weights: tiles.unwrap_or_else(|| weight.group_data(batch.group)),
        items: batch.items.len(),
        frame,
        instruction,
        slots,
    };
    match loops {
        Some(loops) => loops.multiply(set.integers, &operands, items),
        None if const { W::ROOMY } => float::multiply(set.floats, weight.block_type, &operands, items),
        None => float::multiply(set.narrow, weight.block_type, &operands, items),
    }
}
