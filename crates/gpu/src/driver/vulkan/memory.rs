//! Buffers, and the addresses by which the runtime knows them.
//!
//! Many drivers refuse an allocation of over 2 or 4 GiB, so a model's weights can take several. The runtime still
//! sees one range of addresses, which are this file's own, and each is translated when a command is recorded.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ash::vk::{self, MemoryPropertyFlags as Flags};
use dacapo_graph::{Error, Result};

use super::context::{Context, failure};
use crate::driver::host_memory::free_on_host;

/// No pointer of the host is this large, and no argument of 32 bits.
const FIRST_ADDRESS: u64 = 1 << 63;
/// Smaller parts find room more easily.
const USUAL_PART_BYTES: u64 = 1 << 30;

pub struct Buffer {
    context: Arc<Context>,
    pub handle: vk::Buffer,
    memory: vk::DeviceMemory,
    /// As shaders see it.
    pub address: u64,
    bytes: u64,
    heap: usize,
}

impl Buffer {
    pub fn on_device(context: &Arc<Context>, bytes: u64) -> Result<Self> {
        // An integrated GPU's own heap may be a small part of the memory that it can use.
        let fallback = if context.adapter.is_discrete() { Flags::DEVICE_LOCAL } else { Flags::empty() };
        Self::new(context, bytes, [Flags::DEVICE_LOCAL, fallback])
    }

    /// In the first type of memory that has room, and either of these properties.
    fn new(context: &Arc<Context>, bytes: u64, choices: [Flags; 2]) -> Result<Self> {
        let (device, types) = (&context.device, context.adapter.heaps().0.memory_types);
        let usage = vk::BufferUsageFlags::SHADER_DEVICE_ADDRESS
            | vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        // Shaders read bytes as parts of whole words.
        let info = vk::BufferCreateInfo::default().size(bytes.next_multiple_of(16)).usage(usage);
        // SAFETY: the handles are this device's and live, and the memory is allocated to the buffer's needs.
        unsafe {
            let (handle, memory) =
                (device.create_buffer(&info, None).map_err(failure)?, vk::DeviceMemory::null());
            let mut buffer = Self { context: context.clone(), handle, memory, address: 0, bytes, heap: 0 };
            let needs = device.get_buffer_memory_requirements(handle);
            let suits = |flags, index: usize| {
                needs.memory_type_bits >> index & 1 == 1
                    && types[index].property_flags.contains(flags)
                    && !types[index].property_flags.intersects(Flags::PROTECTED | Flags::DEVICE_COHERENT_AMD)
            };
            let allocate = |index: usize| {
                let mut addressed =
                    vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
                let info = vk::MemoryAllocateInfo::default()
                    .allocation_size(needs.size)
                    .memory_type_index(index as u32);
                let memory = device.allocate_memory(&info.push_next(&mut addressed), None).ok()?;
                Some((memory, types[index].heap_index as usize))
            };
            let mut suitable = choices
                .into_iter()
                .flat_map(|flags| (0..types.len()).filter(move |&index| suits(flags, index)));
            (buffer.memory, buffer.heap) =
                suitable.find_map(allocate).ok_or_else(|| failure(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY))?;
            device.bind_buffer_memory(handle, buffer.memory, 0).map_err(failure)?;
            buffer.address =
                device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(handle));
            Ok(buffer)
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        drop(self.context.wait_for_all());
        // SAFETY: all submitted work has ended, and commands that are not yet submitted hold their buffers.
        unsafe {
            self.context.device.destroy_buffer(self.handle, None);
            self.context.device.free_memory(self.memory, None);
        }
    }
}

pub struct Memory {
    pub context: Arc<Context>,
    table: Mutex<Table>,
}

struct Table {
    /// By their first address, each with that of its allocation. The host's buffers go by their pointers.
    buffers: BTreeMap<u64, (u64, Arc<Buffer>)>,
    next_address: u64,
}

