//! The environment variables that Hugging Face's own tools and llama.cpp obey.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::{Error, Result};

const ENDPOINT: &str = "https://huggingface.co";
const TIMEOUT: Duration = Duration::from_secs(30);
/// Not HF_HUB_ETAG_TIMEOUT: users of caching mirrors set that to days, and a cached model must start promptly.
const CHECK_TIMEOUT: Duration = Duration::from_secs(3);

/// Where models come from and where they go.
#[derive(Clone)]
pub struct Hub {
    pub cache: PathBuf,
    /// Hugging Face's own cache, if `cache` is another. A model that is there is not downloaded again.
    pub second_cache: Option<PathBuf>,
    /// Without a final slash.
    pub endpoint: String,
    pub token: Option<String>,
    /// Whether the user has a token that is meant for another host.
    pub withholds_token: bool,
    /// How long the server may stay silent.
    pub timeout: Duration,
    /// The same, while it is asked whether a cached model is up to date.
    pub check_timeout: Duration,
    pub offline: bool,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| env::var_os(name))
    }

    /// As [`Self::from_env`], with `lookup` in place of the environment.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let lookup = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let text = |name: &str| lookup(name).map(|value| value.to_string_lossy().into_owned());
        let flag = |name| {
            text(name)
                .is_some_and(|value| ["1", "on", "yes", "true", "enabled"].contains(&&*value.to_lowercase()))
        };
        let user_home = lookup("HOME").or_else(|| lookup("USERPROFILE")).map(PathBuf::from);
        let path = |name: &str| {
            let path = PathBuf::from(lookup(name)?);
            Some(
                user_home
                    .as_ref()
                    .zip(path.strip_prefix("~").ok())
                    .map_or(path.clone(), |(home, rest)| home.join(rest)),
            )
        };

        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let standard = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let mut caches =
            path("LLAMA_CACHE").into_iter().chain(standard.or_else(|| Some(home.as_ref()?.join("hub"))));
        let cache = caches.next().ok_or(Error::Variable {
            name: "HOME",
            problem: "it is not set; set HF_HOME to the folder that models should go in",
        })?;

        let saved_token =
            || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")))?).ok();
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let token = token.map(|token| token.trim().to_owned());
        let token = token.filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN"));
        if token.iter().any(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            let problem = "it has characters that no access token has; copy the token again";
            return Err(Error::Variable { name: "HF_TOKEN", problem });
        }

        let address = |name| match text(name) {
            Some(url) if !url.starts_with("https://") && !url.starts_with("http://") => {
                Err(Error::Variable { name, problem: "it must start with https:// or http://" })
            }
            url => Ok(url.map(|url| url.trim_end_matches('/').to_owned())),
        };
        // The token is for Hugging Face, or for the mirror that its tools use. Other programs set MODEL_ENDPOINT too.
        let token_endpoint = address("HF_ENDPOINT")?.unwrap_or_else(|| ENDPOINT.into());
        let endpoint = address("MODEL_ENDPOINT")?.unwrap_or_else(|| token_endpoint.clone());
        let withholds_token = token.is_some() && endpoint != token_endpoint;

        let name = "HF_HUB_DOWNLOAD_TIMEOUT";
        let timeout = match text(name).map(|seconds| seconds.parse::<u32>()) {
            None => TIMEOUT,
            Some(Ok(seconds @ 1..)) => Duration::from_secs(seconds.into()),
            Some(_) => return Err(Error::Variable { name, problem: "it must be a whole number of seconds" }),
        };
        Ok(Self {
            cache,
            second_cache: caches.next(),
            endpoint,
            token: token.filter(|_| !withholds_token),
            withholds_token,
            timeout,
            check_timeout: CHECK_TIMEOUT.min(timeout),
            offline: ["HF_HUB_OFFLINE", "LLAMA_OFFLINE", "LLAMA_ARG_OFFLINE"].into_iter().any(flag),
        })
    }
}
