//! Prints a row program's views. GLSL has no closures, so each is a pair of global functions.

use super::arguments::member;
use crate::plan::argument::Name;
use crate::plan::row_ir::{Field, Variable, View};

/// The functions so far.
#[derive(Default)]
pub struct Views {
    pub text: String,
    count: usize,
}

pub fn field(field: Field) -> String {
    format!("args.{}", member(Name::Field(field.0)))
}

pub fn variable(variable: Variable) -> String {
    format!("x{}", variable.0)
}

impl Views {
    /// `NAME(i)` gives a value, and `NAME_4(i)` the four from a multiple of four. Without a `vector`, those are
    /// read one by one.
    pub fn define(&mut self, name: &str, value: &str, vector: Option<String>) {
        let each = format!("return vec4({name}(i), {name}(i + 1), {name}(i + 2), {name}(i + 3));");
        let vector = vector.unwrap_or(each);
        self.text += &format!("float {name}(uint i) {{ {value} }}\nvec4 {name}_4(uint i) {{ {vector} }}\n");
    }

    /// Its name.
    pub fn of(&mut self, view: &View) -> String {
        let memory = |address: String, index: &str, is_aligned: bool| {
            let vector = is_aligned.then(|| format!("return Float4s({address}).at[({index}) / 4];"));
            (format!("return Floats({address}).at[{index}];"), vector)
        };
        let indexed = |source: &str, index: String, is_aligned: bool| {
            (format!("return {source}({index});"), is_aligned.then(|| format!("return {source}_4({index});")))
        };
        let (value, vector) = match *view {
            View::Variable(known) => return variable(known),
            View::Weights(weights) => memory(field(weights), "i", true),
            View::Position => ("return info.position;".into(), None),
            View::Token => ("return info.token;".into(), None),
            View::Gather { rows, dim, table, ref indices } => {
                let (indices, last) = (self.of(indices), rows - 1);
                let index = format!("uint(clamp(int({indices}(i / {dim})), 0, {last})) * {dim} + i % {dim}");
                memory(field(table), &index, dim % 4 == 0)
            }
            View::Memory { rows, aligned, of_token } => {
                let row = if of_token { "info.token_row" } else { "block.x" };
                memory(format!("row_of({}, {row})", field(rows)), "i", aligned)
            }
            View::Slice { from_dim, start, dim, ref source } => {
                let index = format!("i / {dim} * {from_dim} + {start} + i % {dim}");
                indexed(&self.of(source), index, (from_dim | start | dim) % 4 == 0)
            }
            View::Concat { dims: [left, right], ref sources } => {
                let [first, second] = sources.each_ref().map(|source| self.of(source));
                let either = |suffix| {
                    format!(
                        "const uint head = i / {dim}, at = i % {dim}; if (at < {left}) return \
                         {first}{suffix}(head * {left} + at); return {second}{suffix}(head * {right} + at - {left});",
                        dim = left + right
                    )
                };
                (either(""), ((left | right) % 4 == 0).then(|| either("_4")))
            }
            View::Broadcast { from_heads, from_dim, dim, ref source } => {
                let head = if from_heads == 1 { "0u".into() } else { format!("i / {dim} * {from_dim}") };
                let index = if from_dim == 1 { head } else { format!("{head} + i % {dim}") };
                indexed(&self.of(source), index, dim % 4 == 0 && from_dim > 1)
            }
            View::Rope { dim, start, pairs, adjacent, ref source, cos_sin } => {
                rope([dim, start, pairs], adjacent, &self.of(source), &variable(cos_sin))
            }
        };
        self.count += 1;
        let name = format!("view{}", self.count);
        self.define(&name, &value, vector);
        name
    }
}

/// A pair is two `adjacent` values, or else two that are `pairs` apart.
fn rope([dim, start, pairs]: [usize; 3], adjacent: bool, x: &str, angles: &str) -> (String, Option<String>) {
    let rotated = |suffix: &str| {
        let (pair, distance, is_second) = match adjacent {
            true => ("at / 2".into(), 1, "at % 2 != 0".into()),
            false => (format!("at % {pairs}"), pairs, format!("at >= {pairs}")),
        };
        format!(
            "const uint at = i % {dim} - {start}; if (at >= 2 * {pairs}) return {x}{suffix}(i); \
             const bool is_second = {is_second}; return {x}{suffix}(i) * {angles}{suffix}({pair}) + (is_second ? 1 : -1) * \
             {x}{suffix}(is_second ? i - {distance} : i + {distance}) * {angles}{suffix}({pairs} + {pair});"
        )
    };
    let neighbours = format!(
        "const uint at = i % {dim} - {start}, pair = at / 2; const vec4 x = {x}_4(i); if (at >= 2 * {pairs}) return x; \
         return x * vec2({angles}(pair), {angles}(pair + 1)).xxyy + \
         vec4(-1, 1, -1, 1) * x.yxwz * vec2({angles}({pairs} + pair), {angles}({pairs} + pair + 1)).xxyy;"
    );
    let vector = if adjacent { neighbours } else { rotated("_4") };
    (rotated(""), ((dim | start | pairs) % 4 == 0).then_some(vector))
}
