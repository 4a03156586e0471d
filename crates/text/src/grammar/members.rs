//! Rules for members that may come in any order, such as the properties of an object.
//!
//! The state of a parametric rule has a bit for each member that was seen. Required members without a bit
//! keep their order among each other and share a counter, so none is missed. Optional ones without a bit can
//! repeat.

use llguidance::earley::{ParamCond, ParamExpr, ParamRef, ParamValue};

use super::json_schema::Count;
use super::rules::{Alternative, Rules, Symbol};
use crate::{Error, Result};

const STATE_BITS: usize = 64;
/// A higher `maxProperties` is lowered to this, so that the count leaves bits for the members.
const MAX_COUNTED: u64 = (1 << 16) - 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Presence {
    Required,
    Optional,
    /// It stands for many keys.
    Repeated,
}

pub(super) struct Member {
    pub key: Symbol,
    /// The value and the separator before the next member.
    pub before_more: Symbol,
    /// The value and what closes the whole.
    pub last: Symbol,
    pub presence: Presence,
}

#[derive(Clone, Copy)]
pub(super) struct Options {
    /// Required members keep their order among each other.
    pub keeps_order: bool,
    /// What cannot be enforced is ignored.
    pub lenient: bool,
}

/// A rule for the members and their close. `empty` is the close where there are none.
pub(super) fn members(
    rules: &mut Rules,
    mut members: Vec<Member>,
    count: Count,
    empty: Symbol,
    options: Options,
) -> Result<Symbol> {
    let required = members.iter().filter(|member| member.presence == Presence::Required).count();
    // From here on, the count is that of the other members.
    let min = count.min.saturating_sub(required as u64);
    let max = count.max.map(|max| (max - required as u64).min(MAX_COUNTED));
    members.retain(|member| member.presence == Presence::Required || max != Some(0));
    let empty = (required == 0 && min == 0).then(|| vec![empty]);
    if members.is_empty() {
        return Ok(rules.choice(empty));
    }
    if min <= 1 && max.is_none() && members.iter().all(|member| member.presence == Presence::Repeated) {
        let before_more = rules.choice(members.iter().map(|member| vec![member.key, member.before_more]));
        let last = rules.choice(members.iter().map(|member| vec![member.key, member.last]));
        let earlier = rules.repeat(before_more, 0, None);
        return Ok(rules.choice(empty.into_iter().chain([vec![earlier, last]])));
    }

    let optional = members.iter().filter(|member| member.presence == Presence::Optional).count();
    let layout =
        Layout::new(required, optional, min.max(max.unwrap_or(0)).min(MAX_COUNTED), options.keeps_order);
    let can_repeat = members.len() > required + layout.optional.len;
    if min > 1 && can_repeat && !options.lenient {
        return Err(Error::Grammar(format!(
            "\"minProperties\": {} cannot be enforced, because unlisted keys could repeat; change or remove it",
            count.min
        )));
    }
    let has_required = and(layout.required.is_full(), layout.ordered.is(layout.ordered_members as u64));
    let has_room = max.map_or(ParamCond::True, |max| not(layout.counter.is(max)));
    let has_optional_left = if can_repeat { ParamCond::True } else { not(layout.optional.is_full()) };
    let can_go_on = not(and(has_required.clone(), not(and(has_room.clone(), has_optional_left))));
    let can_end = and(has_required, layout.counter.is_at_least(min.min(MAX_COUNTED)));

    let next = rules.declare();
    let (mut alternatives, mut required_so_far, mut optional_so_far) = (Vec::new(), 0, 0);
    for Member { key, before_more, last, presence } in members {
        let go_on = vec![(before_more, ParamExpr::Null), (next, ParamExpr::SelfRef)];
        let value = vec![
            Alternative { condition: can_go_on.clone(), symbols: go_on },
            Alternative { condition: can_end.clone(), symbols: vec![(last, ParamExpr::Null)] },
        ];
        let mut value = rules.rule(true, value);
        let (condition, state) = match presence {
            Presence::Required => {
                required_so_far += 1;
                layout.required_member(required_so_far - 1)
            }
            _ => {
                if let Some(bits) = layout.counter.bits() {
                    let symbols = vec![(value, ParamExpr::Incr(bits))];
                    value = rules.rule(true, vec![Alternative { condition: ParamCond::True, symbols }]);
                }
                let bit = layout.optional.flag(optional_so_far).filter(|_| presence == Presence::Optional);
                optional_so_far += usize::from(bit.is_some());
                let (is_unseen, state) = bit.unwrap_or((ParamCond::True, ParamExpr::SelfRef));
                (and(is_unseen, has_room.clone()), state)
            }
        };
        alternatives.push(Alternative { condition, symbols: vec![(key, ParamExpr::Null), (value, state)] });
    }
    rules.define_parametric(next, alternatives);
    let symbols = vec![(next, ParamExpr::Const(ParamValue(0)))];
    let some = rules.rule(false, vec![Alternative { condition: ParamCond::True, symbols }]);
    Ok(rules.choice(empty.into_iter().chain([vec![some]])))
}

