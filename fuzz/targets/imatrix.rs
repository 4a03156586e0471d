//! An importance matrix in either format, applied to a model.
#![no_main]

use std::sync::LazyLock;

use dacapo_fuzz::testdata;
use dacapo_gguf::Gguf;
use dacapo_quantize::{Imatrix, Options, Recipe};

static MODEL: LazyLock<Gguf> = LazyLock::new(|| Gguf::open(testdata("fixtures/qwen3moe.gguf")).unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let Ok(imatrix) = Imatrix::open(file.path()) else { return };
    let options = Options { imatrix: Some(imatrix), allow_requantize: true, ..Options::default() };
    let Ok(recipe) = Recipe::new(&MODEL, "Q4_0".parse().unwrap(), &options) else { return };
    for choice in recipe.choices {
        let Some(importance) = choice.importance else { continue };
        let rows = choice.source.shape[choice.source.shape.len() - 2];
        assert_eq!(importance.len() * rows, choice.source.weight_count());
        assert!(importance.iter().all(|weight| weight.is_finite() && *weight > 0.0));
    }
});
