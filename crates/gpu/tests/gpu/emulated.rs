//! These need g++. `sm_90a` runs Hopper's kernels, and `sm_89` their portable twins.

use std::path::Path;

use dacapo_conformance::ops::{self, Check};
use dacapo_cpu::Cpu;
use dacapo_gpu::{Gpu, Target};
use dacapo_graph::{Backend, Offload, SplitBackend};
use dacapo_models::fixtures::{self, Fixture, LIMIT};

/// So few that small cases need several waves and cut tiles.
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
#[ignore = "needs g++, and a minute"]
fn latent_attention_and_experts_run_on_portable_kernels() {
    check_fixture("sm_89", "deepseek2", &["whole", "token by token"]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn every_block_type_multiplies() {
    use dacapo_gguf::BlockType::{self, F16, F32, IQ1M, IQ2XXS, IQ3S, IQ4NL, Q4_1, Q5_0};
    for block_type in BlockType::ALL {
        // All targets share the code that unpacks a type, so each type runs on one of them.
        let is_portable = matches!(block_type, Q4_1 | Q5_0 | F16 | F32 | IQ4NL | IQ1M | IQ2XXS | IQ3S);
        let case = format!("MUL_MAT(type_a={block_type},m=43,k=");
        check_cases(if is_portable { "sm_89" } else { "sm_90a" }, &[&case]);
    }
}

/// A lookup packs and unpacks as a product does, and shows the error of each weight.
#[test]
#[ignore = "needs g++, and a minute"]
fn the_narrowest_types_unpack() {
    check_cases("sm_90a", &["(type=q2_K", "(type=q3_K", "(type=iq", "(type=mxfp4"]);
    check_cases("sm_89", &["iq1_m,m=43,k=768,n=", "mxfp4,m=43,k=352,n="]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn sequences_share_steps() {
    for target in ["sm_90a", "sm_89"] {
        check_cases(target, &["window=24,", "k_heads=2,v_heads=6,hsk=32", "channels=160,"]);
    }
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
fn deterministic_results_ignore_their_company() {
    crate::check_deterministic(&emulated("sm_90a"), "llama", 24);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn draws_follow_their_definition_and_run_ahead() {
    let gpu = emulated("sm_90a");
    for vocabulary in [50, 3001] {
        crate::draws::check_against_the_definition(&gpu, vocabulary, 12);
    }
    crate::draws::check_running_ahead(&gpu, "llama", 20);
}

/// The whole prompt streams, and single tokens are handed over.
#[test]
#[ignore = "needs g++, and a minute"]
fn a_model_that_is_split_with_the_cpu_streams_and_hands_over() {
    let (device, host) = (&emulated("sm_90a"), &Cpu::new(Some(1)).unwrap());
    let offload = Offload { layers: 1, expert_layers: 4, streams: true };
    check_on(&SplitBackend { device, host, offload }, "qwen35moe", &["whole", "token by token"]);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn out_prod_reads_every_kind_of_side() {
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
    check_among(&ops::gradients(), "sm_89", &["hsk=96,", "adapted", "shared_cache"]);
}

#[test]
#[ignore = "needs g++, and minutes"]
fn a_model_trains_on_hopper_kernels() {
    fixtures::check_training(&emulated("sm_90a"), "qwen3", 20);
}

#[test]
#[ignore = "needs g++, and a minute"]
fn adapters_run_beside_experts() {
    fixtures::check_adapted(&emulated("sm_90a"), "deepseek2");
}
