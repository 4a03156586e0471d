//! A file for each generation of GPUs, which says what it can do and how it is tuned.

mod ampere;
mod blackwell;
mod cards;
mod hopper;
mod rdna;
mod vulkan;

use dacapo_graph::{Error, Result};

use super::target::{Capabilities, Hardware, MatrixUnit, Size, Target, Tuning};

/// The first that recognises a device builds its target.
const GENERATIONS: &[fn(Hardware<'_>) -> Option<Target>] =
    &[hopper::target, blackwell::target, ampere::target, rdna::target];

impl Target {
    /// `None` if the device is of no supported generation.
    pub(crate) fn detect(hardware: Hardware<'_>) -> Option<Self> {
        GENERATIONS.iter().find_map(|target| target(hardware))
    }

    /// This NVIDIA card with the instructions and shared memory of another architecture, as far as it has them.
    pub(crate) fn running_as(self, architecture: &str) -> Result<Self> {
        let unit = self.capabilities.matrix_unit;
        let mut choices: Vec<_> =
            Self::architectures().into_iter().map(Self::named).collect::<Result<_>>()?;
        choices.retain(|other| {
            other.isa == self.isa && [MatrixUnit::Mma, unit].contains(&other.capabilities.matrix_unit)
        });
        let Some(other) = choices.iter().find(|other| other.architecture == architecture) else {
            let names: Vec<_> = choices.iter().map(|other| &*other.architecture).collect();
            return Err(Error::Unsupported(format!(
                "an {} card cannot run the kernels of `{architecture}`; use one of {}",
                self.architecture,
                names.join(", ")
            )));
        };
        let size = Size { shared_bytes: self.size.shared_bytes.min(other.size.shared_bytes), ..self.size };
        let other = Self::detect(Hardware { architecture, size }).expect("the architecture is in the list");
        let gemm_costs = match other.capabilities.matrix_unit {
            MatrixUnit::Mma => ampere::gemm_costs(Hardware { architecture: &self.architecture, size }),
            _ => other.tuning.gemm_costs,
        };
        let capabilities = Capabilities {
            tma: other.capabilities.tma && self.capabilities.tma,
            pdl: other.capabilities.pdl && self.capabilities.pdl,
            cooperative_launch: self.capabilities.cooperative_launch,
            ..other.capabilities
        };
        Ok(Self { size, capabilities, tuning: Tuning { gemm_costs, ..other.tuning }, ..self })
    }
}

#[cfg(test)]
mod tests {
    use dacapo_graph::Profile;

    use super::*;
    use crate::select::target::MatrixUnit::{Mma, Wgmma, Wmma};

    fn named(name: &str) -> Target {
        Target::named(name).unwrap()
    }

    #[test]
    fn each_architecture_finds_its_generation() {
        let detect = |architecture| {
            let target = Target::detect(Hardware { architecture, size: named("sm_89").size })?;
            Some((target.architecture, target.capabilities.matrix_unit))
        };
        assert_eq!(detect("sm_90"), Some(("sm_90a".into(), Wgmma)));
        for (name, unit) in [("sm_87", Mma), ("sm_103", Mma), ("gfx1103", Wmma), ("gfx1200", Wmma)] {
            assert_eq!(detect(name), Some((name.into(), unit)));
        }
        for name in ["sm_75", "gfx1030", "gfx90a", "gfx1250", ""] {
            assert_eq!(detect(name), None, "{name}");
        }
    }

    #[test]
    fn geforce_sums_in_f16_and_blackwell_has_tma_and_pdl() {
        for (name, f16_sums, overlaps) in [
            ("sm_80", false, false),
            ("sm_86", true, false),
            ("sm_89", true, false),
            ("sm_100", false, true),
            ("sm_120", true, true),
            ("sm_121", true, true),
        ] {
            let Capabilities { fast_f16_sums, tma, pdl, .. } = named(name).capabilities;
            assert_eq!((fast_f16_sums, tma, pdl), (f16_sums, overlaps, overlaps), "{name}");
        }
    }

    #[test]
    fn a_card_runs_another_generation_as_far_as_it_can() {
        for name in ["sm_80", "sm_89", "sm_100", "sm_120", "sm_90a"] {
            let (hopper, other) = (named("h100").running_as(name).unwrap(), named(name));
            assert_eq!((&*hopper.architecture, hopper.size.multiprocessors), ("sm_90a", 132));
            assert_eq!(
                (hopper.capabilities, hopper.size.shared_bytes),
                (other.capabilities, other.size.shared_bytes)
            );
        }
        let ampere = named("rtx3060").running_as("sm_100").unwrap();
        assert_eq!((ampere.capabilities, ampere.size), (named("sm_80").capabilities, named("rtx3060").size));
        for name in ["sm_90a", "gfx1151", "ada"] {
            let error = named("rtx3060").running_as(name).unwrap_err().to_string();
            assert!(error.contains("use one of sm_80, sm_86, sm_89, sm_100,"), "{error}");
        }
    }

    #[test]
    fn the_tuning_follows_the_card() {
        let cards = ["rtx3060", "rtx4090"].map(named);
        let micro_batches = |experts| {
            let profile = Profile { experts, recurrent: false, width: 4096 };
            cards.each_ref().map(|card| card.preferred_micro_batch(profile).unwrap())
        };
        assert_eq!([micro_batches(false), micro_batches(true)], [[512, 2048], [4096, 8192]]);
        assert_eq!(cards.each_ref().map(|card| card.tuning.gemv_bytes_in_flight >> 10), [81, 49]);
    }

    #[test]
    fn a_driver_that_reports_no_rates_still_gives_a_target() {
        let size = Size { gigabytes_per_second: 0, megahertz: 0, ..named("gb10").size };
        let target = Target::detect(Hardware { architecture: "sm_121", size }).unwrap();
        assert!(target.tuning.gemv_bytes_in_flight > 0 && target.tuning.gemm_costs.bytes_per_cycle > 0);
    }
}
