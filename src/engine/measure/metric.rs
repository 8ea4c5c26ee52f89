//! The built-in metrics, and what each needs of an example.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use super::{
    prediction::Prediction,
    scorer::{Formula, Scorer, log_add},
};
use crate::{At, Error, Example, Logits, Model, Place, Result, Run, SiteKind, error::ensure};

/// What an [`Experiment`](crate::Experiment) measures on each prompt. For any other function of the
/// logits there is [`CustomMetric`](crate::CustomMetric).
///
/// ```
/// use residuum::{Example, Experiment, Metric, Model, Source};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).answer([8, 9])];
/// let experiment = Experiment::new(&model, &task).source(Source::Zero).metric(Metric::LogProb);
/// assert!(experiment.measure(&[])?.baseline.mean < 0.0);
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
    /// [`At::All`] and ranges leave out the last, which has no next token, and those whose next
    /// token is a chat [template](Example::template)'s.
    Loss(At),
    /// The probability that the prompt goes on with the whole of any answer.
    Prob,
    /// That probability less the same for the foils.
    ProbDiff,
    /// 1 if the best answer beats the best foil, and else 0; each must then be one token. With no
    /// foil, 1 if taking the likeliest token each time gives an answer. It has no gradient.
    Accuracy,
    /// The rank, from 1, of the best answer among all tokens. Each must be one token. It has no gradient.
    Rank,
    /// The mean of [`Kl`](Self::Kl) over the predictions at these positions. It prints as `kl` too.
    KlAt(At),
}

/// Each metric under the name that it parses from and prints as.
const NAMES: [(&str, Metric); 8] = [
    ("logit-diff", Metric::LogitDiff),
    ("logprob", Metric::LogProb),
    ("kl", Metric::Kl),
    ("loss", Metric::Loss(At::All)),
    ("prob", Metric::Prob),
    ("prob-diff", Metric::ProbDiff),
    ("accuracy", Metric::Accuracy),
    ("rank", Metric::Rank),
];

impl FromStr for Metric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        crate::error::by_name("metric", text, NAMES)
    }
}

impl fmt::Display for Metric {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let named = if self.is_kl() { &Self::Kl } else { self };
        let is_this = |other: &Self| std::mem::discriminant(other) == std::mem::discriminant(named);
        f.pad(NAMES.iter().find(|(_, metric)| is_this(metric)).map_or("", |(name, _)| name))
    }
}

