//! What the loader says of the machine's Vulkan devices, and whether one can run the shaders.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::sync::OnceLock;

use ash::{Entry, Instance, amd, ext, khr, nv, vk};
use dacapo_graph::{Error, Result};

use crate::select::{Arithmetic, Shaders, Size};

/// What the largest shaders take.
const MIN_THREADS: u32 = 512;
const MIN_SHARED_BYTES: u32 = 32 << 10;

/// It is opened once and never closed, since some drivers do not survive being unloaded.
pub struct Loader {
    entry: Entry,
    pub instance: Instance,
}

impl Loader {
    pub fn get() -> Result<&'static Self> {
        static LOADER: OnceLock<Result<Loader, String>> = OnceLock::new();
        LOADER.get_or_init(Self::open).as_ref().map_err(|cause| unusable(cause))
    }

    fn open() -> Result<Self, String> {
        // SAFETY: this opens the system's loader, whose initialisers have no preconditions.
        let entry = unsafe { Entry::load() }.map_err(|_| {
            "no Vulkan loader (libvulkan) was found; install it with your graphics driver".to_string()
        })?;
        // SAFETY: the call has no preconditions.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.unwrap_or_default();
        // Without this, the loader hides MoltenVK.
        let portability = khr::portability_enumeration::NAME;
        let (names, flags) = match has(&offered, portability) {
            true => (vec![portability.as_ptr()], vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR),
            false => Default::default(),
        };
        let application =
            vk::ApplicationInfo::default().application_name(c"dacapo").api_version(vk::API_VERSION_1_3);
        let info = vk::InstanceCreateInfo::default()
            .application_info(&application)
            .enabled_extension_names(&names)
            .flags(flags);
        // SAFETY: all that `info` points to outlives the call.
        let instance = unsafe { entry.create_instance(&info, None) }.map_err(|error| {
            format!("no Vulkan driver was found ({error:?}); install your graphics driver")
        })?;
        Ok(Self { entry, instance })
    }
}

