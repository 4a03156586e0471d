//! The flags that several commands share.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use dacapo::{CacheType, Device, Model, ModelOptions, Session, SessionOptions, World};
use dacapo_gguf::Gguf;
use dacapo_hub::{Hub, ModelName};
use dacapo_models::is_key_of;

use crate::adapters::AdapterArgs;
use crate::multi_gpu::{DeviceList, SplitArgs};
use crate::progress::Meter;
use crate::rope::RopeArgs;
use crate::tensor_places::{TensorPlace, cpu_expert_layers};

/// Which model file to use.
#[derive(clap::Args)]
#[command(next_help_heading = "Model", group = clap::ArgGroup::new("source").required(true))]
pub struct Source {
    /// A GGUF file, or the first part of a split one
    #[arg(short, long, value_name = "FILE", group = "source")]
    model: Vec<PathBuf>,
    /// A model on Hugging Face, which is cached and kept up to date; the default is Q4_K_M
    #[arg(long, aliases = ["hf", "hfr"], value_name = "USER/REPO[:QUANT]")]
    #[arg(value_delimiter = ',', group = "source")]
    hf_repo: Vec<ModelName>,
    /// The file to take from that repository, in place of a quantization
    #[arg(long, alias = "hff", value_name = "FILE", conflicts_with = "model")]
    hf_file: Option<String>,
    /// Take models from the cache, and ask no hub
    #[arg(long)]
    offline: bool,
    /// Instead of HF_TOKEN, which other users of the machine cannot see.
    #[arg(long, hide = true)]
    hf_token: Option<String>,
}

impl Source {
    pub fn is_given(&self) -> bool {
        !self.model.is_empty() || !self.hf_repo.is_empty() || self.hf_file.is_some()
    }

    /// Every model named, for a command that takes a list of them.
    pub fn paths(&self) -> Result<Vec<PathBuf>> {
        let split = |path: &PathBuf| match path.to_str() {
            Some(list) if !path.exists() => list.split(',').map(PathBuf::from).collect(),
            _ => vec![path.clone()],
        };
        let fetched = self.hf_repo.iter().map(|name| self.fetch(&self.with_file(name)));
        self.model.iter().flat_map(split).map(Ok).chain(fetched).collect()
    }

    pub fn path(&self) -> Result<PathBuf> {
        match (&self.model[..], &self.hf_repo[..]) {
            ([path], []) => Ok(path.clone()),
            ([], [name]) => self.fetch(&self.with_file(name)),
            _ => bail!("this command takes one model; give -m or -hf once"),
        }
    }

    /// The draft head that the repository of `-hf` has beside the model, once that is fetched.
    pub fn draft_head(&self, marks: &[&str]) -> Result<Option<PathBuf>> {
        let ([name], mut meter) = (&self.hf_repo[..], Meter::default()) else { return Ok(None) };
        Ok(self.hub()?.draft_head(&self.with_file(name), marks, &mut |progress| meter.show(progress))?)
    }

    /// The vision tower that the repository of `-hf` has, once the model is fetched.
    pub fn tower(&self) -> Result<Option<PathBuf>> {
        let ([name], mut meter) = (&self.hf_repo[..], Meter::default()) else { return Ok(None) };
        Ok(self.hub()?.tower(&self.with_file(name), &mut |progress| meter.show(progress))?)
    }

    fn with_file(&self, name: &ModelName) -> ModelName {
        ModelName { quant: self.hf_file.clone().or(name.quant.clone()), ..name.clone() }
    }

    pub fn fetch(&self, name: &ModelName) -> Result<PathBuf> {
        let mut meter = Meter::default();
        Ok(self.hub()?.model(name, &mut |progress| meter.show(progress))?)
    }

    /// The hub of the environment, with what the flags say instead.
    pub fn hub(&self) -> Result<Hub> {
        Ok(Hub::from_variables(|name| match (name, &self.hf_token) {
            ("HF_HUB_OFFLINE", _) if self.offline => Some("1".into()),
            ("HF_TOKEN", Some(token)) => Some(token.into()),
            ("HF_HUB_DISABLE_IMPLICIT_TOKEN", Some(_)) => None,
            _ => std::env::var_os(name),
        })?)
    }
}

