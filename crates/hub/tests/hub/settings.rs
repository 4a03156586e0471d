use std::fs;
use std::path::Path;

use dacapo_hub::{Error, Hub};

fn hub(variables: &[(&str, &str)]) -> Result<Hub, Error> {
    Hub::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables =
        [("HOME", "/none"), ("XDG_CACHE_HOME", "/none/x"), ("HF_HOME", "~/hf"), ("HF_HUB_CACHE", "/none/c")];
    let caches = ["/none/.cache/huggingface/hub", "/none/x/huggingface/hub", "/none/hf/hub", "/none/c"];
    for (last, cache) in caches.into_iter().enumerate() {
        assert_eq!(hub(&variables[..=last]).unwrap().cache, Path::new(cache));
    }
}

#[test]
fn the_token_comes_from_the_variable_or_else_the_file() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "saved\n").unwrap();
    let token = |variable| hub(&[("HF_HOME", home.path().to_str().unwrap()), variable]).unwrap().token;
    assert_eq!(token(("HF_TOKEN", "given")).as_deref(), Some("given"));
    assert_eq!(token(("HF_TOKEN", "")).as_deref(), Some("saved"));
    assert_eq!(token(("HF_HUB_DISABLE_IMPLICIT_TOKEN", "True")), None);
}

#[test]
fn a_bad_variable_is_named() {
    for variable in [("HF_TOKEN", "a\nb"), ("HF_ENDPOINT", "mirror"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon")] {
        assert!(hub(&[("HOME", "/none"), variable]).err().unwrap().to_string().starts_with(variable.0));
    }
    assert!(hub(&[]).err().unwrap().to_string().contains("set HF_HOME"));
}
