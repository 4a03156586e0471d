//! How a model is opened.

use std::path::PathBuf;

use dacapo_gguf::BlockType;
use dacapo_models::Output;
use dacapo_models::towers::TokenLimits;

use super::device::{Device, Use};
use super::pooling::Pooling;
use super::split_options::{SplitMode, SplitOptions, World};

/// How cached keys or values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// Half-precision floats.
    #[default]
    F16,
    /// Blocks of 32 eight-bit integers with a scale, which take 53% of the room. The size of a head must be
    /// a multiple of 32.
    Q8_0,
    /// The same with four-bit integers, which take 28% of the room and cost some accuracy.
    Q4_0,
    /// Floats with a wider range than [`Self::F16`] and less precision.
    BF16,
}

impl CacheType {
    pub(super) fn block_type(self) -> BlockType {
        match self {
            Self::F16 => BlockType::F16,
            Self::Q8_0 => BlockType::Q8_0,
            Self::Q4_0 => BlockType::Q4_0,
            Self::BF16 => BlockType::BF16,
        }
    }
}

/// The layers and experts that the user has asked to offload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OffloadOptions {
    pub gpu_layers: Option<usize>,
    pub cpu_expert_layers: Option<usize>,
}

/// How a [`Model`](crate::Model) is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ModelOptions {
    pub(crate) device: Device,
    pub(super) split: SplitOptions,
    pub(crate) usage: Use,
    pub(super) chat_template: Option<String>,
    embeddings: bool,
    pooling: Option<Pooling>,
    pub(super) overrides: Vec<String>,
    /// Each with the bits of its strength.
    pub(super) adapters: Vec<(PathBuf, u32)>,
    pub(super) lora_per_request: bool,
    pub(super) cache_types: [CacheType; 2],
    pub(crate) offload_options: OffloadOptions,
    pub(crate) gpu_memory: Option<u64>,
    pub(super) mmproj: Option<PathBuf>,
    pub(super) mmproj_on_cpu: bool,
    pub(super) image_tokens: TokenLimits,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            split: SplitOptions::default(),
            usage: Use::default(),
            chat_template: None,
            embeddings: false,
            pooling: None,
            overrides: Vec::new(),
            adapters: Vec::new(),
            lora_per_request: false,
            cache_types: Default::default(),
            offload_options: OffloadOptions::default(),
            gpu_memory: None,
            mmproj: None,
            mmproj_on_cpu: false,
            image_tokens: TokenLimits::default(),
        }
    }
}

impl ModelOptions {
    /// The best device that the machine has.
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the model runs. A device that is named and cannot be used is an error.
    pub fn device(self, device: Device) -> Self {
        Self { device, split: SplitOptions { devices: Vec::new(), ..self.split }, ..self }
    }

    /// The devices that share the model, each with its number among its kind. One may be named twice.
    pub fn devices(mut self, devices: impl IntoIterator<Item = (Device, usize)>) -> Self {
        self.split.devices = devices.into_iter().collect();
        self
    }

    /// How those devices share the model, or all NVIDIA GPUs if none are named. Unset, named devices share it by
    /// layers, and [`Device::Auto`] does that only with a model that is too large for one GPU.
    pub fn split_mode(mut self, mode: impl Into<Option<SplitMode>>) -> Self {
        self.split.mode = mode.into();
        self
    }

    /// The proportions of the model on those devices. Unset, layers go by free memory and tensors evenly.
    pub fn tensor_split(mut self, shares: impl IntoIterator<Item = f32>) -> Self {
        self.split.shares = shares.into_iter().map(f32::to_bits).collect();
        self
    }

    /// Which of those devices has the output head and the vision tower, or the whole model if it is not shared.
    pub fn main_gpu(mut self, index: impl Into<Option<usize>>) -> Self {
        self.split.main_gpu = index.into();
        self
    }

    /// Shares the model with other processes, which may be on other machines.
    pub fn world(mut self, world: impl Into<Option<World>>) -> Self {
        self.split.world = world.into();
        self
    }

    /// The threads of the CPU back end, up to 1,024. Unset, it picks for the machine.
    pub fn threads(self, threads: impl Into<Option<usize>>) -> Self {
        Self { usage: Use { threads: threads.into(), ..self.usage }, ..self }
    }

