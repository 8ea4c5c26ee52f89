//! A metric bound to one example: from rows of the final stream to one number.

use std::{fmt, ops::Range, sync::Arc};

use super::prediction::{Prediction, probe};
use crate::{
    Dims, Example, Model, Result, error::ensure, kernels::Kernels, model::Linear, top_tokens,
};

/// A metric of your own: any function of an example and of its last token's logits.
///
/// A closure is one. See [`Experiment::custom_metric`](crate::Experiment::custom_metric).
///
/// ```
/// use residuum::{Example, experiments::CustomMetric};
///
/// /// The logit of one token, whatever the example.
/// struct LogitOf(usize);
///
/// impl CustomMetric for LogitOf {
///     fn score(&self, _: &Example, logits: &[f32]) -> f64 {
///         logits[self.0].into()
///     }
///
///     fn gradient(&self, _: &Example, logits: &[f32]) -> Option<Vec<f32>> {
///         Some((0..logits.len()).map(|token| f32::from(token == self.0)).collect())
///     }
/// }
/// ```
pub trait CustomMetric: Sync {
    /// The metric's value. It is called from any thread, and must depend only on its arguments.
    fn score(&self, example: &Example, logits: &[f32]) -> f64;

    /// Its gradient with respect to the logits, without which it cannot be estimated.
    fn gradient(&self, example: &Example, logits: &[f32]) -> Option<Vec<f32>> {
        let _ = (example, logits);
        None
    }
}

impl<F: Fn(&Example, &[f32]) -> f64 + Sync> CustomMetric for F {
    fn score(&self, example: &Example, logits: &[f32]) -> f64 {
        self(example, logits)
    }
}

/// A metric bound to one example: which tokens have to follow the prompt, and how the result is
/// scored. [`Metric::scorers`](crate::Metric::scorers) makes them.
///
/// ```
/// use residuum::{Example, Metric, Model, Run};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let example = Example::new([5, 17]).answer([42, 8]);
/// let scorer = Metric::LogProb.scorers(&model, &example)?.remove(0);
/// let tokens = [&example.clean[..], scorer.continuation()].concat();
/// assert_eq!(tokens, [5, 17, 42]);
/// assert!(model.score_all([(Run::new(&tokens), &scorer)])?[0] < 0.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Scorer<'a> {
    pub(super) dims: Dims,
    pub(super) prompt_len: usize,
    pub(super) continuation: Vec<u32>,
    /// The rows of the final stream that are scored, rising. [`total`](Self::total) joins their scores.
    pub(super) positions: Vec<usize>,
    pub(super) formula: Formula<'a>,
}

#[derive(Clone)]
pub(super) enum Formula<'a> {
    /// The product of the normalised stream with a direction, plus a constant: a difference of
    /// logits. Subtracting the weights first, in `f64`, avoids the cancellation of two large logits.
    Linear {
        direction: Vec<f64>,
        constant: f64,
    },
    /// A difference of logits under a soft cap, which is not linear: the sum over some tokens of
    /// a share of each one's logit. Only those logits are computed, from the normalised stream.
    Capped {
        unembedding: Box<Linear>,
        cap: f64,
        shares: Vec<(usize, f64)>,
    },
    /// The log probability of each next token, and at the end that of any of the endings.
    LogProb {
        endings: Vec<u32>,
    },
    /// The probability of each next token, and at the end that of the answers' endings less that
    /// of the foils'. These multiply.
    Prob {
        answers: Vec<u32>,
        foils: Vec<u32>,
    },
    /// 1 if each next token is the likeliest, and at the end if the best of the endings beats the
    /// best foil or, with no foil, every other token. These multiply.
    Wins {
        endings: Vec<u32>,
        foils: Vec<u32>,
    },
    /// The rank, from 1, of the best of some tokens.
    Rank(Vec<u32>),
    /// The mean divergence from the clean prediction at each position.
    Divergence(Arc<[Prediction]>),
    /// What stands in for a divergence from a trace's own predictions, which has no gradient there:
    /// a [random direction](probe) of the logits, from this seed. Its score is that divergence, 0.
    Probe(u64),
    /// The mean loss of the next tokens.
    Loss,
    Custom {
        metric: &'a dyn CustomMetric,
        example: &'a Example,
    },
}

