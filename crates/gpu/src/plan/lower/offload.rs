//! The point at which a split model's step goes to the host and comes back.

use dacapo_graph::NodeId;

use super::context::Lowering;
use super::requirement::Requirement;
use crate::plan::launch::{HostOffload, Launch};

impl Lowering<'_> {
    /// It names its buffers like any launch, so that the arena keeps them. Only a profile runs its kernel.
    pub fn host_offload(&mut self, node: NodeId, subgraph: usize) -> Launch {
        let (rows, source) = (self.graph[node].rows, self.graph[node].inputs.first().copied());
        self.materialize(rows, source.map(Requirement::F32Rows).into_iter().collect());
        let input = source.map(|source| self.rows_of(source).expect("it has just been materialized"));
        let (output, width) = (self.store(node), source.map_or(0, |source| self.graph[source].shape.width()));
        let launch = Launch::timestamp()
            .argument("input", input)
            .argument("output", Some(output))
            .sizes(format!("{width} values there, {} back", output.stride))
            .moves(self.bytes_of(node) + source.map_or(0, |source| self.bytes_of(source)));
        Launch { offload: Some(HostOffload { subgraph, rows, input, width, output: output.first }), ..launch }
    }
}
