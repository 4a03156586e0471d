//! Compiles kernels with the target's own compiler, through the cache on disk.

use std::ffi::{CStr, CString};
use std::path::PathBuf;

use dacapo_graph::{Error, Result};

use super::{disk_cache, progress};
use crate::codegen;
use crate::plan::launch::Kernel;
use crate::select::Target;

pub struct Compiled {
    pub code: Vec<u8>,
    /// What the compiler says of it.
    pub log: CString,
}

/// The resources that a compiled kernel uses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub registers: usize,
    /// What each thread spills to local memory.
    pub spilled_bytes: usize,
    /// The compiler could not keep tensor-core work in flight.
    pub serialized: bool,
    /// How many WMMA and dot instructions an AMD kernel has.
    pub wmma: usize,
    pub dots: usize,
}

pub trait Toolchain: Send + Sync {
    /// Its name and version.
    fn version(&self) -> String;
    fn options(&self, architecture: &str) -> Vec<String>;
    /// Fails with the log.
    fn compile(&self, source: &CStr, options: &[CString]) -> Result<Compiled, String>;
    fn usage(&self, compiled: &Compiled, architecture: &str) -> Result<Usage>;
}

pub struct Compiler {
    target: Target,
    toolchain: Box<dyn Toolchain>,
    cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(target: Target, toolchain: impl Toolchain + 'static) -> Self {
        Self { target, toolchain: Box::new(toolchain), cache: disk_cache::kernel_folder() }
    }

    pub fn version(&self) -> String {
        self.toolchain.version()
    }

    pub fn usage(&self, kernel: &Kernel) -> Result<Usage> {
        self.toolchain.usage(&self.compile(kernel)?, &self.target.architecture)
    }

    pub fn compile(&self, kernel: &Kernel) -> Result<Compiled> {
        let (version, architecture) = (self.version(), &self.target.architecture);
        let source = codegen::cuda::source(kernel, &self.target);
        let options = self.toolchain.options(architecture);
        let name = disk_cache::name_for(&[&source, &options.join(" "), &version]);
        let path = self.cache.as_ref().map(|folder| folder.join(name));
        // An entry is the log, a zero byte and the code.
        if let Some(entry) = path.as_deref().and_then(disk_cache::read)
            && let Ok(log) = CStr::from_bytes_until_nul(&entry)
        {
            return Ok(Compiled { code: entry[log.count_bytes() + 1..].to_vec(), log: log.into() });
        }
        let _watched = progress::Compilation::start();
        let terminated = |text: String| CString::new(text).expect("sources and options hold no zero byte");
        let options: Vec<_> = options.into_iter().map(terminated).collect();
        let compiled = self.toolchain.compile(&terminated(source), &options).map_err(|log| {
            Error::Device(format!(
                "{version} could not compile the {} kernel for {architecture}; a newer one may, and --device cpu needs none:\n{log}",
                kernel.name()
            ))
        })?;
        path.inspect(|path| {
            drop(disk_cache::write(path, &[compiled.log.to_bytes_with_nul(), &compiled.code].concat()))
        });
        Ok(compiled)
    }
}

impl Compiled {
    /// From a compiler's outputs. It may end the log with any number of zero bytes.
    pub fn new(succeeded: bool, code: Vec<u8>, log: &[u8]) -> Result<Self, String> {
        let log = CStr::from_bytes_until_nul(&[log, &[0]].concat()).unwrap_or_default().to_owned();
        if succeeded && !code.is_empty() { Ok(Self { code, log }) } else { Err(log.to_string_lossy().into()) }
    }
}
