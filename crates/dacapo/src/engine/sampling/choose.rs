//! The host sampler: what a device does with the same parameters, without its limits.

use dacapo_graph::{SampleParams, Sampled};

use super::row::{Candidate, Row, place_at_mass};

/// Without top-k, this many candidates are tried first, and eight times more while they fall short.
const FIRST_GUESS: usize = 64;

/// Whether a device's sampler takes these parameters.
pub fn fits_device(params: &SampleParams) -> bool {
    (1..=SampleParams::MAX_CANDIDATES).contains(&params.top_k)
        && params.adjustments.len() <= SampleParams::MAX_ADJUSTMENTS
}

/// Samples among the tokens that have a bit in `allowed`, or among all if it is empty. A top-k of 0 is off.
pub fn choose(params: &SampleParams, logits: &[f32], allowed: &[u32]) -> Sampled {
    let adjusted = params.adjustments.iter().filter_map(|adjustment| {
        Some((adjustment.token, adjustment.apply(*logits.get(adjustment.token as usize)?)))
    });
    let mut replaced: Vec<_> = adjusted.collect();
    replaced.sort_unstable_by_key(|&(token, _)| token);
    let row = Row { logits, replaced: &replaced, allowed };
    let (scale, uniform) = (params.inverse_temperature, f64::from(params.uniform));

    let keeps_all = params.top_k == 0 && params.top_p == 1.0 && params.min_p == 0.0;
    let Some(kept) = (if keeps_all { row.top(1) } else { truncate(params, row) }) else {
        return Sampled::NotANumber;
    };
    let Some(&(likeliest, peak)) = kept.first() else { return Sampled::Nothing };
    let token = if keeps_all {
        row.token_at_mass(peak, scale, uniform * row.mass(peak, scale))
    } else {
        let weights = || kept.iter().map(|(_, logit)| ((logit - peak) * scale).exp());
        place_at_mass(weights(), uniform * weights().map(f64::from).sum::<f64>()).map(|at| kept[at].0)
    };
    Sampled::Token(token.unwrap_or(likeliest))
}

/// What top-k, top-p and min-p leave, likeliest first, or `None` if a logit is broken.
fn truncate(params: &SampleParams, row: Row<'_>) -> Option<Vec<Candidate>> {
    let mut count = if params.top_k > 0 { params.top_k } else { FIRST_GUESS };
    let mut whole_mass = None;
    loop {
        let mut kept = row.top(count)?;
        let Some(&(_, peak)) = kept.first() else { return Some(kept) };
        let weights = || kept.iter().map(|(_, logit)| (logit - peak).exp());
        let by_top_p = (params.top_p < 1.0).then(|| {
            let mass = match params.top_k {
                0 => *whole_mass.get_or_insert_with(|| row.mass(peak, 1.0)),
                _ => weights().map(f64::from).sum(),
            };
            place_at_mass(weights(), (mass * f64::from(params.top_p)).next_down()).map(|last| last + 1)
        });
        let by_min_p = weights().position(|weight| weight < params.min_p);
        match by_top_p.flatten().into_iter().chain(by_min_p).min() {
            Some(len) => kept.truncate(len),
            None if params.top_k == 0 && kept.len() == count => {
                count *= 8;
                continue;
            }
            None => {}
        }
        return Some(kept);
    }
}
