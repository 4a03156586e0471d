//! Prepares what `lora.cuh` needs to add adapters to a product.

use super::Lowering;
use super::materialize::Requirement;
use crate::plan::fusion::{FusedGemm, K_TILE};
use crate::plan::launch::{Argument, Arguments, Operand, Word};

impl Lowering<'_> {
    /// Makes an operand of each adapter's narrow node, in the tiles of the product's `input`.
    pub(super) fn adapters(&mut self, product: &FusedGemm, input: Operand) -> Arguments {
        if let Some(narrowing) = product.narrowing.map(|index| &self.fused.products[index]) {
            let launch = self.matmul(narrowing, self.tiling(narrowing, input.tile), input, None);
            let ops = narrowing.nodes.iter().map(|&node| self.graph[node].op.name());
            self.launches.push(self.described(launch, narrowing).covers(ops, 0));
        }
        let (mut needs, mut words) = (Vec::new(), Vec::new());
        for part in &product.segments {
            let (tiles, to) = part.adapter.map_or((None, None), |(node, matrix)| {
                let to = Some(self.operand(self.capacity(node), K_TILE, input.tile, true));
                needs.push(Requirement::Operand { node, shape: self.graph[node].shape, scaled: true, to });
                (Some(self.fused.weights[matrix].tiles), to)
            });
            words.push(Word::from(tiles));
            words.extend(to.words());
        }
        let mut arguments = Arguments::default();
        if !needs.is_empty() {
            arguments.declare(format_args!("Lora loras[{}]", product.segments.len()), words);
            self.materialize(product.rows, needs);
        }
        arguments
    }
}
