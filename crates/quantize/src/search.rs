//! Finds the scales and levels of a block that leave the least weighted squared error.
//!
//! Each group's scale and offset (a [`Line`]) are fitted by least squares, from several starting points. In a K-quant's
//! super-block they are then rounded to the best nearby integers, and the super-block's own scales are fitted to those.

use std::ops::RangeInclusive;

use dacapo_gguf::{BlockType, MAX_GROUPS, Scheme, UnpackedBlock};
use half::f16;

const LANES: usize = 4;

/// Encodes one row. `importance` says for each column how much an error there costs.
pub fn encode(block_type: BlockType, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
    let Some(scheme) = block_type.scheme() else { return block_type.encode(values, out) };
    let (len, mut weights) = (block_type.block_len(), [0.0; 256]);
    let spread = values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32;
    for (index, (values, block)) in
        values.chunks(len).zip(out.chunks_mut(block_type.block_bytes())).enumerate()
    {
        // Large weights count for more: their errors cost a model more than their size alone explains.
        for (weight, value) in weights.iter_mut().zip(values) {
            *weight = (1.0 + value * value / spread.max(f32::MIN_POSITIVE)).sqrt();
        }
        if let Some(importance) = importance {
            weights
                .iter_mut()
                .zip(&importance[index * len..][..len])
                .for_each(|(weight, importance)| *weight *= importance);
        }
        let parts = match scheme.group {
            16 => search::<16>(&scheme, values, &weights),
            _ => search::<32>(&scheme, values, &weights),
        };
        block_type.pack(&parts, block);
    }
}

/// A weight is `scale * level - offset`.
#[derive(Clone, Copy, Default)]
struct Line {
    scale: f32,
    offset: f32,
}

/// Weighted sums over a group, of its values `x` and levels `l`.
#[derive(Clone, Copy, Default)]
struct Sums {
    one: f32,
    x: f32,
    l: f32,
    ll: f32,
    lx: f32,
}

impl Sums {
    /// The weighted squared error, without the term in `x * x`, which is the same for every line.
    fn error(&self, Line { scale, offset }: Line) -> f32 {
        scale * (scale * self.ll - 2.0 * (self.lx + offset * self.l))
            + offset * (offset * self.one + 2.0 * self.x)
    }

    /// The line of least error that has this offset.
    fn line_at(&self, offset: f32) -> Line {
        Line { scale: ratio(self.lx + offset * self.l, self.ll), offset }
    }

    /// The line of least error.
    fn line(&self) -> Line {
        let spread = self.one * self.ll - self.l * self.l;
        // If all levels are equal, this would divide one rounding error by another.
        let scale = if spread > 1e-5 * self.one * self.ll {
            (self.one * self.lx - self.l * self.x) / spread
        } else {
            0.0
        };
        Line { scale, offset: ratio(scale * self.l - self.x, self.one) }
    }
}

struct Group<'a, const N: usize> {
    values: &'a [f32; N],
    weights: &'a [f32; N],
    levels: (f32, f32),
    /// The sums that do not depend on the levels.
    fixed: Sums,
}

impl<'a, const N: usize> Group<'a, N> {
    fn new(scheme: &Scheme, values: &'a [f32; N], weights: &'a [f32; N]) -> Self {
        let x = values.iter().zip(weights).map(|(value, weight)| value * weight).sum();
        let levels = ends(&scheme.levels);
        Self { values, weights, levels, fixed: Sums { one: weights.iter().sum(), x, ..Sums::default() } }
    }

    fn sums(&self, line: Line) -> Sums {
        let lanes = lane_sums(self.values, self.weights, line.offset, ratio(1.0, line.scale), self.levels);
        let [l, ll, lx] = lanes.map(|[a, b, c, d]| (a + c) + (b + d));
        Sums { l, ll, lx, ..self.fixed }
    }

