//! Standard output and standard error. Nothing here panics when either is closed.

use std::{
    collections::BTreeMap,
    io::{self, BufWriter, Write},
    path::Path,
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use residuum::{
    Arithmetic, FastReport, Figure, Warnings, Widened,
    kernels::Isa,
    report::{Column, PromptLabels, Values, View},
    text::printable,
};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::args::Settings;

/// Where a result goes, and what is said of the run beside it.
pub struct Options<'a> {
    pub model: String,
    pub isa: Isa,
    /// What `--fast` has done, if it was given and had anything to do.
    pub fast: Option<FastReport>,
    pub json: bool,
    pub html: Option<&'a Path>,
    pub csv: Option<&'a Path>,
    pub settings: &'a Settings,
    pub prompts: Option<&'a PromptLabels>,
}

/// All that a report needs to know of a command's context.
pub trait Reporting {
    fn options(&self) -> Options<'_>;
}

static SAVE_FAILED: AtomicBool = AtomicBool::new(false);

/// Takes the outcome of writing a file after the work is done, and returns whether it was written.
/// A failure is reported and sets the exit status, but the command goes on to print its result.
pub fn saved<T>(outcome: residuum::Result<T>) -> bool {
    if let Err(error) = &outcome {
        notice("error", &error.to_string());
        SAVE_FAILED.store(true, Ordering::Relaxed);
    }
    outcome.is_ok()
}

pub fn any_save_failed() -> bool {
    SAVE_FAILED.load(Ordering::Relaxed)
}

/// Every warning so far. They go into the JSON, the page and whatever is saved.
pub static WARNINGS: LazyLock<Warnings> = LazyLock::new(Warnings::default);

pub fn warning(message: &str) {
    if WARNINGS.add(message) {
        notice("warning", message);
    }
}

/// Takes the warnings that the library logs. A download's retries say nothing of the result.
pub fn show_library_warnings() {
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, metadata: &log::Metadata) -> bool {
            metadata.target().starts_with("residuum")
        }

        fn log(&self, record: &log::Record) {
            if record.target().ends_with("::retry") {
                notice("warning", &record.args().to_string());
            } else if self.enabled(record.metadata()) {
                warning(&record.args().to_string());
            }
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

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
    let bar = bar("{msg} {wide_bar} {percent}%, {eta} left");
    let last_logged_minute = AtomicU64::new(0);
    bar.set_message(what);
    move |done, total| {
        if done < bar.position() {
            // Another pass has begun.
            bar.reset();
            last_logged_minute.store(0, Ordering::Relaxed);
        }
        bar.set_length(total);
        bar.set_position(done);
        let minutes = bar.elapsed().as_secs() / 60;
        if bar.is_hidden() && last_logged_minute.fetch_max(minutes, Ordering::Relaxed) < minutes {
            notice(what, &format!("{}%", 100 * done / total.max(1)));
        }
    }
}

/// Gives a command's result: `json` under `--json`, and otherwise what `show` puts in a view. That
/// view is also the page of `--html`, and its figures are the file of `--csv` and the JSON's `axes`.
pub fn report(
    context: &impl Reporting,
    json: impl Serialize,
    show: impl FnOnce(&mut View) -> Result<()>,
) -> Result<()> {
    report_on(context.options().model, context, json, show)
}

