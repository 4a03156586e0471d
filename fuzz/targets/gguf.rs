//! A GGUF file's header, and the graph, the tokenizer and the quantization that are planned from it.
#![no_main]

use dacapo_gguf::{Gguf, Problem};
use dacapo_quantize::{Options, Recipe};
use dacapo_text::Tokenizer;

/// Zeros stand for the weights, so that inputs are small and mutations hit the header.
const WEIGHT_BYTES: usize = 3 << 20;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let parsed = match Gguf::parse(&bytes.to_vec().into()) {
        Err(Problem::Truncated { within, .. }) if within.starts_with("tensor") => {
            let mut padded = vec![0; bytes.len() + WEIGHT_BYTES];
            padded[..bytes.len()].copy_from_slice(bytes);
            Gguf::parse(&padded.into())
        }
        parsed => parsed,
    };
    let Ok(file) = parsed else { return };
    assert!(file.metadata().iter().all(|(_, value)| !value.to_string().contains('\n')));
    for tensor in file.tensors().iter().filter(|tensor| tensor.weight_count() <= 1024).take(4) {
        assert_eq!(tensor.to_f32().len(), tensor.weight_count());
    }
    let _ = dacapo_models::build(&file);
    let _ = Recipe::new(&file, "Q4_K_M".parse().unwrap(), &Options::default());
    if let Ok(tokenizer) = Tokenizer::from_gguf(&file) {
        let ids = tokenizer.encode_bytes(b"A fugue <|im_end|> \xff\n\n12 \xc3\xa9<eos>", true, true);
        assert!(ids.iter().all(|&id| (id as usize) < tokenizer.len()));
    }
});
