//! The device's sampler against the host's, and the steps that start before their tokens are read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use dacapo_gguf::{BlockType, Tensor};
use dacapo_gpu::Gpu;
use dacapo_graph::{
    Adjustment, Backend, Builder, Executor, Forwarded, Graph, PAGE_TOKENS, Reading, Readout, Reference,
    SampleParams, Sampled, Score, Span, StateSlots, Step, Weight,
};
use dacapo_models::fixtures::Fixture;

use crate::{PAGES, all_pages, limits, span};

const WIDTH: usize = 32;
const PLAIN: SampleParams = SampleParams {
    adjustments: Vec::new(),
    allowed: Vec::new(),
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    inverse_temperature: 1.0,
    uniform: 0.0,
};

/// A model that is only a head, and an executor with room for `rows` of its logits.
struct Head {
    executor: Box<dyn Executor>,
    vocabulary: usize,
}

impl Head {
    /// Logits of about ±4 that repeat after `period` tokens. All that follow token 0 are equal, and those that
    /// follow token 1 nearly so.
    fn new(gpu: &Gpu, vocabulary: usize, period: usize, rows: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let scale = |at: usize| *[0.0, 0.01].get(at / WIDTH).unwrap_or(&1.7);
        let period: Vec<_> = (0..period * WIDTH).map(|at| scale(at) * (random.f32() - 0.5)).collect();
        let data: Vec<u8> =
            period.iter().cycle().take(vocabulary * WIDTH).flat_map(|value| value.to_le_bytes()).collect();
        let (shape, block_type) = ([1, vocabulary, WIDTH].into(), BlockType::F32);
        let table = Weight::new(&Tensor { name: "table".into(), shape, block_type, data: data.into() });
        let builder = Builder::default();
        let graph = Arc::new(builder.finish(builder.lookup(&table).matmul(&table)).unwrap());
        let executor = gpu.load(graph.clone()).unwrap().executor(limits(&graph, rows, rows)).unwrap();
        Self { executor, vocabulary }
    }

    /// The logits that follow each token. They also stay on the device.
    fn run(&mut self, tokens: &[u32]) -> Vec<f32> {
        let spans = Vec::from_iter(tokens.chunks(1).map(|token| span(token, 0, &[])));
        self.executor.run(Step { spans: &spans }).unwrap().to_vec()
    }

    fn read(&mut self, readouts: &[Readout]) -> Vec<Reading<'_>> {
        let device = self.executor.asynchronous().unwrap();
        device.read(readouts).unwrap();
        device.wait().unwrap()
    }
}

fn sampling(params: SampleParams) -> Readout {
    Readout { sample: Some(params), ..Readout::default() }
}

fn biased(token: usize, bias: f32) -> Adjustment {
    Adjustment { token: token as u32, bias, penalty: 1.0, deduction: 0.0 }
}

fn random_params(vocabulary: usize, random: &mut fastrand::Rng) -> SampleParams {
    let top_k = [0, 0, 0, 1, 2, 40, 128, 129, vocabulary / 3, usize::MAX][random.usize(..10)];
    // Some lie past the vocabulary.
    let spacing = [usize::MAX, usize::MAX, vocabulary / 3, 11, 1][random.usize(..5)];
    let words = 0..vocabulary.div_ceil(32);
    let allowed = match random.u8(..6) {
        0 => words.map(|_| random.u32(..)).collect(),
        1 => words.map(|word| u32::from(word % 29 == 1) << random.u8(..32)).collect(),
        _ => Vec::new(),
    };
    let uniform = [random.f32(), 0.0, 1.0][random.usize(..12).saturating_sub(9)];
    let mut pick = |values: &[f32]| values[random.usize(..values.len())];
    let [top_p, min_p, inverse_temperature] =
        [&[1.0, 0.95, 0.5, 0.0][..], &[0.0, 0.0, 0.05, 1.0], &[0.01, 1.25, 30.0]].map(&mut pick);
    let adjust = |token: usize| Adjustment {
        token: token as u32,
        bias: pick(&[0.0, 6.0, -100.0, f32::NEG_INFINITY]),
        penalty: pick(&[1.0, 1.3]),
        deduction: pick(&[0.0, 0.7, -5.0]),
    };
    let adjustments = (0..vocabulary + 9).step_by(spacing).skip(1).map(adjust).collect();
    SampleParams { adjustments, allowed, top_k, top_p, min_p, inverse_temperature, uniform }
}

