//! A device that samples for itself against the host, which samples whenever log-probabilities are wanted.

use std::collections::BTreeMap;

use dacapo::{Device, Model, ModelOptions, Request, Sampling, SessionOptions};

use crate::{answers, fixture, random_prompt};

/// A two-sample chi-squared test of the first token, with different seeds on each side.
fn check_distribution(device: Device, samples: u64) {
    let model = Model::open(fixture("qwen2"), &ModelOptions::new().device(device)).unwrap();
    let mut session = model.session(&SessionOptions::new().sequences(16)).unwrap();
    let mut counts = BTreeMap::<u32, [f64; 2]>::new();
    for side in 0..2 {
        for seed in side * samples..(side + 1) * samples {
            let mut sampling = Sampling::default();
            (sampling.seed, sampling.top_k, sampling.temperature, sampling.repeat_penalty) =
                (Some(seed), 12, 1.5, 1.3);
            sampling.min_p = 0.001;
            let request = Request::new(random_prompt(1, 2)).sampling(sampling).max_tokens(1);
            session.submit(if side == 0 { request } else { request.logprobs(0) }).unwrap();
        }
        answers(&mut session)
            .values()
            .for_each(|answer| counts.entry(answer.tokens[0]).or_default()[side as usize] += 1.0);
        assert_eq!(session.internal_device_sampled_tokens(), samples, "the first side alone is the device's");
    }
    let chi_squared: f64 =
        counts.values().map(|[device, host]| (device - host).powi(2) / (device + host)).sum();
    println!("chi squared {chi_squared:.1} over {} tokens", counts.len());
    // With at most eleven degrees of freedom, chance passes 31.3 once in a thousand times.
    assert!((4..=12).contains(&counts.len()) && chi_squared < 31.3, "{chi_squared}: {counts:?}");
}

/// Long enough to pass windows and pages, alone and then beside a second request.
fn check_same_text(device: Device, name: &str) {
    let model = Model::open(fixture(name), &ModelOptions::new().device(device)).unwrap();
    let generate = |on_host: bool| {
        let mut session = model.session(&SessionOptions::new().sequences(2).context(256)).unwrap();
        for (seed, tokens) in [(1, 70), (2, 9)] {
            let mut sampling = Sampling::default();
            (sampling.seed, sampling.frequency_penalty) = (Some(seed), 0.1);
            sampling.reply_only_penalties = seed == 1;
            let request =
                Request::new(random_prompt(seed, 5)).sampling(sampling).max_tokens(tokens).min_tokens(tokens);
            session.submit(if on_host { request.logprobs(0) } else { request }).unwrap();
        }
        let tokens = Vec::from_iter(answers(&mut session).into_values().map(|answer| answer.tokens));
        assert_eq!(session.internal_device_sampled_tokens(), if on_host { 0 } else { 70 + 9 }, "{name}");
        tokens
    };
    assert_eq!(generate(false), generate(true), "{name}");
}

#[test]
fn the_reference_samples_as_the_host_does() {
    check_distribution(Device::Reference, 400);
    check_same_text(Device::Reference, "gemma3");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn samples_match_the_host_on_the_card() {
    check_distribution(Device::Cuda, 20_000);
    for name in ["llama", "gemma3", "qwen35"] {
        check_same_text(Device::Cuda, name);
    }
}
