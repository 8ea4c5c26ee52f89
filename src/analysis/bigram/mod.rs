//! The direct path `W_E · W_U`, and the bigrams that it can hold (Elhage et al. 2021).

mod compare;
mod counts;
mod fit;

pub use compare::{Comparison, Predictor, compare};
pub use counts::Counts;
pub use fit::{Fit, Fitting, fit};
use rayon::prelude::*;

use super::{Progress, tokens};
use crate::{Model, Result, limits, top_tokens};

/// How the embedding reaches the unembedding.
///
/// ```
/// use residuum::analysis::bigram::{self, DirectPath};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// assert_eq!(bigram::row(&model, 17, DirectPath::Normed)?.len(), model.dims().vocab);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DirectPath {
    /// As it is: `W_E · W_U`.
    Bare,
    /// As the model would have it without its layers: through the final norm, and with the
    /// unembedding's bias and soft cap, if it has those.
    Normed,
}

/// For each of some tokens, `each(token, logits)` of the logits that the direct path gives after it.
fn map_rows<T: Send>(
    model: &Model,
    ids: &[u32],
    path: DirectPath,
    each: impl Fn(u32, &[f32]) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let embeddings = tokens::embeddings(model, ids)?;
    if path == DirectPath::Normed {
        let rows: Vec<_> = embeddings.iter().collect();
        return model.unembed(&rows, |row, logits| each(ids[row], logits))?.into_iter().collect();
    }
    let logits = model.kernels().multiply(&embeddings, model.unembedding().weights())?;
    ids.par_iter().enumerate().map(|(row, &token)| each(token, &logits[row])).collect()
}

/// The logits that the direct path gives after a token. No position's embedding is added.
///
/// # Errors
/// If the token is past the vocabulary.
pub fn row(model: &Model, token: u32, path: DirectPath) -> Result<Vec<f32>> {
    model.check_ids(&[token])?;
    model.check_memory("a row of the direct path", 2 * model.dims().vocab * size_of::<f32>())?;
    Ok(map_rows(model, &[token], path, |_, logits| Ok(logits.to_vec()))?.swap_remove(0))
}

/// The `count` highest entries of the whole table off its diagonal, each as a token, the next
/// token and the logit. The table is streamed a few rows at a time.
///
/// # Errors
/// If a logit is not finite, or `count` is past [`limits::CELLS`].
pub fn strongest(
    model: &Model,
    path: DirectPath,
    count: usize,
    progress: Progress,
) -> Result<Vec<(u32, u32, f32)>> {
    limits::check("the number of pairs", count, limits::CELLS)?;
    let vocabulary = tokens::vocabulary(model);
    let mut best = Vec::<(u32, u32, f32)>::new();
    // A row's candidates are three numbers each, and are held twice while they are joined.
    let (vocab, numbers) = (vocabulary.len(), vocabulary.len() + 6 * count.min(vocabulary.len()));
    model.check_memory("a row of the direct path", 2 * numbers * size_of::<f32>())?;
    for ids in vocabulary.chunks((tokens::logit_rows(model) * vocab / numbers).max(1)) {
        // Once `count` pairs are held, only a logit above the weakest of them matters.
        let floor = best.get(count.wrapping_sub(1)).map_or(f32::NEG_INFINITY, |pair| pair.2);
        let candidates = |first: u32, row: &[f32]| {
            // NaN is not below the floor, so it reaches the ranking and is refused there.
            let rivals = row.len() - row.iter().filter(|&&logit| logit <= floor).count();
            if rivals == 0 {
                return Ok(Vec::new());
            }
            let top = top_tokens(row, rivals.min(count + 1))?.into_iter();
            let off_diagonal = top.filter(|&(next, _)| next != first);
            Ok(off_diagonal.map(|(next, logit)| (first, next, logit)).collect())
        };
        best.extend(map_rows(model, ids, path, candidates)?.concat());
        best.sort_by(|a, b| b.2.total_cmp(&a.2));
        best.truncate(count);
        progress(u64::from(ids[0]) + ids.len() as u64, vocabulary.len() as u64);
    }
    Ok(best)
}
