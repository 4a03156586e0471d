//! Records copies and launches into command buffers. Each begins after all earlier work, and ends visible to the host.
#![allow(unsafe_code)]

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use dacapo_graph::Result;

use super::context::{Context, failure};
use super::memory::{Buffer, Memory};
use super::pipelines::Pipeline;
use crate::driver::interface::KernelCall;

/// The most that one command can write into a buffer.
pub const ARGUMENT_BYTES: usize = 64 << 10;
/// A driver ends a submission that takes seconds, if the GPU has a display. These are a tenth of a second at one
/// TFLOP/s.
const MAX_MULTIPLY_ADDS: usize = 50_000_000_000;

/// A launch with its pipelines.
pub type Dispatch<'a> = (&'a KernelCall, Arc<[Pipeline]>);

/// A command buffer, and what must live as long as it.
pub struct Commands {
    context: Arc<Context>,
    pool: vk::CommandPool,
    pub handle: vk::CommandBuffer,
    timestamps: vk::QueryPool,
    buffers: Vec<Arc<Buffer>>,
}

impl Commands {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(context.profile.queue_family);
        // SAFETY: the device is live, and the pool is new.
        unsafe {
            let pool = context.device.create_command_pool(&info, None).map_err(failure)?;
            let (handle, timestamps, buffers) = Default::default();
            let mut commands = Self { context: context.clone(), pool, handle, timestamps, buffers };
            let one = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            commands.handle = context.device.allocate_command_buffers(&one).map_err(failure)?[0];
            Ok(commands)
        }
    }

    /// Lets go of the buffers of its copies, which must have ended.
    pub fn release(&mut self) {
        self.buffers.clear();
    }

    /// No submission of it may be under way.
    pub fn begin(&mut self, usage: vk::CommandBufferUsageFlags) -> Result<()> {
        self.release();
        let device = &self.context.device;
        // SAFETY: the caller has seen its work end.
        unsafe {
            device.destroy_query_pool(std::mem::take(&mut self.timestamps), None);
            device.reset_command_pool(self.pool, Default::default()).map_err(failure)?;
            device.begin_command_buffer(self.handle, &vk::CommandBufferBeginInfo::default().flags(usage))
        }
        .map_err(failure)
    }

    pub fn end(&self) -> Result<()> {
        self.barrier(Stage::COMPUTE_SHADER | Stage::TRANSFER, Stage::HOST);
        // SAFETY: it is being recorded.
        unsafe { self.context.device.end_command_buffer(self.handle) }.map_err(failure)
    }

    fn barrier(&self, from: Stage, to: Stage) {
        let accesses = |stages: Stage| {
            let kinds = [
                (Stage::COMPUTE_SHADER, Access::SHADER_READ | Access::SHADER_WRITE),
                (Stage::TRANSFER, Access::TRANSFER_READ | Access::TRANSFER_WRITE),
                (Stage::HOST, Access::HOST_READ),
            ];
            kinds
                .into_iter()
                .filter(|kind| stages.contains(kind.0))
                .fold(Access::empty(), |all, kind| all | kind.1)
        };
        let barrier =
            [vk::MemoryBarrier::default().src_access_mask(accesses(from)).dst_access_mask(accesses(to))];
        // SAFETY: it is being recorded.
        unsafe {
            self.context.device.cmd_pipeline_barrier(
                self.handle,
                from,
                to,
                Default::default(),
                &barrier,
                &[],
                &[],
            )
        };
    }

    fn follow_all(&self, with: Stage) {
        self.barrier(Stage::COMPUTE_SHADER | Stage::TRANSFER, with);
    }

    pub fn copy(&mut self, memory: &Memory, to: u64, from: u64, bytes: usize) {
        let [(to, dst_offset), (from, src_offset)] = [to, from].map(|address| memory.locate(address));
        let region = [vk::BufferCopy { src_offset, dst_offset, size: bytes as u64 }];
        self.follow_all(Stage::TRANSFER);
        // SAFETY: it is being recorded, callers copy within buffers, and those are kept.
        unsafe { self.context.device.cmd_copy_buffer(self.handle, from.handle, to.handle, &region) };
        self.buffers.extend([to, from]);
    }

    /// `launches` are one of the [`batches`]. Arguments that are not pushed pass through `arguments`.
    pub fn launch(&mut self, memory: &Memory, launches: &[Dispatch<'_>], arguments: &Buffer) -> Result<()> {
        let words_of = |call: &KernelCall, pipeline: &Pipeline| {
            let sources = pipeline.shader.words.iter();
            Vec::from_iter(sources.map(|source| match call.words[source.index] {
                word if source.may_be_address => memory.translate(word),
                number => number,
            }))
        };
        let stored = Vec::from_iter(launches.iter().flat_map(|(call, pipelines)| {
            pipelines
                .iter()
                .filter(|pipeline| !pipeline.shader.is_pushed)
                .flat_map(|pipeline| words_of(call, pipeline))
        }));
        let (context, handle) = (self.context.clone(), self.handle);
        let (device, is_profiled) = (&context.device, launches[0].0.words[0] != 0);
        // SAFETY: it is being recorded. The pipelines and `arguments` outlive it, and the words point into
        // allocations that outlive the queue's work.
        unsafe {
            if !stored.is_empty() {
                self.follow_all(Stage::TRANSFER);
                device.cmd_update_buffer(handle, arguments.handle, 0, bytemuck::cast_slice(&stored));
            }
            if is_profiled {
                let (kind, count) = (vk::QueryType::TIMESTAMP, launches.len() as u32);
                let info = vk::QueryPoolCreateInfo::default().query_type(kind).query_count(count);
                self.timestamps = device.create_query_pool(&info, None).map_err(failure)?;
                device.cmd_reset_query_pool(handle, self.timestamps, 0, count);
            }
            let mut next_stored = arguments.address;
            for (index, (call, pipelines)) in (0..).zip(launches) {
                match index {
                    0 => self.follow_all(Stage::COMPUTE_SHADER),
                    _ => self.barrier(Stage::COMPUTE_SHADER, Stage::COMPUTE_SHADER),
                }
                if is_profiled {
                    device.cmd_write_timestamp(handle, Stage::COMPUTE_SHADER, self.timestamps, index);
                }
                for pipeline in pipelines.iter() {
                    let mut words = words_of(call, pipeline);
                    if !pipeline.shader.is_pushed {
                        let bytes = 8 * words.len() as u64;
                        (words, next_stored) = (vec![next_stored], next_stored + bytes);
                    }
                    if !words.is_empty() {
                        let (stage, bytes) = (vk::ShaderStageFlags::COMPUTE, bytemuck::cast_slice(&words));
                        device.cmd_push_constants(handle, context.layout, stage, 0, bytes);
                    }
                    let [x, y, z] = grid(call, pipeline);
                    device.cmd_bind_pipeline(handle, vk::PipelineBindPoint::COMPUTE, pipeline.handle);
                    device.cmd_dispatch(handle, x, y, z);
                }
            }
            // A launch's first word is where its start time belongs, and those of a step are consecutive.
            if is_profiled {
                let ((to, offset), count) = (memory.locate(launches[0].0.words[0]), launches.len() as u32);
                let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
                self.follow_all(Stage::TRANSFER);
                device.cmd_copy_query_pool_results(
                    handle,
                    self.timestamps,
                    0,
                    count,
                    to.handle,
                    offset,
                    8,
                    flags,
                );
            }
        }
        Ok(())
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: its queue has waited for it.
        unsafe {
            self.context.device.destroy_query_pool(self.timestamps, None);
            self.context.device.destroy_command_pool(self.pool, None);
        }
    }
}

fn grid(&KernelCall { grid: [x, y, z], .. }: &KernelCall, pipeline: &Pipeline) -> [u32; 3] {
    [x, pipeline.shader.row_blocks.map_or(y, |blocks| blocks as u32), z]
}

/// Divides launches into submissions that are short, and whose arguments fit.
pub fn batches<'a, 'b>(mut rest: &'a [Dispatch<'b>]) -> impl Iterator<Item = &'a [Dispatch<'b>]> {
    std::iter::from_fn(move || {
        let (mut work, mut bytes) = (0, 0);
        let is_full = |(call, pipelines): &Dispatch<'_>| {
            for pipeline in pipelines.iter() {
                let blocks: usize = grid(call, pipeline).into_iter().map(|count| count as usize).product();
                work += blocks * pipeline.shader.block_work;
                bytes += if pipeline.shader.is_pushed { 0 } else { 8 * pipeline.shader.words.len() };
            }
            work > MAX_MULTIPLY_ADDS || bytes > ARGUMENT_BYTES
        };
        let len = rest.iter().position(is_full).unwrap_or(rest.len());
        rest.split_off(..len.max(1))
    })
}
