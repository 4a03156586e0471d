//! Drafts from n-grams: text that has begun to repeat is likely to go on repeating.

/// Shorter matches are mostly chance, and longer ones say no more.
const SHORTEST: usize = 3;
const LONGEST: usize = 12;

/// What followed the longest earlier match of the last tokens, and the latest among equals.
pub fn draft(tokens: &[u32], count: usize) -> Vec<u32> {
    let Some((last, earlier)) = tokens.split_last() else { return Vec::new() };
    let mut best = (SHORTEST - 1, None);
    for (at, _) in earlier.iter().enumerate().rev().filter(|(_, token)| *token == last) {
        let pairs = tokens[..=at].iter().rev().zip(tokens.iter().rev()).take(LONGEST);
        let matched = pairs.take_while(|(a, b)| a == b).count();
        if matched > best.0 {
            best = (matched, Some(at + 1));
        }
        if matched == LONGEST {
            break;
        }
    }
    // A continuation that reaches the end has found a period.
    best.1.map_or_else(Vec::new, |start| tokens[start..].iter().copied().cycle().take(count).collect())
}

#[cfg(test)]
mod tests {
    use super::draft;

    #[test]
    fn the_longest_and_then_the_latest_match_is_continued() {
        assert_eq!(draft(&[0, 1, 2, 3, 4, 5, 9, 1, 2, 3, 6, 0, 1, 2, 3], 2), [4, 5]);
        assert_eq!(draft(&[1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3], 2), [5, 1]);
        assert_eq!(draft(&[7, 8, 7, 8, 7], 5), [8, 7, 8, 7, 8]);
    }

    #[test]
    fn a_short_match_gives_no_draft() {
        for tokens in [&[][..], &[1], &[1, 1, 1], &[1, 2, 3, 9, 2, 3]] {
            assert!(draft(tokens, 4).is_empty(), "{tokens:?}");
        }
    }
}
