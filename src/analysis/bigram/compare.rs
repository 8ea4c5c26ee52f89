//! The direct path beside the full model and the counts.

use std::collections::BTreeMap;

use super::{Counts, DirectPath, map_rows};
use crate::{Corpus, Model, Result, SiteKind, analysis::tokens, top_tokens};

/// How well one way of predicting does on a corpus.
///
/// ```
/// use residuum::analysis::bigram;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// let direct_path = bigram::compare(&model, &corpus)?.normed;
/// assert!(direct_path.loss > 0.0 && direct_path.accuracy <= 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Predictor {
    /// The mean loss, in nats.
    pub loss: f64,
    /// The share of tokens that were its first choice.
    pub accuracy: f64,
    /// The share of positions at which its first choice is the token that it was given.
    pub repeats: f64,
    /// The share of positions at which its first choice is the counts'.
    pub agreement: f64,
}

/// The result of [`compare`].
///
/// ```
/// use residuum::analysis::bigram;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let corpus: Vec<Vec<u32>> = (0..8).map(|row| (0..24).map(|column| (row * 31 + column * 7) % 97).collect()).collect();
/// let comparison = bigram::compare(&model, &corpus)?;
/// // No table of bigrams can beat the text's own counts.
/// assert!(comparison.counts.loss <= comparison.bare.loss);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The predictions that were scored.
    pub pairs: u64,
    /// `W_E · W_U`.
    pub bare: Predictor,
    /// The same through the final norm.
    pub normed: Predictor,
    /// The whole model, with each sequence as its context.
    pub model: Predictor,
    /// The corpus's own counts. They are scored on the text that they count, which flatters them.
    pub counts: Predictor,
}

/// Predicts each next token of a corpus in four ways.
///
/// # Errors
/// If the corpus is unreadable or does not fit the model, or a logit is not finite.
pub fn compare(model: &Model, corpus: &dyn Corpus) -> Result<Comparison> {
    let counts = Counts::new(corpus)?;
    model.check_ids(&counts.tokens())?;
    let _counts = model.count_memory(counts.bytes());
    // For each token, the token that follows it most often. Of equals, the lowest id wins.
    let commonest: BTreeMap<u32, u32> = (counts.next.iter())
        .filter_map(|(&first, row)| {
            Some((first, *row.iter().rev().max_by_key(|(_, count)| **count)?.0))
        })
        .collect();
    // Scores `count` uses of the pair `first second`, after which a predictor expected `choice`.
    let add = |sum: &mut Predictor, [first, second, choice]: [u32; 3], count: u64, loss: f64| {
        let share = count as f64 / counts.total as f64;
        sum.loss += share * loss;
        sum.accuracy += share * f64::from(choice == second);
        sum.repeats += share * f64::from(choice == first);
        sum.agreement += share * f64::from(commonest.get(&first) == Some(&choice));
    };
    // A path's first choice after a token, and its loss on each token that does follow.
    let predict = |first: u32, logits: &[f32]| {
        let log_sum = model.kernels().log_sum_exp(logits);
        let loss_of = |&second: &u32| log_sum - f64::from(logits[second as usize]);
        let losses: Vec<f64> = counts.next[&first].keys().map(loss_of).collect();
        Ok((top_tokens(logits, 1)?[0].0, losses))
    };

    let mut comparison = Comparison { pairs: counts.total, ..Comparison::default() };
    // The passes come first, since it is they that a budget may refuse.
    model.collect(corpus, &[SiteKind::Final.at(0)], |tokens, tables| {
        let rows: Vec<_> = tables[0].rows().take(tokens.len() - 1).collect();
        let predictions = model.unembed(&rows, |position, logits| {
            let next_logit = f64::from(logits[tokens[position + 1] as usize]);
            (top_tokens(logits, 1), model.kernels().log_sum_exp(logits) - next_logit)
        })?;
        for (pair, (top, loss)) in tokens.windows(2).zip(predictions) {
            add(&mut comparison.model, [pair[0], pair[1], top?[0].0], 1, loss);
        }
        Ok(())
    })?;

    for ids in commonest.keys().copied().collect::<Vec<_>>().chunks(tokens::logit_rows(model)) {
        for (path, sum) in
            [(DirectPath::Bare, &mut comparison.bare), (DirectPath::Normed, &mut comparison.normed)]
        {
            for (&first, (choice, losses)) in ids.iter().zip(map_rows(model, ids, path, predict)?) {
                for ((&second, &count), loss) in counts.next[&first].iter().zip(losses) {
                    add(sum, [first, second, choice], count, loss);
                }
            }
        }
        for first in ids {
            for (&second, &count) in &counts.next[first] {
                add(&mut comparison.counts, [*first, second, commonest[first]], count, 0.0);
            }
        }
    }
    comparison.counts.loss = counts.entropy();
    Ok(comparison)
}