impl<'a> Scorer<'a> {
    /// A metric of your own, at the last token of an example's prompt.
    ///
    /// # Errors
    /// If the prompt does not fit the model.
    pub fn custom(
        model: &Model,
        metric: &'a dyn CustomMetric,
        example: &'a Example,
    ) -> Result<Self> {
        model.check_tokens(&example.clean)?;
        Ok(Self::at_last_token(model, example, Formula::Custom { metric, example }))
    }

    pub(super) fn at_last_token(model: &Model, example: &Example, formula: Formula<'a>) -> Self {
        let prompt_len = example.clean.len();
        let positions = vec![prompt_len - 1];
        Self { dims: *model.dims(), prompt_len, continuation: Vec::new(), positions, formula }
    }

    /// The tokens that have to follow the prompt: all but the last of an answer.
    pub fn continuation(&self) -> &[u32] {
        &self.continuation
    }

    /// The positions from the first that is scored to the last.
    pub fn positions(&self) -> Range<usize> {
        self.positions[0]..self.positions[self.positions.len() - 1] + 1
    }

    /// Refuses a run that this scorer was not made for.
    pub(super) fn check(&self, model: &Model, tokens: &[u32]) -> Result<()> {
        ensure!(self.dims == *model.dims(), "the scorer was made for a model of another shape");
        let end = self.positions().end;
        let fits = match self.formula {
            Formula::Loss => tokens.len() > end,
            Formula::Divergence(_) | Formula::Probe(_) => tokens.len() == self.prompt_len,
            _ => tokens.len() == end && tokens.ends_with(&self.continuation),
        };
        ensure!(fits, "the tokens are not the scorer's prompt, followed by its continuation");
        Ok(())
    }

    /// Whether a row is scored as the normalised stream, which spares the unembedding, or as logits.
    pub(super) fn skips_logits(&self) -> bool {
        matches!(self.formula, Formula::Linear { .. } | Formula::Capped { .. })
    }

    /// The few tokens on which a position's share hangs, given its logits: the likeliest, and those
    /// that the formula names.
    pub(super) fn decisive_tokens(
        &self,
        tokens: &[u32],
        position: usize,
        logits: &[f32],
    ) -> Vec<u32> {
        let likeliest = |logits| {
            Vec::from_iter(top_tokens(logits, 16).into_iter().flatten().map(|(token, _)| token))
        };
        let named = match &self.formula {
            Formula::LogProb { endings } => next_or(tokens, position, endings).to_vec(),
            Formula::Prob { answers, foils } => {
                [next_or(tokens, position, answers), foils_at(tokens, position, foils)].concat()
            }
            Formula::Divergence(clean) => likeliest(&clean[self.index_of(position)].logits),
            _ => next_or(tokens, position, &[]).to_vec(),
        };
        [likeliest(logits), named].concat()
    }

    /// A position's place among those that are scored.
    fn index_of(&self, position: usize) -> usize {
        self.positions.partition_point(|&other| other < position)
    }

    fn multiplies(&self) -> bool {
        matches!(self.formula, Formula::Prob { .. } | Formula::Wins { .. })
    }

    /// The figure, from each position's share.
    pub(super) fn total(&self, shares: &[f64]) -> f64 {
        match self.multiplies() {
            true => shares.iter().product(),
            false => shares.iter().fold(0.0, |sum, share| sum + share),
        }
    }

    /// The derivative of [`total`](Self::total) with respect to one share.
    pub(super) fn derivative_of_total(&self, shares: &[f64], index: usize) -> f64 {
        match self.multiplies() {
            true => self.total(&shares[..index]) * self.total(&shares[index + 1..]),
            false => 1.0,
        }
    }

