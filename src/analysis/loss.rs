//! The next-token loss on a corpus.

use crate::{Activations, Corpus, Error, Model, Result, SiteKind, engine::Engine, error::ensure};

/// The summed loss of a sequence's predictions from position `first` on, given its final stream.
pub(super) fn summed(
    engine: &mut Engine,
    tokens: &[u32],
    stream: &Activations,
    first: usize,
) -> f64 {
    let rows: Vec<_> = stream.rows().take(tokens.len() - 1).skip(first).collect();
    let mut places: Vec<_> =
        tokens.iter().skip(first + 1).map(|&next| (next as usize, 0.0)).collect();
    let kernels = &engine.model.kernels;
    engine.head.logits(&rows, &mut places, |(next, loss), logits| {
        *loss = kernels.log_sum_exp(logits) - f64::from(logits[*next]);
    });
    places.iter().map(|place| place.1).sum()
}

/// The exponential of the mean next-token loss over a corpus.
///
/// # Errors
/// As for [`Model::collect`], and if no token has another after it or the loss is not finite.
pub fn perplexity(model: &Model, corpus: &dyn Corpus) -> Result<f64> {
    let (mut engine, mut sum, mut count) = (Engine::new(model), 0.0, 0);
    model.collect(corpus, &[SiteKind::Final.at(0)], |tokens, tables| {
        (sum, count) = (sum + summed(&mut engine, tokens, &tables[0], 0), count + tokens.len() - 1);
        Ok(())
    })?;
    ensure!(count > 0, "the corpus needs at least two tokens in a row");
    sum.is_finite()
        .then(|| libm::exp(sum / count as f64))
        .ok_or_else(|| Error::NotFinite("the loss".into()))
}
