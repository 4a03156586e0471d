//! A model file, opened for one device.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use dacapo_gguf::{BlockType, Gguf};
use dacapo_graph::{Graph, Op, Resident};
use dacapo_text::{ChatFormat, ChatTemplate, GrammarCompiler};

use crate::device::{self, Opened};
use crate::layout::{Planner, tuning};
use crate::speculation::Drafter;
use crate::{Device, DeviceInfo, Error, Layout, Result, Session, SessionOptions, Tokenizer};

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
}

impl CacheType {
    fn block_type(self) -> BlockType {
        match self {
            Self::F16 => BlockType::F16,
            Self::Q8_0 => BlockType::Q8_0,
        }
    }
}

/// How a [`Model`] is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct ModelOptions {
    pub(crate) device: Device,
    pub(crate) threads: Option<usize>,
    pub(crate) graphs: bool,
    chat_template: Option<String>,
    embeddings: bool,
    cache_types: [CacheType; 2],
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            device: Device::Auto,
            threads: None,
            graphs: true,
            chat_template: None,
            embeddings: false,
            cache_types: Default::default(),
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
        Self { device, ..self }
    }

    /// The threads of the CPU back end, up to 1,024. Unset, it picks for the machine.
    pub fn threads(self, threads: impl Into<Option<usize>>) -> Self {
        Self { threads: threads.into(), ..self }
    }

    /// Whether a GPU replays each step as one graph, as it does by default, or launches kernel by
    /// kernel. The results are the same.
    pub fn graphs(self, graphs: bool) -> Self {
        Self { graphs, ..self }
    }

    /// How every session stores keys and values. A model whose values are part of its keys uses `keys` alone.
    pub fn cache_types(self, keys: CacheType, values: CacheType) -> Self {
        Self { cache_types: [keys, values], ..self }
    }

    /// The source of a Jinja template to use instead of the file's.
    pub fn chat_template(self, source: impl Into<String>) -> Self {
        Self { chat_template: Some(source.into()), ..self }
    }

    /// Leaves out the output head. [`Event::Logits`](crate::Event::Logits) then carries a token's final
    /// state, of [`ModelInfo::width`] values, and nothing can be generated or scored.
    pub fn embeddings(self, embeddings: bool) -> Self {
        Self { embeddings, ..self }
    }
}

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
}

/// A GGUF model on a device. Clones share it, also between threads.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    file: Gguf,
    graph: Arc<Graph>,
    embeddings: bool,
    info: ModelInfo,
    device: Opened,
    template_source: Option<String>,
    // These are made on first use, so that a command pays for, and fails on, only what it needs.
    resident: Mutex<Option<Arc<dyn Resident>>>,
    tokenizer: OnceLock<Result<Tokenizer>>,
    template: OnceLock<Result<ChatFormat>>,
    grammars: OnceLock<Result<GrammarCompiler>>,
}

impl Model {
    /// Maps and checks a file, or the first part of a split one, and opens the device. The weights
    /// move there with the first [`session`](Self::session).
    pub fn open(path: impl AsRef<Path>, options: &ModelOptions) -> Result<Self> {
        let path = path.as_ref();
        let file = Gguf::open(path).map_err(Error::model)?;
        let built = dacapo_models::build(&file)
            .map_err(|error| Error::Model(format!("cannot load {}: {error}", path.display())))?;
        let info = ModelInfo {
            architecture: built.architecture,
            layers: built.blocks,
            width: built.width,
            context: built.context_length,
            vocabulary: built.graph.vocabulary(),
            parameters: file.tensors().iter().map(|tensor| tensor.weight_count() as u64).sum(),
            bytes: file.tensors().iter().map(|tensor| tensor.data.len() as u64).sum(),
            quantization: quantization(&file).to_uppercase(),
        };
        let [keys, values] = options.cache_types.map(CacheType::block_type);
        let graph =
            built.graph.with_cache_types(keys, values).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(Self(Arc::new(Shared {
            file,
            graph: Arc::new(if options.embeddings { without_head(graph) } else { graph }),
            embeddings: options.embeddings,
            info,
            device: device::open(options)?,
            template_source: options.chat_template.clone(),
            resident: Mutex::default(),
            tokenizer: OnceLock::new(),
            template: OnceLock::new(),
            grammars: OnceLock::new(),
        })))
    }