fn random_readout(vocabulary: usize, random: &mut fastrand::Rng) -> Readout {
    let sample = (random.u8(..6) > 0).then(|| random_params(vocabulary, random));
    let token = sample.is_none().then(|| random.u32(..vocabulary as u32));
    let score = random.bool().then(|| Score { token, alternatives: [0, 1, 5, 128, 129][random.usize(..5)] });
    Readout { sample, score, logits: random.u8(..5) == 0 }
}

/// Without the long lists.
fn brief(Readout { sample, score, .. }: &Readout) -> String {
    let sample = sample
        .clone()
        .map(|mut it| (std::mem::take(&mut it.adjustments).len(), std::mem::take(&mut it.allowed).len(), it));
    format!("(adjustments, words of mask, settings) {sample:?}, {score:?}")
}

/// From the same logits, every reading has the host's bits.
pub fn check_against_the_host(gpu: &Gpu, vocabulary: usize, rows: usize, rounds: usize) {
    let (mut head, mut random) =
        (Head::new(gpu, vocabulary, 997, rows), fastrand::Rng::with_seed(vocabulary as u64));
    let mut mistakes = Vec::new();
    for round in 0..rounds {
        let tokens = Vec::from_iter((0..rows).map(|_| random.u32(..8)));
        let mut readouts = Vec::from_iter((0..rows).map(|_| random_readout(vocabulary, &mut random)));
        if round < 2 {
            let base = SampleParams { top_k: 40 * round, top_p: 0.9, ..PLAIN };
            let (adjustments, allowed) =
                (vec![biased(vocabulary - 1, f32::NAN)], vec![0; vocabulary.div_ceil(32)]);
            readouts[0].sample = Some(SampleParams { adjustments, ..base.clone() });
            readouts[1].sample = Some(SampleParams { allowed, ..base });
        } else if round == 2 {
            // More than the parameters' buffer holds at once.
            let all = Vec::from_iter((0..vocabulary).map(|token| biased(token, (token % 7) as f32)));
            readouts.iter_mut().flat_map(|it| &mut it.sample).for_each(|it| it.adjustments.clone_from(&all));
        }
        let logits = head.run(&tokens);
        let readings = head.read(&readouts);
        assert_eq!(readings.len(), rows);
        for (row, (readout, found)) in readouts.iter().zip(readings).enumerate() {
            let expected = readout.read(&logits[row * vocabulary..][..vocabulary], vocabulary);
            if found != expected {
                let [found, expected] = [found, expected].map(|Reading { sampled, scores, logits }| {
                    (
                        sampled,
                        scores.map(|it| (it.chosen, it.top.len(), it.top.last().copied())),
                        logits.len(),
                    )
                });
                let (token, readout) = (tokens[row], brief(readout));
                mistakes.push(format!(
                    "round {round}, row {row}, token {token}: {found:?}, not {expected:?}; {readout}"
                ));
            }
        }
    }
    let (count, first) = (mistakes.len(), mistakes[..mistakes.len().min(6)].join("\n"));
    assert!(count == 0, "{count} of {} readings of {vocabulary} tokens differ:\n{first}", rows * rounds);
}

/// A setting of each kind, strong enough to show in a few hundred samples.
fn kinds(vocabulary: usize) -> Vec<(&'static str, SampleParams)> {
    let some = || (0..vocabulary).step_by(2);
    let penalised = some().map(|token| Adjustment { penalty: 3.0, deduction: 1.5, ..biased(token, 0.0) });
    vec![
        ("temperature", SampleParams { inverse_temperature: 0.3, ..PLAIN }),
        ("a small top-k", SampleParams { top_k: 12, ..PLAIN }),
        ("a large top-k", SampleParams { top_k: 129, inverse_temperature: 0.2, ..PLAIN }),
        ("top-p", SampleParams { top_p: 0.6, ..PLAIN }),
        ("min-p", SampleParams { min_p: 0.05, ..PLAIN }),
        ("top-k and top-p", SampleParams { top_k: vocabulary / 2, top_p: 0.7, ..PLAIN }),
        ("penalties", SampleParams { adjustments: penalised.collect(), ..PLAIN }),
        ("biases", SampleParams { adjustments: some().map(|token| biased(token, 2.0)).collect(), ..PLAIN }),
        ("a mask", SampleParams { allowed: vec![0x5555_5555; vocabulary.div_ceil(32)], ..PLAIN }),
    ]
}