    /// Keeps the weights of only this many last layers on the GPU, and leaves the others to the CPU.
    ///
    /// With neither this nor [`cpu_expert_layers`](Self::cpu_expert_layers) set, a model that does not fit
    /// is split as needed: experts go to the CPU first, then whole layers. Caches always stay on the GPU.
    pub fn gpu_layers(self, layers: impl Into<Option<usize>>) -> Self {
        Self { offload_options: OffloadOptions { gpu_layers: layers.into(), ..self.offload_options }, ..self }
    }

    /// Leaves the experts of this many first layers to the CPU.
    pub fn cpu_expert_layers(self, layers: impl Into<Option<usize>>) -> Self {
        Self {
            offload_options: OffloadOptions { cpu_expert_layers: layers.into(), ..self.offload_options },
            ..self
        }
    }

    /// The most bytes of each GPU's memory that the process may hold once a session of this model has
    /// started. Its other models and the driver's share count too.
    pub fn gpu_memory(self, bytes: impl Into<Option<u64>>) -> Self {
        Self { gpu_memory: bytes.into(), ..self }
    }

    /// Whether a GPU replays each step as one graph, as it does by default, or launches kernel by
    /// kernel. The results are the same.
    pub fn graphs(self, graphs: bool) -> Self {
        Self { usage: Use { graphs, ..self.usage }, ..self }
    }

    /// [`Device::Auto`] takes a device that can train at once. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_for_training(self) -> Self {
        Self { usage: Use { trains: true, ..self.usage }, ..self }
    }

    /// How every session stores keys and values. A model whose values are part of its keys uses `keys` alone.
    pub fn cache_types(self, keys: CacheType, values: CacheType) -> Self {
        Self { cache_types: [keys, values], ..self }
    }

    /// The source of a Jinja template to use instead of the file's.
    pub fn chat_template(self, source: impl Into<String>) -> Self {
        Self { chat_template: Some(source.into()), ..self }
    }

    /// Adds a LoRA adapter in llama.cpp's format, `strength` times; 1 is as it was trained.
    pub fn lora(mut self, path: impl Into<PathBuf>, strength: f32) -> Self {
        self.adapters.push((path.into(), strength.to_bits()));
        self
    }

    /// Lets each request [scale the adapters](crate::Request::lora_scales), whose strengths are then only defaults.
    /// Requests with different scales share steps, and every token passes through every adapter.
    pub fn lora_per_request(self, lora_per_request: bool) -> Self {
        Self { lora_per_request, ..self }
    }

    /// The model's vision tower, in llama.cpp's format. With it, chats can have [images](crate::Image).
    pub fn mmproj(self, path: impl Into<PathBuf>) -> Self {
        Self { mmproj: Some(path.into()), ..self }
    }

    /// Runs that tower on the CPU, which leaves a GPU's memory to the model.
    pub fn mmproj_on_cpu(self, mmproj_on_cpu: bool) -> Self {
        Self { mmproj_on_cpu, ..self }
    }

    /// Scales images so that they take at least `min` and at most `max` tokens. A tower that cannot is an error.
    pub fn image_tokens(self, min: impl Into<Option<usize>>, max: impl Into<Option<usize>>) -> Self {
        Self { image_tokens: TokenLimits { min: min.into(), max: max.into() }, ..self }
    }

    /// Reads the file as if one of its keys had another value. The syntax is llama.cpp's `KEY=TYPE:VALUE`,
    /// with the type `int`, `float`, `bool` or `str`; `KEY=` removes the key. Setting a key of another
    /// architecture is an error.
    pub fn override_kv(mut self, change: impl Into<String>) -> Self {
        self.overrides.push(change.into());
        self
    }

    /// Leaves out the output head, so that nothing can be generated or scored. Without a [`pooling`](Self::pooling),
    /// [`Event::Logits`](crate::Event::Logits) then carries a token's final state, of
    /// [`ModelInfo::width`](crate::ModelInfo::width) values.
    pub fn embeddings(self, embeddings: bool) -> Self {
        Self { embeddings, ..self }
    }

    /// How texts are [embedded](crate::Session::embed). An encoder or a reranker needs none. With one, a decoder
    /// embeds as well as generating, though without its draft head.
    pub fn pooling(self, pooling: impl Into<Option<Pooling>>) -> Self {
        Self { pooling: pooling.into(), ..self }
    }

    pub(super) fn output(&self) -> Output {
        let pooling = self.pooling.or(self.embeddings.then_some(Pooling::None));
        Output {
            embedding: pooling.is_some(),
            without_logits: self.embeddings,
            pooling: pooling.and_then(Pooling::known),
        }
    }
}
