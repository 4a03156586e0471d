use super::*;

/// The plain definition: copy, adjust, sort, cut and sample.
fn definition(params: &SampleParams, logits: &[f32]) -> Sampled {
    let mut kept: Vec<(u32, f32)> = (0..).zip(logits.iter().copied()).collect();
    for adjustment in &params.adjustments {
        if let Some((_, logit)) = kept.get_mut(adjustment.token as usize) {
            *logit = adjustment.apply(*logit);
        }
    }
    if kept.iter().any(|&(_, logit)| logit.is_nan() || logit == f32::INFINITY) {
        return Sampled::NotANumber;
    }
    kept.retain(|(_, logit)| logit.is_finite());
    kept.sort_by(|a, b| b.1.total_cmp(&a.1));
    kept.truncate(if params.top_k > 0 { params.top_k } else { usize::MAX });
    let Some(&(likeliest, peak)) = kept.first() else { return Sampled::Nothing };

    let weight = |logit: f32, inverse_temperature: f32| ((logit - peak) * inverse_temperature).exp();
    let mass = |kept: &[(u32, f32)], inverse_temperature| {
        kept.iter().map(|&(_, logit)| weight(logit, inverse_temperature)).sum::<f32>()
    };
    let enough = if params.top_p < 1.0 { params.top_p * mass(&kept, 1.0) } else { f32::INFINITY };
    let is_cut = |&at: &usize| mass(&kept[..at], 1.0) >= enough || weight(kept[at].1, 1.0) < params.min_p;
    kept.truncate((1..kept.len()).find(is_cut).unwrap_or(kept.len()));

    let target = params.uniform * mass(&kept, params.inverse_temperature);
    let chosen = (0..kept.len()).find(|&at| mass(&kept[..=at], params.inverse_temperature) > target);
    Sampled::Token(chosen.map_or(likeliest, |at| kept[at].0))
}

#[test]
fn the_sampler_chooses_what_the_plain_definition_does() {
    for seed in 0..1000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let logits: Vec<_> = (0..300).map(|_| (random.f32() + random.f32() - 1.0) * 4.0).collect();
        let (top_k, uniform) = ([0, 1, 3, 40, 128, 1000][random.usize(..6)], random.f32());
        let mut pick = |values: &[f32]| values[random.usize(..values.len())];
        let adjust = |token| Adjustment {
            token,
            bias: pick(&[0.0, 3.0, f32::NEG_INFINITY]),
            penalty: pick(&[1.0, 1.5]),
            deduction: pick(&[0.0, 0.7]),
        };
        let params = SampleParams {
            adjustments: [250, 7, 1000, 31, 32].map(adjust).into(),
            top_k,
            top_p: pick(&[1.0, 0.9, 0.0]),
            min_p: pick(&[0.0, 0.2]),
            inverse_temperature: pick(&[0.3, 2.0]),
            uniform,
        };
        // Without any truncation, the random number runs over the tokens by id, and not by probability.
        if (top_k, params.top_p, params.min_p) != (0, 1.0, 0.0) {
            assert_eq!(params.choose(&logits), definition(&params, &logits), "{params:?}");
        }
        assert_eq!(params.fits_device(), (1..=128).contains(&top_k));
    }
}
