//! Runs the library's work on other threads, while Python's thread waits without the GIL.
//!
//! ```text
//! Python's thread                         a pool of threads
//!     start the job  ------------------->     the work
//!     until it is done:
//!         wait a moment for a message <--     "call this hook", "warn of this", "done"
//!         look for Ctrl-C
//!         show progress
//! ```
//!
//! A job owns all that it reads, and only Python's thread touches Python. So after Ctrl-C, or an
//! exception in a hook, that thread can return at once. The job stops at its next layer.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use residuum::{Cancel, Error, Result, Warnings, text::printable};

use crate::{errors, pools};

/// How often the waiting thread looks for Ctrl-C.
const TICK: Duration = Duration::from_millis(50);

/// A job that ends sooner than this shows no progress.
const PATIENCE: Duration = Duration::from_secs(1);

type Call = Box<dyn FnOnce(Python<'_>) -> PyResult<()> + Send>;
type Output = Box<dyn Any + Send>;

enum Message {
    Call(Call),
    Done(PyResult<Output>),
}

/// What is being done, how much of it is done, and how much there is in all.
type Progress = (String, u64, u64);

/// A job's line to the thread that waits for it.
#[derive(Clone)]
pub struct Link {
    pub cancel: Cancel,
    pub warnings: Warnings,
    messages: Sender<Message>,
    progress: Arc<Mutex<Progress>>,
}

impl Link {
    /// Has Python's thread run `call`, and waits for its result. An exception there ends the job,
    /// and is raised to the job's caller as it is.
    pub fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(Python<'_>) -> PyResult<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        let call: Call = Box::new(move |py| {
            // The job is blocked on the answer, so it cannot have stopped listening.
            let _ = reply.send(call(py)?);
            Ok(())
        });
        self.messages.send(Message::Call(call)).map_err(|_| Error::Cancelled)?;
        answer.recv().map_err(|_| Error::Cancelled)
    }

    /// Issues each as a Python warning.
    pub fn warn(&self, warnings: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        warnings
            .into_iter()
            .map(Into::into)
            .filter(|warning: &String| self.warnings.add(warning))
            .try_for_each(|warning: String| self.call(move |py| errors::warn(py, &warning)))
    }

    /// Notes how far the work has come.
    pub fn report(&self, what: &str, done: u64, total: u64) {
        let mut progress = self.progress.lock().unwrap_or_else(PoisonError::into_inner);
        *progress = (what.into(), done, total);
    }

    /// [`report`](Self::report), as the library takes it.
    pub fn progress(&self, what: &'static str) -> impl Fn(u64, u64) + Sync {
        move |done, total| self.report(what, done, total)
    }

    /// The same for the files of a download. It may outlive the job.
    pub fn downloads(&self) -> impl Fn(&str, u64, u64) + Send + Sync + use<> {
        let link = self.clone();
        move |file, done, total| {
            link.report(&format!("downloading {}", printable(file)), done, total)
        }
    }
}

/// Does some work as a job, and returns its result.
pub fn run<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce(&Link) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let output = run_boxed(py, Box::new(|link| Ok(Box::new(work(link)?))))?;
    Ok(*output.downcast().expect("the job returned a `T`"))
}

type Work = Box<dyn FnOnce(&Link) -> Result<Output> + Send>;

fn run_boxed(py: Python<'_>, work: Work) -> PyResult<Output> {
    let (messages, mut inbox) = mpsc::channel();
    let progress = Arc::new(Mutex::new(("running".into(), 0, 0)));
    let cancel = Cancel::new();
    let link = Link {
        cancel: cancel.clone(),
        warnings: Warnings::default(),
        messages,
        progress: progress.clone(),
    };

    let pool = pools::take(py)?;
    pool.spawn(move || {
        // A panic that reached the pool would abort the interpreter.
        let result = match catch_unwind(AssertUnwindSafe(|| work(&link))) {
            Ok(result) => result.map_err(errors::exception),
            Err(panic) => Err(errors::of_panic(panic)),
        };
        // After an interruption nobody is waiting.
        let _ = link.messages.send(Message::Done(result));
    });

    let mut line = None;
    let waited = wait(py, &mut inbox, &progress, &mut line);
    match &waited {
        Ok(_) => pools::give_back(py, pool),
        Err(_) => cancel.cancel(),
    }
    let closed = line.map(|line| line.call_method0("close")).transpose();
    let output = waited??;
    closed?;
    errors::warn_of_logged(py)?;
    Ok(output)
}

/// Serves a job until it is done. The outer error is an exception that interrupted it.
fn wait<'py>(
    py: Python<'py>,
    inbox: &mut Receiver<Message>,
    progress: &Mutex<Progress>,
    line: &mut Option<Bound<'py, PyAny>>,
) -> PyResult<PyResult<Output>> {
    let start = Instant::now();
    loop {
        let inbox = &mut *inbox;
        match py.detach(move || inbox.recv_timeout(TICK)) {
            Ok(Message::Done(result)) => return Ok(result),
            Ok(Message::Call(call)) => call(py)?,
            Err(RecvTimeoutError::Timeout) => errors::warn_of_logged(py)?,
            Err(RecvTimeoutError::Disconnected) => {
                return Err(PyRuntimeError::new_err("the work ended without a result"));
            }
        }
        py.check_signals()?;
        if start.elapsed() > PATIENCE {
            let line = match line {
                Some(line) => line,
                None => line.insert(py.import("residuum._progress")?.call_method0("Line")?),
            };
            let (what, done, total) =
                progress.lock().unwrap_or_else(PoisonError::into_inner).clone();
            line.call_method1("show", (what, done, total, start.elapsed().as_secs_f64()))?;
        }
    }
}
