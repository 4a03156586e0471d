//! Whether a release of NVRTC suits a driver and a GPU.

use std::fmt;

const OLDEST: (i32, i32) = (12, 4);

pub struct Release {
    pub major: i32,
    pub minor: i32,
    /// The compute capabilities that it compiles for, such as 89.
    pub capabilities: Vec<i32>,
}

impl Release {
    /// `driver` is the major CUDA version of the driver, if there is one. The error says what is wrong.
    pub fn check(&self, driver: Option<i32>, architecture: &str) -> Result<(), String> {
        let capability = architecture.trim_matches(|letter: char| !letter.is_ascii_digit()).parse();
        if (self.major, self.minor) < OLDEST {
            Err(format!("{self} is older than {}.{}", OLDEST.0, OLDEST.1))
        } else if driver.is_some_and(|driver| (OLDEST.0..self.major).contains(&driver)) {
            // A driver cannot load the code of a later major release.
            Err(format!("{self} is too new for the driver"))
        } else if !capability.is_ok_and(|capability| self.capabilities.contains(&capability)) {
            Err(format!("{self} cannot compile for {architecture}"))
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_must_suit_the_driver_and_know_the_gpu() {
        let check = |major, minor, driver, architecture| {
            Release { major, minor, capabilities: vec![80, 89, 90] }.check(driver, architecture)
        };
        assert_eq!(check(12, 4, Some(13), "sm_90a"), Ok(()));
        assert_eq!(check(13, 0, None, "sm_89"), Ok(()));
        assert_eq!(check(12, 4, Some(12), "sm_120").unwrap_err(), "NVRTC 12.4 cannot compile for sm_120");
        assert_eq!(check(12, 1, Some(12), "sm_89").unwrap_err(), "NVRTC 12.1 is older than 12.4");
        assert_eq!(check(13, 0, Some(12), "sm_89").unwrap_err(), "NVRTC 13.0 is too new for the driver");
    }
}
