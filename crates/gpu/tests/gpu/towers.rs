//! Vision towers, and the language models that read their embeddings, with no card.

use std::sync::Arc;

use dacapo_conformance::nmse;
use dacapo_gguf::{Gguf, Tensor};
use dacapo_gpu::{Target, compile_tower_ahead, export_steps};
use dacapo_graph::{Backend, Graph, Limits, Reference, Span, Step};
use dacapo_models::ImageInputs;
use dacapo_models::fixtures::LIMIT;
use dacapo_models::fixtures::towers::{NAMES, files};
use dacapo_models::towers::{TokenLimits, Tower};

use crate::emulated::emulated;
use crate::{all_pages, limits, span};

fn tiny(name: &str, max: Option<usize>) -> Tower {
    Tower::new(&Gguf::open(files(name).1).unwrap(), TokenLimits { min: None, max }).unwrap()
}

/// The tower's model, and its graph with the inputs for images.
fn model_of(tower: &Tower, name: &str) -> (Gguf, Arc<Graph>) {
    let file = tower.attach(&Gguf::open(files(name).0).unwrap()).unwrap();
    let graph = dacapo_models::build(&file).unwrap().graph;
    (file, Arc::new(graph))
}

/// The results of each step on the reference, once those on `gpu` have proved to be the same.
fn compare(
    gpu: &dyn Backend,
    what: &str,
    (graph, limits): (&Arc<Graph>, Limits),
    steps: &[Span],
) -> Vec<f32> {
    let [got, want] = [gpu, &Reference].map(|backend| {
        let mut executor = backend.load(graph.clone()).unwrap().executor(limits.clone()).unwrap();
        Vec::from_iter(steps.iter().flat_map(|&span| executor.run(Step { spans: &[span] }).unwrap().to_vec()))
    });
    let error = nmse(&got, &want);
    println!("{what}, {}: NMSE {error:.1e}", gpu.device().description);
    assert!(error < LIMIT, "{what}: NMSE {error:.1e}");
    want
}

/// From a view's pixels to the logits of a prompt that has it, and of one more token.
fn check(target: &str, name: &str, max_tokens: Option<usize>) {
    let (gpu, tower) = (&emulated(target), tiny(name, max_tokens));
    let view = tower.layout([50, 30]).views.remove(0);
    let grid @ [columns, rows] = tower.grid(&view);
    let [width, height] = [0, 1].map(|axis| view.corner[axis] + view.size[axis]);
    let colours = |at: usize| [5 * (at % width), 7 * (at / width), at].map(|colour| colour as u8);
    let pixels = tower.encoder_inputs(&view, &Vec::from_iter((0..width * height).map(colours)), width);
    let [got, embeddings] = [gpu as &dyn Backend, &Reference].map(|backend| {
        let load = |(graph, limits): (&Arc<Graph>, _)| backend.load(graph.clone())?.executor(limits);
        tower.run(&mut tower.graphs(false).map(|it| load(it).unwrap()), &view, &pixels).unwrap().to_vec()
    });
    assert!(nmse(&got, &embeddings) < LIMIT, "{name}'s tower: NMSE {:.1e}", nmse(&got, &embeddings));

    let (file, graph) = model_of(&tower, name);
    let (image_inputs, image) = (ImageInputs::new(&file, &graph).unwrap(), 1..1 + columns * rows);
    let mut inputs = image_inputs.of_tokens(image.clone(), &embeddings, 0).to_vec();
    image_inputs.set_turns(&[(image.start, grid)], &mut inputs);
    let (tokens, pages) = (Vec::from_iter((5..).take(image.end + 1)), all_pages(&graph));
    let steps = [0..1, image.clone(), image.end..tokens.len()].map(|at| Span {
        inputs: &inputs,
        bidirectional: at == image,
        ..span(&tokens[at.clone()], at.start, &pages)
    });
    compare(gpu, name, (&graph, limits(&graph, image.len(), 1)), &steps);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn an_image_is_read_on_hopper_kernels() {
    check("sm_90a", "gemma3", None);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn an_image_is_read_on_portable_kernels() {
    check("sm_89", "qwen3vl", Some(15));
}

#[test]
#[ignore = "needs g++, and minutes"]
fn exhaustively_every_tower_is_emulated() {
    for (name, target) in NAMES.into_iter().zip(["sm_90a", "sm_89"].into_iter().cycle()) {
        check(target, name, Some(15).filter(|_| name != "gemma3"));
    }
}

/// The sizes of a published tower, and what each length of a fixture's tensors becomes in it.
struct Published {
    fixture: &'static str,
    keys: &'static [(&'static str, u32)],
    lengths: &'static [(usize, usize)],
}

