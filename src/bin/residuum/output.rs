//! Standard output and standard error. Nothing here panics when either is closed.

use std::io::{self, BufWriter, Write};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use residuum::text::printable;
use serde::Serialize;

use crate::context::Context;

/// A line on standard error. The message may quote users' text, which stays text.
pub fn notice(kind: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{kind}: {}", lines.join("\n  "));
}

/// A bar on standard error, if that is a terminal. It disappears when dropped.
pub fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("templates are literals");
    ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// Prints a command's result: `json`, with the model and back end, under `--json`, and otherwise
/// what `text` writes.
pub fn report(
    context: &Context,
    json: impl Serialize,
    text: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<()> {
    #[derive(Serialize)]
    struct Report<T> {
        model: String,
        isa: String,
        #[serde(flatten)]
        json: T,
    }
    let mut out = BufWriter::new(io::stdout().lock());
    if context.global.json {
        let (model, isa) =
            (context.global.model.display().to_string(), context.model()?.isa().to_string());
        serde_json::to_writer(&mut out, &Report { model, isa, json }).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        text(&mut out)?;
    }
    Ok(out.flush()?)
}

/// Whether the reader of standard output has gone, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Refuses a baseline that is not a number, and warns of cells that are not.
pub fn check_finite(measurements: &residuum::Measurements) -> Result<()> {
    if !measurements.baseline.mean.is_finite() {
        return Err(residuum::Error::NotFinite("the baseline".into()).into());
    }
    let lost = measurements.cells.iter().filter(|cell| !cell.mean.is_finite()).count();
    if lost > 0 {
        notice(
            "warning",
            &format!("{lost} of the figures are NaN or infinite; JSON shows them as null"),
        );
    }
    Ok(())
}
