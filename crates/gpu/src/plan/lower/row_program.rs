//! Writes a row program: one call into `row_ops.cuh` for each operation.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use dacapo_gguf::BlockType;
use dacapo_graph::{Binary, CacheId, NodeId, Op, Pairing, Rope, Shape, Unary};

use super::Lowering;
use super::materialize::{Requirement, is_view};
use crate::plan::fusion::{K_TILE, SHORT_ROWS};
use crate::plan::launch::{Argument, Arguments, F32Rows, Pointer, Word};

/// The registers of a thread that loads may take before their values are wanted.
const EARLY_REGISTERS: usize = 64;

#[derive(Default)]
pub struct RowProgram {
    pub text: String,
    pub arguments: Arguments,
    pub scratch_floats: usize,
    /// The nodes that it leaves in memory.
    pub stores: Vec<(NodeId, F32Rows)>,
    /// The values that it reads for a row, weights included.
    pub reads: usize,
    /// The bytes of a row that it reads and writes, weights aside.
    pub row_bytes: usize,
}

/// The earliest point at which a value can be had. Loading early hides latency behind the previous
/// kernel, or at least behind the program's own barriers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    BeforeWait,
    AfterWait,
    InOrder,
}

#[derive(Clone)]
struct View {
    text: String,
    stage: Stage,
}

struct Writer<'a, 'b> {
    lowering: &'a mut Lowering<'b>,
    threads: usize,
    program: RowProgram,
    /// By [`Stage`].
    lines: [String; 3],
    rows: HashMap<NodeId, String>,
    views: HashMap<NodeId, View>,
    turns: Vec<(Arc<Rope>, String)>,
    names: usize,
    early_registers: usize,
}

impl RowProgram {
    /// Only allocates buffers in `lowering`, so a program can be dropped again.
    pub(super) fn write(
        lowering: &mut Lowering<'_>,
        needs: &[Requirement],
        nodes: &BTreeSet<NodeId>,
        threads: usize,
    ) -> Self {
        let graph = lowering.graph;
        let mut writer = Writer {
            lowering,
            threads,
            program: Self::default(),
            lines: Default::default(),
            rows: HashMap::new(),
            views: HashMap::new(),
            turns: Vec::new(),
            names: 0,
            early_registers: 0,
        };
        let is_needed =
            |id| needs.iter().any(|need| matches!(*need, Requirement::F32Rows(node) if node == id));
        for &id in nodes {
            writer.compute(id);
            if !is_view(&graph[id].op)
                && !matches!(graph[id].op, Op::Append(_))
                && !is_needed(id)
                && writer.lowering.is_read_later(id, nodes)
            {
                writer.store(id, "if (leader) ");
            }
        }
        needs.iter().for_each(|&need| writer.meet(need));
        let [before, after, in_order] = writer.lines;
        let wait = "pdl_wait(row ? nullptr : args.timestamp);";
        Self {
            text: format!("  const RowInfo info = args.rows[row];\n{before}  {wait}\n{after}{in_order}"),
            ..writer.program
        }
    }
}

impl Writer<'_, '_> {
    fn shape(&self, id: NodeId) -> Shape {
        self.lowering.graph[id].shape
    }

    fn line(&mut self, stage: Stage, text: &str) {
        self.lines[stage as usize].extend(["  ", text, ";\n"]);
    }

