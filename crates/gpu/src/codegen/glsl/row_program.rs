//! Prints a row program as a function of loops over what `rowwise/row_ops.glsl` defines.

use std::collections::HashMap;

use dacapo_gguf::BlockType;
use dacapo_graph::{Binary, Unary};

use super::views::{Views, field, variable};
use crate::plan::row_ir::{CacheEntry, Expression, Literal, RowProgram, Scratch, Statement, Variable};

pub fn define(program: &RowProgram) -> String {
    let mut printer = Printer::default();
    program.stages.iter().flatten().for_each(|statement| printer.statement(statement));
    format!("{}void row_program() {{\n{}}}", printer.views.text, printer.body)
}

#[derive(Default)]
struct Printer {
    views: Views,
    body: String,
    widths: HashMap<Variable, usize>,
    temporaries: usize,
}

macro_rules! emit {
    ($printer:expr, $($arguments:tt)*) => {{
        let line = format!($($arguments)*);
        $printer.body += &format!("  {line}\n");
    }};
}

fn literal(value: impl Into<Literal>) -> String {
    format!("uintBitsToFloat({:#x}u)", f32::from(value.into()).to_bits())
}

fn scratch(scratch: Scratch) -> String {
    match scratch {
        Scratch::Shared(offset) => format!("Scratch(false, {offset}, 0)"),
        Scratch::Global(rows) => format!("Scratch(true, 0, row_of({}, block.x))", field(rows)),
    }
}

fn unary(function: Unary, x: &str) -> String {
    let name = match function {
        Unary::Affine { scale, offset } => return format!("{x} * {} + {}", literal(scale), literal(offset)),
        Unary::AtLeast(floor) => return format!("at_least({x}, {})", literal(floor)),
        Unary::AtMost(ceiling) => return format!("at_most({x}, {})", literal(ceiling)),
        Unary::Cap(cap) => return format!("capped({x}, {})", literal(cap)),
        Unary::Floor => "floor",
        Unary::Log => "log",
        Unary::Gelu => "gelu",
        Unary::GeluErf => "gelu_erf",
        Unary::Sigmoid => "sigmoid",
        Unary::Silu => "silu",
        Unary::Softplus => "softplus",
        Unary::Sqrt => "sqrt",
    };
    format!("{name}({x})")
}

fn operator(function: Binary) -> char {
    match function {
        Binary::Add => '+',
        Binary::Sub => '-',
        Binary::Mul => '*',
        Binary::Div => '/',
    }
}

impl Printer {
    /// A row's current vector within `EACH`, and its width.
    fn row(&self, row: Variable) -> (String, usize) {
        (format!("{}[v]", variable(row)), self.widths[&row])
    }

    fn statement(&mut self, statement: &Statement) {
        match *statement {
            Statement::Let(result, ref expression) => self.bind(result, expression),
            Statement::Store { row, to, .. } => {
                let (x, width) = self.row(row);
                emit!(self, "EACH({width}) store({x}, row_of({}, block.x), i, {width});", field(to));
            }
            Statement::StoreOperand { row, dim, padded_dim: pitch, scaled, to: Some(to), scratch } => {
                let ((x, width), to) = (self.row(row), field(to));
                let amax = scaled.then(|| self.reduce("MAXIMUM", &format!("abs({x})"), [width; 2], scratch));
                let scale = amax.map_or("OPERAND_SCALE".into(), |amax| format!("operand_scale({amax}[0].x)"));
                let (heads, scaled) = (width / dim, format!("{x} * inverse_power({scale})"));
                let start = format!("row_of({to}, block.x, {})", heads * pitch);
                emit!(self, "EACH({width}) store_f16({scaled}, {start}, i, {width}, {dim}, {pitch});");
                emit!(self, "finish_operand({to}, {scale}, {heads}, {dim}, {pitch});");
            }
            Statement::Append { row, dim, layout, entry, start, stored, first_scale } => {
                let ((x, width), entry, CacheEntry { len, scales }) =
                    (self.row(row), variable(entry), layout);
                if stored.is_quantized() {
                    let bits = 8 * stored.block_bytes() / stored.block_len();
                    let place =
                        format!("{entry}, i, {width}, {dim}, {len}, {scales}, {start}, {first_scale}");
                    return emit!(self, "EACH({width}) append_quantized({x}, {bits}, {place});");
                }
                let x = if stored == BlockType::BF16 { format!("as_bf16({x})") } else { x };
                let pitch = format!("PAGE_TOKENS * {}", len + scales);
                emit!(
                    self,
                    "EACH({width}) store_f16({x}, {entry} + 2 * {start}, i, {width}, {dim}, {pitch});"
                );
            }
            Statement::Route(_) | Statement::StoreOperand { to: None, .. } => {
                unreachable!("no shader has a prologue")
            }
        }
    }