    /// What the model is.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        &self.0.device.info
    }

    /// What a user should be told about the choice of device, a line each.
    pub fn notes(&self) -> &[String] {
        self.0.device.note.as_slice()
    }

    /// The model's tokenizer, or why the file has none that works.
    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.0.tokenizer.get_or_init(|| Tokenizer::from_gguf(&self.0.file)).as_ref().map_err(Error::clone)
    }

    /// The sizes that [`session`](Self::session) would settle on now. Nothing is allocated.
    pub fn layout(&self, options: &SessionOptions) -> Result<Layout> {
        self.planner(self.resident().is_some()).plan(options)
    }

    /// Reserves all the memory that a session will need, or refuses with the numbers.
    pub fn session(&self, options: &SessionOptions) -> Result<Session> {
        // A draft model takes its memory first, so that automatic sizes fit into what it leaves.
        let start = |speculation| Drafter::new(speculation, self, &self.layout(options)?);
        let drafter = options.speculation.as_ref().map(start).transpose()?;
        let mut resident = self.resident();
        let layout = self.planner(resident.is_some()).plan(options)?;
        let weights = match &*resident {
            Some(weights) => weights,
            None => {
                resident.insert(self.0.device.backend.load(self.0.graph.clone()).map_err(Error::backend)?)
            }
        };
        let executor = weights.clone().executor(layout.limits.clone()).map_err(Error::backend)?;
        Session::new(self.clone(), layout, executor, drafter)
    }

    /// Makes this the automatic micro-batch for all models of the same shapes and block types on this
    /// device, also in later processes, as `dacapo tune` does. Returns the file that holds it.
    pub fn store_micro_batch(&self, tokens: usize) -> Result<PathBuf> {
        SessionOptions::new().micro_batch(tokens).validate()?;
        self.tuning().store(tokens)
    }

    /// The back end itself, for `dacapo imatrix`. This is not part of the public API.
    #[doc(hidden)]
    pub fn internal_backend(&self) -> &dyn dacapo_graph::Backend {
        &*self.0.device.backend
    }

    fn tuning(&self) -> tuning::Subject {
        tuning::Subject::new(self.device(), &self.info().architecture, self.0.file.tensors())
    }

    fn resident(&self) -> MutexGuard<'_, Option<Arc<dyn Resident>>> {
        self.0.resident.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn planner(&self, weights_loaded: bool) -> Planner<'_> {
        Planner {
            graph: self.graph(),
            trained_context: self.info().context,
            backend: &*self.0.device.backend,
            is_gpu: self.device().device.is_gpu(),
            weights_loaded,
            tuned: self.tuning().load(),
        }
    }

    pub(crate) fn graph(&self) -> &Graph {
        &self.0.graph
    }

    pub(crate) fn gives_embeddings(&self) -> bool {
        self.0.embeddings
    }

    pub(crate) fn grammars(&self) -> Result<&GrammarCompiler> {
        let index = || GrammarCompiler::new(self.tokenizer()?.0.clone()).map_err(Error::text);
        self.0.grammars.get_or_init(index).as_ref().map_err(Error::clone)
    }

    pub(crate) fn chat_format(&self) -> Result<&ChatFormat> {
        let compile = || {
            let tokenizer = &self.tokenizer()?.0;
            let template = match &self.0.template_source {
                Some(source) => {
                    ChatTemplate::new(source).map(|template| Some(template.with_tokens(tokenizer)))
                }
                None => ChatTemplate::from_gguf(&self.0.file, tokenizer),
            };
            template.map_err(Error::template)?.map(ChatFormat::new).ok_or_else(|| {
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

/// Ends the graph at what its last matrix product reads.
fn without_head(mut graph: Graph) -> Graph {
    if let Some(head) = graph.nodes.iter().rfind(|node| matches!(node.op, Op::MatMul(_))) {
        graph.nodes.truncate(head.inputs[0].0 + 1);
    }
    graph
}

/// The name of the mix that the file states, or else of the block type that holds most weights.
fn quantization(file: &Gguf) -> &'static str {
    let weights = |block_type: &BlockType| -> usize {
        let tensors = file.tensors().iter().filter(|tensor| tensor.block_type == *block_type);
        tensors.map(|tensor| tensor.weight_count()).sum()
    };
    match file.metadata().get::<u32>("general.file_type") {
        Ok(Some(10)) => "Q2_K",
        Ok(Some(11)) => "Q3_K_S",
        Ok(Some(12)) => "Q3_K_M",
        Ok(Some(13)) => "Q3_K_L",
        Ok(Some(14)) => "Q4_K_S",
        Ok(Some(15)) => "Q4_K_M",
        Ok(Some(16)) => "Q5_K_S",
        Ok(Some(17)) => "Q5_K_M",
        Ok(Some(21)) => "Q2_K_S",
        Ok(Some(22)) => "IQ3_XS",
        Ok(Some(27)) => "IQ3_M",
        Ok(Some(29)) => "IQ2_M",
        _ => BlockType::ALL.into_iter().max_by_key(weights).map_or("", BlockType::name),
    }
}
