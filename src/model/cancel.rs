//! Stopping long work from another thread.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

/// A switch that stops a model's passes. Clones share it.
///
/// Every pass looks at it between layers, so it stops any method that runs the model.
///
/// ```
/// use residuum::{Error, Model, control::Cancel};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let cancel = Cancel::new();
/// let model = model.with_cancel(&cancel);
/// cancel.cancel(); // from any thread
/// assert!(matches!(model.logits(&[5, 17]), Err(Error::Cancelled)));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Cancel(Arc<AtomicBool>);

impl Cancel {
    /// A switch that has not been thrown.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes every pass that is running, and every later one, fail with
    /// [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Whether [`cancel`](Self::cancel) has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
