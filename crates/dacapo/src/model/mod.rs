//! A model file, opened for a device.

mod adapters;
mod device;
pub(crate) mod digest;
mod draft_head;
mod image;
mod multi_gpu;
mod options;
mod pooling;
mod split_options;
mod tokenizer;
mod vision;

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use dacapo_gguf::Gguf;
use dacapo_graph::{Backend, Graph, Group, Offload, Resident};
use dacapo_models::towers::Tower;
use dacapo_text::{ChatFormat, ChatTemplate, GrammarCompiler};

use self::adapters::Adapters;
use self::device::Opened;
pub(crate) use self::device::host_memory;
pub use self::device::{Device, DeviceInfo};
pub use self::image::Image;
pub(crate) use self::options::OffloadOptions;
pub use self::options::{CacheType, ModelOptions};
pub use self::pooling::Pooling;
pub use self::split_options::{SplitMode, World};
pub use self::tokenizer::Tokenizer;
pub(crate) use self::vision::Vision;
use crate::error::{Error, Result};

/// What a model is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelInfo {
    /// As the file names it, such as `llama`.
    pub architecture: String,
    /// The number of blocks.
    pub layers: usize,
    /// The values in a token's state.
    pub width: usize,
    /// The context that it was trained for.
    pub context: usize,
    /// Token ids are below this.
    pub vocabulary: usize,
    /// The number of weights.
    pub parameters: u64,
    /// Their size in the file.
    pub bytes: u64,
    /// How they are stored, such as `Q4_K_M`.
    pub quantization: String,
    /// Whether its file has a head for multi-token prediction (MTP), which [speculation](crate::Speculation) uses.
    pub has_draft_head: bool,
    /// Whether it has an output head, and so can generate.
    pub generates: bool,
    /// How it embeds or ranks texts, if it does. This is never [`Pooling::Auto`].
    pub pooling: Option<Pooling>,
    /// The values in an embedding, or 0.
    pub embedding_width: usize,
    /// Whether it was opened with a [vision tower](ModelOptions::mmproj).
    pub reads_images: bool,
}

/// A GGUF model on a device. Clones share it, also between threads.
///
/// ```
/// use dacapo::{Device, Model, ModelOptions};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../testdata/fixtures")).unwrap();
/// let model = Model::open("llama.gguf", &ModelOptions::new().device(Device::Cpu).threads(2))?;
/// assert_eq!(model.info().architecture, "llama");
/// assert_eq!(model.device().threads, 2);
/// # Ok::<(), dacapo::Error>(())
/// ```
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    file: Gguf,
    graph: Arc<Graph>,
    adapters: Adapters,
    is_encoder: bool,
    info: ModelInfo,
    /// The main one, if there are several.
    device: Opened,
    /// The devices that the options ask to share the model.
    group: Option<(Group, DeviceInfo)>,
    vision: Option<Vision>,
    options: ModelOptions,
    // These are made on first use, so that a command pays for, and fails on, only what it needs.
    resident: Mutex<Option<Loaded>>,
    all_gpus: OnceLock<Option<Group>>,
    with_head: OnceLock<Result<Arc<Graph>>>,
    tokenizer: OnceLock<Result<Tokenizer>>,
    template: OnceLock<Result<ChatFormat>>,
    grammars: OnceLock<Result<GrammarCompiler>>,
}

/// Weights on the device, and where they are if the model is split.
pub(crate) struct Loaded {
    pub weights: Arc<dyn Resident>,
    /// It may have a draft head.
    pub graph: Arc<Graph>,
    pub offload: Option<Offload>,
    pub is_on_group: bool,
    pub device_bytes: u64,
}

impl Loaded {
    /// Whether no session has these weights.
    pub fn is_unused(&self) -> bool {
        Arc::strong_count(&self.weights) == 1
    }
}

impl Model {
    /// Maps and checks a file, or the first part of a split one, and opens the device. The weights
    /// move there with the first [`session`](Self::session).
    pub fn open(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Self> {
        let path = path.as_ref();
        let file = dacapo_models::open(path, &options.overrides).map_err(Error::model)?;
        let (attached, tower) = vision::open_tower(&file, options)?.unzip();
        let built = dacapo_models::build_for(attached.as_ref().unwrap_or(&file), options.output())
            .map_err(|error| Error::Model(format!("cannot load {}: {error}", path.display())))?;
        Self::new(file, attached, built, tower, options)
    }

    /// A model whose file is open already, or is only in memory. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_from_file(file: Gguf, options: &ModelOptions) -> Result<Self> {
        let file = dacapo_models::prepare(file, &options.overrides).map_err(Error::model)?;
        let (attached, tower) = vision::open_tower(&file, options)?.unzip();
        let built = dacapo_models::build_for(attached.as_ref().unwrap_or(&file), options.output())
            .map_err(Error::model)?;
        Self::new(file, attached, built, tower, options)
    }

