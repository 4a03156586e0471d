//! Batch-size buckets: the sizes that a device builds plans for, and that a session warms up.

/// The least of 0, 1, 2, 4, 8 and then half-octave steps (12, 16, 24, 32 and so on) that holds `count`.
pub fn capacity(count: usize) -> usize {
    let octave = count.next_power_of_two();
    match count {
        0 => 0,
        9.. if count <= octave / 4 * 3 => octave / 4 * 3,
        _ => octave,
    }
}

/// Every capacity from 1 on that is below `max`, and then `max`.
pub fn capacities(max: usize) -> impl Iterator<Item = usize> {
    let all = std::iter::successors(Some(1), |last| Some(capacity(last + 1)));
    all.take_while(move |&count| count < max).chain([max])
}

#[cfg(test)]
mod tests {
    #[test]
    fn capacities_rise_in_half_octaves() {
        let counts = [0, 1, 2, 3, 5, 8, 9, 12, 13, 17, 25, 513, 769, 2048];
        assert_eq!(counts.map(super::capacity), [0, 1, 2, 4, 8, 8, 12, 12, 16, 24, 32, 768, 1024, 2048]);
        assert_eq!(Vec::from_iter(super::capacities(40)), [1, 2, 4, 8, 12, 16, 24, 32, 40]);
    }
}
