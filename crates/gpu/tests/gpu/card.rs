//! `cargo test --release -p dacapo-gpu -- --ignored on_the_card`, and again with `DACAPO_PORTABLE=1`.

use std::sync::Arc;

use dacapo_gpu::{Gpu, Options};
use dacapo_models::fixtures::{self, Fixture};

fn card(graphs: bool) -> Gpu {
    Gpu::cuda(Options { graphs }).unwrap()
}

/// Most of the time goes into compiling, so models run side by side.
fn each_fixture(check: impl Fn(&str) + Sync) {
    std::thread::scope(|scope| {
        for name in fixtures::NAMES {
            scope.spawn(|| check(name));
        }
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn fixtures_match_on_the_card() {
    let gpu = card(true);
    each_fixture(|name| println!("{name}: NMSE {:.1e}", fixtures::check(&gpu, name)));
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn deterministic_results_ignore_their_company_on_the_card() {
    let gpu = card(true);
    each_fixture(|name| crate::check_deterministic(&gpu, name, usize::MAX));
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
