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
//! let report = verify_against(&dump, Precision::F32)?;
//! assert!(report.ok(), "{report}");
//! # Ok::<(), residuum::Error>(())
//! ```

mod dump;
mod exact;
mod noise;
mod plain;
mod report;
mod verify;

pub use dump::Dump;
pub use exact::ExactSum;
pub use noise::Precision;
pub use plain::{Table, forward, pattern};
pub use report::{Check, Report, Verdict};
pub use verify::{verify, verify_against};
