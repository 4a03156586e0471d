//! The shaders on the first Vulkan device. Those tests that are not `on_the_card` are small enough for lavapipe.

use dacapo_conformance::ops;
use dacapo_cpu::Cpu;
use dacapo_gpu::{Arithmetic, Gpu, Options};
use dacapo_graph::{Backend, Offload, SplitBackend};
use dacapo_models::fixtures::{self, Fixture, LIMIT};

use crate::card::each_of;
use crate::sampling;

fn vulkan(arithmetic: Arithmetic) -> Gpu {
    Gpu::vulkan_with(0, arithmetic, Options { graphs: true }).unwrap()
}

fn check_briefly(backend: &dyn Backend, name: &str) {
    let fixture = Fixture::load(name);
    let mut chosen = fixture.schedules();
    chosen.retain(|(schedule, _)| ["whole", "token by token"].contains(schedule));
    for (schedule, error) in fixture.measure(backend, &chosen) {
        assert!(error < LIMIT, "{name}, {schedule}: NMSE {error:.1e}");
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn models_of_every_kind_of_layer_run() {
    check_briefly(&vulkan(Arithmetic::Matrices), "qwen35moe");
    check_briefly(&vulkan(Arithmetic::Packed), "deepseek2");
}

fn check_cases(arithmetic: Arithmetic, marks: &[&str]) {
    let (cases, gpu) = (ops::all_tests(), vulkan(arithmetic));
    for mark in marks {
        let case = cases.iter().find(|case| case.to_string().contains(mark)).expect(mark);
        let verdict = case.test(&gpu).unwrap();
        assert!(verdict.passed(), "{case}: {verdict}");
    }
}

#[test]
#[ignore = "needs Vulkan"]
fn small_cases_match_the_reference() {
    let marks =
        ["type_a=q4_K,m=333,", "type_k=q8_0,type_v=q4_0,", "fused=sparse", "fused=adapters", "ngram=3,"];
    check_cases(Arithmetic::Matrices, &marks);
}

#[test]
#[ignore = "needs Vulkan"]
fn packed_sums_survive_tiny_and_huge_inputs() {
    check_cases(Arithmetic::Packed, &["gain=0.002,", "gain=400000,", "gain=500000,", "type_a=q8_0,m=333,"]);
}

#[test]
#[ignore = "needs Vulkan"]
fn sampling_agrees_with_the_host() {
    sampling::check_against_the_host(&vulkan(Arithmetic::Matrices), 3001, 8, 4);
}

#[test]
#[ignore = "needs Vulkan"]
fn a_model_is_split_with_the_cpu() {
    let (device, host) = (&vulkan(Arithmetic::F32), &Cpu::new(Some(1)).unwrap());
    let offload = Offload { layers: 1, expert_layers: 0, streams: true };
    check_briefly(&SplitBackend { device, host, offload }, "llama");
}

fn check_fixtures(arithmetic: Arithmetic) {
    let gpu = vulkan(arithmetic);
    println!("{}", gpu.device().description);
    each_of(&fixtures::NAMES, |name| {
        println!("{name}, {arithmetic:?}: NMSE {:.1e}", fixtures::check(&gpu, name))
    });
}

#[test]
#[ignore = "needs a GPU with Vulkan"]
fn fixtures_match_with_matrices_on_the_card() {
    check_fixtures(Arithmetic::Matrices);
}

#[test]
#[ignore = "needs a GPU with Vulkan"]
fn fixtures_match_without_matrices_on_the_card() {
    check_fixtures(Arithmetic::Packed);
}

#[test]
#[ignore = "needs a GPU with Vulkan"]
fn all_that_a_session_needs_works_on_the_card() {
    let gpu = &vulkan(Arithmetic::Matrices);
    std::thread::scope(|scope| {
        scope.spawn(|| fixtures::check_rewind(gpu, "qwen35"));
        scope.spawn(|| fixtures::check_draft_head(gpu, "qwen35"));
        scope.spawn(|| fixtures::check_adapted(gpu, "llama"));
        scope.spawn(|| fixtures::check_moved_cache(gpu, "qwen35"));
        scope.spawn(|| fixtures::encoders::Encoder::load("bert-reranker").check(gpu));
        scope.spawn(|| crate::check_deterministic(gpu, "qwen35moe", usize::MAX));
    });
}

#[test]
#[ignore = "needs a GPU with Vulkan"]
fn sampling_works_on_the_card() {
    let gpu = &vulkan(Arithmetic::Matrices);
    std::thread::scope(|scope| {
        for (vocabulary, rows, rounds) in [(50, 8, 20), (128_256, 8, 8), (262_144, 3, 10)] {
            scope.spawn(move || sampling::check_against_the_host(gpu, vocabulary, rows, rounds));
        }
        scope.spawn(|| sampling::check_scores(gpu, "llama"));
        scope.spawn(|| sampling::check_run_ahead(gpu, "qwen35", 50));
    });
}
