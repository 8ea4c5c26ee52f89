//! The logit lens.

use super::{Ranked, jacobian::JacobianLens};
use crate::{Logits, Model, Output, Result, Run, SiteKind, top_tokens};

/// What the model would predict at one position if it stopped after some layer.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let by_layer = residuum::analysis::lens(&model, &[5, 17, 42], 3)?;
/// let prediction = &by_layer[0][2];
/// let (_token, logit) = prediction.top[0];
/// assert!(prediction.probability(logit) <= 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The likeliest tokens, with their logits.
    pub top: Ranked,
    /// What turns a logit into a log probability, when subtracted from it.
    pub log_sum: f64,
}

impl Prediction {
    /// The probability of a token that has this logit.
    pub fn probability(&self, logit: f32) -> f64 {
        (f64::from(logit) - self.log_sum).exp()
    }
}

/// The `count` likeliest tokens after each layer and at each position, with the final norm applied
/// afresh to that layer's output. The last layer's are the model's own prediction.
///
/// # Errors
/// If the prompt does not fit the model, or a logit is not finite.
pub fn lens(model: &Model, tokens: &[u32], count: usize) -> Result<Vec<Vec<Prediction>>> {
    lens_through(None, model, tokens, count)
}

/// The layers that a lens reads. Without one of Jacobians, it is the logit lens.
pub(super) fn layers_of(through: Option<&JacobianLens>, model: &Model) -> Result<Vec<usize>> {
    through.map_or_else(|| Ok((0..model.dims().layers).collect()), |lens| lens.layers(model))
}

/// What `each` makes of the logits for each of those layers, which a run has read, and then each position.
pub(super) fn unembed_layers<T: Send>(
    through: Option<&JacobianLens>,
    model: &Model,
    output: &Output,
    positions: &[usize],
    each: impl Fn(usize, &[f32]) -> T + Sync,
) -> Result<Vec<T>> {
    let of_layers = output.reads().iter();
    let mut rows = Vec::from_iter(
        of_layers.flat_map(|table| positions.iter().map(|&position| &table[position])),
    );
    let mut carried = Vec::new();
    let _carried =
        through.map(|_| model.count_memory(rows.len() * model.dims().d_model * size_of::<f32>()));
    if let Some(lens) = through {
        for (layer, rows) in
            lens.layers(model)?.into_iter().zip(rows.chunks(positions.len().max(1)))
        {
            carried.extend(lens.carry(model, layer, rows)?);
        }
    }
    // Only the last layer has no matrix, so its rows stay.
    rows.iter_mut()
        .zip(carried.iter().flat_map(|matrix| matrix.iter()))
        .for_each(|(row, new)| *row = new);
    model.unembed(&rows, each)
}

pub(super) fn lens_through(
    through: Option<&JacobianLens>,
    model: &Model,
    tokens: &[u32],
    count: usize,
) -> Result<Vec<Vec<Prediction>>> {
    let layers = layers_of(through, model)?;
    let sites = layers.iter().map(|&layer| SiteKind::ResidPost.at(layer));
    let listed = (model.dims().layers * tokens.len()).saturating_mul(count.min(model.dims().vocab));
    // The pass is refused if it does not fit beside the lists.
    let _listed = model.count_memory(listed * size_of::<(u32, f32)>());
    let streams = model.run(Run::new(tokens).read_all(sites).logits(Logits::None))?;
    let positions = Vec::from_iter(0..tokens.len());
    let predictions = unembed_layers(through, model, &streams, &positions, |_, logits| {
        let top = top_tokens(logits, count)?;
        Ok(Prediction { top, log_sum: model.kernels().log_sum_exp(logits) })
    })?;
    let mut predictions = predictions.into_iter();
    layers.iter().map(|_| predictions.by_ref().take(tokens.len()).collect()).collect()
}