impl Metric {
    /// Binds this metric to an example. For [`Kl`](Self::Kl), that runs the clean prompt.
    ///
    /// There is one scorer, unless answers or foils differ before their
    /// last token. Each is then run as a sequence of its own, and their probabilities add up.
    ///
    /// # Errors
    /// If the example does not fit the model, or lacks what this metric needs.
    pub fn scorers(&self, model: &Model, example: &Example) -> Result<Vec<Scorer<'static>>> {
        model.check_tokens(&example.clean)?;
        self.check(model, example)?;
        let mut scorers = self.scorers_without_running(model, example)?;
        if self.is_kl() {
            let (scorer, site) = (&mut scorers[0], SiteKind::Final.at(0));
            let run = Run::of(example).read_at(site, scorer.positions()).logits(Logits::None);
            let output = model.run(run)?;
            let first = scorer.positions[0];
            let rows =
                Vec::from_iter(scorer.positions.iter().map(|at| &output.reads()[0][at - first]));
            let clean = model.unembed(&rows, |_, logits| Prediction::new(model, logits))?;
            scorer.formula = Formula::Divergence(clean.into());
        }
        Ok(scorers)
    }

    /// Whether it is a divergence from the clean prediction, at the last token or at several.
    pub fn is_kl(&self) -> bool {
        matches!(self, Self::Kl | Self::KlAt(_))
    }

    /// Whether it reads nothing of an example but the prompt.
    pub fn needs_no_answer(&self) -> bool {
        self.is_kl() || matches!(self, Self::Loss(_))
    }

    /// Whether it changes smoothly with the logits. If not, it has no gradient, and an error in
    /// int8 could not be bounded from a sample.
    pub fn is_smooth(&self) -> bool {
        !matches!(self, Self::Accuracy | Self::Rank)
    }

    /// Whether an example may need more than one sequence.
    pub(super) fn follows_answers(&self) -> bool {
        matches!(self, Self::LogProb | Self::Prob | Self::ProbDiff | Self::Accuracy)
    }

    /// How many tokens are run after an example's prompt, for this metric to score.
    pub fn tokens_after(&self, example: &Example) -> usize {
        let foils = example.foils.iter().filter(|_| *self == Self::ProbDiff);
        let scored = example.answers.iter().filter(|_| self.follows_answers()).chain(foils);
        scored.map(Vec::len).max().unwrap_or(0).saturating_sub(1)
    }

    /// Joins the figures of two of one example's [`scorers`](Self::scorers).
    pub fn join(&self, a: f64, b: f64) -> f64 {
        if *self == Self::LogProb { log_add(a, b) } else { a + b }
    }

    /// Checks an example without running it.
    ///
    /// # Errors
    /// If it lacks what this metric needs.
    pub fn check(&self, model: &Model, example: &Example) -> Result<()> {
        let Example { clean, answers, foils, .. } = example;
        let check_single = |continuations: &[Vec<u32>]| {
            for tokens in continuations {
                ensure!(
                    tokens.len() == 1,
                    "{self} needs answers and foils of one token, not {tokens:?}; the metric logprob takes longer ones"
                );
                model.check_ids(tokens)?;
            }
            Ok(())
        };
        let check_fit = |continuations: &[Vec<u32>]| {
            for tokens in continuations {
                ensure!(!tokens.is_empty(), "an answer has no tokens");
                model.check_ids(tokens)?;
                let len = clean.len() + tokens.len() - 1;
                let context = model.dims().context;
                ensure!(
                    len <= context,
                    "the prompt and its answer need {len} positions, and the model's context is {context}"
                );
            }
            Ok(())
        };
        match self {
            Self::LogitDiff | Self::ProbDiff => ensure!(
                !answers.is_empty() && !foils.is_empty(),
                "the metric {self} needs an `answer` and a `foil`"
            ),
            _ if self.needs_no_answer() => {}
            _ => ensure!(!answers.is_empty(), "the metric {self} needs an `answer`"),
        }
        match self {
            Self::LogProb | Self::Prob => check_fit(answers)?,
            Self::Accuracy if foils.is_empty() => check_fit(answers)?,
            Self::ProbDiff => check_fit(answers).and_then(|()| check_fit(foils))?,
            Self::LogitDiff | Self::Accuracy => {
                check_single(answers).and_then(|()| check_single(foils))?;
            }
            Self::Rank => check_single(answers)?,
            Self::Kl => {}
            Self::KlAt(at) => ensure!(
                !at.positions(example, clean.len())?.is_empty(),
                "the prompt has no position {at} to take the divergence at"
            ),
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

    /// The scorers of a checked example. A divergence still has to be given its clean prediction.
    pub(super) fn scorers_without_running(
        &self,
        model: &Model,
        example: &Example,
    ) -> Result<Vec<Scorer<'static>>> {
        let at_last_token = |formula| Scorer::at_last_token(model, example, formula);
        let last = example.clean.len() - 1;
        let following = |start: &[u32], formula| Scorer {
            continuation: start.to_vec(),
            positions: (last..=last + start.len()).collect(),
            ..at_last_token(formula)
        };
        let firsts = |group: &[Vec<u32>]| group.iter().map(|tokens| tokens[0]).collect::<Vec<_>>();
        let answers = || endings_by_start(&example.answers).into_iter();
        Ok(match self {
            Self::LogitDiff => vec![at_last_token(logit_difference(model, example))],
            Self::Kl => vec![at_last_token(Formula::Divergence([].into()))],
            Self::KlAt(at) => {
                let positions = at.positions(example, example.clean.len())?;
                vec![Scorer { positions, ..at_last_token(Formula::Divergence([].into())) }]
            }
            Self::Loss(at) => {
                let positions = loss_positions(at, example)?;
                vec![Scorer { positions, ..at_last_token(Formula::Loss) }]
            }
            Self::Rank => vec![at_last_token(Formula::Rank(firsts(&example.answers)))],
            Self::LogProb => answers()
                .map(|(start, endings)| following(start, Formula::LogProb { endings }))
                .collect(),
            Self::Accuracy => {
                let wins = |endings| Formula::Wins { endings, foils: firsts(&example.foils) };
                answers().map(|(start, endings)| following(start, wins(endings))).collect()
            }
            Self::Prob | Self::ProbDiff => {
                let mut answers = endings_by_start(&example.answers);
                let mut foils =
                    endings_by_start(if *self == Self::Prob { &[] } else { &example.foils });
                let starts: BTreeSet<&[u32]> =
                    answers.keys().chain(foils.keys()).copied().collect();
                let scorer = |start| {
                    let answers = answers.remove(start).unwrap_or_default();
                    let foils = foils.remove(start).unwrap_or_default();
                    following(start, Formula::Prob { answers, foils })
                };
                starts.into_iter().map(scorer).collect()
            }
        })
    }
}