/// [`report`], for a result that may come from another model than the context's.
pub fn report_on(
    model: String,
    context: &impl Reporting,
    json: impl Serialize,
    show: impl FnOnce(&mut View) -> Result<()>,
) -> Result<()> {
    let options = context.options();
    let mut settings = options.settings.to_json();
    settings.insert("model".into(), model.clone().into());
    settings.insert("isa".into(), options.isa.to_string().into());

    let mut view = View::default();
    describe_run(&options.settings.line, &settings, &mut view);
    if let Some(prompts) = options.prompts {
        view.about_prompts(prompts);
    }
    show(&mut view)?;
    if let Some(fast) = options.fast {
        describe_fast(&fast, &mut view);
    }
    view.warnings(&WARNINGS.to_vec());
    // Files come first, so that they are written even if the reader of standard output has gone.
    if let Some(path) = options.html {
        let command = settings.get("command").and_then(Value::as_str).unwrap_or_default();
        let page = view.to_html(&format!("residuum {command}"));
        saved(residuum::files::write(path, page.as_bytes()));
    }
    if let Some(path) = options.csv {
        saved(match view.figures() {
            [] => Err(residuum::Error::file(path, "this result has no figures for --csv")),
            _ => residuum::files::write(path, view.to_csv().as_bytes()),
        });
    }

    let mut out = BufWriter::new(io::stdout().lock());
    if options.json {
        let main = view.figures().first();
        let axes = || main.into_iter().flat_map(|figures| figures.axes());
        let labels = main.into_iter().flat_map(|figures| figures.labels());
        let json = Json {
            model,
            isa: options.isa.to_string(),
            settings,
            fast: options.fast.as_ref().map(FastReport::to_json),
            warnings: &WARNINGS,
            axes: axes().map(|axis| &*axis.name).collect(),
            ticks: axes()
                .chain(labels)
                .map(|Column { name, values, .. }| (&**name, values))
                .collect(),
            result: json,
        };
        serde_json::to_writer(&mut out, &json).map_err(io::Error::from)?;
        writeln!(out)?;
    } else {
        view.print(&mut out)?;
    }
    Ok(out.flush()?)
}

/// What every command's JSON has, around its own result.
#[derive(Serialize)]
struct Json<'a, T> {
    model: String,
    isa: String,
    settings: Map<String, Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fast: Option<Value>,
    warnings: &'a Warnings,
    /// The names of the main figures' axes, outermost first.
    axes: Vec<&'a str>,
    /// By name, what lies along each axis, and its labels.
    ticks: BTreeMap<&'a str, &'a Values>,
    #[serde(flatten)]
    result: T,
}

/// States for the page what was run, and on what.
fn describe_run(line: &str, settings: &Map<String, Value>, view: &mut View) {
    view.about("command", line);
    for name in ["model", "prompt", "prompt_file", "tokens", "task", "facts", "corpus"] {
        match settings.get(name) {
            Some(Value::String(text)) => view.about(&name.replace('_', " "), text),
            Some(Value::Array(items)) if !items.is_empty() => {
                view.about(name, items.iter().map(Value::to_string).collect::<Vec<_>>().join(" "));
            }
            _ => {}
        }
    }
}

/// Says beside the figures that they are not exact, and on standard error why int8 was not used.
fn describe_fast(fast: &FastReport, view: &mut View) {
    let arithmetic = fast.arithmetic;
    // A few exact cells beside many in int8 are not worth a word.
    let matters =
        |&reason: &Widened| reason != Widened::TooLittleWork || arithmetic == Arithmetic::F32;
    if let Some(reason) = fast.widened.filter(matters) {
        let outcome = match arithmetic {
            Arithmetic::Int8 => "a wider arithmetic for some of the figures".to_owned(),
            wider => wider.to_string(),
        };
        notice("note", &format!("--fast used {outcome}, because {reason}"));
    }
    view.fast(fast);
}

/// Whether the reader of standard output has gone, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Refuses a baseline that is not a number, and warns of cells that are not.
pub fn check_finite(measurements: &residuum::Measurements) -> Result<()> {
    check_figures(&measurements.baseline, &measurements.cells)
}

/// [`check_finite`], for figures that are held apart.
pub fn check_figures<'a>(
    baseline: &Figure,
    cells: impl IntoIterator<Item = &'a Figure>,
) -> Result<()> {
    if !baseline.mean.is_finite() {
        return Err(residuum::Error::NotFinite("the baseline".into()).into());
    }
    let lost = cells.into_iter().filter(|cell| !cell.mean.is_finite()).count();
    if lost > 0 {
        warning(&format!("{lost} of the figures are NaN or infinite; JSON shows them as null"));
    }
    Ok(())
}
