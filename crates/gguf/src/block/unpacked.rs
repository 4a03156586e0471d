//! The fields that all types with evenly spaced levels have, apart from how their bits are packed.

use std::ops::RangeInclusive;

use super::{extreme, inverse, range, rounded_to_f16};

pub const MAX_GROUPS: usize = 16;

/// The integers that a type's [`UnpackedBlock`] may hold.
#[derive(Clone, Debug)]
pub struct Scheme {
    /// The weights that share a scale and an offset.
    pub group: usize,
    pub levels: RangeInclusive<i8>,
    /// The range of the scales, and of the offsets. It holds only 1 if a block is one group.
    pub scales: RangeInclusive<i8>,
    pub has_offsets: bool,
}

/// A block's fields. A weight is `unit * scale * level - offset_unit * offset`. In ggml's terms the units are `d`
/// and `dmin`, a level is a quant, and an offset is a min.
#[derive(Clone, Debug)]
pub struct UnpackedBlock {
    /// Both units are stored as f16.
    pub unit: f32,
    pub offset_unit: f32,
    pub scales: [i8; MAX_GROUPS],
    pub offsets: [i8; MAX_GROUPS],
    pub levels: [i8; 256],
}

impl Default for UnpackedBlock {
    fn default() -> Self {
        let ones = [1; MAX_GROUPS];
        Self { unit: 0.0, offset_unit: 0.0, scales: ones, offsets: ones, levels: [0; 256] }
    }
}

impl Scheme {
    /// Spreads the levels of a block of several groups over each group's whole range.
    pub(super) fn round(&self, values: &[f32]) -> UnpackedBlock {
        let (mut scales, mut offsets) = ([0.0; MAX_GROUPS], [0.0; MAX_GROUPS]);
        for (group, values) in values.chunks_exact(self.group).enumerate() {
            let (minimum, maximum) = range(values);
            offsets[group] = if self.has_offsets { (-minimum).max(0.0) } else { 0.0 };
            let reach = if self.has_offsets { maximum + offsets[group] } else { extreme(values) };
            scales[group] = reach / farthest(&self.levels);
        }
        let unit_of = |wanted: &[f32]| rounded_to_f16(extreme(wanted) / farthest(&self.scales));
        let mut parts = UnpackedBlock {
            unit: unit_of(&scales),
            offset_unit: unit_of(&offsets),
            ..UnpackedBlock::default()
        };
        parts.scales = scales.map(|scale| steps(scale, parts.unit, &self.scales));
        parts.offsets = offsets.map(|offset| steps(offset, parts.offset_unit, &self.scales));
        for (i, value) in values.iter().enumerate() {
            let (scale, offset) = parts.of_group(i / self.group);
            parts.levels[i] = steps(value + offset, scale, &self.levels);
        }
        parts
    }
}

impl UnpackedBlock {
    /// The step between a group's levels, and the offset that is subtracted from them.
    pub fn of_group(&self, group: usize) -> (f32, f32) {
        (self.unit * f32::from(self.scales[group]), self.offset_unit * f32::from(self.offsets[group]))
    }
}

fn farthest(range: &RangeInclusive<i8>) -> f32 {
    extreme(&[f32::from(*range.start()), f32::from(*range.end())])
}

/// The multiple of `unit` that is nearest to `value`.
pub(super) fn steps(value: f32, unit: f32, range: &RangeInclusive<i8>) -> i8 {
    ((value * inverse(unit)).round() as i8).clamp(*range.start(), *range.end())
}
