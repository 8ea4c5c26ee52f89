//! Causal attention, one row of scores for each query.
//!
//! A *query* here is one head of one row. The queries of one sequence that share a key-value head
//! form a task, or a few tasks if the threads need more. Keys and values are read from *pages*
//! (`pages.rs`). A task packs those that nothing has packed before, and then takes its queries six at
//! a time:
//!
//! ```text
//! for each block of queries:
//!     q       = the queries, after their norm and rotation
//!     scores  = scale · q · keysᵀ, softly capped if the layer has a cap
//!     weights = softmax(scores) over the keys that each query sees
//!     the caller may change the scores and the weights, and gets copies if it asked for them
//!     z       = weights · values
//! ```
//!
//! A score is summed over the head's dimensions in order, and an output over the visible keys in
//! order, both from zero with fused multiply-adds. Masked keys are skipped, not weighted by zero.
//! So a query's result does not depend on which other queries are computed with it.

mod backward;
mod layer;
mod pages;
mod products;
mod slices;
mod task;

pub(crate) use backward::ScoreChanges;
pub use layer::CausalAttention;
pub use pages::KeyValues;
pub(crate) use task::Sequences;