/// Changes to what a model's file says.
#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct OverrideArgs {
    /// Give a key of the file another int, float, bool or str; KEY= removes it; may be repeated
    #[arg(long, value_name = "KEY=TYPE:VALUE", value_delimiter = ',')]
    pub override_kv: Vec<String>,
}

impl OverrideArgs {
    pub fn apply(&self, options: ModelOptions) -> ModelOptions {
        self.override_kv.iter().fold(options, ModelOptions::override_kv)
    }
}

/// A count that may be left to dacapo.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Auto(pub Option<usize>);

impl FromStr for Auto {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" | "all" | "-1" => Ok(Self(None)),
            _ => text.parse().map(|count| Self(Some(count))).map_err(|_| "expected a count or `auto`".into()),
        }
    }
}

impl Auto {
    /// For flags where llama.cpp also reads 0 as automatic.
    pub fn nonzero(self) -> Option<usize> {
        self.0.filter(|&count| count > 0)
    }
}

/// More layers than any model has, as llama.cpp's users write it.
const ALL_LAYERS: &str = "999";

/// Reads one or more counts of layers, where `all` is not `auto`.
pub fn layers<T: FromStr>(text: &str) -> Result<T, T::Err> {
    text.replace("all", ALL_LAYERS).parse()
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_ascii_lowercase().as_str() {
        "g" | "gib" => Some(f64::from(1 << 30)),
        "m" | "mib" => Some(f64::from(1 << 20)),
        "gb" => Some(1e9),
        "mb" => Some(1e6),
        _ => None,
    };
    let bytes = number.trim().parse::<f64>().ok().zip(unit).map(|(number, unit)| number * unit);
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as u64)
        .ok_or("expected a size such as 8GiB or 7500MiB")
}

const CACHE_TYPES: [&str; 4] = ["f16", "bf16", "q8_0", "q4_0"];

fn cache_type(name: &str) -> CacheType {
    match name {
        "bf16" => CacheType::BF16,
        "q8_0" => CacheType::Q8_0,
        "q4_0" => CacheType::Q4_0,
        _ => CacheType::F16,
    }
}

/// Where and how a model runs.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// auto, cuda, hip or vulkan (both experimental), cpu or reference; or GPUs by number, as in CUDA0,CUDA1
    #[arg(long, alias = "dev", default_value = "auto")]
    device: DeviceList,
    /// The most memory to use of a GPU, such as 8GiB; what does not fit runs on the CPU
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<u64>,
    /// Launch GPU kernels one by one instead of replaying graphs
    #[arg(long)]
    no_graphs: bool,
    /// Attention is always fused, so `off` only earns a note
    #[arg(
        long,
        alias = "fa",
        value_name = "on|off|auto",
        value_delimiter = ',',
        hide_possible_values = true
    )]
    #[arg(value_parser = ["on", "off", "auto", "1", "0"])]
    flash_attn: Vec<String>,
    /// The type of cached keys
    #[arg(long, alias = "ctk", value_name = "TYPE", value_parser = CACHE_TYPES, default_value = "f16")]
    pub cache_type_k: String,
    /// The type of cached values
    #[arg(long, alias = "ctv", value_name = "TYPE", value_parser = CACHE_TYPES, default_value = "f16")]
    pub cache_type_v: String,
    #[command(flatten)]
    pub split: SplitArgs,
}

impl DeviceArgs {
    /// A rank other than 0 has no command of its own to run, so for it this does not return without an error.
    pub fn open(&self, path: &Path, gpu_layers: Auto, options: ModelOptions) -> Result<Model> {
        self.open_with(gpu_layers, options, |options| match self.split.world()? {
            Some(World { rank: rank @ 1.., address, .. }) => {
                report!("rank {rank} looks for rank 0 at {address}");
                Model::follow(path, options)?;
                std::process::exit(0)
            }
            _ => Ok(Model::open(path, options)?),
        })
    }

