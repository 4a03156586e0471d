//! The report's comparison with the reference back end.

use anyhow::Result;
use dacapo::DeviceInfo;
use dacapo_conformance::ops::{self, Check};
use dacapo_graph::OutProdBackend;

use super::{Section, publishable};
use crate::commands::ops::{run_each, threads_for};
use crate::progress::Count;

/// After a fault on a GPU every later case fails too, so only the first ones tell anything.
const MAX_LISTED: usize = 30;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Cases {
    /// Enough to reach every kernel and block type
    Sample,
    /// Those of `ops test` and `ops grad`
    All,
    /// Only measure the speed
    None,
}

pub fn run(cases: Cases, backend: &dyn OutProdBackend, device: &DeviceInfo) -> Result<Section> {
    let (mut cases, which) = match cases {
        Cases::Sample => (ops::sample(), "sampled cases"),
        Cases::All => (ops::all_tests().into_iter().chain(ops::gradients()).collect(), "cases"),
        Cases::None => return Ok(Section { text: "None were run.\n".into(), failure: None }),
    };
    cases.retain(|case| backend.trains() || !case.is_training());
    check(&cases, which, backend, threads_for(device))
}

fn check(
    cases: &[Box<dyn Check>],
    which: &str,
    backend: &dyn OutProdBackend,
    threads: usize,
) -> Result<Section> {
    let (mut progress, mut failures) = (Count::start("checking cases", cases.len()), Vec::new());
    run_each(
        cases,
        threads,
        |case| case.test(backend),
        |case, verdict| {
            progress.advance();
            let cause = match verdict {
                Ok(verdict) if verdict.passed() => return Ok(()),
                Ok(verdict) => verdict.to_string(),
                Err(error) => publishable(&error.to_string()),
            };
            failures.push(format!("- `{case}`: {cause}\n"));
            Ok(())
        },
    )?;
    let (all, failed) = (cases.len(), failures.len());
    if failed == 0 {
        return Ok(Section { text: format!("All {all} {which} agree with the reference.\n"), failure: None });
    }
    let (summary, listed) = (format!("{failed} of {all} {which} failed"), failed.min(MAX_LISTED));
    let more = if listed < failed { format!("- and {} more\n", failed - listed) } else { String::new() };
    Ok(Section {
        text: format!("**{summary}:**\n\n{}{more}", failures[..listed].concat()),
        failure: Some(summary),
    })
}

#[cfg(test)]
mod tests {
    use dacapo_conformance::ops::Verdict;
    use dacapo_graph::{Error, Reference};

    use super::*;

    /// A case with this NMSE, or else one that cannot run.
    struct Scripted(Option<f64>);

    impl Check for Scripted {
        fn op(&self) -> &'static str {
            "ADD"
        }

        fn params(&self) -> String {
            format!("{:?}", self.0)
        }

        fn is_small(&self) -> bool {
            true
        }

        fn test(&self, _: &dyn OutProdBackend) -> dacapo_graph::Result<Verdict> {
            let nmse = self.0.ok_or_else(|| Error::Device("no room in /home/ada/.cache".into()))?;
            Ok(Verdict { nmse, limit: 0.1, tokens: None })
        }
    }

    #[test]
    fn wrong_results_and_errors_are_listed_and_fail_the_report() {
        let outcomes = [Some(0.0), None].into_iter().chain([Some(0.5); MAX_LISTED + 1]);
        let cases: Vec<_> = outcomes.map(|nmse| Box::new(Scripted(nmse)) as _).collect();
        let Section { text, failure } = check(&cases, "cases", &Reference, 1).unwrap();
        let start = "**32 of 33 cases failed:**\n\n- `ADD(None)`: `no room in PATH`\n- `ADD(Some(0.5))`: NMSE = 5.0e-1 >";
        assert!(text.starts_with(start) && text.ends_with("- and 2 more\n"), "{text}");
        assert_eq!(failure.unwrap(), "32 of 33 cases failed");
    }
}
