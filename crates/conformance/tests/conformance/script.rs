//! A script must be as awkward as it says, and as valid.

use std::collections::HashSet;

use dacapo_conformance::{Script, nmse};
use dacapo_gguf::BlockType;
use dacapo_graph::{
    Builder, Counters, Executor, Graph, NO_PAGE, PAGE_TOKENS, Reference, Result, StateSlots, Step, Task,
    Weight, Window,
};

fn graph() -> Graph {
    let weight = |shape: [usize; 2]| {
        let values: Vec<_> = (0..shape[0] * shape[1]).map(|index| (index as f32).sin()).collect();
        Weight::new(&dacapo_gguf::Tensor::from_f32("weight", shape, BlockType::F32, &values))
    };
    let builder = Builder::default();
    let x = builder.lookup(&weight([50, 8])).convolve(&weight([8, 4]));
    builder.finish(x.cache_with(x, Window::Last(20)).attend(x, 0.3, None)).unwrap()
}

fn sequences() -> Vec<Vec<u32>> {
    [200, 130, 70].map(|len| (0..len).map(|position| position * (position + len) % 50).collect()).into()
}

#[derive(Default)]
struct Recorder {
    tables: Vec<Vec<u32>>,
    slots: Vec<StateSlots>,
}

impl Executor for Recorder {
    fn run(&mut self, step: Step<'_>) -> Result<&[f32]> {
        self.tables.extend(step.spans.iter().map(|span| span.pages[0].clone()));
        self.slots.extend(step.spans.iter().map(|span| span.state));
        Ok(&[])
    }

    fn profile(&mut self, _: Step<'_>, _: usize) -> Result<Vec<Task>> {
        Ok(Vec::new())
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}

#[test]
fn pages_are_shuffled_released_and_reused_and_states_move() {
    let (graph, script, mut seen) = (graph(), Script::interleaved(sequences()), Recorder::default());
    script.run(&mut seen, &graph).unwrap();
    assert!(script.limits(&graph).pages[0] < 400 / PAGE_TOKENS);
    assert!(seen.tables.iter().any(|table| table.contains(&NO_PAGE)));
    assert!(seen.tables.iter().any(|table| !table.contains(&NO_PAGE) && !table.is_sorted()));
    let in_place: HashSet<_> =
        seen.slots.iter().map(|slots| slots.from.map(|from| from == slots.to)).collect();
    assert_eq!(in_place, HashSet::from([None, Some(false), Some(true)]));
}

#[test]
fn interleaved_sequences_match_their_own_runs() {
    let (graph, script) = (graph().into(), Script::interleaved(sequences()).with_outputs(|step| step % 4));
    let alone: Vec<_> =
        sequences().iter().map(|tokens| Script::whole(tokens).logits(&Reference, &graph).unwrap()).collect();
    let want: Vec<_> =
        script.rows().iter().flat_map(|&(sequence, at)| &alone[sequence][8 * at..][..8]).copied().collect();
    assert_eq!(nmse(&script.logits(&Reference, &graph).unwrap(), &want), 0.0);
}
