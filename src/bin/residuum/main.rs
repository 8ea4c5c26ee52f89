//! The command line: arguments in, tables and JSON out. The mathematics is in the library.

mod args;
mod commands;
mod context;
mod output;
mod preflight;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser};
use residuum::Repo;

use crate::{args::Global, commands::Command, context::Context};

/// Take transformers apart on a CPU.
#[derive(Parser)]
#[command(version, long_version = format!("{} ({})", env!("CARGO_PKG_VERSION"), residuum::BUILD))]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
    #[command(flatten)]
    downloads: Downloads,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
struct Downloads {
    /// First move the model's cached branch on to the hub's newest commit
    #[arg(long, global = true)]
    refresh: bool,
}

impl output::Reporting for Context {
    fn options(&self) -> output::Options<'_> {
        output::Options {
            model: self.name(),
            isa: self.isa(),
            fast: self.fast().map(|fast| fast.report()),
            json: self.global.json,
            html: self.global.html.as_deref(),
            csv: self.global.csv.as_deref(),
            settings: &self.global.settings,
            prompts: self.experiment_labels.get().or(self.prompt_labels.get()),
        }
    }
}

fn main() -> ExitCode {
    output::show_library_warnings();
    let status = match run() {
        Ok(status) => status,
        Err(error) if output::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            // The library's errors have a type of their own, so a bare one is from standard output.
            let cause = if error.is::<io::Error>() { "cannot write the result: " } else { "" };
            output::notice("error", &format!("{cause}{error}"));
            ExitCode::from(2)
        }
    };
    if output::any_save_failed() { ExitCode::from(2) } else { status }
}

fn run() -> Result<ExitCode> {
    let mut parser = commands::with_grouped_commands(Cli::command());
    let matches = parser.get_matches_mut();
    let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let _claims = preflight::check(&parser, &matches)?;
    cli.global.settings = preflight::settings(&parser, &matches);
    let of_changes = || cli.global.changes.iter().find_map(|change| change.transcoders());
    if matches.value_source("model") == Some(clap::parser::ValueSource::DefaultValue)
        && let Some(dictionary) = cli.command.dictionary().or_else(of_changes)
        && let Some(model) = residuum::analysis::sae::model_of(dictionary)?
    {
        let note = format!("running on {}, the model that it was trained on", model.display());
        output::notice("note", &note);
        cli.global.settings.resolve("model", model.to_string_lossy());
        cli.global.model = model;
    }
    if cli.downloads.refresh {
        // The cache remembers the new commit, so the context finds it there.
        Repo::open(&cli.global.model)?.refresh()?;
    }
    cli.command.run(&Context::open(cli.global)?)
}