const PUBLISHED: [Published; 6] = [
    Published {
        fixture: "idefics3",
        keys: &[("attention.head_count", 12), ("image_size", 512), ("projector.scale_factor", 4)],
        lengths: &[(48, 768), (40, 3072), (4, 16), (36, 1024), (192, 12_288), (32, 576)],
    },
    Published {
        fixture: "gemma3",
        keys: &[("attention.head_count", 16), ("image_size", 896), ("projector.scale_factor", 4)],
        lengths: &[(48, 1152), (40, 4304), (4, 14), (144, 4096), (32, 2560)],
    },
    Published {
        fixture: "gemma4",
        keys: &[("attention.head_count", 12), ("image_max_pixels", 280 * 48 * 48)],
        lengths: &[(48, 768), (40, 3072), (4, 16), (24, 64), (216, 10_240), (32, 1536)],
    },
    Published {
        fixture: "qwen3vl",
        keys: &[("attention.head_count", 16), ("image_max_pixels", 1 << 24)],
        lengths: &[(48, 1152), (40, 4304), (4, 16), (25, 2304), (144, 3456), (192, 4608), (32, 4096)],
    },
    Published {
        fixture: "qwen35",
        keys: &[("attention.head_count", 12), ("image_max_pixels", 1 << 24)],
        lengths: &[(48, 768), (40, 3072), (4, 16), (25, 2304), (144, 2304), (192, 3072), (32, 1024)],
    },
    Published {
        fixture: "mistral3",
        keys: &[("attention.head_count", 16), ("image_size", 1540), ("preproc_image_size", 1540)],
        lengths: &[(48, 1024), (40, 4096), (4, 14), (192, 4096), (32, 5120)],
    },
];

impl Published {
    /// With the fixture's few blocks, and zeros for weights.
    fn tower(&self) -> Tower {
        let file = Gguf::open(files(self.fixture).1).unwrap();
        let grown = |length| self.lengths.iter().find(|pair| pair.0 == length).map_or(length, |pair| pair.1);
        let sizes = [("embedding_length", 48), ("feed_forward_length", 40), ("patch_size", 4)];
        let mut metadata = file.metadata().clone();
        for (key, value) in sizes.map(|(key, length)| (key, grown(length) as u32)).iter().chain(self.keys) {
            metadata.insert(format!("clip.vision.{key}"), *value);
        }
        let tensors = file.tensors().iter().map(|tensor| {
            let shape = Vec::from_iter(tensor.shape.iter().copied().map(grown));
            let data = vec![0; tensor.block_type.bytes_for(shape.iter().product())].into();
            Tensor { shape, data, ..tensor.clone() }
        });
        Tower::new(&Gguf::new(metadata, tensors.collect()), TokenLimits::default()).unwrap()
    }
}

/// This is what starting a session asks, whether or not an image ever comes.
#[test]
fn published_towers_and_every_seeing_model_have_plans_for_every_target() {
    let gpus = Vec::from_iter(Target::architectures().into_iter().map(emulated));
    let most_scratch = |name: &str, (graph, limits): (&Arc<Graph>, Limits)| {
        let needs = gpus.iter().map(|gpu| gpu.memory_needs(graph, &limits).expect(name));
        needs.map(|needs| needs.caches + needs.scratch).max().unwrap()
    };
    for published @ Published { fixture, .. } in &PUBLISHED {
        let bytes: u64 =
            published.tower().graphs(false).map(|graph| most_scratch(fixture, graph)).iter().sum();
        println!("{fixture}: {} MiB beside the weights", bytes >> 20);
        assert!(bytes < 2 << 30, "{fixture}: {bytes}");
    }
    for name in NAMES {
        let graph = model_of(&tiny(name, None), name).1;
        most_scratch(name, (&graph, limits(&graph, 512, 2)));
    }
}

/// The tower for its largest view, and a prefill and a decode of the fixture's model.
fn compile(published @ Published { fixture, .. }: &Published, target: &str) {
    let target = &Target::named(target).unwrap();
    for (graph, limits) in published.tower().graphs(false) {
        for report in compile_tower_ahead(graph.clone(), target, &limits, limits.tokens).unwrap() {
            assert!(report.usage.registers > 0 && !report.usage.serialized, "{fixture}: {report:?}");
        }
    }
    export_steps(model_of(&tiny(fixture, None), fixture).1, target, Some(256), 1).unwrap();
}

#[test]
#[ignore = "needs NVRTC"]
fn a_published_tower_compiles() {
    compile(&PUBLISHED[3], "sm_90a");
}

#[test]
#[ignore = "needs NVRTC, and minutes"]
fn exhaustively_every_published_tower_compiles() {
    for target in ["sm_89", "sm_90a"] {
        PUBLISHED.iter().for_each(|published| compile(published, target));
    }
}
