//! These need g++. `sm_90a` runs Hopper's kernels, and `sm_89` their portable twins.

use std::path::Path;
use std::sync::Arc;

use dacapo_conformance::ops::{self, Check};
use dacapo_conformance::{Script, gradient_error, nmse};
use dacapo_cpu::Cpu;
use dacapo_gguf::{BlockType, Gguf, Tensor};
use dacapo_gpu::{Gpu, Target};
use dacapo_graph::{Backend, Builder, Example, Group, Offload, Parallelism, Reference, SplitBackend, Weight};
use dacapo_models::fixtures::{self, Fixture, LIMIT, Recomputed};

/// So few that small cases need several waves and Stream-K splits.
const MULTIPROCESSORS: usize = 5;

pub fn emulated(target: &str) -> Gpu {
    let cache = Path::new(env!("CARGO_TARGET_TMPDIR")).join("emulated");
    Gpu::emulated(Target::named(target).unwrap(), MULTIPROCESSORS, &cache)
}

pub fn check_fixture(target: &str, name: &str, schedules: &[&str]) {
    check_on(&emulated(target), name, schedules);
}

pub fn check_on(backend: &dyn Backend, name: &str, schedules: &[&str]) {
    let fixture = Fixture::load(name);
    let mut chosen = fixture.schedules();
    chosen.retain(|(schedule, _)| schedules.contains(schedule));
    assert_eq!(chosen.len(), schedules.len());
    for (schedule, error) in fixture.measure(backend, &chosen) {
        println!("{name}, {}, {schedule}: NMSE {error:.1e}", backend.device().description);
        assert!(error < LIMIT, "{name}, {schedule}: NMSE {error:.1e}");
    }
}

/// The small cases whose names hold one of `marks`.
pub fn check_cases(target: &str, marks: &[&str]) {
    check_among(&ops::all_tests(), target, marks);
}

pub fn check_among(cases: &[Box<dyn Check>], target: &str, marks: &[&str]) {
    let gpu = emulated(target);
    for mark in marks {
        let chosen: Vec<_> =
            cases.iter().filter(|case| case.is_small() && case.to_string().contains(mark)).collect();
        assert!(!chosen.is_empty(), "no case has {mark}");
        for case in chosen {
            let verdict = case.test(&gpu).unwrap_or_else(|error| panic!("{case}: {error}"));
            assert!(verdict.passed(), "{case}: {verdict}");
        }
    }
}

#[test]
#[ignore = "needs g++, and a minute"]
fn a_model_of_every_kind_of_layer_runs_on_hopper_kernels() {
    check_fixture("sm_90a", "qwen35moe", &["whole", "token by token"]);
}

#[test]
#[ignore = "needs g++"]
fn a_cache_moves_to_another_executor() {
    fixtures::check_moved_cache(&emulated("sm_90a"), "qwen35moe");
}

#[test]
#[ignore = "needs g++, and a minute"]
fn a_draft_head_runs() {
    fixtures::check_draft_head(&emulated("sm_90a"), "qwen35");
}

#[test]
#[ignore = "needs g++, and minutes"]
fn heads_in_their_own_files_run() {
    for name in ["gemma4-assistant", "eagle3", "dflash"] {
        fixtures::check_draft_head(&emulated("sm_90a"), name);
    }
}

#[test]
#[ignore = "needs g++, and a minute"]
fn recurrent_state_is_rewound() {
    fixtures::check_rewind(&emulated("sm_90a"), "qwen3next");
}