    fn bind(&mut self, result: Variable, expression: &Expression) {
        let name = variable(result);
        match *expression {
            Expression::Load { width, ref from } if width % 4 == 0 => {
                let view = self.views.of(from);
                self.vectors(result, width, &format!("i < {width} ? {view}_4(i) : vec4(0)"));
            }
            Expression::Load { width, ref from } => {
                let view = self.views.of(from);
                self.values(result, width, &format!("{name}[v][c] = {view}(j);"));
            }
            Expression::Map(function, row) => {
                let (x, width) = self.row(row);
                self.vectors(result, width, &unary(function.0, &x));
            }
            Expression::Zip(function, left, right) => {
                let ((a, width), (b, _)) = (self.row(left), self.row(right));
                self.vectors(result, width, &format!("{a} {} {b}", operator(function)));
            }
            Expression::RmsNorm { dim, row, epsilon, scratch } => {
                let (x, width) = self.row(row);
                let squares = self.reduce("SUM", &format!("{x} * {x}"), [dim, width], scratch);
                let mean = format!("{squares}[v] * (1. / {dim}) + {}", literal(epsilon));
                self.vectors(result, width, &format!("{x} * inversesqrt({mean})"));
            }
            Expression::Hadamard { size, factor, row } => {
                let (x, width) = self.row(row);
                self.vectors(result, width, &format!("hadamard({x}, {size}) * {}", literal(factor)));
            }
            Expression::Softmax { dim, row, scratch: [for_max, for_sum] } => {
                let (x, width) = self.row(row);
                let largest = self.reduce("MAXIMUM", &x, [dim, width], for_max);
                self.vectors(result, width, &format!("exp({x} - {largest}[v])"));
                let total = self.reduce("SUM", &format!("{name}[v]"), [dim, width], for_sum);
                emit!(self, "EACH({width}) {name}[v] /= {total}[v];");
            }
            Expression::TopK { count, k, ref scores } => {
                let scores = self.views.of(scores);
                self.vectors(result, k, "vec4(0)");
                emit!(self, "TOP_K({name}, {count}, {k}, {scores})");
            }
            Expression::Rank { width, dim, ref values } => {
                let x = self.views.of(values);
                let others = format!("for (uint k = j / {dim} * {dim}; k < (j / {dim} + 1) * {dim}; k++)");
                let precedes = format!("k < j ? {x}(k) >= {x}(j) : {x}(k) > {x}(j)");
                self.values(result, width, &format!("{others} {name}[v][c] += float({precedes});"));
            }
            Expression::Take { ref values, indices } => {
                let (values, (index, width)) = (self.views.of(values), self.row(indices));
                self.values(result, width, &format!("{name}[v][c] = {values}(uint({index}[c]));"));
            }
            Expression::Mix { ref heads, ref weights } => {
                let weights = self.views.of(weights);
                let terms =
                    (0..).zip(heads).map(|(at, &head)| format!("{} * {weights}({at})", self.row(head).0));
                self.vectors(result, self.widths[&heads[0]], &Vec::from_iter(terms).join(" + "));
            }
            Expression::NarrowMatMul { rows, columns, ref input, weights } => {
                let product =
                    format!("{}(k) * Floats({}).at[j * {columns} + k]", self.views.of(input), field(weights));
                self.values(
                    result,
                    rows,
                    &format!("for (uint k = 0; k < {columns}; k++) {name}[v][c] += {product};"),
                );
            }
            Expression::ToShared(row, to) => {
                let (x, width) = self.row(row);
                self.publish(&x, width, to);
                self.views.define(&name, &format!("return get({}, i);", scratch(to)), None);
            }
            Expression::Sum { dim, row, scratch: for_sum, totals } => {
                let (x, width) = self.row(row);
                let sums = self.reduce("SUM", &x, [dim, width], for_sum);
                if dim == width {
                    self.views.text += &format!("float {name}_total;\n");
                    emit!(self, "{name}_total = {sums}[0].x;");
                    return self.views.define(&name, &format!("return {name}_total;"), None);
                }
                self.publish(&format!("{sums}[v]"), width, totals);
                self.views.define(&name, &format!("return get({}, i * {dim});", scratch(totals)), None);
            }
            Expression::ShortMatMul { rows, input, weights, scratch: sums } => {
                let ((x, width), sums) = (self.row(input), scratch(sums));
                let weights = format!("load({} + 4 * {width} * row, i, {width})", field(weights));
                emit!(self, "for (uint row = 0; row < {rows}; row++) {{");
                emit!(self, "  float total = 0;");
                emit!(self, "  EACH({width}) total += fold(SUM, {x} * {weights}, i, {width});");
                emit!(self, "  total = subgroupAdd(total);");
                emit!(
                    self,
                    "  if (gl_SubgroupInvocationID == 0) put({sums}, 32 * row + gl_SubgroupID, total);"
                );
                emit!(self, "}}\n  publish({sums});");
                self.views.define(&name, &format!("return fold(SUM, {sums}, 32 * i, SUBGROUPS);"), None);
            }
            Expression::RopeCosSin { pairs, frequencies, magnitude, scratch: to } => {
                let (frequencies, to) = (field(frequencies), scratch(to));
                emit!(self, "rope_cos_sin({frequencies}, {pairs}, {}, {to});", literal(magnitude));
                self.views.define(&name, &format!("return get({to}, i);"), None);
            }
            Expression::CacheEntry { kv_heads, layout: CacheEntry { len, scales }, cache, pages } => {
                let (cache, pages) = (field(cache), field(pages));
                emit!(self, "const u64 {name} = cache_entry({cache}, {pages}, {kv_heads}, {len}, {scales});");
            }
        }
    }

