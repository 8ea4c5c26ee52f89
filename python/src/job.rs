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
use residuum::{
    Error, Result,
    text::printable,
    workspace::{Feedback, Frontend, ProgressLine},
};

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

/// Python, as the library's methods see it.
#[derive(Clone)]
struct Caller {
    messages: Sender<Message>,
    progress: Arc<Mutex<Progress>>,
}

impl Caller {
    /// Has Python's thread do something in its turn. After an interruption nobody is listening.
    fn tell(&self, call: impl FnOnce(Python<'_>) -> PyResult<()> + Send + 'static) {
        let _ = self.messages.send(Message::Call(Box::new(call)));
    }

    fn report(&self, what: &str, done: u64, total: u64) {
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner) = (what.into(), done, total);
    }
}

impl Frontend for Caller {
    fn warning(&self, message: &str) {
        let message = message.to_owned();
        self.tell(move |py| errors::warn(py, &message));
    }

    fn notice(&self, kind: &str, message: &str) {
        let words = (kind.to_owned(), message.to_owned());
        self.tell(move |py| {
            py.import("residuum._progress")?.call_method1("notice", words).map(drop)
        });
    }

    fn progress(&self, what: &'static str) -> ProgressLine {
        let caller = self.clone();
        Box::new(move |done, total| caller.report(what, done, total))
    }

    fn download(&self, file: &str, done: u64, total: u64) {
        self.report(&format!("downloading {}", printable(file)), done, total);
    }
}

/// A job's line to the thread that waits for it.
#[derive(Clone)]
pub struct Link {
    pub feedback: Feedback,
    caller: Arc<Caller>,
}

impl Link {
    /// Has Python's thread run `call`, and waits for its result. An exception there ends the job,
    /// and is raised to the job's caller as it is.
    pub fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(Python<'_>) -> PyResult<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = mpsc::channel();
        self.caller.tell(move |py| {
            // The job is blocked on the answer, so it cannot have stopped listening.
            let _ = reply.send(call(py)?);
            Ok(())
        });
        answer.recv().map_err(|_| Error::Cancelled)
    }

    /// Notes how far the work has come.
    pub fn report(&self, what: &str, done: u64, total: u64) {
        self.caller.report(what, done, total);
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
    let caller = Arc::new(Caller { messages, progress: progress.clone() });
    let link = Link { feedback: Feedback::new(caller.clone()), caller };
    let cancel = link.feedback.cancel.clone();
    let pool = pools::take(py)?;
    pool.spawn(link.feedback.clone(), move || {
        // A panic that reached the pool would abort the interpreter.
        let result = match catch_unwind(AssertUnwindSafe(|| work(&link))) {
            Ok(result) => result.map_err(errors::exception),
            Err(panic) => Err(errors::of_panic(panic)),
        };
        // After an interruption nobody is waiting.
        let _ = link.caller.messages.send(Message::Done(result));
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
            Err(RecvTimeoutError::Timeout) => {}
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