    fn open_with(
        &self,
        gpu_layers: Auto,
        options: ModelOptions,
        open: impl FnOnce(&ModelOptions) -> Result<Model>,
    ) -> Result<Model> {
        let devices = match (gpu_layers.0, self.device.kind()) {
            (Some(0), Device::Auto) => &Device::Cpu.into(),
            (Some(0), device) if device.is_gpu() => bail!("-ngl 0 contradicts --device {device}; drop one"),
            _ => &self.device,
        };
        let [keys, values] = [&self.cache_type_k, &self.cache_type_v].map(|name| cache_type(name));
        let options = self.split.apply(devices, options)?.graphs(!self.no_graphs).cache_types(keys, values);
        let model = open(&options.gpu_layers(gpu_layers.0).gpu_memory(self.gpu_memory))?;
        print_notes(model.notes());
        if self.flash_attn.iter().any(|value| value == "off" || value == "0") {
            report!("note: attention is always fused, so -fa stays on");
        }
        Ok(model)
    }
}

/// Where a draft model differs from its target.
#[derive(clap::Args)]
pub struct DraftDeviceArgs {
    /// The draft model's device [default: the model's]
    #[arg(long, aliases = ["devd", "spec-draft-device"], value_name = "DEVICE", requires = "drafter")]
    device_draft: Option<DeviceList>,
    /// Its CPU threads [default: the model's]
    #[arg(long, aliases = ["td", "spec-draft-threads"], value_name = "N", requires = "drafter")]
    threads_draft: Option<Auto>,
    /// Its first layers whose experts run on the CPU
    #[arg(long, aliases = ["ncmoed", "spec-draft-n-cpu-moe", "spec-draft-ncmoe"], value_name = "N")]
    #[arg(value_parser = layers::<Auto>, requires = "drafter")]
    n_cpu_moe_draft: Option<Auto>,
    /// The type of its cached keys [default: the model's]
    #[arg(long, aliases = ["ctkd", "spec-draft-type-k"], value_name = "TYPE", requires = "drafter")]
    #[arg(value_parser = CACHE_TYPES)]
    cache_type_k_draft: Option<String>,
    /// The type of its cached values [default: the model's]
    #[arg(long, aliases = ["ctvd", "spec-draft-type-v"], value_name = "TYPE", requires = "drafter")]
    #[arg(value_parser = CACHE_TYPES)]
    cache_type_v_draft: Option<String>,
}

impl DraftDeviceArgs {
    pub fn is_given(&self) -> bool {
        let has_counts = self.threads_draft.or(self.n_cpu_moe_draft).is_some();
        has_counts
            || self.device_draft.is_some()
            || self.cache_type_k_draft.is_some()
            || self.cache_type_v_draft.is_some()
    }
}

/// One model, and where it runs.
#[derive(clap::Args)]
pub struct ModelArgs {
    #[command(flatten)]
    pub source: Source,
    #[command(flatten)]
    device: DeviceArgs,
    /// CPU threads
    #[arg(short, long, value_name = "N", default_value = "auto")]
    threads: Auto,
    /// Layers on the GPU: a count, all or auto
    #[arg(long, aliases = ["ngl", "gpu-layers"], value_name = "N", default_value = "auto")]
    #[arg(value_parser = layers::<Auto>)]
    n_gpu_layers: Auto,
    /// First layers whose experts run on the CPU: a count, all or auto
    #[arg(long, alias = "ncmoe", value_name = "N", default_value = "auto")]
    #[arg(value_parser = layers::<Auto>)]
    n_cpu_moe: Auto,
    /// Leave the experts that match to the CPU, as in exps=CPU
    #[arg(long, alias = "ot", value_name = "PATTERN=CPU", value_delimiter = ',')]
    override_tensor: Vec<TensorPlace>,
    #[command(flatten)]
    pub overrides: OverrideArgs,
    #[command(flatten)]
    rope: RopeArgs,
    #[command(flatten)]
    pub adapters: AdapterArgs,
}

impl ModelArgs {
    pub fn open(&self) -> Result<Model> {
        self.open_at(&self.source.path()?, ModelOptions::new())
    }

    /// The files that the model at `path` is made of.
    pub fn files(&self, path: &Path) -> Vec<PathBuf> {
        self.adapters.all().into_iter().map(|(adapter, _)| adapter).chain([path.into()]).collect()
    }

    pub fn quantizes_kv_cache(&self) -> bool {
        self.device.cache_type_k != "f16" || self.device.cache_type_v != "f16"
    }

    pub fn world(&self) -> Result<Option<World>> {
        self.device.split.world()
    }

