//! A file for each generation of GPUs, which says what it can do and how it is tuned.

mod ampere;
mod hopper;
mod rdna;

use dacapo_graph::{Error, Result};

use super::target::{Hardware, Target};

/// The first that recognises a device builds its target.
const GENERATIONS: &[fn(Hardware<'_>) -> Option<Target>] = &[hopper::target, ampere::target, rdna::target];

/// A typical card of each architecture, for compiling without one: name, SMs and KiB of shared memory.
const CARDS: [(&str, usize, usize); 8] = [
    ("sm_80", 108, 163),  // A100
    ("sm_89", 128, 99),   // RTX 4090
    ("sm_90a", 132, 227), // H100
    ("sm_120", 170, 99),  // RTX 5090
    ("gfx1100", 96, 64),  // RX 7900 XTX
    ("gfx1150", 16, 64),  // Radeon 890M
    ("gfx1151", 40, 64),  // Radeon 8060S
    ("gfx1201", 64, 64),  // RX 9070 XT
];

impl Target {
    /// What [`named`](Self::named) takes.
    pub const NAMES: [&str; CARDS.len()] = {
        let (mut names, mut index) = ([""; CARDS.len()], 0);
        while index < CARDS.len() {
            names[index] = CARDS[index].0;
            index += 1;
        }
        names
    };

    pub fn named(name: &str) -> Result<Self> {
        let card = CARDS.into_iter().find(|card| card.0 == name);
        let target = card.and_then(|(architecture, multiprocessors, shared_kib)| {
            Self::detect(Hardware { architecture, multiprocessors, shared_bytes: shared_kib << 10 })
        });
        target.ok_or_else(|| {
            Error::Unsupported(format!("unknown target {name}; use one of {}", Self::NAMES.join(", ")))
        })
    }

    /// `None` if the device is of no supported generation.
    pub(crate) fn detect(hardware: Hardware<'_>) -> Option<Self> {
        GENERATIONS.iter().find_map(|target| target(hardware))
    }

    /// The same NVIDIA card, held to the instructions and shared memory that every supported one has.
    pub(crate) fn portable(self) -> Self {
        let shared_bytes = self.shared_bytes.min(ampere::MIN_SHARED_BYTES);
        Self { shared_bytes, capabilities: ampere::CAPABILITIES, tuning: ampere::TUNING, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::select::target::MatrixUnit::{Mma, Wgmma, Wmma};

    #[test]
    fn each_architecture_finds_its_generation() {
        let detect = |architecture| {
            let target =
                Target::detect(Hardware { architecture, multiprocessors: 1, shared_bytes: 64 << 10 })?;
            Some((target.architecture, target.capabilities.matrix_unit))
        };
        assert_eq!(detect("sm_90"), Some(("sm_90a".into(), Wgmma)));
        for (name, unit) in [("sm_86", Mma), ("sm_100", Mma), ("gfx1103", Wmma), ("gfx1200", Wmma)] {
            assert_eq!(detect(name), Some((name.into(), unit)));
        }
        for name in ["sm_75", "gfx1030", "gfx90a", "gfx1250", ""] {
            assert_eq!(detect(name), None, "{name}");
        }
    }
}
