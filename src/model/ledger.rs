//! The count of the memory that is taken. `budget.rs` has the model's methods that read it.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

/// One part in this many is left for what the allocator holds back, and for small things.
pub(super) const MARGIN: usize = 16;

/// The most private memory that may be taken, and how much of it is.
#[derive(Clone, Debug, Default)]
pub(crate) struct Budget {
    pub(super) total: Option<usize>,
    /// The part of the total that the process takes for itself.
    pub(super) overhead: usize,
    pub(super) taken: Arc<AtomicUsize>,
}

impl Budget {
    pub fn of(bytes: usize) -> Self {
        Self { total: (bytes != usize::MAX).then_some(bytes), ..Self::default() }
    }

    pub fn total(&self) -> Option<usize> {
        self.total
    }

    /// What a total leaves, after the overhead, the margin and what is taken.
    pub(super) fn left_of(&self, total: usize) -> usize {
        let for_work = total.saturating_sub(self.overhead);
        (for_work - for_work / MARGIN).saturating_sub(self.taken.load(Ordering::Relaxed))
    }
}

/// Memory that counts against a model's budget until this is dropped. See
/// [`Model::reserve`](crate::Model::reserve).
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let model = model.with_memory(64 << 20);
/// let table = model.reserve("my table", 40 << 20)?;
/// assert!(model.reserve("another", 40 << 20).is_err());
/// drop(table);
/// assert!(model.reserve("another", 40 << 20).is_ok());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "the memory counts only while this lives"]
pub struct Reservation {
    pub(super) taken: Arc<AtomicUsize>,
    pub(super) bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.taken.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