    /// One position's share of the figure.
    pub(super) fn score(
        &self,
        kernels: &Kernels,
        tokens: &[u32],
        position: usize,
        row: &[f32],
    ) -> f64 {
        match &self.formula {
            Formula::Linear { direction, constant } => {
                direction.iter().zip(row).map(|(d, &x)| d * f64::from(x)).sum::<f64>() + constant
            }
            Formula::Capped { unembedding, cap, shares } => {
                let of_token = |&(token, share): &(usize, f64)| {
                    share * cap * libm::tanh(uncapped_logit(unembedding, token, row) / cap)
                };
                shares.iter().map(of_token).sum()
            }
            Formula::LogProb { endings } => {
                log_sum_of(row, next_or(tokens, position, endings)) - kernels.log_sum_exp(row)
            }
            Formula::Prob { answers, foils } => {
                let signed = signed_probabilities(
                    kernels,
                    row,
                    next_or(tokens, position, answers),
                    foils_at(tokens, position, foils),
                );
                signed.map(|(_, probability)| probability).sum()
            }
            Formula::Wins { .. } | Formula::Rank(_)
                if !row.iter().all(|logit| logit.is_finite()) =>
            {
                f64::NAN
            }
            Formula::Wins { endings, foils } => {
                let wanted = next_or(tokens, position, endings);
                let best = best_logit(row, wanted);
                let wins = match foils_at(tokens, position, foils) {
                    [] => (0..)
                        .zip(row)
                        .all(|(token, &logit)| logit < best || wanted.contains(&token)),
                    foils => best > best_logit(row, foils),
                };
                wins.into()
            }
            Formula::Rank(answers) => {
                let best = best_logit(row, answers);
                1.0 + row.iter().filter(|&&logit| logit > best).count() as f64
            }
            Formula::Divergence(clean) => {
                clean[self.index_of(position)].divergence(kernels, row)
                    / self.positions.len() as f64
            }
            Formula::Probe(_) => 0.0,
            Formula::Loss => {
                let logit = f64::from(row[tokens[position + 1] as usize]);
                (kernels.log_sum_exp(row) - logit) / self.positions.len() as f64
            }
            Formula::Custom { metric, example } => metric.score(example, row),
        }
    }

    /// The gradient of [`score`](Self::score) with respect to its row, if it has one.
    pub(super) fn gradient(
        &self,
        kernels: &Kernels,
        tokens: &[u32],
        position: usize,
        row: &[f32],
    ) -> Option<Vec<f32>> {
        let probabilities_times = |factor: f64| {
            let weights = kernels.distribution(row).1;
            let share = factor / weights.iter().copied().map(f64::from).sum::<f64>();
            weights.into_iter().map(|weight| weight * share as f32).collect::<Vec<_>>()
        };
        Some(match &self.formula {
            Formula::Linear { direction, .. } => direction.iter().map(|&d| d as f32).collect(),
            Formula::Capped { unembedding, cap, shares } => {
                let mut gradient = vec![0.0; row.len()];
                for &(token, share) in shares {
                    let tanh = libm::tanh(uncapped_logit(unembedding, token, row) / cap);
                    let weights: Vec<f32> = unembedding.weights().column(token).collect();
                    kernels.add_multiple(
                        &mut gradient,
                        (share * (1.0 - tanh * tanh)) as f32,
                        &weights,
                    );
                }
                gradient
            }
            Formula::LogProb { endings } => {
                let wanted = next_or(tokens, position, endings);
                let log_sum = log_sum_of(row, wanted);
                let mut gradient = probabilities_times(-1.0);
                for token in wanted.iter().map(|&token| token as usize) {
                    gradient[token] += libm::exp(f64::from(row[token]) - log_sum) as f32;
                }
                gradient
            }
            Formula::Prob { answers, foils } => {
                let mut gradient = probabilities_times(-self.score(kernels, tokens, position, row));
                let answers = next_or(tokens, position, answers);
                let foils = foils_at(tokens, position, foils);
                for (token, probability) in signed_probabilities(kernels, row, answers, foils) {
                    gradient[token] += probability as f32;
                }
                gradient
            }
            Formula::Wins { .. } | Formula::Rank(_) => return None,
            Formula::Divergence(clean) => {
                let share = 1.0 / self.positions.len() as f64;
                let clean = clean[self.index_of(position)].probabilities();
                let pairs = probabilities_times(share).into_iter().zip(clean);
                pairs.map(|(changed, clean)| changed - (share * clean) as f32).collect()
            }
            Formula::Probe(seed) => {
                // The positions draw on their own, so the mean square of the sum is the sum of theirs.
                let seed = seed + ((self.index_of(position) as u64) << 32);
                probe(kernels, row, seed, (self.positions.len() as f64).sqrt().recip())
            }
            Formula::Loss => {
                let share = 1.0 / self.positions.len() as f64;
                let mut gradient = probabilities_times(share);
                gradient[tokens[position + 1] as usize] -= share as f32;
                gradient
            }
            Formula::Custom { metric, example } => {
                metric.gradient(example, row).filter(|gradient| gradient.len() == row.len())?
            }
        })
    }
}