/// A position that predicts none of the prompt's own tokens is left out, unless it is named by itself.
fn loss_positions(at: &At, example: &Example) -> Result<Vec<usize>> {
    let len = example.clean.len();
    let is_single = |place: &Place| !matches!(place, Place::Range(..));
    let is_listed = matches!(at, At::Places(places) if places.iter().all(is_single));
    let mut positions = at.positions(example, len)?;
    positions.retain(|&position| is_listed || example.is_own(position + 1));
    Ok(positions)
}

/// Groups answers that differ only in their last token, since one sequence scores them all.
fn endings_by_start(answers: &[Vec<u32>]) -> BTreeMap<&[u32], Vec<u32>> {
    // An answer that repeats or extends another adds no probability to it.
    let mut answers: Vec<_> = answers.iter().collect();
    answers.sort_unstable();
    answers.dedup_by(|later, earlier| later.starts_with(earlier));
    let mut endings: BTreeMap<&[u32], Vec<u32>> = BTreeMap::new();
    for (&ending, start) in answers.iter().filter_map(|answer| answer.split_last()) {
        endings.entry(start).or_default().push(ending);
    }
    endings
}

/// The answers' mean unembedding minus the foils', and likewise for the unembedding's bias.
fn logit_difference(model: &Model, example: &Example) -> Formula<'static> {
    let unembedding = model.unembedding();
    let groups = [(&example.answers, 1.0), (&example.foils, -1.0)];
    if let Some(cap) = model.logit_cap() {
        let shares = groups.into_iter().flat_map(|(group, sign)| {
            group.iter().map(move |tokens| (tokens[0] as usize, sign / group.len() as f64))
        });
        return Formula::Capped {
            unembedding: Box::new(unembedding.clone()),
            cap,
            shares: shares.collect(),
        };
    }
    let mut direction = vec![0.0; model.dims().d_model];
    let mut constant = 0.0;
    for (group, sign) in groups {
        let share_of = |weight: f32| sign * f64::from(weight) / group.len() as f64;
        for token in group.iter().map(|tokens| tokens[0] as usize) {
            for (sum, weight) in direction.iter_mut().zip(unembedding.weights().column(token)) {
                *sum += share_of(weight);
            }
            constant += unembedding.bias().map_or(0.0, |bias| share_of(bias[token]));
        }
    }
    Formula::Linear { direction, constant }
}
