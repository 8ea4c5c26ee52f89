//! Metrics: from rows of the final stream to one number for a prompt.

use std::{collections::BTreeMap, ops::Range};

use super::{Activations, At, Example, head::Head};
use crate::{Model, Result, error::ensure, kernels::Kernels};

/// What an [`Experiment`](crate::Experiment) measures on each prompt.
///
/// For a metric of your own, or an intervention with a closure, hand runs to [`Model::run_all`].
/// They share their matrix products as a sweep's do.
///
/// ```
/// use residuum::{Intervention, Model, Run, SiteKind, kernels::Kernels};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let trace = model.trace(&[5, 17, 42])?;
/// let flip = Intervention::custom(SiteKind::Z.at(1), |_, z| z.iter_mut().for_each(|x| *x = -*x));
/// let runs = (0..model.dims().heads).map(|head| Run::resume(&trace).with(flip.clone().head(head)));
/// for output in model.run_all(runs)? {
///     let logits = output.logits().as_slice();
///     let log_sum = Kernels::default().log_sum_exp(logits);
///     let log_probs = logits.iter().map(|&logit| f64::from(logit) - log_sum);
///     let entropy: f64 = log_probs.map(|log| -log.exp() * log).sum();
///     assert!(entropy > 0.0);
/// }
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Metric {
    /// The answers' mean logit minus the foils', at the last token. Each must be one token.
    #[default]
    LogitDiff,
    /// The log probability that the prompt goes on with the whole of an answer, or of any of them.
    LogProb,
    /// KL(clean ‖ changed) of the last token's prediction, in nats.
    Kl,
    /// The mean loss of predicting the next token, in nats, from each of these positions.
    /// [`At::All`] leaves out the last, which has no next token.
    Loss(At),
}

/// One sequence that a metric needs to have run, and how it is scored.
pub(crate) struct Probe {
    /// Tokens after the prompt: all but the last of an answer.
    pub continuation: Vec<u32>,
    /// The rows of the final stream that are scored, rising.
    positions: Vec<usize>,
    score: Score,
}

enum Score {
    /// The answers' mean unembedding minus the foils'. Subtracting the weights first, in `f64`,
    /// avoids the cancellation between two large logits.
    Direction(Vec<f64>),
    /// The log probability of each next token, and at the end of any of these.
    Continues(Vec<u32>),
    /// The clean prediction: its logits, its probabilities and their normaliser.
    Divergence {
        logits: Vec<f32>,
        probabilities: Vec<f64>,
        log_sum: f64,
    },
    Loss,
}

impl Metric {
    /// Refuses an example that lacks what this metric needs.
    pub(crate) fn check(&self, model: &Model, example: &Example) -> Result<()> {
        let Example { clean, answers, foils, .. } = example;
        match self {
            Self::LogitDiff => {
                ensure!(
                    !answers.is_empty() && !foils.is_empty(),
                    "the metric logit-diff needs an `answer` and a `foil`"
                );
                for tokens in answers.iter().chain(foils) {
                    ensure!(
                        tokens.len() == 1,
                        "logit-diff needs answers and foils of one token, not {tokens:?}; the metric logprob takes longer ones"
                    );
                    model.check_ids(tokens)?;
                }
            }
            Self::LogProb => {
                ensure!(!answers.is_empty(), "the metric logprob needs an `answer`");
                for tokens in answers {
                    ensure!(!tokens.is_empty(), "an answer has no tokens");
                    model.check_ids(tokens)?;
                    let (len, context) = (clean.len() + tokens.len() - 1, model.dims().context);
                    ensure!(
                        len <= context,
                        "the prompt and its answer need {len} positions, and the model's context is {context}"
                    );
                }
            }
            Self::Kl => {}
            Self::Loss(at) => {
                let positions = loss_positions(at, example)?;
                ensure!(
                    positions.last().is_some_and(|&last| last + 1 < clean.len()),
                    "the loss needs positions that have a next token, which the prompt's last has not"
                );
            }
        }
        Ok(())
    }

