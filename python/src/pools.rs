//! A pool of threads for each call that is under way.
//!
//! Rayon's one global pool would not do. A metric that runs the model would wait for the very
//! threads that are waiting for it, and the child of a `fork` would wait for threads that it lacks.

use std::{
    cell::OnceCell,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use pyo3::{exceptions::PyOSError, prelude::*};
use rayon::{ThreadPool, ThreadPoolBuilder};
use residuum::workspace::Feedback;

use crate::errors::InputError;

const MOST_THREADS: usize = 1024;

/// Enough for a call, and for the calls that its hooks make.
const MOST_IDLE: usize = 2;

/// The line of the call that a pool is working for.
type Serving = Arc<Mutex<Option<Feedback>>>;

thread_local! {
    static SERVING: OnceCell<Serving> = const { OnceCell::new() };
}

pub struct Pool {
    threads: ThreadPool,
    serving: Serving,
}

impl Pool {
    /// Starts some work. What the library logs on the pool's threads is then that call's, however many
    /// others are under way.
    pub fn spawn(&self, feedback: Feedback, work: impl FnOnce() + Send + 'static) {
        *self.serving.lock().unwrap_or_else(PoisonError::into_inner) = Some(feedback);
        self.threads.spawn(work);
    }
}

/// Makes the warnings that the library logs part of their call's result.
pub fn take_logged_warnings() {
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            let feedback = SERVING.with(|serving| serving.get()?.lock().ok()?.clone());
            feedback.iter().for_each(|feedback| feedback.log(record));
        }

        fn flush(&self) {}
    }
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Warn);
    }
}

struct Pools {
    /// The process whose threads these are.
    process: u32,
    /// Zero leaves the number to rayon.
    threads: usize,
    idle: Vec<Pool>,
}

/// The lock is held only together with the GIL, so no thread has it while another forks.
fn pools(_: Python<'_>) -> MutexGuard<'static, Pools> {
    static POOLS: Mutex<Pools> = Mutex::new(Pools { process: 0, threads: 0, idle: Vec::new() });
    let mut pools = POOLS.lock().unwrap_or_else(PoisonError::into_inner);
    if pools.process != std::process::id() {
        pools.process = std::process::id();
        // Dropping a pool would signal the parent's threads, through locks that they may have held.
        std::mem::forget(std::mem::take(&mut pools.idle));
    }
    pools
}

pub fn take(py: Python<'_>) -> PyResult<Pool> {
    let mut pools = pools(py);
    if let Some(idle) = pools.idle.pop() {
        return Ok(idle);
    }
    let serving = Serving::default();
    let of_threads = serving.clone();
    let start = move |_| SERVING.with(|own| drop(own.set(of_threads.clone())));
    let threads = ThreadPoolBuilder::new().num_threads(pools.threads).start_handler(start).build();
    let threads =
        threads.map_err(|error| PyOSError::new_err(format!("cannot start threads: {error}")))?;
    Ok(Pool { threads, serving })
}

pub fn give_back(py: Python<'_>, pool: Pool) {
    let mut pools = pools(py);
    let has_the_size = pools.threads == 0 || pools.threads == pool.threads.current_num_threads();
    if has_the_size && pools.idle.len() < MOST_IDLE {
        pools.idle.push(pool);
    }
}

/// Use this many threads in each later call. By default there is one for each core. No result
/// depends on the number.
#[pyfunction]
pub fn set_num_threads(py: Python<'_>, threads: isize) -> PyResult<()> {
    let problem = || format!("the threads are from 1 to {MOST_THREADS}, not {threads}");
    let count = usize::try_from(threads).ok().filter(|count| (1..=MOST_THREADS).contains(count));
    let mut pools = pools(py);
    pools.threads = count.ok_or_else(|| InputError::new_err(problem()))?;
    pools.idle.clear();
    Ok(())
}

/// The number of threads that a call uses.
#[pyfunction]
pub fn get_num_threads(py: Python<'_>) -> PyResult<usize> {
    let pool = take(py)?;
    let threads = pool.threads.current_num_threads();
    give_back(py, pool);
    Ok(threads)
}
