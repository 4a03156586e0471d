use std::io::Write;

use anyhow::Result;
use dacapo::{Device, DeviceInfo};

pub fn run() -> Result<()> {
    let mut out = std::io::stdout().lock();
    for device in Device::all() {
        match device.probe() {
            Ok(DeviceInfo { name, description, free_memory, .. }) => {
                let free = free_memory.map(|bytes| format!(", {} MiB free", bytes >> 20)).unwrap_or_default();
                writeln!(out, "{device:10} {name}: {description}{free}")?;
            }
            Err(reason) => writeln!(out, "{device:10} not available: {reason}")?,
        }
    }
    Ok(())
}
