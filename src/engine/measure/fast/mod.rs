//! Measuring approximately: small changes are left to the gradient, and the rest computed in int8.
//!
//! | file | job |
//! |---|---|
//! | `guide` | a trace's gradients, and how a run's ledger reads in the metric's units |
//! | `attempt` | runs some cells, each at a precision of its own |
//! | `doubt` | how far off a figure may be |
//! | `search` | finds the precision that each cell needs, and checks a sample |
//! | `settings` | what the caller asks for, and is told |

mod attempt;
mod doubt;
mod guide;
mod search;
mod settings;

pub use attempt::Attempt;
pub(super) use attempt::{Account, Entry, Precision, Request, Trial, place_of, score_entries};
pub use guide::Guide;
pub(super) use guide::{Guided, Reach};
pub(super) use search::{PILOT_TOKENS, Size};
pub use settings::{Fast, FastReport, Widened};