    /// Declares a row by an expression for each of its vectors.
    fn vectors(&mut self, result: Variable, width: usize, vector: &str) {
        self.widths.insert(result, width);
        emit!(self, "vec4 {0}[VECS({width})]; EACH({width}) {0}[v] = {vector};", variable(result));
    }

    /// Declares a row of zeros, and runs a statement for each of its values.
    fn values(&mut self, result: Variable, width: usize, statement: &str) {
        self.vectors(result, width, "vec4(0)");
        emit!(self, "EACH_VALUE({width}) {statement}");
    }

    fn publish(&mut self, x: &str, width: usize, to: Scratch) {
        let to = scratch(to);
        emit!(self, "EACH_VALUE({width}) put({to}, j, ({x})[c]);\n  publish({to});");
    }

    /// Declares a row in which each value is the reduction of its head of `x`, and returns its name. Lowering
    /// has sized the scratch for these three cases.
    fn reduce(&mut self, op: &str, x: &str, [dim, width]: [usize; 2], room: Scratch) -> String {
        self.temporaries += 1;
        let (name, to) = (format!("reduced{}", self.temporaries), scratch(room));
        emit!(self, "vec4 {name}[VECS({width})];");
        if dim == width {
            emit!(self, "{{\n    float total = identity({op});");
            emit!(self, "  EACH({width}) total = apply({op}, total, fold({op}, {x}, i, {width}));");
            emit!(self, "  total = reduce_block({op}, total, {to});");
            emit!(self, "  EACH({width}) {name}[v] = vec4(total);\n  }}");
        } else if dim % 4 == 0 {
            let lanes = 32.min(1 << (dim / 4).trailing_zeros());
            let (pieces, own) = (dim / 4 / lanes, format!("fold({op}, {x}, i, {width})"));
            emit!(self, "EACH({width}) {name}[v] = vec4(reduce_lanes({op}, {own}, {lanes}));");
            if pieces > 1 {
                let (is_first, piece) =
                    (format!("i < {width} && thread % {lanes} == 0"), format!("i / 4 / {lanes}"));
                emit!(
                    self,
                    "EACH({width}) if ({is_first}) put({to}, {piece}, {name}[v].x);\n  publish({to});"
                );
                let total = format!("fold({op}, {to}, i / {dim} * {pieces}, {pieces})");
                emit!(self, "EACH({width}) if (i < {width}) {name}[v] = vec4({total});");
            }
        } else {
            self.publish(x, width, room);
            emit!(self, "EACH({width}) {name}[v] = vec4(1);");
            emit!(self, "EACH_VALUE({width}) {name}[v][c] = fold({op}, {to}, j / {dim} * {dim}, {dim});");
        }
        name
    }
}
