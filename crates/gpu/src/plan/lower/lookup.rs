//! The launch that reads each token's row of an embedding table.

use dacapo_graph::{NodeId, WeightId};

use super::context::Lowering;
use crate::plan::argument::Element;
use crate::plan::launch::Launch;
use crate::select::weights;

impl Lowering<'_> {
    pub fn lookup(&mut self, node: NodeId, table: WeightId) -> Launch {
        let table = self.fused.weights.of_one(table);
        let (tokens, columns) = (self.capacity(node), self.graph[node].shape.dim);
        Launch::new(weights::lookup(table.shape, columns, tokens))
            .reads("rows", Element::RowInfo, self.step.rows(self.graph[node].rows))
            .reads("tiles", Element::U8, table.tiles)
            .reads("inverse_scales", Element::F32, table.inverse_scales)
            .argument("out", Some(self.store(node)))
            .sizes(format!("{} {columns}", table.shape.block_type))
            .moves(self.bytes_of(node) + tokens * table.shape.block_type.bytes_for(columns))
    }
}
