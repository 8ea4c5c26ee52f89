//! What attention heads look for and write, from their weights and from their patterns.
//!
//! A head is given as its layer and its index. Tables are by layer, then head.

mod circuits;
mod compose;
mod lookup;
mod scores;
mod vocabulary;

pub use circuits::{SingularDirection, copying, ov, ov_directions, qk};
pub use compose::{Composition, compose, compose_into};
pub use lookup::{Lookup, LookupScore, Lookups, lookup};
use rayon::prelude::*;
pub use scores::{HeadScores, answer_attention, repeated_tokens, scores};
pub use vocabulary::{Trigram, looks_for, trigrams, writes};

use crate::{Dims, Model, Result, SiteKind};

/// A layer and a head in it.
///
/// ```
/// use residuum::analysis::heads::{self, Head};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let head: Head = (1, 2);
/// assert!(heads::ov(&model, head)?.norm() > 0.0);
/// # Ok::<(), residuum::Error>(())
/// ```
pub type Head = (usize, usize);

/// Refuses a head that the model lacks.
pub(super) fn check(model: &Model, (layer, head): Head) -> Result<()> {
    model.check_head(SiteKind::Z.at(layer), head)
}

/// Reads `9.6`.
pub(super) fn parse(text: &str) -> Option<Head> {
    let (layer, head) = text.trim().split_once('.')?;
    Some((layer.parse().ok()?, head.parse().ok()?))
}

/// A table of one value for each head.
fn table<T>(dims: &Dims, mut value: impl FnMut(Head) -> T) -> Vec<Vec<T>> {
    (0..dims.layers)
        .map(|layer| (0..dims.heads).map(|head| value((layer, head))).collect())
        .collect()
}

/// [`table`], in parallel, of values that may fail.
fn try_table<T: Send>(
    dims: &Dims,
    value: impl Fn(Head) -> Result<T> + Sync,
) -> Result<Vec<Vec<T>>> {
    let layer = |layer| (0..dims.heads).into_par_iter().map(|head| value((layer, head))).collect();
    (0..dims.layers).map(layer).collect()
}