impl Memory {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, table: Mutex::new(Table { buffers: BTreeMap::new(), next_address: FIRST_ADDRESS }) }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// See [`Driver::allocate`](crate::driver::Driver::allocate).
    pub fn allocate(&self, bytes: usize, cuts: &[usize]) -> Result<u64> {
        let limit = self.context.profile.max_allocation_bytes;
        let part = |(start, bytes)| {
            if bytes > limit {
                let sizes = format!("at most {} MiB at once, and {} are needed", limit >> 20, bytes >> 20);
                return Err(Error::Unsupported(format!(
                    "this Vulkan driver allocates {sizes}; use a smaller context (-c) or micro-batch (-ub)"
                )));
            }
            Ok((start, Arc::new(Buffer::on_device(&self.context, bytes)?)))
        };
        let parts: Vec<_> =
            parts(bytes, cuts, limit.min(USUAL_PART_BYTES)).map(part).collect::<Result<_>>()?;
        let mut table = self.table();
        let first = table.next_address;
        // The gap keeps an address at the very end of an allocation its own.
        table.next_address += (bytes as u64 + 1).next_multiple_of(4096);
        table.buffers.extend(parts.into_iter().map(|(start, buffer)| (first + start, (first, buffer))));
        Ok(first)
    }

    /// The address is the host's pointer.
    pub fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let buffer = Buffer::new(&self.context, bytes as u64, [mapped | Flags::HOST_CACHED, mapped])?;
        // SAFETY: the memory is visible to the host, and not yet mapped. Freeing it unmaps it.
        let start =
            unsafe { self.context.device.map_memory(buffer.memory, 0, vk::WHOLE_SIZE, Default::default()) };
        let start = start.map_err(failure)? as u64;
        self.table().buffers.insert(start, (start, Arc::new(buffer)));
        Ok(start)
    }

    /// Of either kind.
    pub fn free(&self, address: u64) {
        // Dropping a buffer waits for the device, which must not hold up the table.
        let freed = Vec::from_iter(self.table().buffers.extract_if(.., |_, (first, _)| *first == address));
        drop(freed);
    }

    /// The buffer that has this address, and the offset within it.
    pub fn locate(&self, address: u64) -> (Arc<Buffer>, u64) {
        let table = self.table();
        let (start, (_, buffer)) = table.buffers.range(..=address).next_back().expect("it was allocated");
        (buffer.clone(), address - start)
    }

    /// The argument as a shader needs it.
    pub fn translate(&self, word: u64) -> u64 {
        if word < FIRST_ADDRESS {
            return word;
        }
        let (buffer, offset) = self.locate(word);
        buffer.address + offset
    }

    pub fn free_bytes(&self) -> u64 {
        let (properties, budget) = self.context.adapter.heaps();
        let heaps = properties.memory_heaps_as_slice();
        let free = |heap: usize| {
            let table = self.table();
            let own = table
                .buffers
                .values()
                .filter(|(_, buffer)| buffer.heap == heap)
                .map(|(_, buffer)| buffer.bytes);
            budget.map_or(heaps[heap].size.saturating_sub(own.sum()), |budget| budget[heap])
        };
        let (local, others): (Vec<_>, Vec<_>) =
            (0..heaps.len()).partition(|&heap| heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let local = local.into_iter().map(free).max().unwrap_or(0);
        let hosts = || free_on_host().unwrap_or(u64::MAX);
        match (self.context.adapter.is_discrete(), others.into_iter().map(free).max()) {
            (true, _) => local,
            // The firmware has set the first aside, and the second is the host's.
            (false, Some(shared)) => local + shared.min(hosts()),
            (false, None) => local.min(hosts()),
        }
    }
}

/// The start and the size of each part. It ends at the last cut within `most` bytes, or else at the next.
fn parts(bytes: usize, cuts: &[usize], most: u64) -> impl Iterator<Item = (u64, u64)> {
    let mut ends =
        cuts.iter().copied().filter(move |&cut| cut < bytes).chain([bytes]).map(|end| end as u64).peekable();
    let mut start = 0;
    std::iter::from_fn(move || {
        let mut end = ends.find(|&end| end > start)?;
        while let Some(later) = ends.next_if(|&later| later - start <= most || later == end) {
            end = later;
        }
        let first = std::mem::replace(&mut start, end);
        Some((first, end - first))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn parts_end_only_at_cuts_and_stay_small_where_they_can() {
        let parts = |cuts: &[usize]| Vec::from_iter(super::parts(100, cuts, 40));
        assert_eq!(parts(&[]), [(0, 100)]);
        assert_eq!(parts(&[0, 0, 10, 30, 30, 45, 95, 100]), [(0, 30), (30, 15), (45, 50), (95, 5)]);
    }
}
