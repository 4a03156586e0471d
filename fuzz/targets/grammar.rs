//! GBNF, from its source to the tokens that it allows.
#![no_main]

use dacapo_text::{Grammar, Shape};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let source = String::from_utf8_lossy(bytes).into_owned();
    if let Ok(grammar) = Grammar::new(&Shape::Gbnf(source)) {
        dacapo_fuzz::follow(&grammar);
    }
});
