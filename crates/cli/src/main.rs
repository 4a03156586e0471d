//! The `dacapo` command. Results go to standard output; progress and timings to standard error.

/// Prints a line on standard error. Unlike `eprintln!`, it does not panic if that is closed.
macro_rules! report {
    ($($argument:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stderr(), $($argument)*);
    }};
}

mod adapters;
mod commands;
mod files;
mod flags;
mod generate;
#[cfg(test)]
mod manual;
mod options;
mod output;
mod progress;
mod prompt;
mod sampling;
mod speculation;
mod table;
mod tasks;
mod template;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;

use commands::{
    bench, chat, completions, convert, devices, finetune, imatrix, inspect, kernels, logits, ops, perplexity,
    quantize, run, serve, tokenize, tune,
};

/// Runs GGUF language models on the CPU or an NVIDIA GPU.
#[derive(Parser)]
#[command(name = "dacapo", version)]
enum Command {
    /// Converse through the model's chat template; with -p or -f, answer once
    Chat(chat::Args),
    /// Continue a text, without a template
    Run(run::Args),
    /// Serve the OpenAI, Anthropic and llama-server HTTP APIs, and a chat page
    Serve(serve::Args),
    /// Train a LoRA adapter on a text or on chats
    Finetune(finetune::Args),
    /// Measure prompt and generation speed, as llama-bench does
    Bench(bench::Args),
    /// Measure the best micro-batch for a model on this device, and remember it
    Tune(tune::Args),
    /// Measure perplexity on a text, as llama-perplexity does
    Perplexity(perplexity::Args),
    /// Write the logits at every position of a list of tokens
    Logits(logits::Args),
    /// Print the tokens of a text
    Tokenize(tokenize::Args),
    /// Make a GGUF file from a safetensors checkpoint
    Convert(convert::Args),
    /// Make a smaller model from a GGUF file, as llama-quantize does
    Quantize(quantize::Args),
    /// Measure on a text which weights matter most, for `quantize --imatrix`
    Imatrix(imatrix::Args),
    /// Show a model's metadata, tensors and memory needs, or the plan of a step
    Inspect(inspect::Args),
    /// Compile a model's GPU kernels ahead of time, and list them
    Kernels(kernels::Args),
    /// Check or time single operations, as test-backend-ops does
    Ops(ops::Args),
    /// List the devices, and why any cannot be used
    Devices,
    /// Print the script with which a shell completes commands and flags
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Chat(args) => chat::run(args),
            Self::Run(args) => run::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Finetune(args) => finetune::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Tune(args) => tune::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Logits(args) => logits::run(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Quantize(args) => quantize::run(args),
            Self::Imatrix(args) => imatrix::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Kernels(args) => kernels::run(args),
            Self::Ops(args) => ops::run(args),
            Self::Devices => devices::run(),
            Self::Completions(args) => completions::run(args),
        }
    }
}

fn main() -> ExitCode {
    let command = match flags::parse::<Command>(std::env::args_os()) {
        Ok(command) => command,
        Err(status) => return status,
    };
    dacapo_gpu::watch_compilation(progress::show_compilation);
    match command.run() {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as `head` does.
        Err(error) if error.downcast_ref().map(std::io::Error::kind) == Some(ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            report!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
