//! A cached model is checked against the hub, and stands in when that fails.

use std::fs;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use dacapo_hub::Stage;

use crate::mock::{Mock, REPO, content};

const FILE: &str = "m-Q4_K_M.gguf";

fn cached() -> (Mock, PathBuf) {
    let mock = Mock::new(&[FILE]);
    let path = mock.model("").unwrap();
    (mock, path)
}

fn publish(mock: &Mock, path: &str) {
    let mut state = mock.state();
    state.commit = "b".repeat(40);
    state.files.insert(path.into(), content("another version"));
}

/// The path, and why the cache stood in.
fn with_fallback(mock: &Mock) -> (PathBuf, String) {
    let mut cause = String::new();
    let path = mock.hub.model(&REPO.parse().unwrap(), &mut |at| {
        cause += if at.stage == Stage::Fallback { at.name } else { "" };
    });
    (path.unwrap(), cause)
}

#[test]
fn a_newer_file_is_fetched_and_is_then_the_one_for_offline_use() {
    let (mut mock, _) = cached();
    publish(&mock, FILE);
    let newer = mock.model("").unwrap();
    assert_eq!(fs::read(&newer).unwrap(), content("another version"));

    mock.hub.offline = true;
    let requests = mock.state().requests;
    assert_eq!(with_fallback(&mock), (newer, String::new()));
    assert_eq!(mock.state().requests, requests);
}

#[test]
fn an_unchanged_file_is_not_downloaded_again_whoever_cached_it() {
    let (mock, path) = cached();
    fs::remove_dir_all(mock.folder().join("dacapo")).unwrap();
    assert_eq!(with_fallback(&mock), (path, String::new()));
    publish(&mock, "README.md");
    assert_eq!(fs::read(mock.model("").unwrap()).unwrap(), content(FILE));
    assert_eq!(mock.downloaded(), [FILE]);
}

#[test]
fn a_truncated_file_is_completed() {
    for (left, offsets) in [(content(FILE)[..400].to_vec(), &[0, 400][..]), (vec![0; 400], &[0, 400, 0])] {
        let (mock, path) = cached();
        fs::write(path, left).unwrap();
        assert_eq!(fs::read(mock.model("").unwrap()).unwrap(), content(FILE));
        assert_eq!(Vec::from_iter(mock.state().downloads.iter().map(|&(_, offset)| offset)), offsets);
    }
}

#[test]
fn the_cache_stands_in_after_one_attempt() {
    let (mut mock, path) = cached();
    let stands_in = |mock: &Mock, words: &str| {
        let (found, cause) = with_fallback(mock);
        assert!(found == path && cause.contains(words), "{}: {cause}", found.display());
    };
    mock.state().outages = 2;
    stands_in(&mock, "503");
    assert_eq!(std::mem::take(&mut mock.state().outages), 1);

    publish(&mock, FILE);
    mock.state().corrupts = true;
    stands_in(&mock, "arrived damaged");
    mock.state().files.clear();
    stands_in(&mock, "neither GGUF files nor");

    // This one accepts connections and never answers. A download would wait for a day.
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    mock.hub.endpoint = format!("http://{}", silent.local_addr().unwrap());
    (mock.hub.timeout, mock.hub.check_timeout) = (Duration::from_secs(86_400), Duration::from_millis(50));
    stands_in(&mock, "cannot reach");
}

#[test]
fn a_model_in_the_standard_cache_is_found_when_llama_cache_names_another() {
    let (mut mock, path) = cached();
    let other = tempfile::tempdir().unwrap();
    mock.hub.second_cache = Some(std::mem::replace(&mut mock.hub.cache, other.path().into()));
    for offline in [true, false] {
        mock.hub.offline = offline;
        assert_eq!(mock.model("").unwrap(), path);
    }
    assert_eq!(mock.downloaded(), [FILE]);
    publish(&mock, FILE);
    assert!(mock.model("").unwrap().starts_with(other.path()));
}
