//! Speculation changes no token, whatever the drafts and the kind of cache.

use dacapo::{
    Device, Error, Finish, Format, Model, ModelOptions, Request, Sampling, SessionOptions, Speculation,
};
use dacapo_gguf::{Gguf, Tensor};

use crate::{answer, answers, fixture, open, random_prompt};

/// Whole, windowed, recurrent and latent caches.
const MODELS: [&str; 8] =
    ["llama", "gemma2", "qwen35", "nemotron_h", "lfm2", "deepseek2", "qwen4exp", "inkling2_loop"];

/// The fixture with noise on its weights, so that it agrees with the original now and then.
fn blurred(name: &str) -> Model {
    let (file, mut random) = (Gguf::open(fixture(name)).unwrap(), fastrand::Rng::with_seed(0));
    let blur = |tensor: &Tensor| {
        let values: Vec<_> = tensor.to_f32().iter().map(|value| value * (0.9 + 0.2 * random.f32())).collect();
        Tensor::from_f32(&tensor.name, tensor.shape.clone(), tensor.block_type, &values)
    };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("draft.gguf");
    dacapo_gguf::write(&path, file.metadata(), &Vec::from_iter(file.tensors().iter().map(blur))).unwrap();
    open(path)
}

fn options() -> SessionOptions {
    SessionOptions::new().context(200).deterministic(true).speculation(None)
}

/// Drafts with the model alone, whether or not that pays.
fn drafting_with(model: Model) -> Speculation {
    Speculation::model(model).text_tokens(0, 0).max_tokens(7).adaptive(false)
}

fn seeded(seed: u64, temperature: f32) -> Sampling {
    let mut sampling = Sampling::default();
    (sampling.seed, sampling.temperature, sampling.repeat_penalty) = (Some(seed), temperature, 1.05);
    sampling
}

fn request(prompt: &[u32], sampling: Sampling, max_tokens: usize) -> Request {
    Request::new(prompt).sampling(sampling).ignore_end_of_text(true).max_tokens(max_tokens).logprobs(2)
}

#[test]
fn greedy_and_seeded_answers_are_those_of_plain_decoding_to_the_bit() {
    for name in MODELS {
        let model = open(fixture(name));
        let mut plain = model.session(&options()).unwrap();
        for speculation in
            [drafting_with(blurred(name)), Speculation::ngrams().max_tokens(20).adaptive(false)]
        {
            let mut session = model.session(&options().speculation(speculation)).unwrap();
            let (mut drafted, mut accepted) = (0, 0);
            for (seed, sampling) in [(0, Sampling::greedy()), (1, Sampling::greedy()), (2, seeded(2, 0.3))] {
                // A prompt that holds much of its own answer gives n-grams something to find.
                let start = random_prompt(seed, 9);
                let prompt =
                    [&start[..], &answer(&mut plain, request(&start, sampling.clone(), 40)).tokens, &start]
                        .concat();
                let request = || request(&prompt, sampling.clone(), usize::MAX).logits(70);
                let (want, got) = (answer(&mut plain, request()), answer(&mut session, request()));
                assert_eq!(got.end, Some(Ok(Finish::ContextFull)));
                assert_eq!(
                    (got.tokens, got.text, got.logprobs),
                    (want.tokens, want.text, want.logprobs),
                    "{name}"
                );
                assert!(got.logits == want.logits, "{name}");
                drafted += got.usage.drafted_tokens;
                accepted += got.usage.accepted_tokens;
            }
            println!("{name}: {accepted} of {drafted} accepted");
            assert!(0 < accepted && accepted < drafted, "{name}: {accepted} of {drafted} accepted");
        }
    }
}

#[test]
fn tokens_after_a_draft_are_distributed_as_without_it_under_other_seeds() {
    const SAMPLES: u64 = 1500;
    let model = open(fixture("llama"));
    let histogram = |options: SessionOptions, first_seed: u64| {
        let mut session = model.session(&options).unwrap();
        let (mut counts, mut accepted) = (vec![0.0; model.info().vocabulary], 0);
        for seed in first_seed..first_seed + SAMPLES {
            let mut sampling = seeded(seed, 1.0);
            sampling.top_k = 3;
            let answer = answer(&mut session, request(&[5, 6], sampling, 3));
            // The second token is the one that has a draft.
            counts[answer.tokens[1] as usize] += 1.0;
            accepted += answer.usage.accepted_tokens as u64;
        }
        (counts, accepted)
    };
    let (want, _) = histogram(options(), 0);
    let (got, accepted) = histogram(options().speculation(drafting_with(model.clone())), SAMPLES);
    assert!((SAMPLES / 10..SAMPLES * 9 / 10).contains(&accepted), "{accepted}");
    for (got, want) in got.into_iter().zip(want) {
        assert!(f64::abs(got - want) <= 4.0 * f64::sqrt(got + want), "{got} samples, not about {want}");
    }
}

