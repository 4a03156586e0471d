//! From a graph to a plan.

use dacapo_graph::{Graph, Limits, NodeId, Op, Rows, WeightId};

use super::Plan;
use super::place::{Lifetime, place};
use crate::kernels::quant::activations::quantized_width;
use crate::kernels::stage::{Action, Buffer, Instruction, Kind, Location, Stage};
use crate::layout::weights::{WeightForm, WeightLayout};

/// A value and how it is made. Values refer to each other by index.
struct Value {
    /// Nothing makes a weight.
    action: Option<Action>,
    inputs: Vec<usize>,
    buffer: Buffer,
    kind: Kind,
    rows: Rows,
    /// Row work has even levels and the rest odd ones, each as early as its inputs allow.
    level: usize,
}

struct Lowering<'a> {
    graph: &'a Graph,
    layout: &'a WeightLayout,
    values: Vec<Value>,
    of_node: Vec<usize>,
}

impl Plan {
    pub fn new(graph: &Graph, layout: &WeightLayout, limits: &Limits) -> Self {
        let mut lowering = Lowering { graph, layout, values: Vec::new(), of_node: Vec::new() };
        for id in graph.ids() {
            let value = lowering.node(id);
            lowering.of_node.push(value);
        }
        let mut logits = lowering.of_node[graph.logits().0];
        if lowering.values[logits].action.is_none() {
            logits =
                lowering.push(Action::Copy, vec![logits], Kind::RowWise, Rows::Outputs, graph.output_width());
        }

        let mut values = lowering.values;
        let stages = schedule(&values);
        let (arena_words, thread_words) = allocate(&mut values, &stages, logits, limits);
        let instruction = |&index: &usize| {
            let Value { action, inputs, buffer, .. } = &values[index];
            let inputs = inputs.iter().map(|&input| values[input].buffer).collect();
            Some(Instruction { action: action.clone()?, inputs, output: *buffer })
        };
        let stage = |members: &Vec<usize>| Stage {
            kind: values[members[0]].kind,
            rows: values[members[0]].rows,
            instructions: members.iter().filter_map(instruction).collect(),
        };
        Self {
            stages: stages.iter().map(stage).collect(),
            logits: values[logits].buffer,
            arena_words,
            thread_words,
        }
    }
}

impl Lowering<'_> {
    fn node(&mut self, id: NodeId) -> usize {
        let node = &self.graph[id];
        let mut inputs: Vec<_> = node.inputs.iter().map(|input| self.of_node[input.0]).collect();
        let kind = match &node.op {
            Op::Reshape => return inputs[0],
            Op::Constant(weight) => return self.weight(*weight, WeightForm::Floats),
            Op::Rope(rope) => {
                let width = 2 * rope.frequencies.len();
                inputs.push(self.shared(Action::Angles(rope.clone()), Vec::new(), node.rows, width));
                Kind::RowWise
            }
            Op::MatMul(weight) | Op::ExpertMatMul(weight) => {
                let (block_type, shape) = (self.graph[*weight].block_type, self.graph[node.inputs[0]].shape);
                if let Some(width) = quantized_width(block_type, shape) {
                    inputs[0] =
                        self.shared(Action::Quantize(block_type, shape), vec![inputs[0]], node.rows, width);
                }
                Kind::Gemm
            }
            Op::Attention { .. } => Kind::Attention,
            Op::Convolution { taps, .. } => {
                inputs.push(self.weight(*taps, WeightForm::Transposed));
                Kind::Convolution
            }
            Op::DeltaNet { .. } => Kind::DeltaNet,
            _ => Kind::RowWise,
        };
        self.push(Action::Node(id), inputs, kind, node.rows, node.shape.width())
    }

    fn weight(&mut self, id: WeightId, form: WeightForm) -> usize {
        let start = self.layout.float_start(id, form);
        let buffer = Buffer { location: Location::Weights, start, width: self.graph[id].len() };
        let (kind, rows) = (Kind::RowWise, Rows::Tokens);
        self.values.push(Value { action: None, inputs: Vec::new(), buffer, kind, rows, level: 0 });
        self.values.len() - 1
    }

    /// Row work that is done once, however many nodes want it.
    fn shared(&mut self, action: Action, inputs: Vec<usize>, rows: Rows, width: usize) -> usize {
        let same = |value: &Value| {
            value.rows == rows && value.action.as_ref() == Some(&action) && value.inputs == inputs
        };
        self.values
            .iter()
            .rposition(same)
            .unwrap_or_else(|| self.push(action, inputs, Kind::RowWise, rows, width))
    }

    fn push(&mut self, action: Action, inputs: Vec<usize>, kind: Kind, rows: Rows, width: usize) -> usize {
        let after = inputs.iter().map(|&input| self.values[input].level).max().unwrap_or(0);
        let level = after.next_multiple_of(2) + usize::from(kind != Kind::RowWise);
        let buffer = Buffer { location: Location::Thread, start: 0, width };
        self.values.push(Value { action: Some(action), inputs, buffer, kind, rows, level });
        self.values.len() - 1
    }
}

/// The values of each stage, in the order in which they are made.
fn schedule(values: &[Value]) -> Vec<Vec<usize>> {
    // Output rows are selected from token rows of the same level, so they go second.
    let key = |&index: &usize| (values[index].level, values[index].rows == Rows::Outputs, values[index].kind);
    let mut order: Vec<_> = (0..values.len()).filter(|&index| values[index].action.is_some()).collect();
    order.sort_by_key(key);
    let fuses = |index: &usize| matches!(values[*index].kind, Kind::RowWise | Kind::Gemm);
    order.chunk_by(|a, b| key(a) == key(b) && fuses(a)).map(<[_]>::to_vec).collect()
}

/// Gives every value a home and a start. Returns the words of the arena and of a thread's scratch.
fn allocate(values: &mut [Value], stages: &[Vec<usize>], logits: usize, limits: &Limits) -> (usize, usize) {
    // When each value is made and last read, as a stage and as a count of instructions.
    let mut made = vec![(0, 0); values.len()];
    let mut last_read = made.clone();
    let order =
        || stages.iter().enumerate().flat_map(|(stage, members)| members.iter().map(move |&i| (stage, i)));
    for (tick, (stage, index)) in order().enumerate() {
        made[index] = (stage, tick);
        for &used in values[index].inputs.iter().chain([&index]) {
            last_read[used] = (stage, tick);
        }
    }
    last_read[logits].0 = stages.len();

    let (shared, private): (Vec<_>, Vec<_>) =
        order().map(|(_, index)| index).partition(|&index| made[index].0 != last_read[index].0);
    let in_arena = shared.iter().map(|&index| {
        let rows = if values[index].rows == Rows::Tokens { limits.tokens } else { limits.outputs };
        Lifetime {
            first: made[index].0,
            last: last_read[index].0,
            words: values[index].buffer.width.saturating_mul(rows),
        }
    });
    let in_thread = private.iter().map(|&index| Lifetime {
        first: made[index].1,
        last: last_read[index].1,
        words: values[index].buffer.width,
    });
    let ((arena_starts, arena_words), (thread_starts, thread_words)) = (place(in_arena), place(in_thread));
    for (location, members, starts) in
        [(Location::Arena, shared, arena_starts), (Location::Thread, private, thread_starts)]
    {
        for (index, start) in members.into_iter().zip(starts) {
            values[index].buffer = Buffer { location, start, ..values[index].buffer };
        }
    }
    (arena_words, thread_words)
}
