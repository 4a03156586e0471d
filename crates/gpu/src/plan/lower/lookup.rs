use dacapo_graph::NodeId;

use super::Lowering;
use crate::plan::launch::Launch;
use crate::plan::weights::Matrix;

const WARPS: usize = 8;

impl Lowering<'_> {
    pub(super) fn lookup(&mut self, node: NodeId, table: &Matrix) -> Launch {
        let columns = self.graph[node].shape.dim;
        self.launch("lookup", 32 * WARPS, self.graph[node].rows)
            .alias("Format", table.format())
            .constant("COLUMNS", columns)
            .grid([self.capacity(node), (table.chunks / table.tile_chunks()).div_ceil(WARPS), 1])
            .pointer("const u8* tiles", table.tiles)
            .pointer("const float* inverse_scales", table.inverse_scales)
            .argument("out", Some(self.store(node)))
            .sizes(format!("{} {columns}", table.block_type))
            .covers([], self.bytes_of(node) + self.capacity(node) * table.block_type.bytes_for(columns))
    }
}