    /// Names are numbered within the program, so that equal layers get equal text.
    fn name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}{}", self.names - 1)
    }

    fn bind(&mut self, stage: Stage, expression: &str) -> String {
        let name = self.name("x");
        self.line(stage, &format!("const auto {name} = {expression}"));
        name
    }

    fn field(&mut self, type_name: &str, words: Vec<Word>) -> String {
        let name = format!("field{}", self.program.arguments.fields.lines().count());
        self.program.arguments.declare(format_args!("{type_name} {name}"), words);
        format!("args.{name}")
    }

    fn argument<A: Argument>(&mut self, value: A) -> String {
        self.field(A::TYPE, value.words())
    }

    fn weights(&mut self, pointer: Pointer) -> String {
        self.field("const float*", vec![Word::Pointer(pointer)])
    }

    fn scratch(&mut self, floats: usize) -> String {
        let start = self.program.scratch_floats;
        self.program.scratch_floats += floats.next_multiple_of(4);
        format!("scratch + {start}")
    }

    /// The scratch of one call to `fold_heads`.
    fn reduction(&mut self, shape: Shape) -> String {
        self.scratch(match (shape.heads, shape.dim % 4) {
            (1, _) => 32,
            (_, 0) => shape.width() / 4 / 32.min(1 << (shape.dim / 4).trailing_zeros()),
            _ => shape.width(),
        })
    }

    fn memory(&mut self, values: F32Rows, row: &str, width: usize) -> View {
        self.program.reads += width;
        self.program.row_bytes += 4 * width;
        let text = format!("Memory<{}>{{{}.row({row})}}", values.is_aligned(), self.argument(Some(values)));
        View { text, stage: Stage::AfterWait }
    }

    fn view(&mut self, id: NodeId) -> View {
        if let Some(view) = self.views.get(&id) {
            return view.clone();
        }
        let (node, width) = (&self.lowering.graph[id], self.shape(id).width());
        let view = if let Some(values) = self.lowering.values(id) {
            self.memory(values, "row", width)
        } else if node.op == Op::Reshape {
            self.view(node.inputs[0])
        } else {
            let text = format!("to_shared({}, {})", self.row(id), self.scratch(width));
            View { text: self.bind(Stage::InOrder, &text), stage: Stage::InOrder }
        };
        self.views.insert(id, view.clone());
        view
    }

    fn load(&mut self, view: &View, width: usize) -> String {
        let registers = 4 * width.div_ceil(4 * self.threads);
        let early = view.stage < Stage::InOrder && self.early_registers + registers <= EARLY_REGISTERS;
        self.early_registers += if early { registers } else { 0 };
        self.bind(if early { view.stage } else { Stage::InOrder }, &format!("load<{width}>({})", view.text))
    }

    fn row(&mut self, id: NodeId) -> String {
        if let Some(row) = self.rows.get(&id) {
            return row.clone();
        }
        let node = &self.lowering.graph[id];
        let row = if node.op == Op::Reshape && self.lowering.values(id).is_none() {
            self.row(node.inputs[0])
        } else {
            let view = self.view(id);
            self.load(&view, node.shape.width())
        };
        self.rows.insert(id, row.clone());
        row
    }

    /// Gives a node either a view or a row. The other is derived when something asks for it.
    fn compute(&mut self, id: NodeId) {
        if let Some(view) = self.as_view(id) {
            self.views.insert(id, view);
        } else if let Some(expression) = self.as_row(id) {
            let row = self.bind(Stage::InOrder, &expression);
            self.rows.insert(id, row);
        }
    }

    fn as_view(&mut self, id: NodeId) -> Option<View> {
        let (graph, weights) = (self.lowering.graph, &self.lowering.fused.weights);
        let (inputs, dim) = (&graph[id].inputs, graph[id].shape.dim);
        let in_order = |text| View { text, stage: Stage::InOrder };
        Some(match graph[id].op {
            Op::Constant(weight) => {
                self.program.reads += graph[weight].len();
                View {
                    text: format!("Memory<true>{{{}}}", self.weights(weights.floats[&weight])),
                    stage: Stage::BeforeWait,
                }
            }
            Op::SelectOutputs => {
                let values = self.lowering.values(inputs[0]).expect("all tokens' rows were supplied first");
                self.memory(values, "info.token_row", graph[id].shape.width())
            }
            Op::Slice { start } => {
                let source = self.view(inputs[0]);
                View {
                    text: format!("slice<{}, {start}, {dim}>({})", self.shape(inputs[0]).dim, source.text),
                    ..source
                }
            }
            Op::Concat => {
                let (left, right) = (self.view(inputs[0]), self.view(inputs[1]));
                let left_dim = self.shape(inputs[0]).dim;
                let text = format!("concat<{left_dim}, {}>({}, {})", dim - left_dim, left.text, right.text);
                View { text, stage: left.stage.max(right.stage) }
            }
            Op::Rope(ref rope) => {
                let (source, turns) = (self.view(inputs[0]), self.turns(rope));
                let (start, pairs, adjacent) =
                    (rope.start, rope.frequencies.len(), rope.pairing == Pairing::Adjacent);
                View {
                    text: format!("rope<{dim}, {start}, {pairs}, {adjacent}>({}, {turns})", source.text),
                    ..source
                }
            }
            Op::Sum => {
                let (x, shape) = (self.row(inputs[0]), self.shape(inputs[0]));
                let totals = self.scratch(if shape.heads == 1 { 0 } else { shape.width() });
                let text = format!("sum<{}>({x}, {}, {totals})", shape.dim, self.reduction(shape));
                in_order(self.bind(Stage::InOrder, &text))
            }
            Op::MatMul(weight) if dim <= SHORT_ROWS => {
                self.program.reads += graph[weight].len();
                let (x, factors) = (self.row(inputs[0]), self.weights(weights.floats[&weight]));
                let text = format!("short_matmul<{dim}>({x}, {factors}, {})", self.scratch(32 * dim));
                in_order(self.bind(Stage::InOrder, &text))
            }
            _ => return None,
        })
    }

    fn as_row(&mut self, id: NodeId) -> Option<String> {
        let graph = self.lowering.graph;
        let (inputs, shape @ Shape { dim, .. }) = (&graph[id].inputs, graph[id].shape);
        Some(match graph[id].op {
            Op::Unary(function) => {
                format!("map({}, [](float x) {{ return {}; }})", self.row(inputs[0]), unary(function))
            }
            Op::Binary(function) => {
                let (left, from) = (self.row(inputs[0]), self.shape(inputs[1]));
                let right = if from == shape {
                    self.row(inputs[1])
                } else {
                    let source = self.view(inputs[1]);
                    let text = format!("broadcast<{}, {}, {dim}>({})", from.heads, from.dim, source.text);
                    // A single value would only waste the early registers.
                    let stage = if from.width() == 1 { Stage::InOrder } else { source.stage };
                    self.load(&View { text, stage }, shape.width())
                };
                format!("zip({left}, {right}, [](float a, float b) {{ return a {} b; }})", operator(function))
            }
            Op::RmsNorm { epsilon } => format!(
                "rms_norm<{dim}>({}, {}, {})",
                self.row(inputs[0]),
                literal(epsilon),
                self.reduction(shape)
            ),
            Op::Softmax => format!(
                "softmax<{dim}>({}, {}, {})",
                self.row(inputs[0]),
                self.reduction(shape),
                self.reduction(shape)
            ),
            Op::TopK => format!("top_k<{}, {dim}>({})", self.shape(inputs[0]).dim, self.view(inputs[0]).text),
            Op::Take => format!("take({}, {})", self.view(inputs[0]).text, self.row(inputs[1])),
            Op::Mix => format!(
                "mix<{}, {dim}>({}, {})",
                self.shape(inputs[0]).heads,
                self.view(inputs[0]).text,
                self.view(inputs[1]).text
            ),
            Op::MatMul(weight) => {
                let (x, factors) =
                    (self.view(inputs[0]), self.weights(self.lowering.fused.weights.floats[&weight]));
                format!("narrow_matmul<{dim}, {}>({}, {factors})", graph[weight].columns, x.text)
            }
            Op::Append(cache) => {
                self.append(cache, inputs);
                return None;
            }
            Op::Reshape => return None,
            ref op => unreachable!("{} is a view or has a launch of its own", op.name()),
        })
    }

    fn turns(&mut self, rope: &Arc<Rope>) -> String {
        if let Some((_, name)) = self.turns.iter().find(|(known, _)| known == rope) {
            return name.clone();
        }
        let frequencies =
            self.weights(self.lowering.fused.weights.frequencies(rope).expect("fusion placed every rope"));
        let (pairs, magnitude) = (rope.frequencies.len(), literal(rope.magnitude));
        let text = format!(
            "rope_cos_sin<{pairs}>({frequencies}, {magnitude}, info.position, {})",
            self.scratch(2 * pairs)
        );
        let name = self.bind(Stage::BeforeWait, &text);
        self.turns.push((rope.clone(), name.clone()));
        name
    }

    fn append(&mut self, id: CacheId, inputs: &[NodeId]) {
        let cache = self.lowering.graph[id];
        // What each part adds to `ENTRY` and to `SCALES`.
        let sizes = cache.formats().map(|(stored, dim)| match stored {
            BlockType::Q8_0 => (dim / 2, dim / stored.block_len()),
            _ => (dim, 0),
        });
        let sizes: Vec<_> = sizes.collect();
        let (entry_len, scales) = sizes.iter().fold((0, 0), |sum, part| (sum.0 + part.0, sum.1 + part.1));
        let entries = self.field("u16*", vec![Word::Pointer(self.lowering.caches.cache(id))]);
        let table = self.argument(self.lowering.step.pages(cache.pool));
        let entry = self.bind(
            Stage::BeforeWait,
            &format!("cache_entry<{}, {entry_len}, {scales}>({entries}, {table}, info)", cache.kv_heads),
        );
        for ((&input, (stored, dim)), (start, first_scale)) in
            inputs.iter().zip(cache.formats()).zip([(0, 0), sizes[0]])
        {
            let (layout, row) = (format!("{dim}, {entry_len}, {scales}"), self.row(input));
            let text = match stored {
                BlockType::Q8_0 => {
                    format!("append_q8<{layout}, {start}, {first_scale}>({row}, {entry}, info.position)")
                }
                _ => format!("append<{layout}>({row}, {entry} + {start})"),
            };
            self.line(Stage::InOrder, &text);
        }
        self.program.row_bytes += cache.entry_bytes();
    }

    fn store(&mut self, id: NodeId, condition: &str) {
        let width = self.shape(id).width();
        let values = self.lowering.room_for(id, width);
        let text = format!("{condition}store({}, {}.row(row))", self.row(id), self.argument(Some(values)));
        self.line(Stage::InOrder, &text);
        self.program.stores.push((id, values));
        self.program.row_bytes += 4 * width;
    }

    fn meet(&mut self, need: Requirement) {
        match need {
            Requirement::F32Rows(node) if self.program.stores.iter().any(|&(stored, _)| stored == node) => {}
            Requirement::F32Rows(node) => self.store(node, ""),
            Requirement::Append(_) => {}
            Requirement::Operand { node, shape, scaled, to } => {
                let to = to.map_or("staged, staged_row".into(), |operand| {
                    format!("{}, row", self.argument(Some(operand)))
                });
                let (dim, padded) = (shape.dim, shape.dim.next_multiple_of(K_TILE));
                let text = format!(
                    "store_operand<{dim}, {padded}, {scaled}>({}, {to}, {})",
                    self.row(node),
                    self.scratch(32)
                );
                self.line(Stage::InOrder, &text);
                self.program.row_bytes += 2 * shape.width();
            }
        }
    }
}

fn literal(value: f32) -> String {
    if value.is_finite() { format!("{value:e}f") } else { format!("__uint_as_float({:#x})", value.to_bits()) }
}

fn unary(function: Unary) -> String {
    match function {
        Unary::Affine { scale, offset } => format!("x * {} + {}", literal(scale), literal(offset)),
        // Not fmaxf, which would hide a NaN.
        Unary::AtLeast(floor) => format!("x < {0} ? {0} : x", literal(floor)),
        Unary::Cap(cap) => format!("capped(x, {})", literal(cap)),
        Unary::Gelu => "gelu(x)".into(),
        Unary::Sigmoid => "sigmoid(x)".into(),
        Unary::Silu => "silu(x)".into(),
        Unary::Softplus => "softplus(x)".into(),
        Unary::Sqrt => "sqrtf(x)".into(),
    }
}

fn operator(function: Binary) -> char {
    match function {
        Binary::Add => '+',
        Binary::Sub => '-',
        Binary::Mul => '*',
        Binary::Div => '/',
    }
}
