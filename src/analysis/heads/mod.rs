//! What attention heads look for and write, from their weights and from their patterns.
//!
//! A head is given as its layer and its index. Tables are by layer, then head. They have NaN for a
//! head that only other layers have, and for a DeltaNet's, which has neither a pattern nor fixed circuits.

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

use crate::{Dims, Model, Result, SiteKind, weights::Qkv};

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

/// Refuses a head that has no pattern, and so no QK or OV circuit.
fn check_attends(model: &Model, (layer, head): Head) -> Result<()> {
    model.check_head(SiteKind::Pattern.at(layer), head)
}

/// How many of a layer's heads have a pattern.
fn attending(model: &Model, layer: usize) -> usize {
    let pattern = SiteKind::Pattern.at(layer);
    pattern.heads(model.dims()).filter(|_| model.has_site(pattern)).unwrap_or(0)
}

/// Every head that has a pattern, in order.
pub fn with_patterns(model: &Model) -> Vec<Head> {
    let of_layer = |layer| (0..attending(model, layer)).map(move |head| (layer, head));
    (0..model.dims().layers).flat_map(of_layer).collect()
}

/// The layer whose input a layer's queries, keys or values are projected from.
fn reading_layer(model: &Model, layer: usize, input: Qkv) -> usize {
    model.attended(layer, input).layer().unwrap_or(layer)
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
