//! Which devices share a model, in this process or in several.

use std::path::Path;
use std::sync::Arc;

use dacapo_gguf::Gguf;
use dacapo_graph::{Backend, Group, Membership, Parallelism};
use sha2::Digest;

use super::device::{self, Device, Opened};
use super::digest::{keys_digest, weights_digest};
use super::split_options::{SplitMode, SplitOptions, World};
use super::{Model, ModelOptions};
use crate::error::{Error, Result};

/// The most devices that share a model.
const MAX_RANKS: usize = 64;

/// The main device, and the group that it leads if the options ask for one.
pub(super) fn open(file: &Gguf, options: &ModelOptions) -> Result<(Opened, Option<Group>)> {
    let split = &options.split;
    let mut chosen = choose(options)?;
    let (main, others) = (open_main(&chosen, options)?, &chosen.devices[1..]);
    let group = match split.world.as_ref().filter(|world| world.size > 1) {
        None if others.is_empty() => return Ok((main, None)),
        None => {
            let others = others.iter().map(|&device| Ok(open_one(device, options)?.backend as _));
            let backends =
                [Ok(main.backend.clone() as _)].into_iter().chain(others).collect::<Result<_>>()?;
            Group::of_threads(backends, split.parallelism())
        }
        Some(world) if world.rank > 0 => {
            return Err(Error::Invalid("only rank 0 opens a model; the others call `Model::follow`".into()));
        }
        Some(world) => {
            chosen.shares = split.shares(world.size)?;
            if chosen.shares.iter().flatten().any(|&share| share == 0.0) {
                return Err(Error::Invalid(
                    "-ts leaves a rank without a share; give each one above zero".into(),
                ));
            }
            Group::of_processes(
                &membership(world, file),
                main.backend.clone(),
                file.clone(),
                split.parallelism(),
            )
        }
    };
    let group = group.map_err(Error::backend)?.with_memory_limit(options.gpu_memory);
    Ok((main, Some(chosen.shares.into_iter().fold(group, Group::with_shares))))
}

/// All NVIDIA GPUs that work, for a model that turns out too large for its own. The options may rule that out.
pub(super) fn open_all(main: &Opened, options: &ModelOptions) -> Option<Group> {
    let split = &options.split;
    let is_automatic = options.device == Device::Auto
        && SplitOptions { main_gpu: None, ..split.clone() } == SplitOptions::default();
    if !is_automatic || options.gpu_memory.is_some() || main.info.device != Device::Cuda {
        return None;
    }
    let others = (0..Device::Cuda.count()).filter(|&number| number != main.number);
    let others = others.filter_map(|number| open_one((Device::Cuda, number), options).ok());
    let backends = [main.backend.clone()].into_iter().chain(others.map(|other| other.backend));
    let backends = Vec::from_iter(backends.map(|backend| backend as Arc<dyn Backend>));
    (backends.len() > 1).then(|| Group::of_threads(backends, Parallelism::Pipeline).ok())?
}

impl Model {
    /// An error once one of the devices or processes that share the model has failed. All its sessions then fail too.
    pub fn health(&self) -> Result<()> {
        let mut groups =
            self.0.group.iter().map(|(group, _)| group).chain(self.0.all_gpus.get().into_iter().flatten());
        groups.try_for_each(Group::health).map_err(Error::backend)
    }

    /// As a rank other than 0 of a [`World`], runs this process's part of the model until rank 0 ends. Only that part
    /// of the file is read. Rank 0 decides all but the device.
    pub fn follow(path: impl AsRef<Path>, options: &ModelOptions) -> Result<()> {
        let world = options.split.world.as_ref().filter(|world| world.rank > 0);
        let world =
            world.ok_or_else(|| Error::Invalid("only a rank above 0 of a world can follow".into()))?;
        let file = dacapo_models::open(path.as_ref(), &options.overrides).map_err(Error::model)?;
        let device = open_main(&choose(options)?, options)?;
        membership(world, &file).follow(device.backend, file).map_err(Error::backend)
    }
}

fn membership<'a>(world: &'a World, file: &Gguf) -> Membership<'a> {
    let mut digest = weights_digest(file).chain_update(keys_digest(file.metadata()).finalize());
    file.tensors().iter().for_each(|tensor| digest.update((tensor.data.len() as u64).to_le_bytes()));
    let digest = format!("{:x}", digest.finalize());
    Membership { address: &world.address, rank: world.rank, count: world.size, digest }
}

