//! Lets values whose lifetimes do not overlap share memory.

use std::ops::Range;

use crate::sys::region::CACHE_LINE;

pub struct Lifetime {
    pub first: usize,
    /// Inclusive.
    pub last: usize,
    pub words: usize,
}

/// Puts each value, given in order of birth, in the first gap that fits it. Returns where each
/// starts, and the words that all need.
pub fn place(values: impl Iterator<Item = Lifetime>) -> (Vec<usize>, usize) {
    // Sorted by address, each with its last moment.
    let mut live: Vec<(Range<usize>, usize)> = Vec::new();
    let (mut starts, mut total) = (Vec::new(), 0);
    for Lifetime { first, last, words } in values {
        let words = words.checked_next_multiple_of(CACHE_LINE / size_of::<f32>()).unwrap_or(usize::MAX);
        live.retain(|&(_, last)| last >= first);
        let (mut start, mut index) = (0, 0);
        while let Some((next, _)) = live.get(index).filter(|(next, _)| next.start - start < words) {
            (start, index) = (next.end, index + 1);
        }
        let end = start.saturating_add(words);
        live.insert(index, (start..end, last));
        starts.push(start);
        total = total.max(end);
    }
    (starts, total)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_reused_only_after_the_last_read() {
        let values = [(0, 1, 32), (0, 3, 10), (1, 2, 16), (2, 3, 16), (2, 3, 32), (4, 4, 80)];
        let placed = place(values.into_iter().map(|(first, last, words)| Lifetime { first, last, words }));
        assert_eq!(placed, (vec![0, 32, 48, 0, 64, 0], 96));
    }
}
