//! What implementations are checked against, this crate's included: a plain `f64` model and exact
//! sums. They share no arithmetic with the engine but the rotary frequencies, which the tests
//! hold to transformers.
//!
//! To test another implementation, hand over whichever of its activations you have:
//!
//! ```
//! use residuum::{Model, SiteKind, reference::{Dump, Precision, verify_against}};
//!
//! # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
//! let (tokens, site) = ([3, 14, 15], SiteKind::MlpOut.at(1));
//! # let theirs = model.trace(&tokens)?.activations(site)?.as_slice().to_vec();
//! let mut dump = Dump::new(&model, &tokens)?;
//! dump.insert(site, theirs)?; // a Vec<f32>, positions first
//! dump.insert_logits(model.logits(&tokens)?)?; // every row, or the last
//! let report = verify_against(&dump, Precision::F32)?;
//! assert!(report.ok(), "{report}");
//! # Ok::<(), residuum::Error>(())
//! ```

mod causes;
mod dump;
mod evidence;
mod exact;
mod given;
mod measure;
mod mistakes;
mod names;
mod noise;
mod own;
mod pass;
mod plain;
mod point;
mod precision;
mod report;
mod resolution;
mod step;
mod table;
mod verify;

pub use dump::Dump;
pub use exact::ExactSum;
pub use own::verify;
#[cfg(feature = "analysis")]
pub(crate) use own::verify_own;
pub use plain::{forward, pattern};
pub use precision::Precision;
pub use report::{Check, Fault, Report, Verdict};
pub use table::Table;
pub use verify::verify_against;
