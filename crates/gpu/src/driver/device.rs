//! A GPU as the runtime uses it: allocations that free themselves, and kernels that are loaded once.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use dacapo_graph::{Error, Result};
use rayon::prelude::*;

use super::interface::{Call, Driver, Function, MAX_DEVICES};
use crate::plan::launch::{Kernel, Launch};
use crate::plan::region::Region;
use crate::select::Target;

/// The bytes of all live [`Allocation`]s on each GPU.
static ALLOCATED: [AtomicU64; MAX_DEVICES] = [const { AtomicU64::new(0) }; MAX_DEVICES];

fn allocated(driver: &dyn Driver) -> &'static AtomicU64 {
    &ALLOCATED[driver.ordinal() % MAX_DEVICES]
}

/// Device memory that is freed when dropped.
pub struct Allocation {
    pub address: u64,
    pub bytes: usize,
    driver: Arc<dyn Driver>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.driver.free(self.address);
        allocated(&*self.driver).fetch_sub(self.bytes as u64, Relaxed);
    }
}

/// Page-locked host memory that is freed when dropped.
pub struct PinnedAllocation {
    pub address: u64,
    driver: Arc<dyn Driver>,
}

impl Drop for PinnedAllocation {
    fn drop(&mut self) {
        self.driver.free_pinned(self.address);
    }
}

type Loading = Arc<OnceLock<Result<Function, String>>>;

/// A driver and the kernels that it has loaded.
pub struct Device {
    pub driver: Arc<dyn Driver>,
    loaded: Mutex<HashMap<Kernel, Loading>>,
}

impl Device {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self { driver, loaded: Mutex::default() }
    }

    pub fn target(&self) -> &Target {
        self.driver.target()
    }

    /// What this process has allocated on the GPU, through whichever [`Device`].
    pub fn allocated_bytes(&self) -> u64 {
        allocated(&*self.driver).load(Relaxed)
    }

    pub fn check_room(&self, bytes: usize) -> Result<()> {
        match self.driver.free_memory() {
            Some(free) if free < bytes as u64 => {
                Err(Error::OutOfMemory { device: self.driver.device().name, needed: bytes as u64, free })
            }
            _ => Ok(()),
        }
    }

    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        self.allocate_in_parts(bytes, &[])
    }

    /// See [`Driver::allocate`].
    pub fn allocate_in_parts(&self, bytes: usize, cuts: &[usize]) -> Result<Allocation> {
        let address = self
            .driver
            .allocate(bytes.max(1), cuts)
            .or_else(|error| self.check_room(bytes).and(Err(error)))?;
        allocated(&*self.driver).fetch_add(bytes as u64, Relaxed);
        Ok(Allocation { address, bytes, driver: self.driver.clone() })
    }

    pub fn allocate_pinned(&self, bytes: usize) -> Result<PinnedAllocation> {
        Ok(PinnedAllocation {
            address: self.driver.allocate_pinned(bytes.max(1))?,
            driver: self.driver.clone(),
        })
    }

    /// `base` gets a launch's index. With `timestamps`, each launch or phase writes its start time to the
    /// next entry there.
    pub fn calls(
        &self,
        launches: &[Launch],
        base: impl Fn(usize, Region) -> u64,
        timestamps: Option<&Allocation>,
    ) -> Result<Vec<Call>> {
        let functions = self.functions(launches.iter().map(|launch| &launch.kernel))?;
        let mut entries = timestamps.map(|timestamps| (timestamps.address..).step_by(8));
        let mut next_timestamp = || entries.as_mut().and_then(Iterator::next).unwrap_or(0);
        let launches = launches.iter().zip(functions).enumerate();
        Ok(launches
            .map(|(index, (launch, function))| {
                Call::bind(launch, function, |region| base(index, region), &mut next_timestamp)
            })
            .collect())
    }

    /// The function of each kernel. New ones are compiled in parallel.
    pub fn functions<'a>(&self, kernels: impl Iterator<Item = &'a Kernel> + Clone) -> Result<Vec<Function>> {
        let load = |kernel: &'a Kernel| {
            let loading = self
                .loaded
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(kernel.clone())
                .or_default()
                .clone();
            let function =
                loading.get_or_init(|| self.driver.load(kernel).map_err(|error| error.to_string()));
            Ok((kernel, function.clone().map_err(Error::Device)?))
        };
        let distinct: Vec<_> = kernels.clone().collect::<HashSet<_>>().into_iter().collect();
        let functions: HashMap<_, _> =
            distinct.into_par_iter().with_max_len(1).map(load).collect::<Result<_>>()?;
        Ok(kernels.map(|kernel| functions[kernel]).collect())
    }
}
