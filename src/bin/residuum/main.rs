//! The command line: arguments in, tables and JSON out. The mathematics is in the library.

mod args;
mod commands;
mod context;
mod heat_map;
mod output;

use std::{io, process::ExitCode};

use clap::Parser;

use crate::{args::Global, commands::Command, context::Context};

/// Take transformers apart on a CPU.
#[derive(Parser)]
#[command(version, long_version = format!("{} ({})", env!("CARGO_PKG_VERSION"), residuum::BUILD))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
}

fn main() -> ExitCode {
    let Cli { command, global } = Cli::parse();
    match Context::open(global).and_then(|context| command.run(&context)) {
        Ok(status) => status,
        Err(error) => {
            // The library's errors have a type of their own, so a bare one is from standard output.
            match error.downcast_ref::<io::Error>() {
                Some(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                    return ExitCode::SUCCESS;
                }
                Some(error) => {
                    output::notice("error", &format!("cannot write the result: {error}"))
                }
                None => output::notice("error", &error.to_string()),
            }
            ExitCode::from(2)
        }
    }
}
