//! The device's sampler against `SampleParams::choose`, and the steps that start before their token is read.

use std::sync::Arc;

use dacapo_gguf::{BlockType, Tensor};
use dacapo_gpu::Gpu;
use dacapo_graph::{Adjustment, Backend, Builder, Graph, PAGE_TOKENS, SampleParams, Sampled, Step, Weight};
use dacapo_models::fixtures::Fixture;

use crate::{all_pages, limits, span};

const WIDTH: usize = 32;

/// Logits of about ±4 that repeat every 997 tokens, so that there are ties.
fn random_head(vocabulary: usize, random: &mut fastrand::Rng) -> Graph {
    let period: Vec<_> = (0..997 * WIDTH).map(|_| 1.7 * (random.f32() - 0.5)).collect();
    let data: Vec<u8> =
        period.iter().cycle().take(vocabulary * WIDTH).flat_map(|value| value.to_le_bytes()).collect();
    let (shape, block_type) = ([1, vocabulary, WIDTH].into(), BlockType::F32);
    let table = Weight::new(&Tensor { name: "table".into(), shape, block_type, data: data.into() });
    let builder = Builder::default();
    builder.finish(builder.lookup(&table).matmul(&table)).unwrap()
}

fn random_params(vocabulary: usize, random: &mut fastrand::Rng) -> SampleParams {
    let mut pick = |values: &[f32]| values[random.usize(..values.len())];
    let [top_k, top_p, min_p, inverse_temperature, changes] =
        [&[1.0, 2.0, 40.0, 128.0][..], &[1.0, 0.9, 0.0], &[0.0, 0.05], &[0.1, 1.25], &[0.0, 3.0, 300.0]]
            .map(&mut pick);
    let spacing = (vocabulary + 9).div_ceil(changes as usize + 1);
    let adjust = |index: usize| Adjustment {
        token: (index * spacing + 7) as u32,
        bias: pick(&[0.0, 6.0, f32::NEG_INFINITY]),
        penalty: pick(&[1.0, 1.3]),
        deduction: pick(&[0.0, 0.7, -5.0]),
    };
    let adjustments = (0..changes as usize).map(adjust).collect();
    SampleParams {
        adjustments,
        top_k: top_k as usize,
        top_p,
        min_p,
        inverse_temperature,
        uniform: random.f32(),
    }
}

pub fn check_against_the_definition(gpu: &Gpu, vocabulary: usize, rounds: usize) {
    const ROWS: usize = 3;
    let mut random = fastrand::Rng::with_seed(vocabulary as u64);
    let graph = Arc::new(random_head(vocabulary, &mut random));
    let mut executor = gpu.load(graph.clone()).unwrap().executor(limits(&graph, ROWS, ROWS)).unwrap();
    for round in 0..rounds {
        let tokens = [(); ROWS].map(|()| [random.u32(..vocabulary as u32)]);
        let spans = tokens.each_ref().map(|tokens| span(tokens, 0, &[]));
        let mut params = [(); ROWS].map(|()| random_params(vocabulary, &mut random));
        let change = |token, bias| Adjustment { token, bias, penalty: 1.0, deduction: 0.0 };
        if round == 0 {
            params[0].adjustments = vec![change(vocabulary as u32 - 1, f32::NAN)];
            params[1].adjustments =
                (0..vocabulary.min(100) as u32).map(|token| change(token, f32::NEG_INFINITY)).collect();
        }
        let logits = executor.run(Step { spans: &spans }).unwrap().to_vec();
        let expected: Vec<_> = params
            .iter()
            .zip(logits.chunks(vocabulary))
            .map(|(row_params, row)| row_params.choose(row))
            .collect();
        assert_eq!(
            executor.sample(Step { spans: &spans }, &params).unwrap(),
            expected,
            "round {round}: {params:?}"
        );
    }
}

/// Generates with and without the device's sampler. Every seventh token is overruled, so that the guess is wrong.
pub fn check_run_ahead(gpu: &Gpu, name: &str, steps: usize) {
    let graph = Arc::new(dacapo_models::build(&Fixture::load(name).file).unwrap().graph);
    let (resident, pages) = (gpu.load(graph.clone()).unwrap(), all_pages(&graph));
    let [mut ahead, mut plain] = [(); 2].map(|()| resident.clone().executor(limits(&graph, 1, 1)).unwrap());
    let (mut random, mut token) = (fastrand::Rng::with_seed(1), 5);
    let (mut is_guessed, mut guessed) = (false, 0);
    for position in 0..steps {
        guessed += u64::from(is_guessed);
        let row_params = SampleParams {
            adjustments: Vec::new(),
            top_k: 40,
            top_p: 1.0,
            min_p: 0.0,
            inverse_temperature: 1.0,
            uniform: random.f32(),
        };
        let tokens = [token];
        let step = Step { spans: &[span(&tokens, position, &pages)] };
        let logits = plain.run(step).unwrap();
        let Sampled::Token(expected) = row_params.choose(&logits[..graph.vocabulary()]) else {
            panic!("{name}: no token")
        };
        if position % 5 == 4 {
            assert!(ahead.run(step).unwrap() == logits, "{name}: logits at {position}");
        } else {
            assert_eq!(
                ahead.sample(step, &[row_params]).unwrap(),
                [Sampled::Token(expected)],
                "{name} at {position}"
            );
        }
        token = if position % 7 == 6 { expected ^ 1 } else { expected };
        // The next step runs ahead after a sampled token that stands, unless it needs a new page or a state.
        let starts_page = (position + 1).is_multiple_of(PAGE_TOKENS);
        is_guessed = position % 5 != 4 && token == expected && !starts_page && graph.states.is_empty();
    }
    assert_eq!(ahead.counters().steps_run_ahead, guessed, "{name}");
    assert!(guessed > 0 || !graph.states.is_empty(), "{name}: too few steps to run ahead");
    assert_eq!(plain.counters().steps_run_ahead, 0, "{name}");
}
