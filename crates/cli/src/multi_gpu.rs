//! The flags that choose devices, and that share a model among several.

use std::str::FromStr;

use anyhow::{Context, Result};
use dacapo::{Device, ModelOptions, SplitMode, World};

const HEADING: &str = "Several GPUs";

/// Such as `cuda`, or `CUDA0,CUDA1`.
#[derive(Clone)]
pub struct DeviceList(Vec<(Device, Option<usize>)>);

impl FromStr for DeviceList {
    type Err = dacapo::Error;

    fn from_str(text: &str) -> dacapo::Result<Self> {
        let one = |name: &str| {
            let numbered = [Device::Cuda, Device::Vulkan].into_iter().find_map(|device| {
                let number = name.to_ascii_lowercase().strip_prefix(&device.to_string())?.parse().ok()?;
                Some((device, Some(number)))
            });
            numbered.map_or_else(|| Ok((name.parse()?, None)), Ok)
        };
        // llama-bench has slashes.
        text.split([',', '/']).map(str::trim).map(one).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Device> for DeviceList {
    fn from(device: Device) -> Self {
        Self(vec![(device, None)])
    }
}

impl DeviceList {
    /// The kind of the first.
    pub fn kind(&self) -> Device {
        self.0[0].0
    }

    /// Whether it names a kind of device, and leaves open which ones.
    fn is_kind(&self) -> bool {
        matches!(self.0[..], [(_, None)])
    }
}

#[derive(Clone)]
struct Shares(Vec<f32>);

fn shares(text: &str) -> Result<Shares, &'static str> {
    let shares = text.split([',', '/']).map(|share| share.trim().parse().ok());
    shares.collect::<Option<_>>().map(Shares).ok_or("expected a number for each device, such as 3,1")
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Mode {
    None,
    Layer,
    #[value(alias = "row")]
    Tensor,
}

#[derive(Clone, Default, clap::Args)]
pub struct SplitArgs {
    /// How GPUs share the model [default: by layers, if it does not fit one or several are named]
    #[arg(long, help_heading = HEADING, alias = "sm", value_name = "MODE")]
    split_mode: Option<Mode>,
    /// Each device's share, such as 3,1 [default: layers by free memory, tensors evenly]
    #[arg(long, help_heading = HEADING, alias = "ts", value_name = "SHARES", value_parser = shares)]
    tensor_split: Option<Shares>,
    /// The device, from 0, that has the output head, or the whole model if it is not shared
    #[arg(long, help_heading = HEADING, alias = "mg", value_name = "N")]
    main_gpu: Option<usize>,
    /// Share the model among processes; rank 0 listens here, and the network must be private
    #[arg(long, help_heading = HEADING, value_name = "HOST:PORT")]
    master_addr: Option<String>,
    /// This process's rank [default: RANK or SLURM_PROCID]
    #[arg(long, help_heading = HEADING, value_name = "N", requires = "master_addr")]
    node_rank: Option<usize>,
    /// The number of processes [default: WORLD_SIZE or SLURM_NTASKS]
    #[arg(long, help_heading = HEADING, value_name = "N", requires = "master_addr")]
    world_size: Option<usize>,
}

/// The number in the first of these variables that is set. They are torchrun's and Slurm's.
fn variable(names: [&str; 2]) -> Result<Option<usize>> {
    let set = names.into_iter().find_map(|name| Some((name, std::env::var(name).ok()?)));
    set.map(|(name, text)| {
        text.parse().ok().with_context(|| format!("{name} is {text:?}; set it to a number"))
    })
    .transpose()
}

impl SplitArgs {
    pub fn world(&self) -> Result<Option<World>> {
        let Some(address) = self.master_addr.clone() else { return Ok(None) };
        let number = |typed: Option<usize>, flag: &str, names| {
            let number = typed.map_or_else(|| variable(names), |number| Ok(Some(number)))?;
            number.with_context(|| {
                format!("--master-addr needs {flag}; give it, or start this with torchrun or srun")
            })
        };
        let rank = number(self.node_rank, "--node-rank", ["RANK", "SLURM_PROCID"])?;
        let size = number(self.world_size, "--world-size", ["WORLD_SIZE", "SLURM_NTASKS"])?;
        Ok(Some(World { address, rank, size }))
    }

    /// For a draft model, which is on one of the model's devices.
    pub fn unshared(&self) -> Self {
        let has_share = |Shares(shares): &Shares| shares.iter().rposition(|&share| share > 0.0);
        let main_gpu = self.main_gpu.or(self
            .tensor_split
            .as_ref()
            .filter(|_| self.master_addr.is_none())
            .and_then(has_share));
        Self { split_mode: Some(Mode::None), main_gpu, ..Self::default() }
    }

    pub fn apply(&self, devices: &DeviceList, options: ModelOptions) -> Result<ModelOptions> {
        let (world, kind) = (self.world()?, devices.kind());
        let named = devices.0.iter().map(|&(device, number)| (device, number.unwrap_or(0)));
        let options = options.device(kind).devices(named.filter(|_| !devices.is_kind()));
        // The ranks of one machine take its GPUs in turn, unless the launcher shows each only its own.
        let is_local = world.is_some() && devices.is_kind() && matches!(kind, Device::Auto | Device::Cuda);
        let local = if is_local { variable(["LOCAL_RANK", "SLURM_LOCALID"])? } else { None };
        let mode = self.split_mode.map(|mode| match mode {
            Mode::None => SplitMode::None,
            Mode::Layer => SplitMode::Layer,
            Mode::Tensor => SplitMode::Tensor,
        });
        Ok(options
            .split_mode(mode)
            .tensor_split(self.tensor_split.iter().flat_map(|Shares(shares)| shares.clone()))
            .main_gpu(self.main_gpu.or(local.map(|rank| rank % Device::Cuda.count())))
            .world(world))
    }
}
