//! Brings a model's weights from the file to the device.

use dacapo_graph::Result;

use crate::driver::{Allocation, Call, Device, Queue};
use crate::plan::fusion::Fused;
use crate::plan::region::Region;
use crate::plan::repack::{Piece, pieces};

/// Fills a new [`Region::Weights`].
pub fn upload_weights(device: &Device, fused: &Fused) -> Result<Allocation> {
    let (graph, layout) = (&fused.graph, &fused.weights);
    let weights = device.allocate_in_parts(layout.bytes(), layout.starts())?;
    let resident = layout.matrices.iter().filter(|matrix| matrix.tiles.region == Region::Weights);
    let pieces: Vec<_> = resident.flat_map(|matrix| pieces(graph, matrix)).collect();
    let mut queue = device.driver.queue()?;

    for (&id, pointer) in &layout.floats {
        queue.upload(weights.address + pointer.offset as u64, bytemuck::cast_slice(&graph[id].to_f32()))?;
    }
    for (rope, pointer) in &layout.ropes {
        queue.upload(weights.address + pointer.offset as u64, bytemuck::cast_slice(&rope.frequencies))?;
    }
    repack(device, &mut *queue, &pieces, weights.address)?;
    Ok(weights)
}

/// Packs the pieces into the allocation at `address`, and waits for that.
pub fn repack(device: &Device, queue: &mut dyn Queue, pieces: &[Piece<'_>], address: u64) -> Result<()> {
    let staging = device.allocate(pieces.iter().map(Piece::bytes).max().unwrap_or(0))?;
    let functions = device.functions(pieces.iter().map(|piece| &piece.launch.kernel))?;
    for (piece, function) in pieces.iter().zip(functions) {
        let mut to = staging.address;
        for source in piece.sources() {
            queue.upload(to, &source)?;
            to += source.len() as u64;
        }
        let base = |region| if region == Region::Staging { staging.address } else { address };
        queue.launch(&[Call::bind(&piece.launch, function, base, || 0)])?;
    }
    queue.finish()
}
