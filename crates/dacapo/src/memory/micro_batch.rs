//! The rule that picks the number of tokens in a step.

/// What is used if no device has a preference, and the least that a CPU asks for.
pub const DEFAULT: usize = 512;
/// Every long step streams all of the CPU's weights, so it should be long. The first is what a split
/// model starts from, and it gives up cache before it goes below the second.
pub const STREAMED_MICRO_BATCHES: [usize; 2] = [4096, 2048];

/// What one device in use would like.
#[derive(Clone, Copy, Debug)]
pub struct Preference {
    pub is_gpu: bool,
    pub tokens: Option<usize>,
}

/// `explicit`, or else the smallest preference; either way at most `context` and `batch`.
pub fn resolve(
    explicit: Option<usize>,
    batch: Option<usize>,
    context: usize,
    devices: &[Preference],
) -> usize {
    let gpu_in_use = devices.iter().any(|device| device.is_gpu);
    let stated = devices.iter().filter_map(|device| match (device.is_gpu, gpu_in_use) {
        (true, _) => device.tokens,
        (false, true) => None,
        (false, false) => device.tokens.map(|tokens| tokens.max(DEFAULT)),
    });
    explicit.or(stated.min()).unwrap_or(DEFAULT).min(context).min(batch.unwrap_or(usize::MAX))
}

#[cfg(test)]
mod tests {
    use dacapo_gpu::Target;
    use dacapo_graph::Profile;

    use super::*;

    const fn gpu(tokens: Option<usize>) -> Preference {
        Preference { is_gpu: true, tokens }
    }

    const fn cpu(tokens: Option<usize>) -> Preference {
        Preference { is_gpu: false, tokens }
    }

    fn automatic(devices: &[Preference]) -> usize {
        resolve(None, None, 1 << 20, devices)
    }

    #[test]
    fn the_smallest_preference_wins_and_devices_without_one_are_ignored() {
        assert_eq!(automatic(&[gpu(Some(4096)), gpu(None), gpu(Some(2048)), gpu(Some(8192))]), 2048);
        assert_eq!(automatic(&[gpu(Some(4096)), gpu(Some(256))]), 256);
        assert_eq!(automatic(&[gpu(None), gpu(None)]), 512);
        assert_eq!(automatic(&[]), 512);
    }

    #[test]
    fn the_cpu_is_silent_beside_a_gpu_and_never_asks_for_less_than_512() {
        assert_eq!(automatic(&[cpu(Some(1024)), gpu(Some(4096))]), 4096);
        assert_eq!(automatic(&[cpu(Some(1024)), gpu(None)]), 512);
        assert_eq!(automatic(&[cpu(Some(1024))]), 1024);
        assert_eq!(automatic(&[cpu(Some(64))]), 512);
    }

    #[test]
    fn the_order_of_devices_that_disagree_does_not_matter() {
        let mut devices = [cpu(Some(512)), gpu(Some(8192)), gpu(None), cpu(None), gpu(Some(1024))];
        for _ in 0..devices.len() {
            devices.rotate_left(1);
            assert_eq!(automatic(&devices), 1024);
            assert_eq!(resolve(Some(4096), None, 1 << 20, &devices), 4096);
            assert_eq!(resolve(None, Some(2048), 1 << 20, &devices), 1024);
            assert_eq!(resolve(None, Some(768), 600, &devices), 600);
        }
    }

    #[test]
    fn rdna_3_5_gets_2048_unless_told_otherwise_and_other_amd_chips_512() {
        for (experts, recurrent) in [(false, false), (true, false), (false, true), (true, true)] {
            let profile = Profile { experts, recurrent, width: 4096 };
            let amd = |name| [gpu(Target::named(name).unwrap().preferred_micro_batch(profile))];
            let sizes = ["gfx1100", "gfx1150", "gfx1151", "gfx1201"].map(|name| automatic(&amd(name)));
            assert_eq!(sizes, [512, 2048, 2048, 512]);
            for explicit in [256, 512, 1024] {
                assert_eq!(resolve(Some(explicit), None, 4096, &amd("gfx1151")), explicit);
            }
            assert_eq!(resolve(None, None, 512, &amd("gfx1151")), 512);
        }
    }

    #[test]
    fn only_the_context_and_an_explicit_batch_clamp() {
        let devices = [gpu(Some(8192)), cpu(Some(512))];
        assert_eq!(resolve(Some(7), None, 4096, &devices), 7);
        assert_eq!(resolve(Some(10_000), None, 16_384, &devices), 10_000);
        assert_eq!(resolve(Some(10_000), None, 4096, &devices), 4096);
        assert_eq!(resolve(Some(1024), Some(100), 4096, &devices), 100);
        assert_eq!(resolve(None, None, 16_384, &devices), 8192);
        assert_eq!(resolve(None, None, 512, &devices), 512);
        assert_eq!(resolve(None, Some(2), 512, &devices), 2);
    }
}