    /// `attached` is the `plain` file with the inputs for the tower.
    fn new(
        plain: Gguf,
        attached: Option<Gguf>,
        built: dacapo_models::Model,
        tower: Option<Tower>,
        options: &ModelOptions,
    ) -> Result<Self> {
        let file = attached.as_ref().unwrap_or(&plain);
        let info = ModelInfo {
            architecture: built.architecture,
            layers: built.blocks,
            width: built.width,
            context: built.context_length,
            vocabulary: if built.has_logits { built.graph.vocabulary() } else { built.graph.token_limit() },
            parameters: file.tensors().iter().map(|tensor| tensor.weight_count() as u64).sum(),
            bytes: file.tensors().iter().map(|tensor| tensor.data.len() as u64).sum(),
            quantization: file.mix(),
            has_draft_head: built.has_draft_head,
            generates: built.has_logits,
            pooling: built.embedding.map(|embedding| Pooling::of(embedding.pooling)),
            embedding_width: built.embedding.map_or(0, |embedding| embedding.width),
            reads_images: tower.is_some(),
        };
        let (graph, adapters) = with_options(built.graph, file, options)?;
        let (device, group) = multi_gpu::open(&plain, options)?;
        let group = group.map(|group| {
            let info = DeviceInfo {
                name: group.device().name,
                free_memory: group.free_memory(),
                ..device.info.clone()
            };
            (group, info)
        });
        let vision = tower.map(|tower| Vision::new(tower, file, &graph, &device, options)).transpose()?;
        let model = Self(Arc::new(Shared {
            file: attached.unwrap_or(plain),
            graph: Arc::new(graph),
            adapters,
            is_encoder: built.is_encoder,
            info,
            device,
            group,
            vision,
            options: options.clone(),
            resident: Mutex::default(),
            all_gpus: OnceLock::new(),
            with_head: OnceLock::new(),
            tokenizer: OnceLock::new(),
            template: OnceLock::new(),
            grammars: OnceLock::new(),
        }));
        if model.0.group.as_ref().is_some_and(|(group, _)| !group.can_offload()) && model.asks_for_offload() {
            return Err(Error::Invalid(
                "only GPUs that share layers in one process can share them with the CPU too; drop -ngl and -ncmoe, or use -sm layer".into(),
            ));
        }
        Ok(model)
    }

    /// What the model is.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The device that it runs on. If the options name several, this has all their names and their free memory.
    pub fn device(&self) -> &DeviceInfo {
        self.0.group.as_ref().map_or(&self.0.device.info, |(_, info)| info)
    }

    /// What a user should be told about the choice of device, a line each.
    pub fn notes(&self) -> &[String] {
        &self.0.device.notes
    }

