//! One budget for the private memory of a model and its clones.
//!
//! Whatever is large holds a [`Reservation`] for as long as it lives: a trace's tables, the batches
//! that are running, rounded or edited weights, a method's own tables. Work that can be cut takes
//! a [share](super::planner) of what is still free, so nested calls need not know of each other. Work that cannot
//! be cut is refused before it starts.

use std::{fmt::Display, sync::atomic::Ordering};

use super::{
    ledger::{MARGIN, Reservation},
    transformer::Model,
};
use crate::{Error, Result};

/// Any process takes this much, so work that needs no more is never refused.
const LEAST_BYTES: usize = 4 << 20;
/// What a program takes before any work, and each of its threads for a stack, packed weights, and the
/// freed blocks that the allocator keeps for it.
const PROGRAM_BYTES: usize = 7 << 20;
const THREAD_BYTES: usize = 2 << 20;

impl Model {
    /// Like [`with_memory`](Self::with_memory), for a budget that the whole process has to keep.
    /// Some of it is left to the program itself, and to the threads of the current pool.
    #[must_use]
    pub fn with_process_memory(&self, bytes: usize) -> Self {
        let mut model = self.with_memory(bytes);
        model.budget.overhead = PROGRAM_BYTES + THREAD_BYTES * rayon::current_num_threads();
        model
    }

    /// The bytes of the [budget](Self::with_memory) that nothing holds now, or `usize::MAX`
    /// without one.
    pub fn free_memory(&self) -> usize {
        self.budget.total.map_or(usize::MAX, |total| self.budget.left_of(total))
    }

    /// Whether so many more bytes would stay within the budget.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let budget = &self.budget;
        let least = budget.overhead + LEAST_BYTES;
        budget.total.is_none_or(|total| bytes <= budget.left_of(total.max(least)))
    }

    /// Refuses work that needs more bytes than are free. `what` names it in the message.
    ///
    /// # Errors
    /// [`Error::Memory`], with the budget that would do.
    pub fn check_memory(&self, what: impl Display, bytes: usize) -> Result<()> {
        let Some(total) = self.budget.total.filter(|_| !self.has_room_for(bytes)) else {
            return Ok(());
        };
        let in_all = bytes.saturating_add(self.budget.taken.load(Ordering::Relaxed));
        let needed = in_all.saturating_add(in_all.div_ceil(MARGIN - 1) + self.budget.overhead);
        Err(Error::Memory { what: what.to_string(), needed: needed as u64, budget: total as u64 })
    }

    /// Counts memory that you are about to take against the budget, so that passes leave it alone.
    ///
    /// # Errors
    /// As for [`check_memory`](Self::check_memory).
    pub fn reserve(&self, what: impl Display, bytes: usize) -> Result<Reservation> {
        self.check_memory(what, bytes)?;
        Ok(self.make_room(bytes))
    }

    /// Counts memory that is taken already, or that is taken whatever the budget.
    pub fn count_memory(&self, bytes: usize) -> Reservation {
        // Without a budget nothing reads the count, and a size may be past any sum.
        let bytes = if self.budget.total.is_some() { bytes } else { 0 };
        self.budget.taken.fetch_add(bytes, Ordering::Relaxed);
        Reservation { taken: self.budget.taken.clone(), bytes }
    }

    /// Counts memory that has been checked, and frees the passes' idle scratch if that is in its way.
    pub(crate) fn make_room(&self, bytes: usize) -> Reservation {
        let reservation = self.count_memory(bytes);
        if self.budget.total.is_some() {
            self.scratch.keep_within(self.free_memory());
        }
        reservation
    }
}
