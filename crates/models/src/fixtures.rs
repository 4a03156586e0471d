//! The tiny models of testdata/fixtures with llama.cpp's logits, for the tests of any back end.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{error, fs};

use dacapo_gguf::Gguf;
use dacapo_graph::check::{Script, nmse};
use dacapo_graph::{Backend, Offload, Split};

pub const NAMES: [&str; 13] = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3moe",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma3n",
    "gemma4",
    "gemma4-moe",
    "qwen35",
    "qwen35moe",
    "deepseek2",
];

/// The NMSE that every back end stays below.
pub const LIMIT: f64 = 1e-4;

const NPY_HEADER_BYTES: usize = 128;

/// Runs a fixture under every schedule and returns the worst NMSE.
///
/// Panics, with the NMSE of each schedule, unless all are below [`LIMIT`].
pub fn check(backend: &dyn Backend, name: &str) -> f64 {
    let fixture = Fixture::load(name);
    let errors = fixture.measure(backend, &fixture.schedules());
    let report: Vec<_> = errors.iter().map(|(schedule, error)| format!("{schedule}: {error:.1e}")).collect();
    let worst = errors.iter().map(|(_, error)| *error).fold(0.0, f64::max);
    assert!(
        worst < LIMIT,
        "the NMSE of {name} on {} is too high: {}",
        backend.device().name,
        report.join(", ")
    );
    worst
}

/// Every kind of split: the embeddings alone, some or all experts, some or all layers, and both. The
/// last one does not stream.
pub fn offloads(name: &str) -> Vec<Offload> {
    let graph = crate::build(&Fixture::load(name).file).unwrap_or_else(|error| panic!("{error}")).graph;
    let all = Split::layers(&graph);
    let experts = if graph.profile().experts { &[(0, all / 2), (0, all), (1, all)][..] } else { &[] };
    let counts = [(0, 0), (all / 2, 0), (all, 0)].into_iter().chain(experts.iter().copied());
    let streamed = counts.map(|(layers, expert_layers)| Offload { layers, expert_layers, streams: true });
    streamed.chain([Offload { layers: all - 1, expert_layers: all, streams: false }]).collect()
}

pub struct Fixture {
    pub file: Gguf,
    pub tokens: Vec<u32>,
    /// `[tokens, vocabulary]`.
    pub logits: Vec<f32>,
}

impl Fixture {
    /// Where the model file is.
    pub fn path(name: &str) -> PathBuf {
        Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../testdata/fixtures/{name}.gguf"))
    }

    /// Panics if there is no such fixture.
    pub fn load(name: &str) -> Self {
        Self::read(&Self::path(name))
            .unwrap_or_else(|error| panic!("cannot read the fixture {name}: {error}"))
    }

    fn read(path: &Path) -> Result<Self, Box<dyn error::Error>> {
        let mut notes: serde_json::Value = serde_json::from_slice(&fs::read(path.with_extension("json"))?)?;
        let npy = fs::read(path.with_extension("logits.npy"))?;
        Ok(Self {
            file: Gguf::open(path)?,
            tokens: serde_json::from_value(notes["tokens"].take())?,
            logits: npy[NPY_HEADER_BYTES..]
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| f32::from_le_bytes(bytes))
                .collect(),
        })
    }

    /// The ways in which the tokens are fed, by name.
    pub fn schedules(&self) -> Vec<(&'static str, Script)> {
        let (tokens, len) = (&self.tokens, self.tokens.len());
        // With nothing but prefixes, reading another sequence's cache would go unnoticed.
        let stranger = tokens.iter().rev().take(2 * len / 3).copied().collect();
        let three = Script::interleaved(vec![tokens.clone(), stranger, tokens[..len / 2].to_vec()]);
        vec![
            ("whole", Script::whole(tokens)),
            ("uneven chunks", Script::uneven(tokens)),
            ("token by token", Script::token_by_token(tokens)),
            ("chunks of 8", Script::chunks(tokens, 8)),
            ("three sequences", three.clone()),
            ("three sequences, few outputs", three.with_outputs(|step| step % 3)),
        ]
    }

    /// The NMSE of each schedule, over the sequences that begin as the fixture's tokens do.
    ///
    /// Panics if the model does not build or run.
    pub fn measure<'a>(&self, backend: &dyn Backend, schedules: &[(&'a str, Script)]) -> Vec<(&'a str, f64)> {
        let graph = Arc::new(crate::build(&self.file).unwrap_or_else(|error| panic!("{error}")).graph);
        let resident = backend.load(graph.clone()).unwrap_or_else(|error| panic!("{error}"));
        let width = self.logits.len() / self.tokens.len();
        let measure = |name, script: &Script| {
            let logits =
                script.logits_on(resident.clone(), &graph).unwrap_or_else(|error| panic!("{name}: {error}"));
            let (mut got, mut want) = (Vec::new(), Vec::new());
            assert_eq!(logits.len(), script.rows().len() * width, "{name}: the number of logits");
            for ((sequence, position), row) in script.rows().into_iter().zip(logits.chunks(width)) {
                if self.tokens.starts_with(&script.sequences[sequence]) {
                    got.extend(row);
                    want.extend(&self.logits[position * width..][..width]);
                }
            }
            nmse(&got, &want)
        };
        schedules.iter().map(|(name, script)| (*name, measure(name, script))).collect()
    }
}