fn has(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

fn text(name: Result<&CStr, impl Sized>) -> String {
    name.unwrap_or_default().to_string_lossy().into()
}

pub fn unusable(cause: &str) -> Error {
    Error::Device(format!("{cause}, or use --device cpu"))
}

/// A physical device.
pub struct Adapter {
    pub loader: &'static Loader,
    pub handle: vk::PhysicalDevice,
    pub properties: vk::PhysicalDeviceProperties,
    extensions: Vec<vk::ExtensionProperties>,
}

/// How a device is used.
pub struct Profile {
    pub shaders: Shaders,
    pub size: Size,
    /// The driver's name and release.
    pub driver: String,
    /// Whether a pipeline can ask for its subgroups' size.
    pub sets_subgroup_size: bool,
    pub max_allocation_bytes: u64,
    pub queue_family: u32,
}

impl Adapter {
    /// Discrete GPUs come first, and software last.
    pub fn all() -> Result<Vec<Self>> {
        let loader = Loader::get()?;
        let instance = &loader.instance;
        // SAFETY: the instance is live, and has just named each device.
        let mut all = Vec::from_iter(unsafe {
            instance.enumerate_physical_devices().unwrap_or_default().into_iter().map(|handle| Self {
                loader,
                handle,
                properties: instance.get_physical_device_properties(handle),
                extensions: instance.enumerate_device_extension_properties(handle).unwrap_or_default(),
            })
        });
        all.sort_by_key(|adapter| (!adapter.is_discrete(), adapter.is_software()));
        Ok(all)
    }

    pub fn name(&self) -> String {
        text(self.properties.device_name_as_c_str())
    }

    pub fn is_discrete(&self) -> bool {
        self.properties.device_type == vk::PhysicalDeviceType::DISCRETE_GPU
    }

    pub fn is_software(&self) -> bool {
        self.properties.device_type == vk::PhysicalDeviceType::CPU
    }

    pub fn has(&self, extension: &CStr) -> bool {
        has(&self.extensions, extension)
    }

    pub fn profile(&self, most: Arithmetic) -> Result<Profile> {
        let lacks = |what: &str| unusable(&format!("{} lacks {what}; update its driver", self.name()));
        if self.properties.api_version < vk::API_VERSION_1_3 {
            return Err(lacks("Vulkan 1.3"));
        }
        let (instance, limits) = (&self.loader.instance, self.properties.limits);
        let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut v13 = vk::PhysicalDeviceVulkan13Properties::default();
        self.ask(
            vk::PhysicalDeviceProperties2::default()
                .push_next(&mut v11)
                .push_next(&mut v12)
                .push_next(&mut v13),
        );
        let mut storage = vk::PhysicalDeviceVulkan11Features::default();
        let mut arithmetic = vk::PhysicalDeviceVulkan12Features::default();
        let base = self.features(
            vk::PhysicalDeviceFeatures2::default().push_next(&mut storage).push_next(&mut arithmetic),
        );
        // SAFETY: the device is the instance's.
        let families = unsafe { instance.get_physical_device_queue_family_properties(self.handle) };

        let operations = vk::SubgroupFeatureFlags::ARITHMETIC
            | vk::SubgroupFeatureFlags::SHUFFLE
            | vk::SubgroupFeatureFlags::VOTE;
        let needs = [
            (base.shader_int64 == vk::TRUE, "integers of 64 bits"),
            (storage.storage_buffer16_bit_access == vk::TRUE, "storage of 16 bits"),
            (v11.subgroup_supported_operations.contains(operations), "subgroup operations"),
            (limits.max_compute_work_group_invocations >= MIN_THREADS, "workgroups of 512 threads"),
            (limits.max_compute_shared_memory_size >= MIN_SHARED_BYTES, "32 KiB of shared memory"),
        ];
        needs.into_iter().try_for_each(|(is_met, what)| if is_met { Ok(()) } else { Err(lacks(what)) })?;
        // A family without graphics runs beside the desktop, instead of holding it up.
        let computing =
            (0..).zip(&families).filter(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let family =
            computing.min_by_key(|(_, family)| family.queue_flags.contains(vk::QueueFlags::GRAPHICS));

        let sets_subgroup_size = v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        let sizes = match sets_subgroup_size {
            true => v13.min_subgroup_size..=v13.max_subgroup_size,
            false => v11.subgroup_size..=v11.subgroup_size,
        };
        let has_halves = arithmetic.shader_float16 == vk::TRUE;
        let tiles = if most == Arithmetic::Matrices && has_halves { self.tiles() } else { Vec::new() };
        // Intel's tiles have eight rows, and want a subgroup with a thread for each of their columns.
        let wanted =
            tiles.first().filter(|&&[rows, ..]| rows == 8).map_or(32, |&[_, columns, _]| columns as u32);
        let subgroup = [wanted, 32, 64, 16, 8].into_iter().find(|size| sizes.contains(size));
        let subgroup = subgroup.ok_or_else(|| lacks("subgroups of 8 to 64 threads"))? as usize;
        let matrix = tiles.into_iter().find(|&tile| Shaders::takes(subgroup, tile));
        let rounds_to_even = v12.shader_rounding_mode_rte_float16 == vk::TRUE;
        // Software is there for tests, which should reach every shader.
        let has_dots =
            v13.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE || self.is_software();
        let shaders = Shaders {
            subgroup,
            matrix,
            // Sums that are rounded towards zero would be biased.
            packed_halves: most >= Arithmetic::Packed && matrix.is_none() && has_halves && rounds_to_even,
            integer_dots: most >= Arithmetic::Packed && has_dots,
            rounds_to_even,
            unrolls: !self.is_software(),
            push_constant_bytes: limits.max_push_constants_size.min(256) as usize,
        };
        let shared_bytes = limits.max_compute_shared_memory_size as usize;
        Ok(Profile {
            shaders,
            size: Size { multiprocessors: self.multiprocessors(), shared_bytes, ..Size::default() },
            driver: format!("{} {}", text(v12.driver_name_as_c_str()), text(v12.driver_info_as_c_str())),
            sets_subgroup_size,
            max_allocation_bytes: v11.max_memory_allocation_size.min(v13.max_buffer_size),
            queue_family: family.ok_or_else(|| lacks("a compute queue"))?.0,
        })
    }

    fn ask(&self, mut chain: vk::PhysicalDeviceProperties2<'_>) {
        // SAFETY: the device is the instance's, and callers chain only what it has.
        unsafe { self.loader.instance.get_physical_device_properties2(self.handle, &mut chain) };
    }

    fn features(&self, mut chain: vk::PhysicalDeviceFeatures2<'_>) -> vk::PhysicalDeviceFeatures {
        // SAFETY: as for `ask`.
        unsafe { self.loader.instance.get_physical_device_features2(self.handle, &mut chain) };
        chain.features
    }

    /// M, N and K of the products of f16 with f32 sums, largest first.
    fn tiles(&self) -> Vec<[usize; 3]> {
        let mut feature = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
        if self.has(khr::cooperative_matrix::NAME) {
            _ = self.features(vk::PhysicalDeviceFeatures2::default().push_next(&mut feature));
        }
        if feature.cooperative_matrix == vk::FALSE {
            return Vec::new();
        }
        let extension = khr::cooperative_matrix::Instance::new(&self.loader.entry, &self.loader.instance);
        // SAFETY: the device has the extension.
        let offered = unsafe { extension.get_physical_device_cooperative_matrix_properties(self.handle) };
        let (half, float) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
        let suitable = offered.unwrap_or_default().into_iter().filter(|it| {
            [it.a_type, it.b_type, it.c_type, it.result_type] == [half, half, float, float]
                && it.scope == vk::ScopeKHR::SUBGROUP
        });
        let mut tiles =
            Vec::from_iter(suitable.map(|it| [it.m_size, it.n_size, it.k_size].map(|size| size as usize)));
        tiles.sort_by_key(|tile| std::cmp::Reverse(tile.iter().product::<usize>()));
        tiles
    }

    /// Only two makers tell. The count sizes blocks, and no result depends on it being right.
    fn multiprocessors(&self) -> usize {
        let told = if self.has(nv::shader_sm_builtins::NAME) {
            let mut cores = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
            self.ask(vk::PhysicalDeviceProperties2::default().push_next(&mut cores));
            cores.shader_sm_count as usize
        } else if self.has(amd::shader_core_properties2::NAME) {
            let mut cores = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
            self.ask(vk::PhysicalDeviceProperties2::default().push_next(&mut cores));
            cores.active_compute_unit_count as usize
        } else {
            0
        };
        match told {
            0 if self.is_discrete() => 32,
            0 => 8,
            _ => told,
        }
    }

    /// The heaps, and their free bytes if the driver tells them.
    pub fn heaps(&self) -> (vk::PhysicalDeviceMemoryProperties, Option<[u64; vk::MAX_MEMORY_HEAPS]>) {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let (mut chain, has_budget) =
            (vk::PhysicalDeviceMemoryProperties2::default(), self.has(ext::memory_budget::NAME));
        if has_budget {
            chain = chain.push_next(&mut budget);
        }
        // SAFETY: as for `ask`.
        unsafe { self.loader.instance.get_physical_device_memory_properties2(self.handle, &mut chain) };
        let properties = chain.memory_properties;
        let free =
            std::array::from_fn(|heap| budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]));
        (properties, has_budget.then_some(free))
    }
}