/// Two samples' chi-squared, over the value that chance passes once in ten thousand times (Wilson and Hilferty).
fn chi_squared_ratio(samples: [&[usize]; 2]) -> f64 {
    let mut counts = BTreeMap::<usize, [f64; 2]>::new();
    for (side, classes) in samples.into_iter().enumerate() {
        classes.iter().for_each(|&class| counts.entry(class).or_default()[side] += 1.0);
    }
    let chi_squared: f64 = counts.values().map(|[a, b]| (a - b).powi(2) / (a + b)).sum();
    let freedom = counts.len() as f64 - 1.0;
    let variance = 2.0 / (9.0 * freedom);
    chi_squared / (freedom * (1.0 - variance + 3.72 * variance.sqrt()).powi(3))
}

/// With other random numbers, the device's samples are distributed as the host's, and unlike those of plain sampling.
pub fn check_distributions(gpu: &Gpu, vocabulary: usize, rows: usize, rounds: usize) {
    let (mut head, mut random) = (Head::new(gpu, vocabulary, vocabulary, rows), fastrand::Rng::with_seed(2));
    let mut logits = head.run(&vec![5; rows]);
    logits.truncate(vocabulary);
    // Token 5 is far likelier after itself than any other, so it is banned.
    let banned = |mut params: SampleParams| {
        params
            .adjustments
            .insert(params.adjustments.partition_point(|it| it.token < 5), biased(5, f32::NEG_INFINITY));
        params
    };
    let mut by_rank = Vec::from_iter(0..vocabulary);
    by_rank.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let mut classes = vec![0; vocabulary];
    by_rank
        .iter()
        .enumerate()
        .for_each(|(rank, &token)| classes[token] = 2 * (rank + 1).ilog2() as usize + token % 2);
    let class = |sampled: Sampled| classes[sampled.token().unwrap() as usize];
    let on_host = |params: &SampleParams, random: &mut fastrand::Rng| {
        let mut params = params.clone();
        Vec::from_iter((0..rows * rounds).map(|_| {
            params.uniform = random.f32();
            class(params.choose(&logits))
        }))
    };
    let plain = on_host(&banned(PLAIN), &mut random);
    for (kind, params) in kinds(vocabulary) {
        let (params, mut on_device) = (banned(params), Vec::new());
        for _ in 0..rounds {
            let readout = |_| sampling(SampleParams { uniform: random.f32(), ..params.clone() });
            let readings = head.read(&Vec::from_iter((0..rows).map(readout)));
            on_device.extend(readings.iter().map(|reading| class(reading.sampled.unwrap())));
        }
        let [same, other] =
            [&on_host(&params, &mut random), &plain].map(|host| chi_squared_ratio([&on_device, host]));
        println!("{kind}: chi-squared is {same:.2} of its limit, and {other:.1} against plain sampling");
        assert!(same < 1.0 && other > 1.0, "{kind}");
    }
}

/// Prints the time of a readout with its upload and download, for a flat distribution.
pub fn print_times(gpu: &Gpu, vocabulary: usize) {
    const REPEATS: u32 = 20;
    let mut head = Head::new(gpu, vocabulary, vocabulary, 256);
    let usual = SampleParams { top_k: 40, top_p: 0.95, min_p: 0.05, uniform: 0.5, ..PLAIN };
    let allowed = vec![0x7fff_ffff; vocabulary.div_ceil(32)];
    let readouts = [
        ("nothing", Readout::default()),
        ("greedy", sampling(SampleParams::GREEDY)),
        ("top-k 40", sampling(usual.clone())),
        ("top-p alone", sampling(SampleParams { top_k: 0, ..usual.clone() })),
        ("top-k 1000", sampling(SampleParams { top_k: 1000, ..usual.clone() })),
        ("mask", sampling(SampleParams { allowed, ..usual.clone() })),
        ("logprobs", Readout { score: Some(Score { token: None, alternatives: 5 }), ..sampling(usual) }),
    ];
    for rows in [1, 32, 256] {
        head.run(&vec![1; rows]);
        let time = |(name, readout): &(&str, Readout)| {
            let readouts = vec![readout.clone(); rows];
            head.read(&readouts);
            let start = Instant::now();
            (0..REPEATS).for_each(|_| drop(head.read(&readouts)));
            format!("{name} {}", (start.elapsed() / REPEATS).as_micros())
        };
        let times = Vec::from_iter(readouts.iter().map(time));
        println!("microseconds for {rows} rows of {}: {}", head.vocabulary, times.join(", "));
    }
}