/// One output of the unembedding. It is NaN if it is infinite, which a cap would otherwise hide.
fn uncapped_logit(unembedding: &Linear, token: usize, normed: &[f32]) -> f64 {
    let terms = unembedding.weights().column(token).zip(normed);
    let product: f64 = terms.map(|(weight, &x)| f64::from(weight) * f64::from(x)).sum();
    let logit = product + unembedding.bias().map_or(0.0, |bias| bias[token].into());
    if logit.is_finite() { logit } else { f64::NAN }
}

/// The token after a position or, after the last, the endings.
fn next_or<'t>(tokens: &'t [u32], position: usize, endings: &'t [u32]) -> &'t [u32] {
    tokens.get(position + 1..position + 2).unwrap_or(endings)
}

/// The foils, which count only after the last position.
fn foils_at<'t>(tokens: &[u32], position: usize, foils: &'t [u32]) -> &'t [u32] {
    if position + 1 < tokens.len() { &[] } else { foils }
}

/// Each answer with its probability, and each foil with minus its own.
fn signed_probabilities<'t>(
    kernels: &Kernels,
    logits: &'t [f32],
    answers: &'t [u32],
    foils: &'t [u32],
) -> impl Iterator<Item = (usize, f64)> + use<'t> {
    let log_sum = kernels.log_sum_exp(logits);
    let with_sign = move |tokens: &'t [u32], sign: f64| {
        let tokens = tokens.iter().map(|&token| token as usize);
        tokens.map(move |token| (token, sign * libm::exp(f64::from(logits[token]) - log_sum)))
    };
    with_sign(answers, 1.0).chain(with_sign(foils, -1.0))
}

fn best_logit(logits: &[f32], tokens: &[u32]) -> f32 {
    tokens.iter().map(|&token| logits[token as usize]).fold(f32::NEG_INFINITY, f32::max)
}

/// `ln Σ exp(logit)` over some tokens.
fn log_sum_of(logits: &[f32], tokens: &[u32]) -> f64 {
    let logits = tokens.iter().map(|&token| f64::from(logits[token as usize]));
    logits.reduce(log_add).unwrap_or(f64::NAN)
}

/// `ln(eᵃ + eᵇ)`.
pub(super) fn log_add(a: f64, b: f64) -> f64 {
    let (high, low) = if a < b { (b, a) } else { (a, b) };
    high + libm::log1p(libm::exp(low - high))
}

impl fmt::Debug for Scorer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Scorer")
            .field("continuation", &self.continuation)
            .field("positions", &self.positions)
            .finish_non_exhaustive()
    }
}
