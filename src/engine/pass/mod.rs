//! The forward pass. Start at `forward.rs`.
//!
//! | file | job |
//! |---|---|
//! | `plan` | which rows anything looks at |
//! | `rows` | one site's values for a batch |
//! | `edges` | edge patching |
//! | `state` | what every step ends with: interventions, reads and the count of work |
//! | `hooks` | a function that sees the whole batch |
//! | `skip`, `cost` | leaves small changes to the gradient, and counts the multiplications |
//! | `int8` | projections as changes in 8-bit integers |
//! | `steps`, `attention`, `recurrence`, `heads`, `neurons`, `experts` | the steps |
//! | `forward` | the transformer |
//! | `unembed` | the final norm and the logits |
//! | `footprint`, `wave` | the memory that a pass takes, and how runs are cut into batches within it |
//! | `batch` | hands the batches to the cores |
//! | `record` | traces |
//! | `prefixes` | computes a common beginning once |
//! | `execute`, `sequence`, `terms`, `preview` | the public calls |

mod attention;
mod batch;
mod cost;
mod edges;
mod execute;
mod experts;
mod footprint;
mod forward;
mod heads;
mod hooks;
mod int8;
mod neurons;
mod plan;
mod prefixes;
mod preview;
mod record;
mod recurrence;
mod rows;
mod sequence;
mod skip;
mod standing;
mod state;
mod steps;
mod swaps;
mod terms;
mod unembed;
mod wave;

pub(super) use batch::{Finished, execute, share_among_cores};
pub(super) use cost::planned_multiplications;
pub(super) use footprint::Footprint;
pub(super) use prefixes::begin_alike;
pub use preview::RowChange;
pub use sequence::Sequence;
pub(super) use skip::first_order;
pub use terms::Term;
pub(super) use unembed::{Unembedded, map_logits_from, map_normed};
pub(super) use wave::{Waiting, Wave};