    /// The sequences for a checked example. Its figure is the log of the sum of their exponentials.
    pub(crate) fn probes(&self, model: &Model, example: &Example) -> Result<Vec<Probe>> {
        let last = example.clean.len() - 1;
        let bare = |positions, score| vec![Probe { continuation: Vec::new(), positions, score }];
        Ok(match self {
            Self::LogitDiff => bare(vec![last], Score::Direction(direction(model, example))),
            Self::Kl => bare(
                vec![last],
                Score::Divergence { logits: Vec::new(), probabilities: Vec::new(), log_sum: 0.0 },
            ),
            Self::Loss(at) => bare(loss_positions(at, example)?, Score::Loss),
            Self::LogProb => {
                // An answer that repeats or extends another adds no probability to it.
                let mut answers: Vec<_> = example.answers.iter().collect();
                answers.sort_unstable();
                answers.dedup_by(|later, earlier| later.starts_with(earlier));
                let mut endings: BTreeMap<&[u32], Vec<u32>> = BTreeMap::new();
                for (&ending, start) in answers.iter().filter_map(|answer| answer.split_last()) {
                    endings.entry(start).or_default().push(ending);
                }
                let probe = |(start, endings): (&[u32], _)| Probe {
                    continuation: start.to_vec(),
                    positions: (last..=last + start.len()).collect(),
                    score: Score::Continues(endings),
                };
                endings.into_iter().map(probe).collect()
            }
        })
    }
}

fn loss_positions(at: &At, example: &Example) -> Result<Vec<usize>> {
    Ok(at.resolve(example)?.unwrap_or_else(|| (0..example.clean.len() - 1).collect()))
}

/// The answers' mean unembedding minus the foils'.
pub(crate) fn direction(model: &Model, example: &Example) -> Vec<f64> {
    let mut direction = vec![0.0; model.dims().d_model];
    for (tokens, sign) in [(&example.answers, 1.0), (&example.foils, -1.0)] {
        for token in tokens {
            let weights = model.parts.unembed.weights().column(token[0] as usize);
            direction
                .iter_mut()
                .zip(weights)
                .for_each(|(sum, w)| *sum += sign * f64::from(w) / tokens.len() as f64);
        }
    }
    direction
}

/// `ln(eᵃ + eᵇ)`.
pub(crate) fn log_add(a: f64, b: f64) -> f64 {
    let (high, low) = if a < b { (b, a) } else { (a, b) };
    high + libm::log1p(libm::exp(low - high))
}

impl Probe {
    /// The positions of the final stream that a run must read.
    pub fn reads(&self) -> Range<usize> {
        self.positions[0]..self.positions[self.positions.len() - 1] + 1
    }

    /// Gives a divergence the clean prompt's last logits to compare with.
    pub fn compare_with(&mut self, kernels: &Kernels, clean: &[f32]) {
        let (log_sum, weights) = kernels.distribution(clean);
        let total: f64 = weights.iter().copied().map(f64::from).sum();
        let probabilities = weights.into_iter().map(|weight| f64::from(weight) / total).collect();
        self.score = Score::Divergence { logits: clean.to_vec(), probabilities, log_sum };
    }

    /// The gradient of [`score`](Self::score) with respect to its row.
    fn slope(&self, kernels: &Kernels, tokens: &[u32], position: usize, row: &[f32]) -> Vec<f32> {
        let likelihood = |factor: f64| {
            let weights = kernels.distribution(row).1;
            let share = factor / weights.iter().copied().map(f64::from).sum::<f64>();
            weights.into_iter().map(|weight| weight * share as f32).collect::<Vec<_>>()
        };
        match &self.score {
            Score::Direction(direction) => direction.iter().map(|&d| d as f32).collect(),
            Score::Continues(endings) => {
                let wanted = tokens.get(position + 1..position + 2).unwrap_or(endings);
                let logit = |&token: &u32| f64::from(row[token as usize]);
                let all = wanted.iter().map(logit).reduce(log_add).unwrap_or(f64::NAN);
                let mut slope = likelihood(-1.0);
                wanted.iter().for_each(|t| slope[*t as usize] += libm::exp(logit(t) - all) as f32);
                slope
            }
            Score::Divergence { probabilities, .. } => likelihood(1.0)
                .iter()
                .zip(probabilities)
                .map(|(new, &old)| new - old as f32)
                .collect(),
            Score::Loss => {
                let share = 1.0 / self.positions.len() as f64;
                let mut slope = likelihood(share);
                slope[tokens[position + 1] as usize] -= share as f32;
                slope
            }
        }
    }

