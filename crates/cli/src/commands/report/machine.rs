//! The report's first table: what the device is, and how fast its memory is.

use std::env::consts::{ARCH, OS};
use std::hint::black_box;
use std::time::Duration;

use anyhow::Result;
use dacapo::{Device, DeviceInfo};
use dacapo_gpu::{Gpu, Options};
use dacapo_graph::Measurement;

use super::{Section, publishable};

/// Several times the largest caches.
const COPIED_BYTES: u64 = 512 << 20;
const COPYING_TIME: Duration = Duration::from_millis(500);

pub fn describe(device: &DeviceInfo, notes: &[String]) -> Result<Section> {
    let gpu = match device.device {
        Device::Cuda => Some(Gpu::cuda(Options { graphs: true })?),
        Device::Hip => Some(Gpu::hip(Options { graphs: true })?),
        Device::Vulkan => Some(Gpu::vulkan(0, Options { graphs: true })?),
        _ => None,
    };
    let mut rows = vec![
        ("dacapo", format!("{} ({}), {OS} on {ARCH}", env!("CARGO_PKG_VERSION"), env!("DACAPO_COMMIT"))),
        ("Device", format!("{}: {}", device.name, device.description)),
    ];
    rows.extend(notes.iter().map(|note| ("Note", publishable(note))));
    if let Some(gpu) = &gpu {
        rows.extend([("Driver", gpu.driver_version()), ("Kernels", gpu.kernel_path())]);
        rows.push(("Host", Device::Cpu.probe()?.description));
    }
    rows.extend(device.free_memory.map(|bytes| ("Free memory", format!("{} MiB", bytes >> 20))));

    let bytes = COPIED_BYTES.min(device.free_memory.map_or(u64::MAX, |free| free / 4)).max(1 << 20) as usize;
    let bandwidth = match &gpu {
        Some(gpu) => gpu.copy_bandwidth(bytes, COPYING_TIME),
        None => copy_bandwidth(bytes, device.threads),
    };
    let cell = match &bandwidth {
        Ok(rate) => format!("{:.1} GB/s, read and written by copies of {} MiB", rate / 1e9, bytes >> 20),
        Err(error) => format!("**Failed:** {}", publishable(&error.to_string())),
    };
    rows.push(("Bandwidth", cell));
    let lines: String = rows.iter().map(|(name, value)| format!("| {name} | {value} |\n")).collect();
    Ok(Section {
        text: format!("| | |\n|---|---|\n{lines}"),
        failure: bandwidth.err().map(|error| error.to_string()),
    })
}

/// The bytes that the CPU's threads read and write in a second.
fn copy_bandwidth(bytes: usize, threads: usize) -> dacapo_graph::Result<f64> {
    let (from, mut to, share) = (vec![1_u8; bytes], vec![0_u8; bytes], bytes.div_ceil(threads));
    let Measurement { time, .. } = Measurement::time("", COPYING_TIME, || {
        std::thread::scope(|scope| {
            for (to, from) in to.chunks_mut(share).zip(from.chunks(share)) {
                scope.spawn(|| black_box(to).copy_from_slice(from));
            }
        });
        Ok(1)
    })?;
    Ok(2.0 * bytes as f64 / time.as_secs_f64())
}