#[test]
#[ignore = "needs g++, and a minute"]
fn mla_and_moe_run_on_portable_kernels() {
    check_fixture("sm_89", "deepseek2", &["whole", "token by token"]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn wide_inputs_and_long_contexts_are_split() {
    let (cases, gpu) = (ops::all_tests(), emulated("sm_90a"));
    for mark in ["m=90,k=16896", "nr=26,", "depth=1100", "n=[2,1],seqs=40", "hsk=576,hsv=512,nh=1,nr=2,"] {
        let case = cases.iter().find(|case| case.to_string().contains(mark)).expect(mark);
        let verdict = case.test(&gpu).unwrap();
        assert!(verdict.passed(), "{case}: {verdict}");
    }
}

#[test]
#[ignore = "needs g++, and a minute"]
fn sinks_clamped_gates_and_selective_scans_run() {
    check_fixture("sm_90a", "gpt-oss", &["whole", "token by token"]);
    check_fixture("sm_89", "nemotron_h_moe", &["whole", "token by token"]);
    check_cases("sm_90a", &["POSITION", "by=position", "short=1000", "type_a=q5_0,n_mats=5,n_used=2,m=64"]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn sparse_and_biased_attention_run() {
    check_cases("sm_90a", &["bias=9,", "fused=sparse", "ngram=3,", "capped_mlp", "TOKEN("]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn spans_bring_inputs_and_masks() {
    check_cases("sm_90a", &["TOKEN_INPUT", "by_span=Last"]);
    check_cases("sm_89", &["by_span=Full"]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn the_layers_of_encoders_run() {
    check_cases("sm_90a", &["bidirectional=7", "m=128,k=64,fused=biased_gelu"]);
    check_cases("sm_89", &["biased_gelu_mlps"]);
    fixtures::encoders::Encoder::load("bert-reranker").check(&emulated("sm_89"));
}

#[test]
#[ignore = "needs g++, and a minute"]
fn a_model_runs_on_blackwell_kernels() {
    check_fixture("sm_120", "llama", &["whole", "token by token"]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn every_block_type_multiplies() {
    // A format's code is the same for all targets, so each type runs on one.
    for (block_type, target) in BlockType::ALL.into_iter().zip(["sm_90a", "sm_89"].into_iter().cycle()) {
        check_cases(target, &[&format!("type_a={block_type},m=43,k=")]);
    }
}

/// With ragged rows and tokens: a dense GEMM, a grouped one, a grouped one with a gated epilogue, and inputs that
/// would make f16 sums overflow or underflow. The targets sum in f16 with `cp.async` and with TMA, and in f32.
#[test]
#[ignore = "needs g++, and a minute"]
fn large_tiles_run_on_the_multistage_gemm() {
    let mut random = fastrand::Rng::with_seed(1);
    let values: Vec<_> = (0..500 * 1024).map(|_| random.f32() - 0.5).collect();
    let table = Weight::new(&Tensor::from_f32("table", [500, 1024], BlockType::Q4K, &values));
    let builder = Builder::default();
    let dense = builder.finish(builder.lookup(&table).matmul(&table)).unwrap();
    let grouped = [
        ("type_a=q8_0,n_mats=16,", "sm_80", 230),
        ("n_mats=8,n_used=3,joined=0,", "sm_120", 150),
        ("type_a=q8_0,n_mats=2,n_used=1,gain=400000,", "sm_89", 90),
        ("type_a=q4_K,n_mats=2,n_used=1,gain=0.002,", "sm_89", 90),
        ("m=128,k=64,fused=clamped_mlp", "sm_89", 150),
        ("m=128,k=64,fused=squared_relu_mlp", "sm_80", 150),
    ]
    .map(|(mark, target, tokens)| {
        let case = ops::tests().into_iter().find(|case| case.params.contains(mark)).expect(mark);
        (case.graph().unwrap(), target, tokens)
    });
    for (graph, target, tokens) in [(dense, "sm_89", 250)].into_iter().chain(grouped) {
        let gpu = emulated(target);
        let tokens: Vec<_> = (0..tokens).map(|_| random.u32(..graph.vocabulary().min(32) as u32)).collect();
        let (graph, script) = (Arc::new(graph), Script::whole(&tokens));
        let mut executor = gpu.load(graph.clone()).unwrap().executor(script.limits(&graph)).unwrap();
        let tasks = script.profile(&mut *executor, &graph, 0).unwrap();
        assert!(tasks.iter().any(|task| task.detail.starts_with("gemm_multistage ")), "{tasks:?}");
        let error =
            nmse(&script.logits(&Reference, &graph).unwrap(), &script.run(&mut *executor, &graph).unwrap());
        println!("{target}: NMSE {error:.1e}");
        assert!(error < 1e-5, "{tasks:?}: NMSE {error:.1e}");
    }
}

/// A lookup packs and unpacks as a GEMM does, and shows the error of each weight.
#[test]
#[ignore = "needs g++, and a minute"]
fn the_narrowest_types_unpack() {
    check_cases(
        "sm_90a",
        &[
            "(type=q2_K",
            "(type=q3_K",
            "(type=iq",
            "(type=mxfp4",
            "(type=nvfp4",
            "(type=q1_0",
            "(type=q2_0",
            "(type=f8",
        ],
    );
}

#[test]
#[ignore = "needs g++, and a minute"]
fn sequences_share_steps() {
    for target in ["sm_90a", "sm_89"] {
        check_cases(target, &["window=24,", "k_heads=2,v_heads=6,hsk=32", "channels=160,"]);
    }
}

#[test]
#[ignore = "needs g++, and a minute"]
fn heads_of_any_size_run_on_every_matrix_unit() {
    check_cases("sm_90a", &["hsk=48,", "hsk=72,hsv=72,", "hsk=120,", "hsk=72,hsv=40,"]);
    check_cases("sm_89", &["hsk=80,", "hsk=37,", "hsk=20,", "hsk=72,hsv=100,"]);
    check_cases("gfx1151", &["hsk=72,hsv=72,", "hsk=100,hsv=100,nh=3,"]);
    check_among(&ops::gradients(), "sm_90a", &["hsk=48,"]);
    check_among(&ops::gradients(), "sm_89", &["hsk=100,"]);
}

/// The two graphs of a split share their weights, and training computes the first layer's queries twice.
#[test]
#[ignore = "needs g++, and a minute"]
fn a_model_with_padded_heads_is_split_and_trained() {
    let mut fixture = Fixture::load("llama");
    let (mut metadata, mut tensors) = (fixture.file.metadata().clone(), fixture.file.tensors().to_vec());
    for key in
        ["attention.head_count", "attention.key_length", "attention.value_length", "rope.dimension_count"]
    {
        metadata.insert(format!("llama.{key}"), 16_u32);
    }
    metadata.insert("llama.attention.head_count_kv", 8_u32);
    tensors.retain(|tensor| tensor.name != "rope_freqs.weight");
    fixture.file = Gguf::new(metadata, tensors);

    let (device, host) = (&emulated("sm_89"), &Cpu::new(Some(1)).unwrap());
    let split =
        SplitBackend { device, host, offload: Offload { layers: 1, expert_layers: 0, streams: true } };
    let graph = Arc::new(dacapo_models::build(&fixture.file).unwrap().graph);
    let script = Script::chunks(&fixture.tokens[..33], 32);
    let error = nmse(&script.logits(&split, &graph).unwrap(), &script.logits(&Reference, &graph).unwrap());
    assert!(error < LIMIT, "NMSE {error:.1e}");

    let examples = [Example::new(&fixture.tokens[..20], |_| true)];
    let error =
        gradient_error(device, fixtures::training_graph(&fixture, Recomputed::Once), &examples).unwrap();
    assert!(error < 1e-3, "the gradients' NMSE is {error:.1e}");
}

#[test]
#[ignore = "needs g++"]
fn a_row_program_that_exceeds_shared_memory_runs() {
    check_cases("gfx1151", &["ne=[512,32],fused=norm"]);
    check_cases("sm_89", &["ne=[512,128],fused=norm"]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn quantized_caches_run_on_hopper_kernels() {
    check_cases("sm_90a", &["type_k="]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn quantized_caches_run_on_portable_kernels() {
    check_cases("sm_89", &["type_k="]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn deterministic_results_do_not_depend_on_the_batch() {
    crate::check_deterministic(&emulated("sm_90a"), "llama", 24);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn sampling_follows_its_definition_and_runs_ahead() {
    let gpu = emulated("sm_90a");
    for (vocabulary, rows, rounds) in [(50, 3, 20), (3001, 5, 40), (70_001, 2, 4)] {
        crate::sampling::check_against_the_host(&gpu, vocabulary, rows, rounds);
    }
    check_cases("sm_90a", &["SAMPLE("]);
    crate::sampling::check_distributions(&gpu, 700, 5, 100);
    crate::sampling::check_scores(&gpu, "llama");
    crate::sampling::check_run_ahead(&gpu, "llama", 20);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn two_gpus_share_a_model_by_layers_and_by_tensors() {
    for parallelism in [Parallelism::Pipeline, Parallelism::Tensor] {
        let gpus = ["sm_90a"; 2].map(|target| Arc::new(emulated(target)) as Arc<dyn Backend>);
        check_on(
            &Group::of_threads(gpus.into(), parallelism).unwrap(),
            "qwen35moe",
            &["whole", "token by token"],
        );
    }
}

#[test]
#[ignore = "needs g++, and a minute"]
fn two_gpus_share_a_model_with_the_cpu() {
    let gpus = ["sm_90a"; 2].map(|target| Arc::new(emulated(target)) as Arc<dyn Backend>);
    let (device, host) =
        (&Group::of_threads(gpus.into(), Parallelism::Pipeline).unwrap(), &Cpu::new(Some(1)).unwrap());
    let offload = Offload { layers: 1, expert_layers: 4, streams: true };
    check_on(&SplitBackend { device, host, offload }, "qwen35moe", &["whole", "token by token"]);
}

/// The whole prompt streams, and single tokens are offloaded to the host.
#[test]
#[ignore = "needs g++, and a minute"]
fn a_model_that_is_split_with_the_cpu_streams_and_offloads() {
    let (device, host) = (&emulated("sm_90a"), &Cpu::new(Some(1)).unwrap());
    let offload = Offload { layers: 1, expert_layers: 4, streams: true };
    check_on(&SplitBackend { device, host, offload }, "qwen35moe", &["whole", "token by token"]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn out_prod_reads_every_kind_of_input() {
    let marks = [
        "m=37,n=5,",
        "m=132,n=20,",
        "m=100,n=12,k=1100,bs=[2,1],nr=[1,2],trans_b=1",
        "m=70,n=133,",
        "m=96,n=7,",
        "m=512,n=3,",
    ];
    check_cases("sm_89", &marks);
    check_cases("sm_90a", &["type_a=q4_K,type_b=f32,m=256,n=16,k=16,bs=[3,3],nr=[2,2]"]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn gradients_pass_through_every_kind_of_kernel() {
    check_among(&ops::gradients(), "sm_90a", &["LOSS(cap=2", "hsk=64,", "type_a=q4_K,", "gated"]);
    check_among(&ops::gradients(), "sm_89", &["hsk=96,", "adapted", "shared_cache", "ADAMW"]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn a_model_trains_on_hopper_kernels() {
    fixtures::check_training(&emulated("sm_90a"), "qwen3", 20, Recomputed::Nothing);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn gradients_pass_through_experts_recurrences_and_all_attention() {
    let on_hopper = ["MUL_MAT_ID(adapted", "latent", "sinks", "DELTA_NET(hsk=32", "chunks", "CONV("];
    check_among(&ops::gradients(), "sm_90a", &on_hopper);
    check_among(
        &ops::gradients(),
        "sm_89",
        &["type_a=q4_0,n_mats", "n_heads", "bias=", "sparse", "SSM_SCAN("],
    );
}

#[test]
#[ignore = "needs g++, and minutes"]
fn a_hybrid_model_trains_in_the_least_memory() {
    fixtures::check_training(&emulated("sm_89"), "qwen35moe", 20, Recomputed::Most);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn adapters_run_beside_experts() {
    fixtures::check_adapted(&emulated("sm_90a"), "deepseek2");
    check_cases("gfx1151", &["fused=adapters"]);
}
