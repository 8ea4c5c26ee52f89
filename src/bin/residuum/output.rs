//! Standard output and standard error. Nothing here panics when either is closed.

use std::{
    io::{self, BufWriter, Write},
    sync::atomic::{AtomicU64, Ordering},
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use residuum::text::printable;
use serde::Serialize;

use crate::{context::Context, view::View};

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

/// Takes reports of how much is done. They move a bar, or in a log add a line each minute.
pub fn progress(what: &'static str) -> impl Fn(u64, u64) + Sync {
    let (bar, said) = (bar("{msg} {wide_bar} {percent}%, {eta} left"), AtomicU64::new(0));
    bar.set_message(what);
    move |done, total| {
        if done < bar.position() {
            // Another pass has begun.
            bar.reset();
            said.store(0, Ordering::Relaxed);
        }
        bar.set_length(total);
        bar.set_position(done);
        let minutes = bar.elapsed().as_secs() / 60;
        if bar.is_hidden() && said.fetch_max(minutes, Ordering::Relaxed) < minutes {
            notice(what, &format!("{}%", 100 * done / total.max(1)));
        }
    }
}

/// Gives a command's result: `json`, with the model and back end, under `--json`, and otherwise
/// what `show` puts in a view. That view is also the page of `--html`.
pub fn report(
    context: &Context,
    json: impl Serialize,
    show: impl FnOnce(&mut View) -> Result<()>,
) -> Result<()> {
    report_on(context.name(), context, json, show)
}

/// [`report`], for a result that may come from another model than the context's.
pub fn report_on(
    model: String,
    context: &Context,
    json: impl Serialize,
    show: impl FnOnce(&mut View) -> Result<()>,
) -> Result<()> {
    #[derive(Serialize)]
    struct Report<T> {
        model: String,
        isa: String,
        #[serde(flatten)]
        json: T,
    }
    let (global, mut view) = (&context.global, View::default());
    if !global.json || global.html.is_some() {
        show(&mut view)?;
    }
    if let Some(path) = &global.html {
        residuum::files::write(path, view.page(&model)?.as_bytes())?;
    }
    let mut out = BufWriter::new(io::stdout().lock());
    if global.json {
        let report = Report { model, isa: context.isa().to_string(), json };
        serde_json::to_writer(&mut out, &report).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        view.print(&mut out)?;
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
