//! `USER/REPO[:QUANT]`.

use std::fmt;
use std::str::FromStr;

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a model's name; write USER/REPO or USER/REPO:QUANT")]
pub struct BadName(String);

/// The hub's own limit on each half of a name.
const MAX_LEN: usize = 96;

/// A repository's name, which is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repo {
    user: String,
    name: String,
}

impl Repo {
    /// The part after the slash.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn cache_folder(&self) -> String {
        format!("models--{}--{}", self.user, self.name)
    }
}

impl FromStr for Repo {
    type Err = BadName;

    /// Also takes the address of the repository's page.
    fn from_str(text: &str) -> Result<Self, BadName> {
        let is_valid = |part: &str| {
            (1..=MAX_LEN).contains(&part.len())
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
                && !part.starts_with(['-', '.'])
                && !part.contains("--")
        };
        let parts: Vec<_> = without_scheme(text).trim_end_matches('/').split('/').collect();
        match parts[..] {
            [user, name] | ["huggingface.co" | "hf.co", user, name] if is_valid(user) && is_valid(name) => {
                Ok(Self { user: user.into(), name: name.into() })
            }
            _ => Err(BadName(text.into())),
        }
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.user, self.name)
    }
}

/// A repository, and which of its files is wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub repo: Repo,
    /// A quantization such as `Q4_K_M`, or a file's name.
    pub quant: Option<String>,
}

impl FromStr for ModelName {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        match without_scheme(text).split_once(':') {
            None => Ok(Self { repo: text.parse()?, quant: None }),
            Some((repo, "latest")) => Ok(Self { repo: repo.parse()?, quant: None }),
            Some((_, "")) => Err(BadName(text.into())),
            Some((repo, quant)) => Ok(Self { repo: repo.parse()?, quant: Some(quant.into()) }),
        }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", self.repo)?;
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}

fn without_scheme(text: &str) -> &str {
    text.strip_prefix("https://").unwrap_or(text)
}
