//! The kernels against the reference and the fixtures: emulated on the host, and on a card.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amd;
mod card;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod emulated;
mod sampling;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod towers;
mod vulkan;

use std::sync::Arc;

use dacapo_conformance::Script;
use dacapo_graph::{Backend, Graph, Limits, PAGE_TOKENS, Span, StateSlots};
use dacapo_models::fixtures::Fixture;

const PAGES: usize = 32;

fn check_expert_model(backend: &dyn Backend, seed: u64) {
    let report = dacapo_conformance::ops::check_expert_model(backend, seed).unwrap();
    println!(
        "expert model {seed}: NMSE {:.1e} forced, {:.1e} free; gap {:?}",
        report.forced, report.free, report.gap
    );
    assert!(report.forced < 1e-5 && report.gap.is_none_or(|gap| gap < 5e-3), "{seed}: {report:?}");
}

fn limits(graph: &Graph, tokens: usize, sequences: usize) -> Limits {
    let (context, pages) = (PAGES * PAGE_TOKENS, vec![PAGES; graph.pools.len()]);
    Limits {
        tokens,
        sequences,
        outputs: sequences,
        context,
        pages,
        state_slots: 2,
        rewind_tokens: 0,
        deterministic: false,
    }
}

fn all_pages(graph: &Graph) -> Vec<Vec<u32>> {
    vec![(0..PAGES as u32).collect(); graph.pools.len()]
}

/// With one output, and its state in slot 0.
fn span<'a>(tokens: &'a [u32], position: usize, pages: &'a [Vec<u32>]) -> Span<'a> {
    Span {
        tokens,
        position,
        outputs: 1,
        pages,
        state: StateSlots { from: (position > 0).then_some(0), to: 0 },
        inputs: &[],
        bidirectional: false,
    }
}

/// Under `Limits::deterministic`, a sequence's logits have the same bits whole, in pieces and in a batch.
fn check_deterministic(gpu: &dyn Backend, name: &str, len: usize) {
    let fixture = Fixture::load(name);
    let graph = Arc::new(dacapo_models::build(&fixture.file).unwrap().graph);
    let resident = gpu.load(graph.clone()).unwrap();
    let tokens = &fixture.tokens[..len.min(fixture.tokens.len())];
    let bits_of_first = |script: Script| -> Vec<u32> {
        let limits = Limits { deterministic: true, ..script.limits(&graph) };
        let logits = script.run(&mut *resident.clone().executor(limits).unwrap(), &graph).unwrap();
        let rows = script.rows().into_iter().zip(logits.chunks(graph.output_width()));
        rows.filter(|((sequence, _), _)| *sequence == 0)
            .flat_map(|(_, row)| row)
            .map(|logit| logit.to_bits())
            .collect()
    };
    let whole = bits_of_first(Script::whole(tokens));
    let stranger = tokens.iter().rev().take(tokens.len() / 2).copied().collect();
    assert!(
        whole == bits_of_first(Script::interleaved(vec![tokens.to_vec(), stranger])),
        "{name} in a batch"
    );
    assert!(whole == bits_of_first(Script::token_by_token(tokens)), "{name} token by token");
}
