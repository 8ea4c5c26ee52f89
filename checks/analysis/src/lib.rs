//! The methods of `src/analysis`, compiled as if a stranger had written them.
//!
//! Here `crate::` reaches only what residuum exports, so this crate fails to compile as soon as a
//! method uses a private item. Run `cargo check -p analysis-is-public`.

pub use residuum::{control::*, experiments::*, gradients::*, targets::*, *};

#[path = "../../../src/analysis/mod.rs"]
pub mod analysis;

// The macros are shorthand for code that anyone could write, and are compiled here afresh.
#[path = "../../../src/macros.rs"]
mod macros;

mod error {
    pub(crate) use crate::macros::ensure;
}
