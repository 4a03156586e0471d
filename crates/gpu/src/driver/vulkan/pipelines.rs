//! Compiles shaders into pipelines. The cache on disk has each one's SPIR-V, and what the driver made of it.
#![allow(unsafe_code)]

use std::path::PathBuf;
use std::sync::Arc;

use ash::vk;
use dacapo_graph::{Error, Result};
use glslang::{CompilerOptions, ShaderInput, ShaderSource, ShaderStage, SpirvVersion, VulkanVersion};

use super::context::{Context, failure};
use crate::codegen::glsl::Shader;
use crate::driver::jit::{Compilation, disk_cache};

/// Later versions let a driver vary the size of subgroups.
const TARGET: glslang::Target =
    glslang::Target::Vulkan { version: VulkanVersion::Vulkan1_2, spirv_version: SpirvVersion::SPIRV1_5 };

pub fn compile(name: &str, source: &str) -> Result<Vec<u32>> {
    let (source, options) =
        (ShaderSource::from(source), CompilerOptions { target: TARGET, ..Default::default() });
    let compiler = glslang::Compiler::acquire().expect("glslang needs nothing to start");
    ShaderInput::new::<(&str, Option<&str>)>(&source, ShaderStage::Compute, &options, None, None)
        .and_then(|input| compiler.create_shader(input)?.compile())
        .map_err(|log| {
            Error::Device(format!("the {name} shader does not compile; --device cpu needs none:\n{log}"))
        })
}

pub struct Pipeline {
    context: Arc<Context>,
    pub handle: vk::Pipeline,
    pub shader: Shader,
}

impl Pipeline {
    pub fn new(context: &Arc<Context>, name: &str, mut shader: Shader) -> Result<Self> {
        let source = std::mem::take(&mut shader.source);
        let path = cache_path(context, &source);
        let entry = path.as_deref().and_then(disk_cache::read);
        let known = entry.as_deref().and_then(split_entry);
        let _watched = known.is_none().then(Compilation::start);
        let (code, compiled) =
            known.map_or_else(|| compile(name, &source).map(|code| (code, &[][..])), Ok)?;
        let (handle, data) = create(context, &code, compiled).map_err(failure)?;
        if let Some(path) = path.filter(|_| compiled.is_empty()) {
            let code: &[u8] = bytemuck::cast_slice(&code);
            drop(disk_cache::write(&path, &[&(code.len() as u32).to_le_bytes(), code, &data].concat()));
        }
        Ok(Self { context: context.clone(), handle, shader })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: every queue that used it held it, and waited for its work.
        unsafe { self.context.device.destroy_pipeline(self.handle, None) };
    }
}

fn cache_path(context: &Context, source: &str) -> Option<PathBuf> {
    let device = format!("{:x?}", context.adapter.properties.pipeline_cache_uuid);
    Some(disk_cache::kernel_folder()?.join(disk_cache::name_for(&[source, &device, &context.profile.driver])))
}

/// An entry is the bytes of the SPIR-V, that code, and the driver's data.
fn split_entry(entry: &[u8]) -> Option<(Vec<u32>, &[u8])> {
    let (len, rest) = entry.split_first_chunk()?;
    let (code, data) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
    Some((code.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect(), data))
}

/// The pipeline, and the data that spares the driver compiling it again.
fn create(context: &Context, code: &[u32], data: &[u8]) -> Result<(vk::Pipeline, Vec<u8>), vk::Result> {
    let Context { device, profile, .. } = context;
    let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
        .required_subgroup_size(profile.shaders.subgroup as u32);
    // SAFETY: glslang made the code and this driver the data, as the cache's name and checksum show. The module
    // and the driver's cache are destroyed after their last use.
    unsafe {
        let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(code), None)?;
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main");
        if profile.sets_subgroup_size {
            stage = stage.push_next(&mut size);
        }
        let info = [vk::ComputePipelineCreateInfo::default().stage(stage).layout(context.layout)];
        let cache =
            device.create_pipeline_cache(&vk::PipelineCacheCreateInfo::default().initial_data(data), None);
        let made = cache.and_then(|cache| {
            let pipelines = device.create_compute_pipelines(cache, &info, None).map_err(|(_, error)| error);
            let data = device.get_pipeline_cache_data(cache).unwrap_or_default();
            device.destroy_pipeline_cache(cache, None);
            Ok((pipelines?[0], data))
        });
        device.destroy_shader_module(module, None);
        made
    }
}
