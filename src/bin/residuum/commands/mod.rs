//! One file for each command.

mod generate;
mod intervene;
mod logits;
mod sweep;
mod verify;

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;

use crate::context::Context;

#[derive(Subcommand)]
pub enum Command {
    /// Show the likeliest next tokens
    #[command(after_help = "Example: residuum logits --prompt 'The capital of France is' --top 5")]
    Logits(logits::Args),
    /// Change each head or layer in turn, and map the effects
    #[command(
        after_help = "Example: residuum sweep --task tasks/ioi-8.jsonl --site head --with corrupt --at last"
    )]
    Sweep(sweep::Args),
    /// Change some heads, layers or neurons together, and measure the effect
    #[command(
        after_help = "Example: residuum intervene --task tasks/ioi-8.jsonl --heads 9.6,9.9,10.0 --with mean"
    )]
    Intervene(intervene::Args),
    /// Continue a prompt, under any changes
    #[command(
        after_help = "Example: residuum generate --prompt 'Once upon a time' --heads 5.1,5.5 --with zero"
    )]
    Generate(generate::Args),
    /// Check the engine, or another implementation, against a plain f64 model
    #[command(
        after_help = "Example: residuum verify --prompt 'Hello, world' --against dump.safetensors"
    )]
    Verify(verify::Args),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            Self::Logits(args) => logits::run(context, &args)?,
            Self::Sweep(args) => sweep::run(context, &args)?,
            Self::Intervene(args) => intervene::run(context, &args)?,
            Self::Generate(args) => generate::run(context, &args)?,
            Self::Verify(args) => return verify::run(context, &args),
        }
        Ok(ExitCode::SUCCESS)
    }
}