    /// One position's share of the figure, from its normalised stream or else its logits.
    fn score(&self, kernels: &Kernels, tokens: &[u32], position: usize, row: &[f32]) -> f64 {
        let logit = |&token: &u32| f64::from(row[token as usize]);
        match &self.score {
            Score::Direction(direction) => {
                direction.iter().zip(row).map(|(d, &x)| d * f64::from(x)).sum()
            }
            Score::Continues(endings) => {
                let wanted = tokens.get(position + 1..position + 2).unwrap_or(endings);
                wanted.iter().map(logit).reduce(log_add).unwrap_or(f64::NAN)
                    - kernels.log_sum_exp(row)
            }
            Score::Divergence { logits, probabilities, log_sum } => {
                let gaps = logits
                    .iter()
                    .zip(row)
                    .map(|(&clean, &changed)| f64::from(clean) - f64::from(changed));
                gaps.zip(probabilities).map(|(gap, p)| gap * p).sum::<f64>()
                    + (kernels.log_sum_exp(row) - log_sum)
            }
            Score::Loss => {
                (kernels.log_sum_exp(row) - logit(&tokens[position + 1]))
                    / self.positions.len() as f64
            }
        }
    }
}

/// The figure of each run, given its probe, its tokens and the rows that the probe reads.
pub(crate) fn score(head: &mut Head, runs: &[(&Probe, &[u32], &Activations)]) -> Vec<f64> {
    let (mut rows, mut places) = (Vec::new(), Vec::new());
    for (run, (probe, _, stream)) in runs.iter().enumerate() {
        rows.extend(
            probe.positions.iter().map(|position| stream.row(position - probe.positions[0])),
        );
        places.extend(probe.positions.iter().map(|&position| (run, position, 0.0)));
    }
    let kernels = head.kernels.clone();
    let each = |(run, position, value): &mut (usize, usize, f64), row: &[f32]| {
        *value = runs[*run].0.score(&kernels, runs[*run].1, *position, row);
    };
    // The runs of one experiment have one kind of score.
    match runs.first().map(|(probe, ..)| &probe.score) {
        Some(Score::Direction(_)) => head.normed(&rows, &mut places, each),
        _ => head.logits(&rows, &mut places, each),
    }
    let mut figures = vec![0.0; runs.len()];
    places.into_iter().for_each(|(run, _, value)| figures[run] += value);
    figures
}

/// For each scored position of each run, calls `each` with the run, the position, its share of the
/// figure, and that share's gradient with respect to the normalised stream. A run is given as its
/// probe, its tokens, and its final stream from some position on.
pub(crate) fn slopes(
    model: &Model,
    head: &mut Head,
    runs: &[(&Probe, &[u32], &Activations, usize)],
    mut each: impl FnMut(usize, usize, f64, &[f32]),
) {
    /// Rows whose logits are in memory together.
    const BLOCK: usize = 128;
    let scored: Vec<_> = (runs.iter().enumerate())
        .flat_map(|(run, (probe, ..))| probe.positions.iter().map(move |&position| (run, position)))
        .collect();
    let kernels = head.kernels.clone();
    let direct = matches!(runs.first().map(|(probe, ..)| &probe.score), Some(Score::Direction(_)));
    for block in scored.chunks(BLOCK) {
        let rows: Vec<_> =
            block.iter().map(|&(run, at)| runs[run].2.row(at - runs[run].3)).collect();
        let mut places: Vec<_> = block.iter().map(|&place| (place, 0.0, Vec::new())).collect();
        let find = |((run, at), value, slope): &mut ((usize, usize), f64, Vec<f32>),
                    row: &[f32]| {
            let (probe, tokens, ..) = runs[*run];
            (*value, *slope) =
                (probe.score(&kernels, tokens, *at, row), probe.slope(&kernels, tokens, *at, row));
        };
        let back = if direct {
            head.normed(&rows, &mut places, find);
            None
        } else {
            head.logits(&rows, &mut places, find);
            let unembed = model.parts.unembed.weights().transposed();
            Some(kernels.affine(places.len(), |row| &places[row].2, unembed, None))
        };
        for (row, ((run, at), value, slope)) in places.iter().enumerate() {
            each(*run, *at, *value, back.as_ref().map_or(slope, |back| back.row(row)));
        }
    }
}