    fn range(&self) -> (f32, f32) {
        let widen = |(low, high): (f32, f32), &x: &f32| {
            (if x < low { x } else { low }, if x > high { x } else { high })
        };
        self.values.iter().fold((f32::MAX, f32::MIN), widen)
    }

    /// Without an offset: tries scales that map the largest magnitude to about the lowest or the highest level.
    fn best_through_zero(&self) -> Line {
        let ((low, high), (bottom, top)) = (self.range(), self.levels);
        let extreme = if -low > high { low } else { high };
        let step = 0.15 - bottom / 160.0;
        let places =
            (-7..=7).map(|i| bottom + step * i as f32).chain((-3..=4).map(|i| top + step * i as f32));
        self.best(places.map(|end| Line { scale: extreme / end, offset: 0.0 }), |sums| sums.line_at(0.0))
    }

    /// Tries lines that map the least and the greatest value to about the lowest and the highest level.
    fn best_with_offset(&self, may_be_negative: bool) -> Line {
        let (low, high) = self.range();
        let low = if may_be_negative { low } else { low.min(0.0) };
        let past = [-0.45, -0.15, 0.15, 0.45, 0.8];
        let starts =
            past.into_iter().flat_map(|below| past.map(|above| (below, above))).map(|(below, above)| {
                let scale = (high - low) / (self.levels.1 + below + above);
                Line { scale, offset: -low - below * scale }
            });
        self.best(starts, |sums| {
            Some(sums.line())
                .filter(|line| may_be_negative || line.offset >= 0.0)
                .unwrap_or_else(|| sums.line_at(0.0))
        })
    }

    /// Quantizes with each starting line, refits the line to the resulting levels, and keeps the best.
    fn best(&self, starts: impl Iterator<Item = Line>, fit: impl Fn(&Sums) -> Line) -> Line {
        let refine = |start| {
            let sums = self.sums(start);
            let line = fit(&sums);
            (sums.error(line), line)
        };
        refine(least(starts.map(refine)).1).1
    }
}

fn search<const N: usize>(scheme: &Scheme, values: &[f32], weights: &[f32]) -> UnpackedBlock {
    let (values, weights) = (values.as_chunks::<N>().0, weights.as_chunks::<N>().0);
    let group = |index: usize| Group::new(scheme, &values[index], &weights[index]);
    let best = |group: &Group<N>| match scheme.has_offsets {
        true => group.best_with_offset(values.len() == 1),
        false => group.best_through_zero(),
    };
    let mut parts = if values.len() == 1 {
        let Line { scale, offset } = best(&group(0));
        UnpackedBlock { unit: stored(scale), offset_unit: stored(offset), ..UnpackedBlock::default() }
    } else {
        let groups: Vec<_> = (0..values.len()).map(group).collect();
        share_units(scheme, &groups, &groups.iter().map(best).collect::<Vec<_>>())
    };
    for (index, values) in values.iter().enumerate() {
        let (scale, offset) = parts.of_group(index);
        let (inverse, range) = (ratio(1.0, scale), ends(&scheme.levels));
        for (level, value) in parts.levels[index * N..].iter_mut().zip(values) {
            *level = nearest((value + offset) * inverse, range) as i8;
        }
    }
    parts
}

