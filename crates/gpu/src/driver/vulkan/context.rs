//! A logical device with its one queue. A timeline semaphore counts the submissions that have ended.
#![allow(unsafe_code)]

use std::sync::{Mutex, PoisonError};

use ash::{ext, khr, vk};
use dacapo_graph::{Error, Result};

use super::adapter::{Adapter, Profile};

pub struct Context {
    pub adapter: Adapter,
    pub profile: Profile,
    pub device: ash::Device,
    /// All pipelines have it: push constants, and no descriptors.
    pub layout: vk::PipelineLayout,
    timeline: vk::Semaphore,
    /// With the number of its last submission.
    queue: Mutex<(vk::Queue, u64)>,
}

pub fn failure(result: vk::Result) -> Error {
    let remedy = match result {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
            "free the GPU's memory, or use a smaller context (-c) or micro-batch (-ub)"
        }
        vk::Result::ERROR_DEVICE_LOST => {
            "the driver may have ended a long step, so start again with a smaller micro-batch (-ub)"
        }
        _ => "`dacapo ops test -b vulkan` checks the device, and --device cpu avoids it",
    };
    Error::Device(format!("Vulkan failed: {result} ({result:?}); {remedy}"))
}

impl Context {
    pub fn new(adapter: Adapter, profile: Profile) -> Result<Self> {
        let is_cooperative = profile.shaders.matrix.is_some();
        let optional = [khr::portability_subset::NAME, ext::memory_budget::NAME];
        let extensions = optional.into_iter().filter(|name| adapter.has(name));
        let extensions = extensions.chain(is_cooperative.then_some(khr::cooperative_matrix::NAME));
        let extensions = Vec::from_iter(extensions.map(|name| name.as_ptr()));

        let base = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .shader_float16(is_cooperative || profile.shaders.packed_halves)
            .vulkan_memory_model(is_cooperative)
            .vulkan_memory_model_device_scope(is_cooperative);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .shader_integer_dot_product(true)
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(profile.queue_family)
            .queue_priorities(&[1.0])];
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&base)
            .push_next(&mut v11)
            .push_next(&mut v12)
            .push_next(&mut v13);
        if is_cooperative {
            info = info.push_next(&mut matrices);
        }
        let pushed = [vk::PushConstantRange::default()
            .stage_flags(vk::ShaderStageFlags::COMPUTE)
            .size(profile.shaders.push_constant_bytes as u32)];
        let mut counting = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: the profile has checked each feature that Vulkan 1.3 does not promise, and all that the
        // descriptions point to outlives the calls.
        unsafe {
            let device =
                adapter.loader.instance.create_device(adapter.handle, &info, None).map_err(failure)?;
            let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&pushed);
            let semaphore = vk::SemaphoreCreateInfo::default().push_next(&mut counting);
            Ok(Self {
                layout: device.create_pipeline_layout(&layout, None).map_err(failure)?,
                timeline: device.create_semaphore(&semaphore, None).map_err(failure)?,
                queue: Mutex::new((device.get_device_queue(profile.queue_family, 0), 0)),
                adapter,
                profile,
                device,
            })
        }
    }

    /// Returns the submission's number. The commands, and all that they use, must live until it has ended.
    pub fn submit(&self, commands: &[vk::CommandBuffer]) -> Result<u64> {
        let (queue, last) = &mut *self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let (number, timeline) = ([*last + 1], [self.timeline]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&number);
        let info = vk::SubmitInfo::default()
            .command_buffers(commands)
            .signal_semaphores(&timeline)
            .push_next(&mut values);
        // SAFETY: the lock gives this thread the queue, and the caller vouches for the commands.
        unsafe { self.device.queue_submit(*queue, &[info], vk::Fence::null()) }.map_err(failure)?;
        *last += 1;
        Ok(*last)
    }

    /// The number of the last submission that has ended.
    pub fn ended(&self) -> Result<u64> {
        // SAFETY: the semaphore is live.
        unsafe { self.device.get_semaphore_counter_value(self.timeline) }.map_err(failure)
    }

    /// Vulkan promises that this returns, with an error, if the device is lost.
    pub fn wait(&self, submission: u64) -> Result<()> {
        let (values, timeline) = ([submission], [self.timeline]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&timeline).values(&values);
        // SAFETY: the semaphore is live.
        unsafe { self.device.wait_semaphores(&info, u64::MAX) }.map_err(failure)
    }

    pub fn wait_for_all(&self) -> Result<()> {
        let last = self.queue.lock().unwrap_or_else(PoisonError::into_inner).1;
        self.wait(last)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        drop(self.wait_for_all());
        // SAFETY: no work is left, and all of the device's other objects held this context.
        unsafe {
            self.device.destroy_semaphore(self.timeline, None);
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_device(None);
        }
    }
}
