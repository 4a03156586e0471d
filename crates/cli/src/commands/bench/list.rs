//! llama-bench's lists: `a,b`, and the ranges `a-b`, `a-b+step` and `a-b*factor`.

use std::str::FromStr;

use crate::options::Auto;

const MAX_VALUES: usize = 1024;

/// The values that one use of a flag stands for.
#[derive(Clone, Debug, PartialEq)]
pub struct List(Vec<Auto>);

impl FromStr for List {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut values = Vec::new();
        for item in text.split(',').map(str::trim) {
            match item.parse() {
                Ok(value) => values.push(value),
                Err(_) => values.extend(range(item).ok_or_else(|| {
                    format!("{item:?} is no count, and no rising range such as 1-8, 0-64+16 or 1-64*2")
                })?),
            }
            if values.len() > MAX_VALUES {
                return Err(format!("a list may have at most {MAX_VALUES} values"));
            }
        }
        Ok(Self(values))
    }
}

fn range(text: &str) -> Option<impl Iterator<Item = Auto>> {
    let (first, rest) = text.split_once('-')?;
    let (last, step) = rest.split_once(['+', '*']).unwrap_or((rest, "1"));
    let (first, last, step): (usize, usize, usize) =
        (first.parse().ok()?, last.parse().ok()?, step.parse().ok()?);
    let advance = if rest.contains('*') { usize::checked_mul } else { usize::checked_add };
    let values = std::iter::successors(Some(first), move |&value| advance(value, step));
    let values = values.take_while(move |&value| value <= last).take(MAX_VALUES + 1);
    (first <= last && advance(first, step)? > first).then_some(values.map(|value| Auto(Some(value))))
}

/// The values of all uses of a flag.
pub fn values(lists: &[List]) -> Vec<Auto> {
    lists.iter().flat_map(|list| &list.0).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_ranges_expand() {
        let list: List = "7,1-3,0-40+16,2-20*3,auto".parse().unwrap();
        let expected = [7, 1, 2, 3, 0, 16, 32, 2, 6, 18].map(Some).into_iter().chain([None]);
        assert_eq!(list.0, expected.map(Auto).collect::<Vec<_>>());
    }

    #[test]
    fn endless_and_falling_ranges_are_refused() {
        for text in ["0-8*2", "1-8*1", "1-8+0", "8-1", "1-999999999999", "", "1,,2", "x"] {
            assert!(text.parse::<List>().is_err(), "{text}");
        }
    }
}
