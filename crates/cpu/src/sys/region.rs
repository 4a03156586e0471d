//! Zeroed anonymous mappings, which take no memory until touched, and of which threads write disjoint parts.

use bytemuck::Pod;
use dacapo_graph::{Error, Result};
use memmap2::{MmapOptions, MmapRaw};

use super::host;

pub const CACHE_LINE: usize = 64;
const SMALL_PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;

pub struct Region(MmapRaw);

impl Region {
    pub fn new(bytes: usize) -> Result<Self> {
        // Linux aligns a mapping for huge pages if its length is a multiple of them.
        let grain = if bytes < HUGE_PAGE { CACHE_LINE } else { HUGE_PAGE };
        let len = bytes.max(1).checked_next_multiple_of(grain);
        let map = len.and_then(|len| MmapOptions::new().len(len).no_reserve_swap().map_anon().ok());
        let map = map.ok_or_else(|| refusal(bytes))?;
        // Only advice: without it everything works, with more page faults and TLB misses.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map.into()))
    }

    /// Touches every page, so that the system commits it now.
    pub fn prefault(&mut self) {
        for offset in (0..self.0.len()).step_by(SMALL_PAGE) {
            let byte = self.0.as_mut_ptr().wrapping_add(offset);
            // SAFETY: the byte is in bounds, and `self` is borrowed exclusively.
            unsafe { byte.write_volatile(byte.read_volatile()) };
        }
    }

    /// `len` values from the `start`th on. Panics if they are out of bounds.
    ///
    /// # Safety
    /// Nothing may write them while the slice lives.
    #[inline(always)]
    pub unsafe fn get<T: Pod>(&self, start: usize, len: usize) -> &[T] {
        // SAFETY: the values are in bounds, aligned and initialised; the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.pointer(start, len), len) }
    }

    /// # Safety
    /// Nothing else may read or write these values while the slice lives.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn get_mut<T: Pod>(&self, start: usize, len: usize) -> &mut [T] {
        // SAFETY: the values are in bounds, aligned and initialised; the caller has them to itself.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(start, len), len) }
    }

    #[inline(always)]
    fn pointer<T>(&self, start: usize, len: usize) -> *mut T {
        assert!(start.saturating_add(len) <= self.0.len() / size_of::<T>(), "a kernel left its buffer");
        self.0.as_mut_ptr().cast::<T>().wrapping_add(start)
    }
}

/// A mapping can fail while memory is free, if the process has a limit of its own.
fn refusal(needed: usize) -> Error {
    match out_of_memory(needed) {
        Error::OutOfMemory { needed, free, .. } if needed <= free => Error::Device(format!(
            "the system refused {} MiB of memory; raise `ulimit -v`, or use a smaller context (-c) or model",
            needed.div_ceil(1 << 20)
        )),
        error => error,
    }
}

pub fn out_of_memory(needed: usize) -> Error {
    let free = host::free_memory().unwrap_or(0);
    Error::OutOfMemory { device: host::DEVICE_NAME.into(), needed: needed as u64, free }
}
