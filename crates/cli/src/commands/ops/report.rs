//! Results in test-backend-ops' formats, each printed as soon as it is known.

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use dacapo::DeviceInfo;
use dacapo_conformance::ops::{Check, Timing, Verdict};
use dacapo_graph::Error;
use serde_json::json;

use super::Mode;
use crate::table::{self, Row};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Console,
    Csv,
    Sql,
}

pub enum Outcome {
    Tested(Verdict),
    Timed(Timing),
}

pub struct Report<'a> {
    format: Format,
    mode: Mode,
    device: &'a DeviceInfo,
    cases: usize,
    failures: usize,
}

impl<'a> Report<'a> {
    pub fn start(format: Format, mode: Mode, device: &'a DeviceInfo) -> Result<Self> {
        if format == Format::Console {
            writeln!(stdout(), "Backend {}: {}", device.name, device.description)?;
        }
        Ok(Self { format, mode, device, cases: 0, failures: 0 })
    }

    /// What is not supported fails too, since every back end has to run every operation.
    pub fn add(&mut self, case: &(dyn Check + 'static), outcome: &Result<Outcome, Error>) -> Result<()> {
        let supported = !matches!(outcome, Err(Error::Unsupported(_)));
        let (failure, timing) = match outcome {
            Ok(Outcome::Tested(verdict)) => ((!verdict.passed()).then(|| verdict.to_string()), None),
            Ok(Outcome::Timed(timing)) => (None, Some(timing)),
            Err(error) => (Some(error.to_string()), None),
        };
        let row = || self.row(case, supported, failure.as_deref(), timing);
        let (out, first) = (&mut stdout().lock(), self.cases == 0);
        match (self.format, &failure, timing) {
            (Format::Csv, ..) => table::write_csv(out, &row(), first)?,
            (Format::Sql, ..) => table::write_sql(out, "test_backend_ops", &row(), first)?,
            (_, Some(reason), _) if supported => writeln!(out, "  {case}: FAIL [{reason}]")?,
            (_, Some(reason), _) => writeln!(out, "  {case}: not supported [{reason}]")?,
            (_, None, Some(timing)) => {
                writeln!(out, "  {case}: {}", speed(timing))?;
                for other in &timing.beside {
                    writeln!(out, "    {}: {:.2} us/run", other.way, other.time.as_secs_f64() * 1e6)?;
                }
            }
            (_, None, None) => writeln!(out, "  {case}: OK")?,
        }
        self.cases += 1;
        self.failures += usize::from(failure.is_some());
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let Self { cases, failures, .. } = self;
        if self.format == Format::Console && self.mode != Mode::Perf {
            writeln!(stdout(), "  {}/{cases} tests passed", cases - failures)?;
        }
        ensure!(failures == 0, "{failures} of {cases} cases failed on {}", self.device.name);
        Ok(())
    }

    fn row(
        &self,
        case: &(dyn Check + 'static),
        supported: bool,
        failure: Option<&str>,
        timing: Option<&Timing>,
    ) -> Row {
        let figure = |read: fn(&Timing) -> f64| json!(timing.map_or(0.0, read));
        let fields = [
            ("test_time", json!(chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Secs, true))),
            ("build_commit", json!(env!("DACAPO_COMMIT"))),
            ("backend_name", json!(self.device.name)),
            ("op_name", json!(case.op())),
            ("op_params", json!(case.params())),
            ("test_mode", json!(format!("{:?}", self.mode).to_lowercase())),
            ("supported", json!(supported)),
            ("passed", json!(failure.is_none())),
            ("error_message", json!(failure.unwrap_or_default())),
            ("time_us", figure(microseconds)),
            ("flops", figure(flops)),
            ("bandwidth_gb_s", figure(bandwidth)),
            ("memory_kb", json!(timing.map_or(0, |timing| timing.bytes >> 10))),
            ("n_runs", json!(timing.map_or(0, |timing| timing.runs))),
        ];
        fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }
}

fn microseconds(timing: &Timing) -> f64 {
    timing.time.as_secs_f64() * 1e6
}

fn flops(timing: &Timing) -> f64 {
    timing.flops as f64 / timing.time.as_secs_f64()
}

/// In units of 2^30 bytes a second, which test-backend-ops calls GB/s.
fn bandwidth(timing: &Timing) -> f64 {
    timing.bytes as f64 / timing.time.as_secs_f64() / f64::from(1 << 30)
}

fn speed(timing: &Timing) -> String {
    let arithmetic = match timing.flops {
        0 => String::new(),
        count => format!("{}FLOP/run - {}FLOPS - ", with_prefix(count as f64), with_prefix(flops(timing))),
    };
    let (runs, time, size) = (timing.runs, microseconds(timing), timing.bytes >> 10);
    format!(
        "{runs:8} runs - {time:8.2} us/run - {arithmetic}{size:8} kB/run - {:7.2} GB/s",
        bandwidth(timing)
    )
}

fn with_prefix(count: f64) -> String {
    let larger = [(1e12, 'T'), (1e9, 'G'), (1e6, 'M')].into_iter().find(|&(unit, _)| count >= unit);
    let (unit, prefix) = larger.unwrap_or((1e3, 'k'));
    format!("{:6.2} {prefix}", count / unit)
}
