use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use dacapo_gpu::{Gpu, KernelReport, Options, Target, Usage};
use dacapo_models::adapter::Adapter;

use crate::adapters::AdapterArgs;
use crate::options::{Auto, OverrideArgs, Source};

const MAX_TOKENS: usize = 1 << 16;

#[derive(clap::Args)]
pub struct Args {
    /// The GPU to compile for, which need not be present; by default this machine's
    #[arg(long, value_parser = Target::NAMES)]
    target: Option<String>,
    /// The most tokens in a step
    #[arg(long, alias = "ub", value_name = "N", default_value = "auto")]
    ubatch_size: Auto,
    /// The most sequences that decode at once
    #[arg(long, alias = "np", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    parallel: u16,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    overrides: OverrideArgs,
    #[command(flatten)]
    adapters: AdapterArgs,
}

pub fn run(args: Args) -> Result<()> {
    let micro_batch = args.ubatch_size.nonzero();
    anyhow::ensure!(
        micro_batch.is_none_or(|tokens| tokens <= MAX_TOKENS),
        "-ub must be at most {MAX_TOKENS}"
    );
    let target = match &args.target {
        Some(name) => Target::named(name)?,
        None => {
            let open = if Gpu::has_hip_runtime() && !Gpu::has_cuda_driver() { Gpu::hip } else { Gpu::cuda };
            open(Options { graphs: true }).context("without --target, a GPU is needed")?.target().clone()
        }
    };
    let path = args.source.path()?;
    let file = dacapo_models::open(&path, &args.overrides.override_kv)?;
    let mut graph =
        dacapo_models::build(&file).with_context(|| format!("cannot load {}", path.display()))?.graph;
    for (adapter, strength) in args.adapters.all() {
        graph = Adapter::open(&adapter, &file, strength)?.apply(graph)?;
    }
    let reports = dacapo_gpu::compile_ahead(Arc::new(graph), &target, micro_batch, args.parallel.into())?;

    let mut out = std::io::stdout().lock();
    let instructions = if target.is_amd() { "  WMMA  dots" } else { "" };
    writeln!(out, "threads  registers  shared bytes  spilled bytes{instructions}  kernel")?;
    for KernelReport { detail, threads, shared_bytes, usage } in &reports {
        let Usage { registers, spilled_bytes, wmma, dots, .. } = usage;
        let instructions = if target.is_amd() { format!("{wmma:6}{dots:6}") } else { String::new() };
        writeln!(
            out,
            "{threads:7}{registers:11}{shared_bytes:14}{spilled_bytes:15}{instructions}  {detail}"
        )?;
    }
    report!("{} kernels are in the cache", reports.len());
    Ok(())
}
