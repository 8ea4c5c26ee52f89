//! The logit lens.

use super::Ranked;
use crate::{Model, Result, Run, SiteKind, engine::Engine, top_tokens};

/// What the model would predict at one position if it stopped after some layer.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The likeliest tokens, with their logits.
    pub top: Ranked,
    /// What turns a logit into a log probability, when subtracted from it.
    pub log_sum: f64,
}

/// The `count` likeliest tokens after each layer and at each position, with the final norm applied
/// afresh to that layer's output. The last layer's are the model's own prediction.
///
/// # Errors
/// If the prompt does not fit the model, or a logit is not finite.
pub fn lens(model: &Model, tokens: &[u32], count: usize) -> Result<Vec<Vec<Prediction>>> {
    let sites = (0..model.dims().layers).map(|layer| SiteKind::ResidPost.at(layer));
    let mut engine = Engine::new(model);
    let streams = engine.read([Run::new(tokens).read_all(sites)])?.swap_remove(0);
    let rows: Vec<_> = streams.iter().flat_map(|table| table.rows()).collect();
    let mut found: Vec<_> = rows.iter().map(|_| Ok(Prediction::default())).collect();
    engine.head.logits(&rows, &mut found, |place, logits| {
        *place = top_tokens(logits, count).map(|mut top| {
            top.shrink_to_fit();
            Prediction { top, log_sum: model.kernels.log_sum_exp(logits) }
        });
    });
    let found = found.into_iter().collect::<Result<Vec<_>>>()?;
    Ok(found.chunks(tokens.len()).map(<[_]>::to_vec).collect())
}
