use std::{fs, thread};

use dacapo_hub::Stage;

use crate::mock::{Mock, REPO, content, sha256};

const FILE: &str = "m-Q4_K_M.gguf";
const OTHER: &str = "m-Q8_0.gguf";

fn assert_whole(mock: &Mock) {
    assert_eq!(fs::read(mock.model("").unwrap()).unwrap(), content(FILE));
}

fn offsets(mock: &Mock) -> Vec<usize> {
    mock.state().downloads.iter().map(|&(_, offset)| offset).collect()
}

fn leave_partial(mock: &Mock, bytes: &[u8]) {
    let blobs = mock.folder().join("blobs");
    fs::create_dir_all(&blobs).unwrap();
    fs::write(blobs.join(format!("{}.incomplete", sha256(&content(FILE)))), bytes).unwrap();
}

#[test]
fn a_download_reports_progress_and_has_the_standard_layout() {
    let mock = Mock::new(&[FILE]);
    let mut seen = Vec::new();
    let path =
        mock.hub.model(&REPO.parse().unwrap(), &mut |at| seen.push((at.stage, at.done, at.total))).unwrap();
    assert_eq!([seen[0], seen[seen.len() - 1]], [(Stage::Download, 0, 1000), (Stage::Download, 1000, 1000)]);

    let commit = fs::read_to_string(mock.folder().join("refs/main")).unwrap();
    assert_eq!(path, mock.folder().join("snapshots").join(commit).join(FILE));
    assert_eq!(
        path.read_link().unwrap().to_str().unwrap(),
        format!("../../blobs/{}", sha256(&content(FILE)))
    );
    assert_whole(&mock);
}

#[test]
fn another_cached_quantization_stands_in_only_while_offline() {
    let mut mock = Mock::new(&[FILE, OTHER]);
    let other = mock.model(":Q8_0").unwrap();
    mock.hub.offline = true;
    assert_eq!(mock.model("").unwrap(), other);
    assert!(mock.error(":Q4_K_M").contains("HF_HUB_OFFLINE"));
    mock.hub.offline = false;
    assert_whole(&mock);
}

#[test]
fn a_mirror_may_list_only_branches() {
    let mock = Mock::new(&["a.txt", "b.txt", "c.txt", FILE]);
    mock.state().lists_only_branches = true;
    mock.state().next_commit = Some("b".repeat(40));
    assert!(mock.error("").contains("was updated"));
    assert!(mock.downloaded().is_empty());

    assert_eq!(mock.model("").unwrap(), mock.folder().join("snapshots").join("b".repeat(40)).join(FILE));
    assert_whole(&mock);
}

#[test]
fn a_dropped_connection_is_resumed() {
    let mock = Mock::new(&[FILE]);
    mock.state().cut_after = Some(150);
    assert_whole(&mock);
    assert_eq!(offsets(&mock), [0, 150, 300, 450, 600, 750, 900]);
}

#[test]
fn a_failed_run_leaves_no_model_and_the_next_one_resumes() {
    let mock = Mock::new(&[FILE]);
    mock.state().cut_after = Some(600);
    mock.state().vanish_at = Some(1);
    mock.model("").unwrap_err();
    assert!(!mock.folder().join("blobs").join(sha256(&content(FILE))).exists());
    assert_eq!(mock.folder().join("snapshots").join("a".repeat(40)).read_dir().unwrap().count(), 0);
    mock.state().vanish_at = None;
    assert_whole(&mock);
    assert_eq!(offsets(&mock), [0, 600]);
}

#[test]
fn a_server_that_cannot_resume_starts_again() {
    let mock = Mock::new(&[FILE]);
    mock.state().ignores_ranges = true;
    leave_partial(&mock, &content(FILE)[..400]);
    assert_whole(&mock);
    assert_eq!(offsets(&mock), [0]);
}

#[test]
fn a_damaged_remainder_of_an_earlier_run_is_replaced() {
    for (len, expected) in [(400, &[400, 0][..]), (1000, &[0]), (1400, &[0])] {
        let mock = Mock::new(&[FILE]);
        leave_partial(&mock, &vec![0; len]);
        assert_whole(&mock);
        assert_eq!(offsets(&mock), expected);
    }
}

#[test]
fn a_wrong_checksum_leaves_nothing() {
    for files in [&[FILE][..], &["config.json", "model.safetensors"]] {
        let mock = Mock::new(files);
        mock.state().corrupts = true;
        assert!(mock.error("").contains(&format!("{} arrived damaged", files[0])));
        assert_eq!(mock.folder().join("blobs").read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_deleted_blob_is_downloaded_again() {
    let mock = Mock::new(&[FILE]);
    fs::remove_file(mock.model("").unwrap().canonicalize().unwrap()).unwrap();
    assert_whole(&mock);
}

#[test]
fn a_short_outage_is_sat_out() {
    let mock = Mock::new(&[FILE]);
    mock.state().outages = 2;
    assert_whole(&mock);
}

#[test]
fn a_gated_model_needs_the_token_which_storage_never_sees() {
    let mut mock = Mock::new(&[FILE]);
    mock.state().gate = Some("made-up");
    assert!(mock.error("").contains("accept its terms"));
    mock.hub.token = Some("another".into());
    assert!(mock.error("").contains("accept its terms"));
    mock.hub.token = Some("made-up".into());
    assert_whole(&mock);
    assert!(!mock.state().storage_saw_token);
}

#[test]
fn simultaneous_runs_download_once() {
    let mock = Mock::new(&[FILE]);
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| assert_whole(&mock)))));
    assert_eq!(mock.downloaded(), [FILE]);
}

#[test]
fn a_refusal_gives_the_hubs_reason() {
    let mock = Mock::new(&[FILE]);
    for (refusal, words) in [
        ((429, "ratelimit: \"api\";r=0;t=55"), "run again in 55 s"),
        ((403, "x-error-message: Access to this resource is disabled."), "is disabled"),
        ((404, "x-error-code: RepoNotFound"), "was not found"),
    ] {
        mock.state().refusal = Some(refusal);
        assert!(mock.error("").contains(words), "{}", mock.error(""));
    }
}

#[test]
fn each_part_of_a_split_model_is_resumed_and_none_is_offered_alone() {
    let parts = ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"];
    let mut mock = Mock::new(&parts);
    mock.state().cut_after = Some(600);
    mock.state().vanish_at = Some(3);
    mock.model("").unwrap_err();
    mock.hub.offline = true;
    mock.model("").unwrap_err();
    (mock.hub.offline, mock.state().vanish_at) = (false, None);
    let first = mock.model("").unwrap();
    assert!(parts.iter().all(|part| fs::read(first.with_file_name(part)).unwrap() == content(part)));
    assert_eq!(offsets(&mock), [0, 600, 0, 600]);
}