#[test]
fn accepted_drafts_save_steps_and_leave_the_answer_in_the_prefix_cache() {
    for name in MODELS {
        let model = open(fixture(name));
        let mut session = model.session(&options().speculation(drafting_with(model.clone()))).unwrap();
        let greedy = |prompt: &[u32], count| {
            Request::new(prompt).sampling(Sampling::greedy()).ignore_end_of_text(true).max_tokens(count)
        };
        let prompt = random_prompt(3, 10);
        let first = answer(&mut session, greedy(&prompt, 125));
        assert!(first.tokens.len() == 125 && session.stats().steps < 43, "{name}: {:?}", session.stats());
        let next_turn = answer(&mut session, greedy(&[prompt, first.tokens].concat(), 2));
        assert_eq!(next_turn.usage.cached_tokens, 128, "{name}");
    }
}

#[test]
fn a_batch_in_a_tiny_cache_stops_shifts_and_is_preempted_as_without_drafts() {
    for name in MODELS {
        let model = open(fixture(name));
        let mut plain = model.session(&options().context(96)).unwrap();
        let batching = options().context(96).sequences(4).micro_batch(21);
        let mut batched = model.session(&batching.speculation(drafting_with(blurred(name)))).unwrap();
        let request = |seed: u64| {
            let request = request(&random_prompt(seed % 4, 3 + 7 * seed as usize), seeded(seed, 0.1), 70);
            if seed.is_multiple_of(3) {
                request.stop("e").stop("t")
            } else {
                request.context_shift(seed % 3 == 1)
            }
        };
        let cancelled = batched.submit(request(1)).unwrap();
        assert!(batched.events().nth(5).is_some());
        (0..8).for_each(|seed| _ = batched.submit(request(seed)).unwrap());
        batched.cancel(cancelled);
        let together = answers(&mut batched);
        for (seed, got) in (0..).zip(together.values()) {
            let want = answer(&mut plain, request(seed));
            assert_eq!(
                (&got.end, &got.text, &got.logprobs),
                (&want.end, &want.text, &want.logprobs),
                "{name}"
            );
        }
        assert!(together.len() == 8 && together.values().any(|got| got.usage.accepted_tokens > 0), "{name}");
        assert!(batched.stats().preemptions > 0, "{name}");
    }
}

#[test]
fn what_a_grammar_forces_is_drafted_on_the_host_and_on_a_device() {
    for device in [Device::Cpu, Device::Reference] {
        let model = Model::open(fixture("llama"), &ModelOptions::new().device(device)).unwrap();
        let rules = r#"root ::= [a-z] "the quick brown fox" [a-z] "jumps over the lazy dog" [a-z]"#;
        let grammar = model.grammar(&Format::Gbnf(rules.into())).unwrap();
        let run = |speculation| {
            let request =
                Request::new([5, 6]).sampling(seeded(1, 1.0)).logprobs(2).constraint(grammar.clone());
            answer(&mut model.session(&options().speculation(speculation)).unwrap(), request)
        };
        // No match is that long, so all drafts are the grammar's.
        let (want, got) = (run(None), run(Some(Speculation::ngrams().min_match(32).adaptive(false))));
        assert_eq!((&got.text, &got.logprobs), (&want.text, &want.logprobs));
        let usage = got.usage;
        assert!(
            usage.accepted_tokens == usage.drafted_tokens && 2 * usage.accepted_tokens > got.tokens.len(),
            "{usage:?}"
        );
    }
}

#[test]
fn a_repetition_is_drafted_by_default_but_never_from_another_request() {
    let mut session = open(fixture("llama")).session(&SessionOptions::new().context(200)).unwrap();
    let mut drafts = |prompt: &[u32], count| {
        let request = Request::new(prompt).sampling(Sampling::greedy()).allowed_tokens([7]).max_tokens(count);
        answer(&mut session, request).usage.accepted_tokens
    };
    assert!(drafts(&[7; 20], 100) > 0);
    // Its own text repeats only from its third token on, and its last token needs no draft.
    assert_eq!(drafts(&[5, 6], 4), 0);
}

#[test]
fn another_vocabulary_or_a_senseless_length_is_refused() {
    let (model, file) = (open(fixture("llama")), Gguf::open(fixture("llama")).unwrap());
    let refusal = |speculation| match model.session(&options().speculation(speculation)) {
        Err(Error::Invalid(message)) => message,
        other => panic!("{other:?}"),
    };
    assert!(refusal(Speculation::ngrams().max_tokens(0)).contains("from 1 to 64"));
    assert!(refusal(Speculation::ngrams().max_tokens(usize::MAX)).contains("from 1 to 64"));

    let (folder, mut metadata) = (tempfile::tempdir().unwrap(), file.metadata().clone());
    let mut tokens = Vec::from_iter(
        metadata.require::<Vec<&str>>("tokenizer.ggml.tokens").unwrap().into_iter().map(String::from),
    );
    tokens[10..].reverse();
    metadata.insert("tokenizer.ggml.tokens", tokens);
    dacapo_gguf::write(folder.path().join("other.gguf"), &metadata, file.tensors()).unwrap();
    assert!(refusal(Speculation::model(open(folder.path().join("other.gguf")))).contains("same family"));
}
