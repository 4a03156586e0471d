//! Finds a sequence's recurrent state in its slots.

use bytemuck::Pod;
use dacapo_graph::StateId;

use crate::kernels::frame::Frame;
use crate::simd::FloatLine;

/// Returns `len` values of a span's destination slot from `start` on, initialized from its source slot.
///
/// # Safety
/// No other thread may take these values of this span during the stage.
pub unsafe fn resume<'a, T: Pod>(
    frame: &Frame<'a>,
    id: StateId,
    span: usize,
    start: usize,
    len: usize,
) -> &'a mut [T] {
    let (memory, slots) = (frame.memory, frame.spans[span].state);
    let start = |slot| frame.cache_layout.slot(id, slot) * (size_of::<FloatLine>() / size_of::<T>()) + start;
    // SAFETY: no other span reads or writes the slot that this one writes.
    let state = unsafe { memory.states.get_mut(start(slots.to), len) };
    match slots.from {
        None => state.fill(T::zeroed()),
        Some(from) if from != slots.to => {
            // SAFETY: no other span writes the slot that this one reads.
            state.copy_from_slice(unsafe { memory.states.get(start(from), len) });
        }
        Some(_) => {}
    }
    state
}
