//! The kernels against the reference and the fixtures: emulated on the host, and on a card.

mod card;
#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod emulated;

use std::sync::Arc;

use dacapo_gpu::Gpu;
use dacapo_graph::Backend;
use dacapo_graph::check::Script;
use dacapo_models::fixtures::Fixture;

/// Under `Limits::deterministic`, a sequence's logits have the same bits whole, in pieces and in company.
fn check_deterministic(gpu: &Gpu, name: &str, len: usize) {
    let fixture = Fixture::load(name);
    let graph = Arc::new(dacapo_models::build(&fixture.file).unwrap().graph);
    let resident = gpu.load(graph.clone()).unwrap();
    let tokens = &fixture.tokens[..len.min(fixture.tokens.len())];
    let bits_of_first = |script: Script| -> Vec<u32> {
        let limits = dacapo_graph::Limits { deterministic: true, ..script.limits(&graph) };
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
        "{name} in company"
    );
    assert!(whole == bits_of_first(Script::token_by_token(tokens)), "{name} token by token");
}
