//! Passes over one row of logits. Each reads it once, in chunks that the compiler vectorises.

use crate::{Error, Result};

/// The tokens of one word of a mask.
const LANES: usize = u32::BITS as usize;

type Lanes = [f32; LANES];

/// A token and its logit.
pub type Candidate = (u32, f32);

/// Logits as a sampler sees them, without a copy of them being made.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub logits: &'a [f32],
    /// Logits that replace the model's, ordered by token.
    pub replaced: &'a [Candidate],
    /// A bit for each token that may be chosen. Empty allows all.
    pub allowed: &'a [u32],
}

impl<'a> Row<'a> {
    pub fn plain(logits: &'a [f32]) -> Self {
        Self { logits, replaced: &[], allowed: &[] }
    }

    /// Calls `visit` with each chunk's first token and its values. Tokens that are out are `-inf`.
    #[inline(always)]
    fn for_each_chunk(self, mut visit: impl FnMut(usize, &Lanes)) {
        let mut replaced = self.replaced;
        let mut next_replaced = replaced.first().map_or(usize::MAX, |&(token, _)| token as usize / LANES);
        let mut edited;
        for (index, chunk) in self.logits.chunks(LANES).enumerate() {
            let allowed = self.allowed.get(index).copied().unwrap_or(u32::MAX);
            let values = match chunk.try_into() {
                Ok(whole) if allowed == u32::MAX && index != next_replaced => whole,
                _ => {
                    let here = replaced.partition_point(|&(token, _)| token as usize / LANES == index);
                    edited = edit(chunk, &replaced[..here], allowed);
                    replaced = &replaced[here..];
                    next_replaced = replaced.first().map_or(usize::MAX, |&(token, _)| token as usize / LANES);
                    &edited
                }
            };
            visit(index * LANES, values);
        }
    }

    /// Fills `best` with the `count` largest logits above `-inf`, largest first and the lower token
    /// first among equals. The same pass finds any NaN, because NaN is not below the bar either.
    pub fn top(self, count: usize, best: &mut Vec<Candidate>) -> Result<()> {
        let order = |a: &Candidate, b: &Candidate| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let count = count.clamp(1, self.logits.len());
        let (mut bar, mut broken) = (f32::NEG_INFINITY, false);
        best.clear();
        self.for_each_chunk(|first, values| {
            if values.iter().fold(true, |below, &value| below & (value <= bar)) {
                return;
            }
            for (token, &value) in (first as u32..).zip(values) {
                broken |= is_broken(value);
                if value > bar {
                    best.push((token, value));
                }
            }
            if best.len() >= 2 * count {
                bar = best.select_nth_unstable_by(count - 1, order).1.1;
                best.truncate(count);
            }
        });
        best.sort_unstable_by(order);
        best.truncate(count);
        if broken { Err(Error::NotANumber) } else { Ok(()) }
    }

    /// The sum of `exp((logit - peak) * scale)`, where `peak` is the largest logit.
    pub fn mass(self, peak: f32, scale: f32) -> f64 {
        let mut total = 0.0;
        self.for_each_chunk(|_, values| total += sum(weights(values, peak, scale)));
        total
    }

    /// The token at which the running sum of [`mass`](Self::mass) passes `target`.
    pub fn token_at_mass(self, peak: f32, scale: f32, mut target: f64) -> Option<u32> {
        let mut found = None;
        self.for_each_chunk(|first, values| {
            if found.is_none() {
                let weights = weights(values, peak, scale);
                if target < sum(weights) {
                    found = place_at_mass(weights, target).map(|lane| (first + lane) as u32);
                }
                target -= sum(weights);
            }
        });
        found
    }
}

/// The place at which the running sum of `weights` passes `target`.
pub fn place_at_mass(weights: impl IntoIterator<Item = f32>, mut target: f64) -> Option<usize> {
    weights.into_iter().position(|weight| {
        target -= f64::from(weight);
        target < 0.0
    })
}

pub fn is_broken(logit: f32) -> bool {
    logit.is_nan() | (logit == f32::INFINITY)
}

#[inline(never)]
fn edit(chunk: &[f32], replaced: &[Candidate], allowed: u32) -> Lanes {
    let mut values = [f32::NEG_INFINITY; LANES];
    values[..chunk.len()].copy_from_slice(chunk);
    for &(token, logit) in replaced {
        values[token as usize % LANES] = logit;
    }
    // Adding, unlike overwriting, keeps a NaN in sight.
    std::array::from_fn(|lane| {
        values[lane] + if allowed & (1 << lane) == 0 { f32::NEG_INFINITY } else { 0.0 }
    })
}

#[inline(always)]
fn weights(values: &Lanes, peak: f32, scale: f32) -> Lanes {
    let mut weights = *values;
    weights.iter_mut().for_each(|value| *value = exp((*value - peak) * scale));
    weights
}

#[inline(always)]
fn sum(values: Lanes) -> f64 {
    let column = |lane: usize| values[lane] + values[lane + 8] + values[lane + 16] + values[lane + 24];
    f64::from(std::array::from_fn::<_, 8, _>(column).iter().sum::<f32>())
}

/// `e^x` for `x <= 0`, to a few parts in a million, without the call that stops vectorisation.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const SMALLEST: f32 = -87.0;
    let rounded = x * std::f32::consts::LOG2_E + ROUND;
    let rest = x - (rounded - ROUND) * std::f32::consts::LN_2;
    let series = [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let fraction = series.iter().fold(1.0 / 720.0, |sum, term| sum * rest + term);
    let power_of_two = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x > SMALLEST { fraction * power_of_two } else { 0.0 }
}
