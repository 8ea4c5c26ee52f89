//! The logit lens.

use super::Ranked;
use crate::{Logits, Model, Result, Run, SiteKind, top_tokens};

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
    let sites = (0..model.dims().layers).map(|layer| SiteKind::ResidPost.at(layer));
    let listed = (model.dims().layers * tokens.len()).saturating_mul(count.min(model.dims().vocab));
    // The pass is refused if it does not fit beside the lists.
    let _listed = model.count_memory(listed * size_of::<(u32, f32)>());
    let streams = model.run(Run::new(tokens).read_all(sites).logits(Logits::None))?;
    let rows: Vec<_> = streams.reads().iter().flat_map(|table| table.rows()).collect();
    let predictions = model.unembed(&rows, |_, logits| {
        let top = top_tokens(logits, count)?;
        Ok(Prediction { top, log_sum: model.kernels().log_sum_exp(logits) })
    })?;
    let mut predictions = predictions.into_iter();
    (0..model.dims().layers).map(|_| predictions.by_ref().take(tokens.len()).collect()).collect()
}
