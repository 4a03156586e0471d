//! Quantized caches against the reference.

use dacapo_graph::check::ops;

use crate::each_instruction_set;

#[test]
fn quantized_caches_match_the_reference() {
    let mut cases = ops::tests();
    cases.retain(|case| case.is_small() && case.params.starts_with("type_k="));
    assert!(!cases.is_empty());
    for cpu in each_instruction_set(2) {
        for case in &cases {
            let verdict = case.test(&cpu).unwrap();
            assert!(verdict.passed(), "{case}: {verdict}");
        }
    }
}
