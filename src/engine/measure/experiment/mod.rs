//! Measuring sets of changes over the prompts of a task.
//!
//! A *cell* is one set of changes, and gets one figure: the mean of a metric over the prompts.
//!
//! | file | job |
//! |---|---|
//! | `source`, `tally` | where values come from, and means over the prompts |
//! | `prompt`, `chunk` | a traced prompt, what a cell's targets mean on it, and some such prompts |
//! | `scores` | runs the cells on a chunk |
//! | `settings` | the model, the task, the source and the metric |
//! | `needs` | what some cells need of each prompt, checked before anything runs |
//! | `fit` | how many prompts fit the budget, and what their traces can keep |
//! | `tracer` | traces as many prompts as may be in memory together |
//! | `session` | the loop: trace a chunk, score it, add it to the means |
//! | `layout` | what each cell of a sweep changes |
//! | `measure`, `sweep` | the public calls |

mod chunk;
mod fit;
mod layout;
mod measure;
mod needs;
mod prompt;
mod scores;
mod session;
mod settings;
mod source;
mod sweep;
mod tally;
mod tracer;

pub use chunk::Chunk;
pub use layout::{Axis, Columns, GridLayout};
pub use needs::Needs;
pub use prompt::TracedPrompt;
pub use scores::Scores;
pub use settings::Experiment;
pub use source::Source;
pub use sweep::{Grid, Sweep};
pub use tally::{Figure, Measurements};
