//! Sets of numbers as regular expressions over their digits, so that no digit is lost to rounding.
//!
//! A number that a keyword constrains is written without an exponent.

use std::fmt;

use llguidance::derivre::RegexAst;
use serde_json::Value;

use crate::grammar::regexes::{Regex, Regexes};

pub(crate) const NUMBER: &str = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?";
pub(crate) const INTEGER: &str = "-?(0|[1-9][0-9]*)";
pub(super) const NOT_INTEGER: &str = r"-?(0|[1-9][0-9]*)\.[0-9]*[1-9][0-9]*";
const UNSIGNED: &str = r"(0|[1-9][0-9]*)(\.[0-9]+)?";
/// Every number, with no sign on zero.
const PLAIN: &str = r"(0|-?[1-9][0-9]*)(\.[0-9]+)?|-0\.0*[1-9][0-9]*";
/// Beyond the range of a 64-bit float.
const MAX_DIGITS: usize = 400;
/// derivre computes remainders in 32 bits.
const MAX_DIVISOR_DIGITS: usize = 8;

pub(super) struct Decimal {
    negative: bool,
    /// Without leading zeros, or `0`.
    whole: String,
    /// Without trailing zeros.
    fraction: String,
}

impl Decimal {
    pub fn new(value: &Value) -> Option<Self> {
        let text = value.as_number()?.to_string();
        let unsigned = text.trim_start_matches('-');
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let exponent: isize = exponent.parse().ok()?;
        if mantissa.len().max(exponent.unsigned_abs()) > MAX_DIGITS {
            return None;
        }
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let zeros = "0".repeat(exponent.unsigned_abs());
        let digits = [&zeros, whole, fraction, &zeros].concat();
        let (whole, fraction) = digits.split_at((zeros.len() + whole.len()).checked_add_signed(exponent)?);
        let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        Some(Self {
            negative: text.starts_with('-') && whole.len() + fraction.len() > 0,
            whole: if whole.is_empty() { "0" } else { whole }.to_owned(),
            fraction: fraction.to_owned(),
        })
    }

    /// The numbers above this one, and with `inclusive` also itself.
    pub fn above(&self, inclusive: bool, regexes: &mut Regexes) -> Regex {
        let (plain, mut larger) = (regexes.fixed(PLAIN), self.larger_magnitudes(regexes));
        if inclusive != self.negative {
            let equal = self.equal_magnitudes(regexes);
            larger = regexes.or([larger, equal]);
        }
        if self.negative {
            let minus = regexes.literal("-");
            let below = regexes.concat([minus, larger]);
            regexes.without(plain, below)
        } else {
            let unsigned = regexes.fixed(UNSIGNED);
            regexes.and(unsigned, larger)
        }
    }

    pub fn below(&self, inclusive: bool, regexes: &mut Regexes) -> Regex {
        let above = self.above(!inclusive, regexes);
        all_but(above, regexes)
    }

    /// This number with any trailing zeros.
    pub fn spellings(&self, regexes: &mut Regexes) -> Regex {
        let parts = [regexes.literal(if self.negative { "-" } else { "" }), self.equal_magnitudes(regexes)];
        regexes.concat(parts)
    }

    /// None unless this number is positive and has few digits.
    pub fn multiples(&self, regexes: &mut Regexes) -> Option<Regex> {
        let (digits, scale) = ([&*self.whole, &self.fraction].concat(), self.fraction.len());
        let divisor: u32 = digits.parse().ok().filter(|&divisor| divisor > 0 && !self.negative)?;
        let unsigned = match divisor {
            1 if scale == 0 => regexes.fixed("[0-9]+"),
            1 => regexes.fixed(&format!(r"[0-9]+(\.[0-9]{{1,{scale}}})?")),
            _ if scale.max(divisor.to_string().len()) > MAX_DIVISOR_DIGITS => return None,
            _ => regexes.build(RegexAst::MultipleOf(divisor, scale as u32)),
        };
        let (plain, sign) = (regexes.fixed(PLAIN), regexes.fixed("-?"));
        let signed = regexes.concat([sign, unsigned]);
        Some(regexes.and(plain, signed))
    }

    fn equal_magnitudes(&self, regexes: &mut Regexes) -> Regex {
        let zeros = regexes.fixed(if self.fraction.is_empty() { r"(\.0+)?" } else { "0*" });
        let digits = regexes.literal(self.to_string().trim_start_matches('-'));
        regexes.concat([digits, zeros])
    }

    fn larger_magnitudes(&self, regexes: &mut Regexes) -> Regex {
        let (digit, any_digits) = (regexes.fixed("[0-9]"), regexes.fixed("[0-9]*"));
        let mut same_length = Regex::NO_MATCH;
        for (later, own) in (0..).zip(self.whole.bytes().rev()) {
            let rest = regexes.repeat(digit, later, Some(later));
            same_length = larger_from(own, rest, same_length, regexes);
        }
        let longer = regexes.repeat(digit, self.whole.len() as u32 + 1, None);
        let larger_whole = [regexes.or([longer, same_length]), regexes.fixed(r"(\.[0-9]+)?")];

        let mut fraction = regexes.fixed("0*[1-9][0-9]*");
        for own in self.fraction.bytes().rev() {
            fraction = larger_from(own, any_digits, fraction, regexes);
        }
        let larger_fraction = [regexes.literal(&format!("{}.", self.whole)), fraction];
        let larger = [regexes.concat(larger_whole), regexes.concat(larger_fraction)];
        regexes.or(larger)
    }
}

/// A higher digit than `own` and then `any_rest`, or `own` and then `larger_rest`.
fn larger_from(own: u8, any_rest: Regex, larger_rest: Regex, regexes: &mut Regexes) -> Regex {
    let higher =
        if own == b'9' { Regex::NO_MATCH } else { regexes.fixed(&format!("[{}-9]", (own + 1) as char)) };
    let same = regexes.build(RegexAst::Byte(own));
    let branches = [regexes.concat([higher, any_rest]), regexes.concat([same, larger_rest])];
    regexes.or(branches)
}

/// `excluded` must hold every spelling without an exponent of its numbers.
pub(super) fn all_but(excluded: Regex, regexes: &mut Regexes) -> Regex {
    let plain = regexes.fixed(PLAIN);
    regexes.without(plain, excluded)
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sign, point) =
            (if self.negative { "-" } else { "" }, if self.fraction.is_empty() { "" } else { "." });
        write!(f, "{sign}{}{point}{}", self.whole, self.fraction)
    }
}