    /// Whether `--gpu-memory` was given.
    pub fn bounds_memory(&self) -> bool {
        self.device.gpu_memory.is_some()
    }

    pub fn open_at(&self, path: &Path, options: ModelOptions) -> Result<Model> {
        self.open_unadapted(path, self.adapters.apply(options))
    }

    pub fn open_unadapted(&self, path: &Path, options: ModelOptions) -> Result<Model> {
        let options = self.overrides.apply(options);
        let changes = &self.overrides.override_kv;
        let options =
            self.rope.overrides(path, changes)?.into_iter().fold(options, ModelOptions::override_kv);
        let expert_layers = match &self.override_tensor[..] {
            [] => self.n_cpu_moe.0,
            places => cpu_expert_layers(places, &dacapo_models::open(path, changes)?, self.n_cpu_moe.0)?,
        };
        let options = options.threads(self.threads.nonzero()).cpu_expert_layers(expert_layers);
        self.device.open(path, self.n_gpu_layers, options)
    }

    /// Like this model, but for its `own` flags. `-ngl` and `-ncmoe` count this model's layers, so they do not hold.
    pub fn open_draft(
        &self,
        path: &Path,
        file: Gguf,
        gpu_layers: Option<Auto>,
        own: &DraftDeviceArgs,
    ) -> Result<Model> {
        let is_on_cpu = self.n_gpu_layers.0 == Some(0) && own.device_draft.is_none();
        let gpu_layers = gpu_layers.unwrap_or(Auto(is_on_cpu.then_some(0)));
        let shared = self.device.clone();
        let leaves_gpu = gpu_layers.0 == Some(0) && !matches!(shared.device.kind(), Device::Reference);
        let device = own.device_draft.clone().or(leaves_gpu.then(|| Device::Cpu.into()));
        let device = DeviceArgs {
            split: if device.is_some() { SplitArgs::default() } else { shared.split.unshared() },
            device: device.unwrap_or(shared.device),
            cache_type_k: own.cache_type_k_draft.clone().unwrap_or(shared.cache_type_k),
            cache_type_v: own.cache_type_v_draft.clone().unwrap_or(shared.cache_type_v),
            ..shared
        };
        // The draft model may have another architecture, and then has other keys.
        let usual = dacapo_models::normalise(&file);
        let changes = self.overrides.override_kv.iter().filter(|change| is_key_of(usual.metadata(), change));
        let options = changes.fold(ModelOptions::new(), ModelOptions::override_kv);
        let options = options.threads(own.threads_draft.unwrap_or(self.threads).nonzero());
        device.open_with(
            gpu_layers,
            options.cpu_expert_layers(own.n_cpu_moe_draft.and_then(|it| it.0)),
            |options| {
                Model::internal_from_file(file, options)
                    .with_context(|| format!("cannot load {}", path.display()))
            },
        )
    }
}

/// The sizes of a session.
#[derive(clap::Args)]
#[command(next_help_heading = "Sizes")]
pub struct SessionArgs {
    /// The context in tokens; 0 leaves it to the command
    #[arg(short, long, value_name = "N", default_value = "0")]
    ctx_size: Auto,
    /// Tokens in a step
    #[arg(long, alias = "ub", value_name = "N", default_value = "auto")]
    ubatch_size: Auto,
    /// An upper bound on the tokens in a step
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
    /// Make results independent of other requests, of -ub and of cache hits
    #[arg(long)]
    deterministic: bool,
}

impl SessionArgs {
    pub fn context(&self) -> Option<usize> {
        self.ctx_size.nonzero()
    }

    pub fn micro_batch(&self) -> Option<usize> {
        self.ubatch_size.nonzero()
    }

    /// Without speculation, which the commands that generate add.
    pub fn options(&self) -> SessionOptions {
        SessionOptions::new()
            .speculation(None)
            .context(self.context())
            .micro_batch(self.micro_batch())
            .batch(self.batch_size)
            .deterministic(self.deterministic)
    }
}

/// Makes a session and tells the user what there is to know about its sizes.
pub fn start(model: &Model, options: &SessionOptions) -> Result<Session> {
    let session = model.session(options)?;
    print_notes(&session.layout().notes);
    Ok(session)
}

pub fn print_notes(notes: &[String]) {
    notes.iter().for_each(|note| report!("note: {note}"));
}
