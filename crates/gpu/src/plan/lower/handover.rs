use dacapo_graph::NodeId;

use super::Lowering;
use super::materialize::Requirement;
use crate::plan::launch::{Handover, Launch};

impl Lowering<'_> {
    /// It names its buffers like any launch, so that the arena keeps them. Only a timed plan runs the kernel.
    pub(super) fn handover(&mut self, node: NodeId, part: usize) -> Launch {
        let (rows, source) = (self.graph[node].rows, self.graph[node].inputs.first().copied());
        self.materialize(rows, source.map(Requirement::F32Rows).into_iter().collect());
        let input = source.map(|source| self.values(source).expect("it has just been supplied"));
        let (output, width) = (self.store(node), source.map_or(0, |source| self.graph[source].shape.width()));
        let launch = Launch::new("timestamp", 32)
            .argument("input", input)
            .argument("output", Some(output))
            .sizes(format!("{width} values there, {} back", output.stride))
            .covers([], self.bytes_of(node) + source.map_or(0, |source| self.bytes_of(source)));
        Launch { handover: Some(Handover { part, rows, input, width, output: output.first }), ..launch }
    }
}
