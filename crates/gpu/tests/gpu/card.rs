//! `cargo test --release -- --ignored on_the_card`, and again with `DACAPO_PORTABLE=1` and `DACAPO_GENERATION=sm_120`.

use std::sync::Arc;

use dacapo_cpu::Cpu;
use dacapo_gguf::Gguf;
use dacapo_gpu::{Gpu, Options};
use dacapo_graph::{Backend, Group, Membership, Offload, Parallelism, Span, SplitBackend, StateSlots, Step};
use dacapo_models::fixtures::{self, Fixture};

use crate::{all_pages, limits, sampling, span};

fn card(graphs: bool) -> Gpu {
    Gpu::cuda(Options { graphs }).unwrap()
}

fn each_fixture(check: impl Fn(&str) + Sync) {
    each_of(fixtures::SAMPLE, check);
}

/// Most of the time goes into compiling, so models run side by side.
pub fn each_of(names: &[&str], check: impl Fn(&str) + Sync) {
    std::thread::scope(|scope| {
        for name in names {
            scope.spawn(|| check(name));
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn fixtures_match_on_the_card() {
    let gpu = card(true);
    each_of(&fixtures::NAMES, |name| println!("{name}: NMSE {:.1e}", fixtures::check(&gpu, name)));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn fixtures_match_by_layers_on_the_card() {
    each_of(&fixtures::NAMES, |name| {
        let twice = vec![Arc::new(card(true)) as Arc<dyn Backend>, Arc::new(card(true))];
        fixtures::check(&Group::of_threads(twice, Parallelism::Pipeline).unwrap(), name);
    });
}

/// NCCL takes two ranks on one card only if they seem to be on different hosts, so this starts itself twice.
/// The fixtures run in turn, which takes minutes. `DACAPO_TEST_FIXTURES` may name some, with commas between them.
#[test]
#[ignore = "needs an NVIDIA GPU, and NCCL"]
fn fixtures_match_through_nccl_on_the_card() {
    let Ok(place) = std::env::var("NCCL_HOSTID") else {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let start = |rank| {
            let mut command = std::process::Command::new(std::env::current_exe().unwrap());
            command.args(["--ignored", "--nocapture", "fixtures_match_through_nccl"]);
            command.envs([("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")]);
            command.env("NCCL_HOSTID", format!("{rank}@{address}")).spawn().unwrap()
        };
        return assert_eq!([0, 1].map(start).map(|mut rank| rank.wait().unwrap().success()), [true; 2]);
    };
    let (rank, address) = place.split_once('@').unwrap();
    let membership = Membership { address, rank: rank.parse().unwrap(), count: 2, digest: "none".into() };
    // Weights that are not in the file go over the connection.
    let (gpu, file) = (Arc::new(card(true)), Gguf::new(Default::default(), Vec::new()));
    if membership.rank > 0 {
        return membership.follow(gpu, file).unwrap();
    }
    let group = Group::of_processes(&membership, gpu, file, Parallelism::Tensor).unwrap();
    let chosen = std::env::var("DACAPO_TEST_FIXTURES").unwrap_or_else(|_| fixtures::NAMES.join(","));
    for name in chosen.split(',') {
        let fixture = Fixture::load(name);
        for (schedule, error) in fixture.measure(&group, &fixture.schedules()[5..]) {
            println!("{name}: NMSE {error:.1e}");
            assert!(error < fixtures::LIMIT, "{name}, {schedule}: NMSE {error:.1e}");
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn encoders_match_on_the_card() {
    let gpu = card(true);
    each_of(&fixtures::encoders::NAMES, |name| fixtures::encoders::Encoder::load(name).check(&gpu));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn random_expert_models_differ_only_where_routers_are_tied_on_the_card() {
    let gpu = &card(true);
    std::thread::scope(|scope| {
        for seed in 0..20 {
            scope.spawn(move || crate::check_expert_model(gpu, seed));
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn deterministic_results_do_not_depend_on_the_batch_on_the_card() {
    let gpu = card(true);
    each_fixture(|name| crate::check_deterministic(&gpu, name, usize::MAX));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn draft_heads_match_on_the_card() {
    let gpu = card(true);
    each_of(&fixtures::DRAFT_HEADS, |name| fixtures::check_draft_head(&gpu, name));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn recurrent_state_is_rewound_on_the_card() {
    let gpu = card(true);
    each_of(&fixtures::RECURRENT, |name| fixtures::check_rewind(&gpu, name));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_cache_moves_to_another_executor_on_the_card() {
    let gpu = card(true);
    each_of(&["gemma3", "deepseek2", "qwen35"], |name| fixtures::check_moved_cache(&gpu, name));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn replay_equals_direct_launches_on_the_card() {
    let gpus = [card(true), card(false)];
    each_fixture(|name| {
        let fixture = Fixture::load(name);
        let graph = Arc::new(dacapo_models::build(&fixture.file).unwrap().graph);
        for (schedule, script) in fixture.schedules() {
            let [replayed, direct] = gpus.each_ref().map(|gpu| script.logits(gpu, &graph).unwrap());
            assert!(replayed == direct, "{name}, {schedule}");
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn sampling_follows_its_definition_on_the_card() {
    let gpu = card(true);
    std::thread::scope(|scope| {
        for (vocabulary, rows, rounds) in [(50, 8, 40), (3001, 256, 8), (128_256, 32, 10), (262_144, 3, 40)] {
            let gpu = &gpu;
            scope.spawn(move || sampling::check_against_the_host(gpu, vocabulary, rows, rounds));
        }
        scope.spawn(|| sampling::check_distributions(&gpu, 3001, 256, 40));
        scope.spawn(|| sampling::check_scores(&gpu, "llama"));
    });
    sampling::print_times(&gpu, 128_256);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn steps_run_ahead_on_the_card() {
    let gpu = card(true);
    each_fixture(|name| sampling::check_run_ahead(&gpu, name, 200));
    sampling::check_run_ahead(&card(false), "qwen35", 50);
}

/// Races need kernels of real sizes, so `DACAPO_TEST_MODELS` may list further files, as `PATH` lists folders.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn ten_thousand_replays_give_the_same_bits_on_the_card() {
    let gpu = card(true);
    let check = |file: &Gguf, name: &str| {
        let graph = Arc::new(dacapo_models::build(file).unwrap().graph);
        let (prompt, pages): (Vec<_>, _) = ((0..400).map(|at| 5 + at % 23).collect(), all_pages(&graph));
        let mut executor =
            gpu.load(graph.clone()).unwrap().executor(limits(&graph, prompt.len(), 1)).unwrap();
        executor.run(Step { spans: &[span(&prompt, 0, &pages)] }).unwrap();
        let state = StateSlots { from: Some(0), to: 1 };
        let step = Step { spans: &[Span { state, ..span(&[7], prompt.len(), &pages) }] };
        let first = executor.run(step).unwrap().to_vec();
        for replay in 1..10_000 {
            assert!(executor.run(step).unwrap() == first, "{name}: replay {replay}");
        }
        println!("{name}: the same 10,000 times");
    };
    each_fixture(|name| check(&Fixture::load(name).file, name));
    for path in std::env::var_os("DACAPO_TEST_MODELS").iter().flat_map(std::env::split_paths) {
        check(&Gguf::open(&path).unwrap(), &path.display().to_string());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn fixtures_match_under_every_kind_of_split_on_the_card() {
    let gpus = [card(true), card(false)];
    each_fixture(|name| {
        let (host, offloads) = (&Cpu::new(Some(1)).unwrap(), fixtures::offloads(name));
        for (device, &offload) in
            offloads.iter().map(|offload| (&gpus[0], offload)).chain([(&gpus[1], &offloads[1])])
        {
            println!(
                "{name}, {offload:?}: NMSE {:.1e}",
                fixtures::check(&SplitBackend { device, host, offload }, name)
            );
        }
        crate::check_deterministic(
            &SplitBackend { device: &gpus[0], host, offload: offloads[1] },
            name,
            usize::MAX,
        );
    });
}

/// A copy that outruns a GEMM, or the reverse, needs real sizes: see `DACAPO_TEST_MODELS` above.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn streamed_weights_give_the_bits_of_resident_ones_on_the_card() {
    let (device, host) = (&card(true), &Cpu::new(None).unwrap());
    let paths: Vec<_> =
        std::env::var_os("DACAPO_TEST_MODELS").iter().flat_map(std::env::split_paths).collect();
    for path in paths.into_iter().chain(["llama", "qwen35moe"].map(Fixture::path)) {
        let graph = Arc::new(dacapo_models::build(&Gguf::open(&path).unwrap()).unwrap().graph);
        let (prompt, pages): (Vec<_>, _) = ((0..400).map(|at| 5 + at % 23).collect(), all_pages(&graph));
        let step = Step { spans: &[span(&prompt, 0, &pages)] };
        // Both look their tokens up on the CPU.
        let [mut resident, mut streamed] = [0, usize::MAX].map(|layers| {
            let pair =
                SplitBackend { device, host, offload: Offload { layers, expert_layers: 0, streams: true } };
            pair.load(graph.clone()).unwrap().executor(limits(&graph, prompt.len(), 1)).unwrap()
        });
        let want = resident.run(step).unwrap();
        for replay in 0..5 {
            assert!(streamed.run(step).unwrap() == want, "{}: replay {replay}", path.display());
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn adapters_run_on_the_card() {
    let gpu = card(true);
    each_of(fixtures::SAMPLE, |name| fixtures::check_adapted(&gpu, name));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn models_train_on_the_card() {
    let gpu = card(true);
    each_fixture(|name| {
        for recomputed in [fixtures::Recomputed::Nothing, fixtures::Recomputed::Most] {
            let error = fixtures::check_training(&gpu, name, 40, recomputed);
            println!("{name}, {recomputed:?}: the gradients' NMSE is {error:.1e}");
        }
    });
}
