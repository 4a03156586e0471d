//! The normalized mean squared error, by which all results are judged.

/// `sum((got - want)^2) / sum(want^2)`.
///
/// It is infinite, and so above every limit, if anything is not finite, the lengths differ or there
/// is nothing to compare.
pub fn nmse(got: &[f32], want: &[f32]) -> f64 {
    let error: f64 =
        got.iter().zip(want).map(|(&got, &want)| (f64::from(got) - f64::from(want)).powi(2)).sum();
    let ratio = error / want.iter().map(|&want| f64::from(want).powi(2)).sum::<f64>();
    if got.len() == want.len() && ratio.is_finite() { ratio } else { f64::INFINITY }
}

#[cfg(test)]
mod tests {
    use super::nmse;

    #[test]
    fn nmse_is_relative_to_what_is_wanted() {
        assert_eq!(nmse(&[3.0, 5.0], &[3.0, 4.0]), 1.0 / 25.0);
    }

    #[test]
    fn what_cannot_be_compared_never_passes() {
        let pairs: [(&[f32], &[f32]); 5] = [
            (&[f32::NAN], &[1.0]),
            (&[f32::INFINITY], &[f32::INFINITY]),
            (&[1.0], &[1.0, 0.0]),
            (&[0.0], &[0.0]),
            (&[], &[]),
        ];
        for (got, want) in pairs {
            assert_eq!(nmse(got, want), f64::INFINITY, "{got:?} against {want:?}");
        }
    }
}