fn open_main(chosen: &Chosen, options: &ModelOptions) -> Result<Opened> {
    let main = open_one(chosen.devices[0], options)?;
    let has_peers = options.split.world.as_ref().is_some_and(|world| world.size > 1);
    if has_peers && !matches!(main.info.device, Device::Cuda | Device::Reference) {
        return Err(Error::Invalid(format!(
            "a rank needs an NVIDIA GPU, not {}; see `dacapo devices`, or drop --master-addr",
            main.info.name
        )));
    }
    Ok(main)
}

fn open_one((device, number): (Device, usize), options: &ModelOptions) -> Result<Opened> {
    device::open_numbered(device, number, options.usage)
}

/// This process's devices in the order of their ranks, and the user's shares for them.
struct Chosen {
    devices: Vec<(Device, usize)>,
    shares: Option<Vec<f32>>,
}

fn choose(options: &ModelOptions) -> Result<Chosen> {
    let split = &options.split;
    let invalid = |message: String| Err(Error::Invalid(message));
    let is_asked = split.mode.is_some() || !split.shares.is_empty();
    let mut devices = match (&split.devices[..], options.device) {
        ([], Device::Auto | Device::Cuda)
            if (is_asked || split.main_gpu.is_some()) && Device::Cuda.count() > 1 =>
        {
            Vec::from_iter((0..Device::Cuda.count()).map(|number| (Device::Cuda, number)))
        }
        ([], device) => vec![(device, 0)],
        (named, _) => named.into(),
    };
    let count = devices.len();
    if let Some(main) = split.main_gpu.filter(|&main| main >= count) {
        return invalid(format!(
            "-mg {main} is past the last device, which is number {}; lower it",
            count - 1
        ));
    }
    let alone = Chosen { devices: vec![devices[split.main_gpu.unwrap_or(0)]], shares: None };
    if let Some(&World { rank, size, .. }) = split.world.as_ref() {
        return match () {
            () if rank >= size || size > MAX_RANKS => invalid(format!(
                "rank {rank} of {size} is not possible; number up to {MAX_RANKS} ranks from 0"
            )),
            () if split.devices.len() > 1 || (split.mode == Some(SplitMode::None) && size > 1) => invalid(
                "each rank has one device and a part of the model; name one, and drop -sm none".into(),
            ),
            () => split.shares(size).map(|_| alone),
        };
    }
    let shares = split.shares(count)?;
    let share = |index: usize| shares.as_ref().map_or(1.0, |shares| shares[index]);
    let mut order = Vec::from_iter((0..count).filter(|&index| share(index) > 0.0));
    if let Some(main) = split.main_gpu.filter(|main| !order.contains(main)) {
        return invalid(format!("-mg {main} names a device to which -ts gives no share; change one of them"));
    }
    match split.mode {
        Some(SplitMode::None) if shares.is_none() => return Ok(alone),
        Some(SplitMode::None) if order.len() > 1 => {
            return invalid("-ts contradicts -sm none; drop one".into());
        }
        _ if !is_asked && split.devices.len() <= 1 => return Ok(alone),
        _ => {}
    }
    // Rank 0 has the last layers, so that by default the layers follow the order of the devices.
    let main = split
        .main_gpu
        .unwrap_or(order[if split.parallelism() == Parallelism::Tensor { 0 } else { order.len() - 1 }]);
    order.sort_by_key(|&index| index != main);
    devices = order.iter().map(|&index| devices[index]).collect();
    check_group(&devices, split.parallelism())?;
    Ok(Chosen {
        devices,
        shares: shares.is_some().then(|| order.iter().map(|&index| share(index)).collect()),
    })
}

fn check_group(devices: &[(Device, usize)], parallelism: Parallelism) -> Result<()> {
    let are_all = |kind| devices.iter().all(|&(device, _)| device == kind);
    let has_twice = (1..devices.len()).any(|index| devices[..index].contains(&devices[index]));
    let cause = match () {
        () if devices.len() == 1 => return Ok(()),
        () if devices.len() > MAX_RANKS => format!("at most {MAX_RANKS} devices share a model; name fewer"),
        () if !are_all(Device::Cuda) && !are_all(Device::Reference) => {
            "only NVIDIA GPUs share a model, as in --device CUDA0,CUDA1; the CPU takes by itself what one GPU cannot hold"
                .into()
        }
        () if are_all(Device::Cuda) && has_twice && parallelism == Parallelism::Tensor => {
            "NCCL cannot have one GPU twice in a process; name each once, or use -sm layer".into()
        }
        () => return Ok(()),
    };
    Err(Error::Invalid(cause))
}
