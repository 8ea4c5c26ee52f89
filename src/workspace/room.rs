//! Room in the budget for a method's result.
//!
//! A method keeps that room before its work. The work then takes what is left, and if that is too
//! little, its refusal names a budget that holds both.

use super::{Wanted, Workspace};
use crate::{Cancel, Corpus, Error, Model, Reservation, Result};

/// The memory of one figure of a result, and what it takes besides in a page and in a row of CSV.
const FIGURE_BYTES: usize = 16;
const PAGE_FIGURE_BYTES: usize = 16;
const CSV_ROW_BYTES: usize = 96;
/// The memory of a listed token, as JSON, as a row of a table and as figures.
const ENTRY_BYTES: usize = 1536;
/// The same for a context of some twenty tokens, with their activations.
const CONTEXT_BYTES: usize = 12 << 10;
/// So few contexts are counted without asking whether a corpus has that many.
const FEW_CONTEXTS: usize = 64;
/// More than any machine has, and little enough that several such can be added.
const MOST_BYTES: usize = 1 << 50;

/// One part of a method's work, for [`Workspace::in_stages`].
pub type Stage<'a> = &'a dyn Fn(&Model) -> Result<()>;

impl Workspace {
    /// Keeps room for a table of so many figures, for as long as the reservation lives.
    ///
    /// # Errors
    /// If there is no model.
    pub fn room_for_figures(&self, figures: usize) -> Result<Reservation> {
        let if_asked = |wanted, bytes| if wanted == Wanted::Yes { bytes } else { 0 };
        let in_page = if_asked(self.frontend().wants_page(), PAGE_FIGURE_BYTES);
        let in_csv = if_asked(self.frontend().wants_csv(), CSV_ROW_BYTES);
        self.room(figures, FIGURE_BYTES + in_page + in_csv)
    }

    /// Likewise for a list of tokens, each with its text.
    ///
    /// # Errors
    /// If there is no model.
    pub fn room_for_list(&self, entries: usize) -> Result<Reservation> {
        self.room(entries, ENTRY_BYTES)
    }

    /// Likewise for some lists of the `top` tokens of the vocabulary.
    ///
    /// # Errors
    /// If there is no model.
    pub fn room_for_top(&self, lists: usize, top: usize) -> Result<Reservation> {
        self.room_for_list(lists.saturating_mul(top.min(self.weights()?.dims().vocab)))
    }

    /// Likewise for some lists of the `top` contexts in a corpus, of which each sequence gives one at most.
    ///
    /// # Errors
    /// If there is no model, or the corpus cannot be read.
    pub fn room_for_contexts(
        &self,
        lists: usize,
        top: usize,
        corpus: &dyn Corpus,
    ) -> Result<Reservation> {
        let contexts = match top {
            ..=FEW_CONTEXTS => top,
            _ => corpus.sequences().take(top).map(|one| one.map(|_| 1)).sum::<Result<usize>>()?,
        };
        self.room(lists.saturating_mul(contexts), CONTEXT_BYTES)
    }

    /// Likewise for things of any one size.
    ///
    /// # Errors
    /// If there is no model.
    pub fn room(&self, count: usize, bytes_each: usize) -> Result<Reservation> {
        Ok(self.weights()?.count_memory(count.saturating_mul(bytes_each).min(MOST_BYTES)))
    }

    /// Does work whose parts each ask for their memory when their turn comes. If one is refused, the
    /// refusal is that of the `stages` that needs most, so that the budget which it names serves all.
    ///
    /// The stages are asked on a model that is cancelled, so those that fit stop at their first pass.
    ///
    /// # Errors
    /// If `work` fails.
    pub fn in_stages<T>(
        &self,
        model: &Model,
        stages: &[Stage],
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let needed =
            |error: &Error| if let Error::Memory { needed, .. } = error { *needed } else { 0 };
        work().map_err(|refusal| {
            if needed(&refusal) == 0 {
                return refusal;
            }
            let stopped = Cancel::new();
            stopped.cancel();
            let model = model.with_cancel(&stopped);
            let others = stages.iter().filter_map(|stage| stage(&model).err());
            others.fold(
                refusal,
                |most, other| if needed(&other) > needed(&most) { other } else { most },
            )
        })
    }
}
