//! The small cases of `ops test`.

use dacapo_conformance::ops::{self, Case};

use crate::each_instruction_set;

fn check(is_wanted: impl Fn(&Case) -> bool) {
    let mut cases = ops::tests();
    cases.retain(|case| case.is_small() && is_wanted(case));
    assert!(!cases.is_empty());
    for cpu in each_instruction_set(2) {
        for case in &cases {
            let verdict = case.test(&cpu).unwrap();
            assert!(verdict.passed(), "{case}: {verdict}");
        }
    }
}

fn has_quantized_cache(case: &Case) -> bool {
    case.params.starts_with("type_k=")
}

#[test]
fn quantized_caches_match_the_reference() {
    check(has_quantized_cache);
}

#[test]
fn all_other_operations_match_the_reference() {
    check(|case| !has_quantized_cache(case));
}
