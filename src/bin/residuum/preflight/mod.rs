//! What every command passes through before its work starts, so that no work is lost to a mistake
//! that could have been seen at once.
//!
//! The checks read the parsed command line by the flags' names, so a new command is covered as soon
//! as it has a flag such as `--out`. The range of a number belongs in that flag's own parser.

mod ignored;
mod inapplicable;
mod invocation;
mod paths;
mod signals;

use anyhow::{Result, ensure};
use clap::{ArgMatches, Command};
use residuum::files::Claim;

use self::invocation::Invocation;
use crate::{args::Settings, output};

/// What a command line asks for, with the defaults of what it leaves out.
pub fn settings(parser: &Command, matches: &ArgMatches) -> Settings {
    Invocation::new(parser, matches).settings()
}

/// Checks a command line. The claims keep other runs off its outputs, and must outlive the work.
pub fn check(parser: &Command, matches: &ArgMatches) -> Result<Vec<Claim>> {
    let invocation = Invocation::new(parser, matches);
    inapplicable::refuse(&invocation)?;
    let ignored = ignored::flags(&invocation);
    let has_no_figures =
        matches!(&*invocation.name, "completions" | "task" | "info" | "activations")
            || invocation.has("shard");
    ensure!(
        !(has_no_figures && invocation.has("csv")),
        "this `{}` has no figures for --csv",
        invocation.name
    );
    for flag in &ignored {
        output::warning(&format!("--{flag} has no effect on this `{}`", invocation.name));
    }

    let paths = paths::Paths::new(&invocation, &ignored)?;
    // `edit` keeps its statistics in a cache even if it is given no output.
    if paths.has_outputs() || invocation.argument("cache").is_some() {
        signals::clean_up_when_stopped()?;
    }
    paths.check_cache()?;
    paths.claim_outputs()
}
