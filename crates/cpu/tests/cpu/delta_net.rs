use std::sync::Arc;

use dacapo_conformance::{nmse, ops};
use dacapo_graph::{Backend, Limits};

use crate::{bits, each_instruction_set};

#[test]
fn the_chunked_form_is_the_default_and_equals_the_recurrence() {
    let mut differing = 0;
    for case in ops::tests().iter().filter(|case| case.op == "GATED_DELTA_NET") {
        let (graph, script) = (Arc::new(case.graph().unwrap()), case.script());
        for cpu in each_instruction_set(2) {
            let weights = cpu.load(graph.clone()).unwrap();
            let [chunked, recurrence] = [false, true].map(|deterministic| {
                let limits = Limits { deterministic, ..script.limits(&graph) };
                script.run(&mut *weights.clone().executor(limits).unwrap(), &graph).unwrap()
            });
            let error = nmse(&chunked, &recurrence);
            assert!(error < 1e-9, "{case} on {}: NMSE {error:.1e}", cpu.device().description);
            differing += usize::from(bits(&chunked) != bits(&recurrence));
        }
    }
    assert!(differing > 10, "the chunked form rounds otherwise, so it cannot have run");
}
