//! How the free memory is divided. Every fraction of a budget is chosen here.
//!
//! A share is of what is free when it is asked for. Whoever takes one reserves it, so the shares of
//! nested calls shrink in turn, and never add up to more than the budget.

use super::transformer::Model;

/// What some memory is for. The longer it is held, and the more that has to run beside it, the less
/// of the free memory it may take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// A method's main table, where one that is too small costs another pass over a corpus.
    MainTable,
    /// Scratch that is kept idle while a [`Block`](Self::Block) is filled.
    IdleScratch,
    /// The traces of a chunk of prompts, or a table that saves computing something again.
    Traces,
    /// The batches that run at once.
    Batches,
    /// The backward pass, beside which a trace may have to be recomputed.
    Gradients,
    /// A block of things that passes will fill or use, such as logits.
    Block,
    /// What outlives the call that makes it, as rounded weights and completed traces do.
    Cache,
    /// What runs report, while it waits to be handed over.
    Results,
    /// The traces of beginnings that several prompts have in common.
    Prefixes,
    /// What each sequence of a chunk holds beside its trace, such as its cells' figures.
    Figures,
}

impl Purpose {
    /// The part of some free bytes that this may take.
    pub fn share_of(self, free: usize) -> usize {
        let (numerator, denominator) = match self {
            Self::MainTable | Self::IdleScratch => (2, 3),
            Self::Traces | Self::Batches | Self::Gradients => (1, 2),
            Self::Block | Self::Cache => (1, 3),
            Self::Results | Self::Prefixes => (1, 4),
            Self::Figures => (1, 8),
        };
        free / denominator * numerator
    }
}

impl Model {
    /// The bytes that may be taken for some purpose, once `beside` bytes have been set aside.
    pub fn room_for(&self, purpose: Purpose, beside: usize) -> usize {
        purpose.share_of(self.free_memory().saturating_sub(beside))
    }

    /// How many things of one size to hold at a time, as a [block](Purpose::Block): from 1 to `most`.
    pub fn how_many_fit(&self, bytes_each: usize, most: usize) -> usize {
        (self.room_for(Purpose::Block, 0) / bytes_each.max(1)).min(most).max(1)
    }
}