/// Where the state keeps what.
struct Layout {
    /// Counts the members that are not required.
    counter: Field,
    /// Counts the required members without a bit.
    ordered: Field,
    ordered_members: usize,
    required: Field,
    optional: Field,
}

impl Layout {
    fn new(required: usize, optional: usize, highest_count: u64, keeps_order: bool) -> Self {
        let width = |number: u64| (u64::BITS - number.leading_zeros()) as usize;
        let counter = Field { start: 0, len: width(highest_count) };
        let all_fit = !keeps_order && counter.len + required <= STATE_BITS;
        let ordered = counter.followed_by(if all_fit { 0 } else { width(required as u64) });
        let flagged = ordered.followed_by(if keeps_order { 0 } else { required });
        let (ordered_members, optional) = (required - flagged.len, flagged.followed_by(optional));
        Self { counter, ordered, ordered_members, required: flagged, optional }
    }

    /// When the member may come, and the state after it.
    fn required_member(&self, index: usize) -> (ParamCond, ParamExpr) {
        self.required.flag(index).unwrap_or_else(|| {
            let counted = self.ordered.bits().map_or(ParamExpr::SelfRef, ParamExpr::Incr);
            (self.ordered.is((index - self.required.len) as u64), counted)
        })
    }
}

/// A range of the state's bits, which may be empty.
#[derive(Clone, Copy)]
struct Field {
    start: usize,
    len: usize,
}

impl Field {
    /// With as many of `len` bits as are left.
    fn followed_by(self, len: usize) -> Self {
        let start = self.start + self.len;
        Self { start, len: len.min(STATE_BITS - start) }
    }

    fn bits(self) -> Option<ParamRef> {
        (self.len > 0).then(|| ParamRef::new(self.start as u8, (self.start + self.len) as u8))
    }

    fn is(self, value: u64) -> ParamCond {
        self.bits().map_or(ParamCond::True, |bits| ParamCond::EQ(bits, ParamValue(value)))
    }

    fn is_at_least(self, value: u64) -> ParamCond {
        self.bits().map_or(ParamCond::True, |bits| ParamCond::GE(bits, ParamValue(value)))
    }

    fn is_full(self) -> ParamCond {
        self.bits().map_or(ParamCond::True, |bits| ParamCond::BitCountEQ(bits, self.len as u8))
    }

    /// The condition that bit `index` is clear, and the state with it set.
    fn flag(self, index: usize) -> Option<(ParamCond, ParamExpr)> {
        let bit = Self { start: self.start + index, len: 1 };
        (index < self.len).then(|| (bit.is(0), ParamExpr::BitOr(ParamValue(1 << bit.start))))
    }
}

fn and(left: ParamCond, right: ParamCond) -> ParamCond {
    match (left, right) {
        (ParamCond::True, only) | (only, ParamCond::True) => only,
        (left, right) => ParamCond::And(Box::new(left), Box::new(right)),
    }
}

fn not(condition: ParamCond) -> ParamCond {
    ParamCond::Not(Box::new(condition))
}
