//! The command line: flags in, and tables or JSON out. Each command is a method of the library.

mod flags;
mod shell;
mod signals;

use std::{
    io::{self, BufWriter, Write},
    process::ExitCode,
    sync::Arc,
};

use anyhow::Result;
use residuum::{
    methods::{Call, Forms},
    report::Outcome,
    workspace::Feedback,
};

use crate::{
    flags::Asked,
    shell::{Shell, notice},
};

/// The status after bad input, or a file that could not be written.
const FAILED: u8 = 2;

fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|error| {
        // The library's errors have a type of their own, so a bare one is from standard output.
        let cause = if error.is::<io::Error>() { "cannot write the result: " } else { "" };
        notice("error", &format!("{cause}{error}"));
        FAILED
    }))
}

fn run() -> Result<u8> {
    match flags::parse() {
        Asked::Method(command, arguments) => run_method(&command.call(arguments)?),
        Asked::Completions(script) => {
            Ok(unless_closed(io::stdout().write_all(&script)).map(|()| 0)?)
        }
    }
}

fn run_method(call: &Call) -> Result<u8> {
    let shell = Arc::new(Shell::new(&call.forms));
    let feedback = Feedback::new(shell.clone());
    shell::take_logged_warnings(&feedback);
    if call.may_write() {
        signals::clean_up_when_stopped()?;
    }
    let _claims = call.claim()?;
    if let Some(threads) = call.forms.threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    }
    let mut outcome = call.run(&call.open(&feedback)?)?;

    // Files come first, so that they are written even if the reader of standard output has gone.
    let Forms { html, svg, csv, json, .. } = &call.forms;
    let saves = [
        html.as_ref().map(|path| outcome.save_html(path)),
        svg.as_ref().map(|path| outcome.save_svg(path)),
        csv.as_ref().map(|path| outcome.save_csv(path)),
    ];
    outcome.failures.extend(saves.into_iter().flatten().filter_map(Result::err));
    outcome.failures.iter().for_each(|failure| notice("error", &failure.to_string()));
    unless_closed(shell.streamed().and_then(|()| print(&outcome, *json)))?;
    Ok(if outcome.failures.is_empty() { outcome.status } else { FAILED })
}

fn print(outcome: &Outcome, as_json: bool) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    if as_json {
        outcome.write_json(&mut out)?;
        writeln!(out)?;
    } else {
        outcome.view.print(&mut out)?;
    }
    out.flush()
}

/// It is no error that the reader of standard output has gone, as `head` does.
fn unless_closed(written: io::Result<()>) -> io::Result<()> {
    written.or_else(
        |error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) },
    )
}
