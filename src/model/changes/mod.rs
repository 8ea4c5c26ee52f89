//! What to change and where, in terms that fit any prompt. The engine turns these into
//! interventions on one prompt. They lie here because a model can hold some for all its runs.

mod example;
mod indices;
mod pairs;
mod part;
mod places;
mod standing;
mod subspace;
mod target;

pub use example::Example;
pub use indices::{Indices, Selection};
#[cfg(feature = "text")]
pub(crate) use pairs::Shown;
pub(crate) use part::Part;
pub use places::{At, Place};
pub(crate) use places::{absolute, resolve_position};
pub(crate) use standing::Standing;
pub use subspace::Subspace;
pub use target::{Target, Verb};
