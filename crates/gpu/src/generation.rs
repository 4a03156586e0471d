//! The variables that make a card run another generation's kernels.

use dacapo_graph::{Error, Result};

use crate::select::{Arithmetic, Target};

/// What `DACAPO_PORTABLE=1` stands for: a GeForce RTX 30 or 40.
pub const PORTABLE: &str = "sm_89";

/// The architecture that they name, if any.
pub fn requested() -> Result<Option<String>> {
    let read = |name| std::env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    from_values(&read("DACAPO_GENERATION"), &read("DACAPO_PORTABLE"))
}

/// What they leave to a Vulkan device.
pub fn vulkan_arithmetic() -> Result<Arithmetic> {
    match requested()?.as_deref() {
        None => Ok(Arithmetic::Matrices),
        Some(PORTABLE) => Ok(Arithmetic::Packed),
        Some("f32") => Ok(Arithmetic::F32),
        Some(_) => Err(Error::Unsupported("for Vulkan, DACAPO_GENERATION can only be f32; unset it".into())),
    }
}

fn from_values(generation: &str, portable: &str) -> Result<Option<String>> {
    let refuse = |cause: String| Err(Error::Unsupported(cause));
    match (generation, portable) {
        ("", "" | "0") => Ok(None),
        (_, "" | "0") => Ok(Some(generation.into())),
        ("" | PORTABLE, "1") => Ok(Some(PORTABLE.into())),
        (_, "1") => refuse(format!(
            "DACAPO_PORTABLE=1 means {PORTABLE}, but DACAPO_GENERATION is {generation}; unset one"
        )),
        _ => refuse(format!("DACAPO_PORTABLE must be 0 or 1, not `{portable}`")),
    }
}

/// The target that a card of this name would be under those variables.
pub fn named_target(name: &str) -> Result<Target> {
    let target = Target::named(name)?;
    requested()?
        .as_deref()
        .filter(|_| !target.is_amd())
        .into_iter()
        .try_fold(target.clone(), Target::running_as)
}

#[cfg(test)]
mod tests {
    use super::from_values;

    #[test]
    fn the_variables_are_obeyed_or_refused() {
        assert_eq!(from_values("", "0").unwrap(), None);
        assert_eq!(from_values("", "1").unwrap().unwrap(), "sm_89");
        assert_eq!(from_values("sm_120", "").unwrap().unwrap(), "sm_120");
        assert!(from_values("sm_120", "1").unwrap_err().to_string().contains("unset one"));
        assert!(from_values("", "yes").unwrap_err().to_string().contains("0 or 1"));
    }
}
