//! Runs kernels on the host: g++ compiles each against `emulation.h`, and "device" memory is the heap.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, PoisonError};

use dacapo_graph::{Device, Error, Peers, Result};
use libloading::Library;

use super::collective::{Collective, Communicator};
use super::interface::{Call, CommandGraph, Driver, Function, Queue};
use super::jit::disk_cache;
use crate::codegen;
use crate::plan::launch::Kernel;
use crate::select::Target;

type Entry = unsafe extern "C" fn(args: *const u64, grid: *const u32) -> *const c_char;

const FLAGS: &str = "-std=c++17 -O1 -march=native -fno-strict-aliasing -fno-gnu-unique -fno-exceptions -fvisibility=hidden -w -shared -fPIC";
/// Kernels need no C++ library, and linking against it takes longer than the rest of the link.
const LIBRARIES: [&str; 3] = ["-nodefaultlibs", "-lm", "-lc"];

#[derive(Clone, Copy)]
#[repr(align(256))]
struct Line(#[expect(dead_code, reason = "only kernels read it")] [u8; 256]);

/// A kernel's lanes and shared memory are statics of its library, so only one thread may run it.
struct Loaded {
    name: &'static str,
    entry: Mutex<Entry>,
}

pub struct Emulator {
    target: Target,
    cache: PathBuf,
    allocations: Mutex<HashMap<u64, Vec<Line>>>,
}

impl Emulator {
    pub fn new(target: Target, cache: &Path) -> Self {
        Self { target, cache: cache.into(), allocations: Mutex::default() }
    }

    fn compile(&self, source: &str, library: &Path) -> Result<(), Box<dyn std::error::Error>> {
        std::fs::create_dir_all(&self.cache)?;
        let folder = tempfile::tempdir_in(&self.cache)?;
        let (input, output) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
        std::fs::write(&input, source)?;
        let mut compiler = Command::new("g++");
        compiler.args(FLAGS.split(' ')).arg(&input).arg("-o").arg(&output).args(LIBRARIES);
        let done = compiler.output()?;
        if !done.status.success() {
            return Err(String::from_utf8_lossy(&done.stderr).into());
        }
        Ok(std::fs::rename(output, library)?)
    }
}

impl Driver for Emulator {
    fn device(&self) -> Device {
        Device { name: "emulated".into(), description: format!("{} on the host", self.target.architecture) }
    }

    fn communicator(&self, peers: &Arc<Peers>) -> Result<Arc<dyn Communicator>> {
        Ok(peers.clone())
    }

    fn version(&self) -> String {
        "the emulator".into()
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn free_memory(&self) -> Option<u64> {
        None
    }

    fn allocate(&self, bytes: usize, _: &[usize]) -> Result<u64> {
        // NaN in every float type, so that reading what nothing wrote shows.
        let mut lines = vec![Line([0xff; 256]); bytes.div_ceil(256)];
        let address = lines.as_mut_ptr() as u64;
        self.allocations.lock().unwrap_or_else(PoisonError::into_inner).insert(address, lines);
        Ok(address)
    }

    fn free(&self, address: u64) {
        self.allocations.lock().unwrap_or_else(PoisonError::into_inner).remove(&address);
    }

    fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        self.allocate(bytes, &[])
    }

    fn free_pinned(&self, address: u64) {
        self.free(address);
    }

    fn load(&self, kernel: &Kernel) -> Result<Function> {
        // Emulators that load the same library share its statics, and so must share its lock.
        static LOADED: Mutex<Vec<(PathBuf, &'static Loaded)>> = Mutex::new(Vec::new());
        let failure = |error: &dyn std::error::Error| {
            Error::Device(format!("the {} kernel cannot be emulated with g++: {error}", kernel.name()))
        };
        let source = codegen::cuda::emulated_source(kernel, &self.target);
        let path = self.cache.join(disk_cache::name_for(&[&source, FLAGS]) + ".so");
        if !path.exists() {
            self.compile(&source, &path).map_err(|error| failure(&*error))?;
        }
        let mut all = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        let loaded = match all.iter().find(|(known, _)| *known == path) {
            Some(&(_, loaded)) => loaded,
            None => {
                // SAFETY: the library was built from our own source, whose `emulate` has this type. It is never closed.
                let entry = unsafe {
                    Library::new(&path)
                        .and_then(|library| Ok(*Box::leak(Box::new(library)).get::<Entry>(b"emulate")?))
                };
                let loaded: &Loaded = Box::leak(Box::new(Loaded {
                    name: kernel.name(),
                    entry: Mutex::new(entry.map_err(|error| failure(&error))?),
                }));
                all.push((path, loaded));
                loaded
            }
        };
        Ok(Function(std::ptr::from_ref(loaded) as usize))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(HostQueue::default()))
    }
}

impl Communicator for Peers {
    fn enqueue(&self, _: usize, Collective { exchange, from, to, count }: Collective) -> Result<()> {
        // SAFETY: an address that is not zero has `count` values in an allocation that only this rank's queue uses.
        unsafe {
            let sent =
                if from == 0 { &[][..] } else { std::slice::from_raw_parts(from as *const f32, count) };
            let result = self.exchange(exchange, sent)?;
            assert_eq!(result.len(), if to == 0 { 0 } else { count }, "the ranks disagree about a size");
            result
                .into_iter()
                .enumerate()
                .for_each(|(index, value)| (to as *mut f32).add(index).write(value));
        }
        Ok(())
    }
}

/// Does everything at once, except asynchronous copies. Those overwrite their destination as early as a device
/// could and read their source as late as it could, so that a missing wait shows.
#[derive(Default)]
struct HostQueue {
    graphs: Vec<Vec<Call>>,
    /// To, from and bytes.
    copies: Vec<(u64, u64, usize)>,
    /// With the number of its bytes.
    downloaded: (Vec<u64>, usize),
}

fn run(calls: &[Call]) -> Result<()> {
    for call in calls {
        let call = match call {
            Call::Kernel(call) => call,
            Call::Collective(communicator, collective) => {
                communicator.enqueue(0, *collective)?;
                continue;
            }
        };
        // SAFETY: a function is the address of a leaked `Loaded`. Its lock is held, the words are the
        // kernel's `Args`, and what it returns is null or a static string.
        unsafe {
            let loaded = &*(call.function.0 as *const Loaded);
            let entry = loaded.entry.lock().unwrap_or_else(PoisonError::into_inner);
            let failure = entry(call.words.as_ptr(), call.grid.as_ptr());
            if !failure.is_null() {
                return Err(Error::Device(format!(
                    "in {}, {}",
                    loaded.name,
                    CStr::from_ptr(failure).to_string_lossy()
                )));
            }
        }
    }
    Ok(())
}

impl Queue for HostQueue {
    fn upload(&mut self, to: u64, bytes: &[u8]) -> Result<()> {
        // SAFETY: callers upload within an allocation, which no reference points into.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len()) };
        Ok(())
    }

    fn launch(&mut self, calls: &[Call]) -> Result<()> {
        run(calls)
    }

    fn record(&mut self, calls: &[Call]) -> Result<CommandGraph> {
        self.graphs.push(calls.to_vec());
        Ok(CommandGraph(self.graphs.len() - 1))
    }

    fn replay(&mut self, graph: CommandGraph) -> Result<()> {
        run(&self.graphs[graph.0])
    }

    fn download(&mut self, from: u64, bytes: usize) -> Result<&[u8]> {
        // SAFETY: callers download within an allocation that they keep, and only this queue writes it.
        Ok(unsafe { std::slice::from_raw_parts(from as *const u8, bytes) })
    }

    fn start_download(&mut self, ranges: &[(u64, usize)]) -> Result<()> {
        let mut bytes = Vec::new();
        for &(from, len) in ranges {
            bytes.extend_from_slice(self.download(from, len)?);
        }
        self.downloaded = (vec![0; bytes.len().div_ceil(8)], bytes.len());
        bytemuck::cast_slice_mut(&mut self.downloaded.0)[..bytes.len()].copy_from_slice(&bytes);
        Ok(())
    }

    fn await_download(&mut self) -> Result<&[u8]> {
        Ok(&bytemuck::cast_slice(&self.downloaded.0)[..self.downloaded.1])
    }

    fn copy(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.copy_async(to, from, bytes).and_then(|()| self.join_copies())
    }

    fn copy_async(&mut self, to: u64, from: u64, bytes: usize) -> Result<()> {
        // SAFETY: callers copy within allocations, which no reference points into.
        unsafe { (to as *mut u8).write_bytes(0xff, bytes) };
        self.copies.push((to, from, bytes));
        Ok(())
    }

    fn join_copies(&mut self) -> Result<()> {
        for (to, from, bytes) in self.copies.drain(..) {
            // SAFETY: as above, and the two allocations differ.
            unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, bytes) };
        }
        Ok(())
    }

    fn signal(&mut self, _: usize) -> Result<u64> {
        Ok(0)
    }

    fn await_signal(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        Ok(())
    }
}
