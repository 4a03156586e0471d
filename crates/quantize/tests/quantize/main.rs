mod imatrix;
mod mixes;
mod search;

/// Bell-shaped, with a deviation of 1.
fn random(seed: u64, count: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| (0..12).map(|_| rng.f32()).sum::<f32>() - 6.0).collect()
}
