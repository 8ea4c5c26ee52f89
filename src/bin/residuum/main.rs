//! The command line: arguments in, tables and JSON out. The mathematics is in the library.

mod args;
mod commands;
mod context;
mod output;
mod overwrite;
mod view;

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};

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
    let mut parser = Cli::command();
    let matches = parser.get_matches_mut();
    let Cli { command, global } = Cli::from_arg_matches(&matches).unwrap_or_else(|e| e.exit());
    let opened = overwrite::check(&parser, &matches).and_then(|()| Context::open(global));
    match opened.and_then(|context| command.run(&context)) {
        Ok(status) => status,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            // The library's errors have a type of their own, so a bare one is from standard output.
            let cause = if error.is::<io::Error>() { "cannot write the result: " } else { "" };
            output::notice("error", &format!("{cause}{error}"));
            ExitCode::from(2)
        }
    }
}
