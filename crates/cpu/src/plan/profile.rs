//! A stage as a line of a profile.

use dacapo_graph::{Graph, Op, Rows, Step, Task};

use crate::kernels::stage::{Action, Kind, Location, Stage};

impl Stage {
    pub fn describe(&self, graph: &Graph, step: Step<'_>) -> Task {
        let rows = if self.rows == Rows::Tokens { step.tokens() } else { step.outputs() };
        let (mut ops, mut parts, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut counted = Vec::new();
        for instruction in &self.instructions {
            for buffer in instruction.inputs.iter().chain([&instruction.output]) {
                if buffer.location != Location::Thread && !counted.contains(&(buffer.location, buffer.start))
                {
                    counted.push((buffer.location, buffer.start));
                    bytes += buffer.width
                        * size_of::<f32>()
                        * if buffer.location == Location::Arena { rows } else { 1 };
                }
            }
            let Action::Node(id) = instruction.action else { continue };
            let node = &graph[id];
            ops.push(node.op.name());
            match node.op {
                Op::MatMul(weight) | Op::ExpertMatMul(weight) => {
                    let weight = &graph[weight];
                    parts.push(format!("{} {}x{}", weight.block_type, weight.rows, weight.columns));
                    bytes += weight.bytes() / weight.groups * weight.groups.min(rows * node.shape.heads);
                }
                Op::Attention { cache, .. } => {
                    let cache = &graph[cache];
                    let seen =
                        step.spans.iter().map(|span| span.end() - cache.window.first_seen(span.position));
                    parts.push(node.shape.to_string());
                    bytes += seen.sum::<usize>() * cache.entry_bytes();
                }
                Op::Convolution { state, .. } | Op::DeltaNet { state } => {
                    parts.push(node.shape.to_string());
                    bytes += 2 * step.spans.len() * graph[state] * size_of::<f32>();
                }
                _ => {}
            }
        }
        let kernel = match self.kind {
            Kind::RowWise => "row work",
            Kind::Gemm => "products",
            Kind::Attention => "attention",
            Kind::Convolution => "convolution",
            Kind::DeltaNet => "delta net",
        };
        parts.insert(0, format!("{kernel} of {rows} row{}", if rows == 1 { "" } else { "s" }));
        Task { ops, detail: parts.join(", "), bytes: bytes as u64, time: None }
    }
}
