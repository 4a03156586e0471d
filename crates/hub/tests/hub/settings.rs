use std::fs;
use std::path::Path;

use dacapo_hub::{Error, Hub};

use crate::mock::Mock;

fn hub(variables: &[(&str, &str)]) -> Result<Hub, Error> {
    Hub::from_variables(|name| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
}

#[test]
fn the_most_specific_variable_places_the_cache() {
    let variables = [
        ("HOME", "/none"),
        ("XDG_CACHE_HOME", "/none/x"),
        ("HF_HOME", "~/hf"),
        ("HF_HUB_CACHE", "/none/c"),
        ("LLAMA_CACHE", "/none/l"),
    ];
    let caches =
        ["/none/.cache/huggingface/hub", "/none/x/huggingface/hub", "/none/hf/hub", "/none/c", "/none/l"];
    for (last, cache) in caches.into_iter().enumerate() {
        assert_eq!(hub(&variables[..=last]).unwrap().cache, Path::new(cache));
    }
    assert_eq!(hub(&variables).unwrap().second_cache.unwrap(), Path::new("/none/c"));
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
fn model_endpoint_is_used_but_gets_no_token_unless_it_is_the_hubs_too() {
    let mut mock = Mock::new(&["m-Q8_0.gguf", "m-F16.gguf"]);
    let (cache, address) = (mock.hub.cache.to_str().unwrap().to_owned(), format!("{}/", mock.hub.endpoint));
    let variables = [
        ("LLAMA_CACHE", &*cache),
        ("HF_TOKEN", "made-up"),
        ("MODEL_ENDPOINT", &address),
        ("HF_ENDPOINT", &address),
    ];
    mock.hub = hub(&variables[..3]).unwrap();
    assert_eq!(format!("{}/", mock.hub.endpoint), address);
    assert!(mock.model(":Q8_0").unwrap().starts_with(&cache));
    mock.state().gate = Some("made-up");
    assert!(mock.error(":F16").contains("set HF_ENDPOINT to it too") && !mock.state().saw_token);

    mock.hub = hub(&variables).unwrap();
    mock.model(":F16").unwrap();
}

#[test]
fn llama_cpps_variables_turn_the_network_off_too() {
    for name in ["HF_HUB_OFFLINE", "LLAMA_OFFLINE", "LLAMA_ARG_OFFLINE"] {
        let offline = |value| hub(&[("HOME", "/none"), (name, value)]).unwrap().offline;
        assert!(offline("1") && !offline("0"), "{name}");
    }
}

#[test]
fn long_timeouts_do_not_hold_up_a_cached_model() {
    let hub =
        hub(&[("HOME", "/none"), ("HF_HUB_DOWNLOAD_TIMEOUT", "86400"), ("HF_HUB_ETAG_TIMEOUT", "86400")])
            .unwrap();
    assert_eq!((hub.timeout.as_secs(), hub.check_timeout.as_secs()), (86_400, 3));
}

#[test]
fn a_bad_variable_is_named() {
    for variable in [
        ("HF_TOKEN", "a\nb"),
        ("HF_ENDPOINT", "mirror"),
        ("MODEL_ENDPOINT", "mirror"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "soon"),
    ] {
        assert!(hub(&[("HOME", "/none"), variable]).err().unwrap().to_string().starts_with(variable.0));
    }
    assert!(hub(&[]).err().unwrap().to_string().contains("set HF_HOME"));
}
