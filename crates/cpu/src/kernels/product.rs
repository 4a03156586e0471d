//! Shares out a stage's products. Plain, per-head and expert products differ only in which heads of
//! which rows meet each group of a weight, so all become batches of such slots.

use std::ops::Range;

use dacapo_graph::{Graph, Limits, Node, Op, WeightId};

use super::blocking::{Blocking, STREAMS};
use super::formats::with_format;
use super::integer::Loops;
use super::{InstructionSet, float};
use crate::caches::FloatLine;
use crate::frame::Frame;
use crate::plan::{Action, Instruction, Kind, Plan, Stage};
use crate::simd::{Simd, Wide};
use crate::tile::TILE_ROWS;
use crate::weights::tiles;

/// The most inputs that pass by a tile at once.
pub const BATCH: usize = 72;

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
    pub fn new(graph: &Graph, plan: &Plan, limits: &Limits) -> Self {
        let (mut most_slots, mut most_batches) = (0, 0);
        for stage in plan.stages.iter().filter(|stage| stage.kind == Kind::Products) {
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

/// A batch as a kernel sees it. A kernel stores only to the tiles of the items that it was given.
pub struct Operands<'a> {
    /// f32 values, or the words of [`Levels`].
    pub inputs: &'a [&'a [f32]],
    pub row_count: usize,
    pub row_bytes: usize,
    weights: &'a [u8],
    items: usize,
    frame: &'a Frame<'a>,
    instruction: &'a Instruction,
    slots: &'a [(u32, u32)],
}

impl<'a> Operands<'a> {
    #[inline(always)]
    pub fn tiles_of(&self, item: usize) -> impl Iterator<Item = usize> + use<> {
        let (stride, tiles) = (self.items, self.row_count.div_ceil(TILE_ROWS));
        (0..STREAMS).map(move |stream| item + stream * stride).take_while(move |&tile| tile < tiles)
    }

    /// The bytes of `count` rows. Quantized ones come only as whole tiles.
    #[inline(always)]
    pub fn rows(&self, first: usize, count: usize) -> &'a [u8] {
        &self.weights[first * self.row_bytes..][..count * self.row_bytes]
    }

    /// Where [`Self::store`] will write.
    #[inline(always)]
    pub fn destination(&self, input: usize, tile: usize) -> *const u8 {
        let start = self.slots[input].1 as usize * self.row_count + tile * TILE_ROWS;
        // SAFETY: an empty slice overlaps none.
        unsafe { self.frame.output(self.instruction, start, 0) }.as_ptr().cast()
    }

    #[inline(always)]
    pub fn store(&self, input: usize, tile: usize, sums: FloatLine) {
        let first = tile * TILE_ROWS;
        let start = self.slots[input].1 as usize * self.row_count + first;
        // SAFETY: a slot is in one batch, and each tile of a batch is given to one thread.
        let out =
            unsafe { self.frame.output(self.instruction, start, TILE_ROWS.min(self.row_count - first)) };
        store_line(sums, out);
    }
}

/// As much of `line` as fits.
#[inline(always)]
pub fn store_line(line: FloatLine, out: &mut [f32]) {
    match out.first_chunk_mut() {
        Some(whole) => *whole = line,
        None => out.copy_from_slice(&line[..out.len()]),
    }
}
