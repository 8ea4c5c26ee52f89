//! Where a method's warnings and progress go while it runs.

use std::{ops::ControlFlow, path::PathBuf, sync::Arc};

use crate::{Cancel, Warnings};

/// Is told how much of a piece of work is done, and how much there is in all. The work ends when this
/// is dropped.
pub type ProgressLine = Box<dyn Fn(u64, u64) + Sync>;

/// Whether a result will be asked for in some form. Work that only a page shows is spared without one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wanted {
    /// It will not.
    No,
    /// It may be, as in a notebook. Only cheap work is done for it.
    Maybe,
    /// It has been.
    Yes,
}

/// The program that calls the methods: the shell, Python or your own. Each function has a default
/// that suits a library.
pub trait Frontend: Send + Sync {
    /// Shows a warning that has not been shown yet. The result carries it too.
    fn warning(&self, message: &str) {
        log::warn!("{message}");
    }

    /// Shows something that says nothing against the result, under a word such as `note`.
    fn notice(&self, kind: &str, message: &str) {
        log::info!("{kind}: {message}");
    }

    /// Starts to show the progress of some work, such as `running`.
    fn progress(&self, _what: &'static str) -> ProgressLine {
        Box::new(|_, _| ())
    }

    /// Shows how many of a file's bytes have been downloaded.
    fn download(&self, _file: &str, _done: u64, _total: u64) {}

    /// Whether text is shown as it is generated, by [`stream`](Self::stream).
    fn streams(&self) -> bool {
        false
    }

    /// Shows the new end of a text that grows. It breaks if nobody wants the rest.
    fn stream(&self, _text: &str) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }

    /// Whether the result's page will be asked for.
    fn wants_page(&self) -> Wanted {
        Wanted::Maybe
    }

    /// Whether its CSV will.
    fn wants_csv(&self) -> Wanted {
        Wanted::Maybe
    }

    /// What was typed to get this result, if it can be typed again.
    fn command_line(&self) -> Option<&str> {
        None
    }

    /// Whether the process does nothing else, so that a budget of memory is for all of it.
    fn owns_process(&self) -> bool {
        false
    }

    /// Where a method may keep what a later call can use, if its caller names no folder.
    fn cache(&self) -> Option<PathBuf> {
        None
    }
}

/// The line between one piece of work and its [`Frontend`]. Clones share the warnings and the switch.
#[derive(Clone)]
pub struct Feedback {
    /// Who is told.
    pub frontend: Arc<dyn Frontend>,
    /// Every warning so far. They go into the result, its page and whatever is saved.
    pub warnings: Warnings,
    /// Stops the work.
    pub cancel: Cancel,
}

impl Feedback {
    /// With no warnings yet.
    pub fn new(frontend: Arc<dyn Frontend>) -> Self {
        Self { frontend, warnings: Warnings::default(), cancel: Cancel::new() }
    }

    /// Keeps a warning for the result, and shows it unless it has been shown.
    pub fn warn(&self, message: &str) {
        if self.warnings.add(message) {
            self.frontend.warning(message);
        }
    }

    /// Keeps warnings of earlier work for the result. They have been shown already.
    pub fn inherit(&self, earlier: &Warnings) {
        for warning in earlier.to_vec() {
            self.warnings.add(&warning);
        }
    }

    /// For a front end's logger: makes a warning that this crate has logged one of the result's.
    pub fn log(&self, record: &log::Record) {
        let message = record.args().to_string();
        match record.target() {
            // A download's retries say nothing of the result.
            target if target.ends_with("::retry") => self.frontend.warning(&message),
            target if target.starts_with("residuum") => self.warn(&message),
            _ => {}
        }
    }
}

/// Warnings and notices go to the `log` crate, and progress nowhere.
impl Default for Feedback {
    fn default() -> Self {
        struct Logged;
        impl Frontend for Logged {}
        Self::new(Arc::new(Logged))
    }
}