    /// The model's tokenizer, or why the file has none that works.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.get_or_init(|| Tokenizer::from_gguf(&self.0.file)).as_ref().map_err(Error::clone)
    }

    /// The files of its adapters, in the order of their [scales](crate::Request::lora_scales).
    pub fn lora_paths(&self) -> impl Iterator<Item = &Path> {
        self.0.options.adapters.iter().map(|(path, _)| path.as_path())
    }

    /// The back end itself, for `dacapo imatrix`. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_backend(&self) -> &dyn dacapo_graph::Backend {
        self.0.group.as_ref().map_or(&*self.0.device.backend, |(group, _)| group)
    }

    /// If [`Device::Auto`] has chosen a device that cannot train, the same model on one that can.
    pub(crate) fn for_training(&self) -> Result<Option<Self>> {
        if self.0.options.device != Device::Auto || self.internal_backend().trains() || self.has_group() {
            return Ok(None);
        }
        let options = self.0.options.clone().internal_for_training();
        let built = dacapo_models::build_for(&self.0.file, options.output()).map_err(Error::model)?;
        Self::new(self.0.file.clone(), None, built, None, &options).map(Some)
    }

    /// Whether the options ask for several devices.
    pub(crate) fn has_group(&self) -> bool {
        self.0.group.is_some()
    }

    /// Those devices, or else the GPUs that could share the model. They are opened on first use.
    pub(crate) fn group(&self) -> Option<&Group> {
        let all =
            || self.0.all_gpus.get_or_init(|| multi_gpu::open_all(&self.0.device, &self.0.options)).as_ref();
        self.0.group.as_ref().map(|(group, _)| group).or_else(all)
    }

    /// The file, and its graph with the adapters applied, for `dacapo imatrix`. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_graph(&self) -> (&Gguf, &Graph) {
        (&self.0.file, &self.0.graph)
    }

    pub(crate) fn resident(&self) -> MutexGuard<'_, Option<Loaded>> {
        self.0.resident.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn load(
        &self,
        graph: Arc<Graph>,
        offload: Option<Offload>,
        is_on_group: bool,
        device_bytes: u64,
    ) -> Result<Loaded> {
        let group = is_on_group.then(|| self.group()).flatten();
        let device = group.map_or(&*self.0.device.backend as &dyn Backend, |group| group);
        let weights = match offload {
            None => device.load(graph.clone()),
            Some(offload) => {
                let host = device::open_cpu(self.0.options.usage)?;
                device.load_beside(&graph, offload, &*host.backend)
            }
        };
        Ok(Loaded { weights: weights.map_err(Error::backend)?, graph, offload, is_on_group, device_bytes })
    }

    pub(crate) fn adapters(&self) -> &Adapters {
        &self.0.adapters
    }

    pub(crate) fn lora_strengths(&self) -> Vec<f32> {
        self.0.options.adapters.iter().map(|&(_, strength)| f32::from_bits(strength)).collect()
    }

    pub(crate) fn options(&self) -> &ModelOptions {
        &self.0.options
    }

    pub(crate) fn graph(&self) -> &Arc<Graph> {
        &self.0.graph
    }

    pub(crate) fn vision(&self) -> Option<&Vision> {
        self.0.vision.as_ref()
    }

    pub(crate) fn file(&self) -> &Gguf {
        &self.0.file
    }

    /// Whether the options hold part of the model back from its GPU.
    pub(crate) fn is_held_back(&self) -> bool {
        self.device().device.is_gpu() && self.asks_for_offload()
    }

    fn asks_for_offload(&self) -> bool {
        let OffloadOptions { gpu_layers, cpu_expert_layers } = self.0.options.offload_options;
        gpu_layers.is_some_and(|count| count < self.info().layers)
            || (cpu_expert_layers.is_some_and(|count| count > 0) && self.graph().profile().experts)
    }

    pub(crate) fn gives_embeddings(&self) -> bool {
        self.info().pooling.is_some()
    }

    /// Whether it must read each sequence in one step.
    pub(crate) fn is_encoder(&self) -> bool {
        self.0.is_encoder
    }

    pub(crate) fn grammars(&self) -> Result<&GrammarCompiler> {
        let index = || GrammarCompiler::new(self.tokenizer()?.0.clone()).map_err(Error::text);
        self.0.grammars.get_or_init(index).as_ref().map_err(Error::clone)
    }

    pub(crate) fn chat_format(&self) -> Result<&ChatFormat> {
        let compile = || {
            let tokenizer = &self.tokenizer()?.0;
            let format = match &self.0.options.chat_template {
                Some(source) => ChatTemplate::new(source)
                    .map(|template| Some(ChatFormat::with_tokenizer(template, tokenizer))),
                None => ChatFormat::from_metadata(self.0.file.metadata(), tokenizer),
            };
            format.map_err(Error::template)?.ok_or_else(|| {
                Error::template(
                    "the model has no chat template; give one with --chat-template-file, or continue plain \
                     text with `dacapo run`",
                )
            })
        };
        self.0.template.get_or_init(compile).as_ref().map_err(Error::clone)
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("info", self.info()).field("device", self.device()).finish()
    }
}

/// With the cache types and the adapters that the options ask for.
fn with_options(graph: Graph, file: &Gguf, options: &ModelOptions) -> Result<(Graph, Adapters)> {
    let [keys, values] = options.cache_types.map(CacheType::block_type);
    let graph = graph.with_cache_types(keys, values).map_err(|error| Error::Invalid(error.to_string()))?;
    Adapters::apply(graph, file, options)
}
