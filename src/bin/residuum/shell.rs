//! The terminal, as the methods see it. Nothing here panics when standard output or error is closed.

use std::{
    io::{self, Write},
    ops::ControlFlow,
    path::PathBuf,
    sync::{
        Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use residuum::{
    methods::Forms,
    text::printable,
    workspace::{Feedback, Frontend, ProgressLine, Wanted},
};

pub struct Shell {
    forms: Forms,
    /// The command line, quoted so that a shell can run it again.
    line: String,
    /// The file that is being downloaded, and its bar.
    download: Mutex<Option<(String, ProgressBar)>>,
    stream: Mutex<Stream>,
}

/// Text that is printed as it grows.
#[derive(Default)]
struct Stream {
    shown_bytes: usize,
    failure: Option<io::Error>,
}

impl Shell {
    pub fn new(forms: &Forms) -> Self {
        let words = std::env::args_os().skip(1).map(|word| quoted(&word.to_string_lossy()));
        let line = ["residuum".to_owned()].into_iter().chain(words).collect::<Vec<_>>().join(" ");
        Self { forms: forms.clone(), line, download: Mutex::default(), stream: Mutex::default() }
    }

    /// Whether all that was streamed could be printed.
    pub fn streamed(&self) -> io::Result<()> {
        self.stream
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .failure
            .take()
            .map_or(Ok(()), Err)
    }
}

impl Frontend for Shell {
    fn warning(&self, message: &str) {
        notice("warning", message);
    }

    fn notice(&self, kind: &str, message: &str) {
        notice(kind, message);
    }

    /// It moves a bar, or in a log adds a line each minute.
    fn progress(&self, what: &'static str) -> ProgressLine {
        let bar = bar("{msg} {wide_bar} {percent}%, {eta} left").with_message(what);
        let last_logged_minute = AtomicU64::new(0);
        Box::new(move |done, total| {
            if done < bar.position() {
                // Another pass has begun.
                bar.reset();
                last_logged_minute.store(0, Ordering::Relaxed);
            }
            bar.set_length(total);
            bar.set_position(done);
            let minutes = bar.elapsed().as_secs() / 60;
            if bar.is_hidden() && last_logged_minute.fetch_max(minutes, Ordering::Relaxed) < minutes
            {
                notice(what, &format!("{}%", 100 * done / total.max(1)));
            }
        })
    }

    /// It shows a bar, or a line where there is no terminal.
    fn download(&self, file: &str, done: u64, total: u64) {
        let mut current = self.download.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|(name, _)| name != file);
        let (_, bar) = current.get_or_insert_with(|| {
            let bar = bar("{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left")
                .with_message(printable(file));
            if bar.is_hidden() {
                notice("downloading", file);
            }
            (file.to_owned(), bar)
        });
        bar.set_length(total.max(done));
        bar.set_position(done);
        if total > 0 && done >= total {
            bar.finish_and_clear();
        }
    }

    fn streams(&self) -> bool {
        !self.forms.json
    }

    fn stream(&self, text: &str) -> ControlFlow<()> {
        let mut stream = self.stream.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(new) = text.get(stream.shown_bytes..).filter(|_| stream.failure.is_none()) {
            // Line breaks stay, and other controls are escaped.
            let new = new.split('\n').map(printable).collect::<Vec<_>>().join("\n");
            let mut out = io::stdout().lock();
            stream.failure = out.write_all(new.as_bytes()).and_then(|()| out.flush()).err();
            stream.shown_bytes = text.len();
        }
        // Once standard output has closed, only a file is a reason to go on.
        let has_file = self.wants_page() == Wanted::Yes || self.forms.csv.is_some();
        if stream.failure.is_some() && !has_file {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    }

    fn wants_page(&self) -> Wanted {
        if self.forms.html.is_some() || self.forms.svg.is_some() { Wanted::Yes } else { Wanted::No }
    }

    fn wants_csv(&self) -> Wanted {
        if self.forms.csv.is_some() { Wanted::Yes } else { Wanted::No }
    }

    fn command_line(&self) -> Option<&str> {
        Some(&self.line)
    }

    fn owns_process(&self) -> bool {
        true
    }

    fn cache(&self) -> Option<PathBuf> {
        Some(dirs::cache_dir()?.join("residuum"))
    }
}

/// A line on standard error. The message may quote users' text, which stays text.
pub fn notice(kind: &str, message: &str) {
    let lines: Vec<_> = message.lines().map(printable).collect();
    // There is nowhere left to report that this failed.
    let _ = writeln!(io::stderr(), "{kind}: {}", lines.join("\n  "));
}

/// Makes the warnings that the library logs part of the result.
pub fn take_logged_warnings(feedback: &Feedback) {
    struct Logger(Feedback);
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            self.0.log(record);
        }

        fn flush(&self) {}
    }
    if log::set_logger(Box::leak(Box::new(Logger(feedback.clone())))).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

/// A bar on standard error, if that is a terminal. It disappears when dropped.
fn bar(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("templates are literals");
    ProgressBar::new(0).with_style(style).with_finish(ProgressFinish::AndClear)
}

fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,/:@=+%".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