/// Quantizes the groups' scales and offsets to integer multiples of the super-block's `d` and `dmin`.
fn share_units<const N: usize>(scheme: &Scheme, groups: &[Group<N>], lines: &[Line]) -> UnpackedBlock {
    let range = ends(&scheme.scales);
    let unit_of = |part: fn(&Line) -> f32| {
        let extreme = lines
            .iter()
            .map(part)
            .fold(0.0, |best: f32, value| if value.abs() > best.abs() { value } else { best });
        stored(extreme / if scheme.has_offsets { range.1 } else { range.0 })
    };
    let mut parts = UnpackedBlock {
        unit: unit_of(|line| line.scale),
        offset_unit: unit_of(|line| line.offset),
        ..UnpackedBlock::default()
    };
    let around =
        |wanted: f32, unit: f32| [0.0, -1.0, 1.0].map(|step| nearest(ratio(wanted, unit) + step, range));

    let mut sums = [Sums::default(); MAX_GROUPS];
    for (index, (group, line)) in groups.iter().zip(lines).enumerate() {
        let offsets = &around(line.offset, parts.offset_unit)[..if scheme.has_offsets { 3 } else { 1 }];
        let pairs = around(line.scale, parts.unit)
            .into_iter()
            .flat_map(|scale| offsets.iter().map(move |&offset| (scale, offset)));
        let tried = pairs.map(|(scale, offset)| {
            let line = Line { scale: parts.unit * scale, offset: parts.offset_unit * offset };
            let sums = group.sums(line);
            (sums.error(line), (scale as i8, offset as i8, sums))
        });
        (parts.scales[index], parts.offsets[index], sums[index]) = least(tried).1;
    }

    // With the groups' integers fixed, `d` and `dmin` are one more least-squares fit.
    let mut whole = Sums::default();
    for (index, sums) in sums[..groups.len()].iter().enumerate() {
        let (scale, offset) = (f32::from(parts.scales[index]), f32::from(parts.offsets[index]));
        whole.one += offset * offset * sums.one;
        whole.x += offset * sums.x;
        whole.l += scale * offset * sums.l;
        whole.ll += scale * scale * sums.ll;
        whole.lx += scale * sums.lx;
    }
    let units = [
        Line { scale: parts.unit, offset: parts.offset_unit },
        whole.line(),
        whole.line_at(parts.offset_unit),
    ];
    let units = units.map(|line| Line { scale: stored(line.scale), offset: stored(line.offset) });
    let Line { scale, offset } = least(units.into_iter().map(|line| (whole.error(line), line))).1;
    UnpackedBlock { unit: scale, offset_unit: offset, ..parts }
}

/// The candidate with the least error; the first one, if there is a tie.
fn least<T>(tried: impl Iterator<Item = (f32, T)>) -> (f32, T) {
    tried.reduce(|best, next| if next.0 < best.0 { next } else { best }).expect("something was tried")
}

/// The sums of `l`, `ll` and `lx`, lane by lane. If it is inlined and unrolled, the loop is not vectorized.
#[inline(never)]
fn lane_sums(
    values: &[f32],
    weights: &[f32],
    offset: f32,
    inverse: f32,
    levels: (f32, f32),
) -> [[f32; LANES]; 3] {
    let [mut l, mut ll, mut lx] = [[0.0; LANES]; 3];
    for (x, weights) in values.as_chunks::<LANES>().0.iter().zip(weights.as_chunks::<LANES>().0) {
        for i in 0..LANES {
            let level = nearest((x[i] + offset) * inverse, levels);
            let weighted = weights[i] * level;
            l[i] += weighted;
            ll[i] += weighted * level;
            lx[i] += weighted * x[i];
        }
    }
    [l, ll, lx]
}

/// Rounds without the instruction for it, which not every processor has.
fn nearest(value: f32, (low, high): (f32, f32)) -> f32 {
    const NO_FRACTION: f32 = 12_582_912.0;
    let above = if value > low { value } else { low };
    (if above < high { above } else { high }) + NO_FRACTION - NO_FRACTION
}

fn ends(range: &RangeInclusive<i8>) -> (f32, f32) {
    (f32::from(*range.start()), f32::from(*range.end()))
}

/// Gives zero if the divisor is nearly zero.
fn ratio(dividend: f32, divisor: f32) -> f32 {
    if divisor.abs() > 1e-30 { dividend / divisor } else { 0.0 }
}

fn stored(unit: f32) -> f32 {
    f16::from_f32(unit).clamp(f16::MIN, f16::MAX).to_f32()
}