fn fixture_graph(name: &str) -> Arc<Graph> {
    Arc::new(dacapo_models::build(&Fixture::load(name).file).unwrap().graph)
}

/// A prompt's log-probabilities, and those of the likeliest tokens, are the reference's.
pub fn check_scores(gpu: &Gpu, name: &str) {
    const TOKENS: usize = 12;
    let (graph, tokens) = (fixture_graph(name), Fixture::load(name).tokens);
    let pages = all_pages(&graph);
    let score =
        |&token| Readout { score: Some(Score { token: Some(token), alternatives: 3 }), ..Readout::default() };
    let [found, expected] = [gpu as &dyn Backend, &Reference].map(|backend| {
        let mut executor =
            backend.load(graph.clone()).unwrap().executor(limits(&graph, TOKENS, TOKENS)).unwrap();
        let device = executor.asynchronous().unwrap();
        device
            .submit(Step { spans: &[Span { outputs: TOKENS, ..span(&tokens[..TOKENS], 0, &pages) }] }, &[])
            .unwrap();
        device.read(&Vec::from_iter(tokens[1..=TOKENS].iter().map(score))).unwrap();
        let scores = device.wait().unwrap().into_iter().map(|reading| reading.scores.unwrap());
        Vec::from_iter(
            scores.flat_map(|it| it.top.into_iter().map(|(_, logprob)| logprob).chain([it.chosen])),
        )
    });
    let error = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    println!("{name}: log-probabilities are at most {error:.1e} from the reference's");
    assert!(
        found.len() == 4 * TOKENS && found.iter().all(|it| *it < 0.0) && error < 0.03,
        "{name}: {found:?}"
    );
}

/// Two sequences generate with each step queued before the tokens of the one before are read. They swap places in
/// every step, and get the tokens and logits of an executor that waits for each.
pub fn check_run_ahead(gpu: &Gpu, name: &str, steps: usize) {
    assert!(steps <= PAGES / 2 * PAGE_TOKENS);
    let graph = fixture_graph(name);
    let resident = gpu.load(graph.clone()).unwrap();
    let [mut ahead, mut plain] = [(); 2].map(|()| resident.clone().executor(limits(&graph, 2, 2)).unwrap());
    let tables =
        [0, PAGES as u32 / 2].map(|first| vec![Vec::from_iter(first..PAGES as u32); graph.pools.len()]);
    fn spans<'a>(tokens: &'a [u32; 2], position: usize, tables: &'a [Vec<Vec<u32>>; 2]) -> [Span<'a>; 2] {
        [0, 1].map(|place| {
            let sequence = (place + position) % 2;
            let state = StateSlots { from: (position > 0).then_some(sequence as u32), to: sequence as u32 };
            Span { state, ..span(&tokens[place..=place], position, &tables[sequence]) }
        })
    }
    let (device, mut random, mut tokens) =
        (ahead.asynchronous().unwrap(), fastrand::Rng::with_seed(1), [5, 9]);
    device.submit(Step { spans: &spans(&tokens, 0, &tables) }, &[]).unwrap();
    for position in 0..steps - 1 {
        let readouts = [40, 0].map(|top_k| Readout {
            logits: position % 3 == top_k % 3,
            ..sampling(SampleParams { top_k, top_p: 0.99, uniform: random.f32(), ..PLAIN })
        });
        device.read(&readouts).unwrap();
        let forwarded = [0, 1].map(|row| Forwarded { row, span: 1 - row });
        device.submit(Step { spans: &spans(&[0, 0], position + 1, &tables) }, &forwarded).unwrap();

        let found = device.wait().unwrap();
        let rows = plain
            .run(Step { spans: &spans(&tokens, position, &tables) })
            .unwrap()
            .chunks(graph.output_width());
        for (row, logits) in rows.enumerate() {
            let expected = readouts[row].read(logits, graph.vocabulary());
            let (sampled, wanted) = (found[row].sampled, expected.sampled);
            assert!(
                found[row] == expected,
                "{name} at {position}, row {row}: {sampled:?} for {wanted:?}, or other logits"
            );
            tokens[1 - row] = wanted.and_then(Sampled::token).unwrap();
        }
    }
    assert_eq!(
        [ahead, plain].map(|executor| executor.counters().steps_run_ahead),
        [steps as u64 - 1, 0],
        "{name}"
    );
}
