use dacapo_hub::ModelName;

use crate::mock::Mock;

/// The files that asking for `suffix` downloads.
fn chosen(files: &[&str], suffix: &str) -> Vec<String> {
    let mock = Mock::new(files);
    let path = mock.model(suffix).unwrap();
    assert!(path.ends_with(&mock.downloaded()[0]));
    mock.downloaded()
}

const MANY: &[&str] = &[
    "README.md",
    "m-BF16.gguf",
    "m-TQ1_0.gguf",
    "m-Q4_K_M.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-fp16.gguf",
    "model.q6_k.gguf.md5",
    "model.with.dots.q6_k.gguf",
    "mmproj-F16.gguf",
];

#[test]
fn a_quantization_is_a_whole_word_in_any_case() {
    for (suffix, file) in [
        ("", "m-Q4_K_M.gguf"),
        (":latest", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":Q6_K", "model.with.dots.q6_k.gguf"),
        (":F16", "m-fp16.gguf"),
        (":m-BF16.gguf", "m-BF16.gguf"),
    ] {
        assert_eq!(chosen(MANY, suffix), [file], "{suffix}");
    }
}

#[test]
fn without_the_default_the_next_best_that_runs_is_taken() {
    assert_eq!(chosen(&["m-F16.gguf", "m-Q2_K.gguf", "m-Q8_0.gguf"], ""), ["m-Q8_0.gguf"]);
    assert_eq!(
        chosen(&["imatrix.gguf", "m-TQ2_0.gguf", "mmproj.gguf", "my first model.gguf"], ""),
        ["my first model.gguf"]
    );
}

#[test]
fn all_parts_of_a_split_model_are_downloaded() {
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    assert_eq!(chosen(&parts, ":Q8_0"), parts);
    assert!(Mock::new(&parts[..1]).error("").contains("lacks Q8_0/m-Q8_0-00002-of-00002.gguf"));
}

#[test]
fn refusals_come_before_any_download() {
    let mock = Mock::new(MANY);
    assert_eq!(
        mock.error(":Q4_K"),
        "ada/tiny has no Q4_K; choose one of BF16, Q4_K_M, Q6_K_L, TQ1_0, fp16, q6_k"
    );
    assert!(mock.error(":TQ1_0").contains("does not support"));
    assert!(mock.error("-typo").contains("ada/tiny-typo was not found"));
    assert!(mock.downloaded().is_empty());
    assert!(Mock::new(&["pytorch_model.bin"]).error("").contains("neither GGUF files nor"));
}

#[test]
fn a_listed_path_cannot_leave_the_snapshot() {
    assert!(Mock::new(&["../../m-Q4_K_M.gguf", "/m-Q8_0.gguf"]).error("").contains("neither GGUF files nor"));
}

#[test]
fn names_are_checked() {
    for (text, shown) in
        [("a/b", "a/b"), ("hf.co/a/b:Q8_0", "a/b:Q8_0"), ("https://huggingface.co/a/b.1/", "a/b.1")]
    {
        assert_eq!(text.parse::<ModelName>().unwrap().to_string(), shown);
    }
    for text in
        ["", "a", "a/", "a/b/c", "../b", "a/..", "a/b c", "a/b?x", "a--b/c", "a/b:", &format!("a/{:097}", 0)]
    {
        assert!(text.parse::<ModelName>().is_err(), "{text}");
    }
}
