//! How well a model does a task, as a whole and prompt by prompt.

use std::collections::BTreeMap;

use super::{Progress, prompts::for_each_example};
use crate::{
    At, Error, Example, Figure, Logits, Metric, Model, Result, Run, Scorer, SiteKind,
    error::ensure, top_tokens,
};

/// What [`evaluate`] finds. Each figure keeps its value for each prompt.
///
/// ```
/// use residuum::{Example, Metric, analysis::evaluate};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17]).answer([8]).foil([9]), Example::new([5, 17]).answer([9]).foil([8])];
/// let found = evaluate(&model, &task, &Metric::LogitDiff, &|_, _| ())?;
/// assert_eq!(found.all.accuracy.unwrap().mean, 0.5);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Evaluation {
    /// What was measured.
    pub metric: Metric,
    /// The figures of the whole task.
    pub all: Performance,
    /// Those of each [group](Example::group), by name.
    pub groups: BTreeMap<String, Performance>,
    /// For each prompt, the likeliest next token and its probability.
    pub predictions: Vec<(u32, f64)>,
}

/// The figures of some prompts. See [`Evaluation`].
///
/// ```
/// fn prompts_in(group: &residuum::analysis::Performance) -> usize {
///     group.metric.per_prompt.len()
/// }
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Performance {
    /// The chosen metric.
    pub metric: Figure,
    /// [`Metric::Accuracy`], if every prompt of the task has what that needs.
    pub accuracy: Option<Figure>,
}

impl Performance {
    fn of_prompts(&self, prompts: &[usize]) -> Self {
        let part = |all: &Figure| Figure::of(prompts.iter().map(|&i| all.per_prompt[i]).collect());
        Self { metric: part(&self.metric), accuracy: self.accuracy.as_ref().map(part) }
    }
}

impl Evaluation {
    /// The indices of the prompts, from the one on which the metric is worst.
    pub fn worst_first(&self) -> Vec<usize> {
        let values = &self.all.metric.per_prompt;
        let less_is_better = self.metric.needs_no_answer() || self.metric == Metric::Rank;
        let sign = if less_is_better { -1.0 } else { 1.0 };
        let mut order: Vec<usize> = (0..values.len()).collect();
        order.sort_by(|&a, &b| (sign * values[a]).total_cmp(&(sign * values[b])));
        order
    }
}

/// The metric that makes most of what a task has: the logit difference if it can, else the
/// difference of probabilities, the answer's log probability, or for bare prompts the loss.
pub fn default_metric(task: &[Example]) -> Metric {
    let has_answers = task.iter().all(|example| !example.answers.is_empty());
    let has_foils = task.iter().all(|example| !example.foils.is_empty());
    let are_single = task.iter().all(|example| example.longest_continuation() == 0);
    match (has_answers, has_foils) {
        (true, true) if are_single => Metric::LogitDiff,
        (true, true) => Metric::ProbDiff,
        (true, false) => Metric::LogProb,
        (false, _) => Metric::Loss(At::All),
    }
}

/// The most tokens whose final streams are in memory together.
const BLOCK_TOKENS: usize = 1 << 12;

/// Measures a metric and the accuracy on each clean prompt, with one pass for both.
/// [`Metric::Kl`] is the divergence of the model under its [changes](Model::under) from the model without.
///
/// # Errors
/// If the task is empty, an example does not fit the model or lacks what the metric needs, a
/// figure is not finite, or the metric is KL and nothing is changed.
pub fn evaluate(
    model: &Model,
    task: &[Example],
    metric: &Metric,
    progress: Progress,
) -> Result<Evaluation> {
    // These two read no answers, so they only go without the accuracy beside them.
    let are_alike = match Example::check_alike(task) {
        Err(_) if metric.needs_no_answer() => false,
        checked => checked.map(|()| true)?,
    };
    for_each_example(task, |example| {
        model.check_tokens(&example.clean).and_then(|()| metric.check(model, example))
    })?;
    ensure!(
        !metric.is_kl() || !model.changes().is_empty(),
        "kl compares the model under a change with itself without, so here it would be 0; give a \
         change, as with --do"
    );
    for target in model.changes() {
        target.check_reaches(task, |example| metric.tokens_after(example))?;
    }
    let has_accuracy =
        are_alike && task.iter().all(|example| Metric::Accuracy.check(model, example).is_ok());
    let metrics: Vec<_> =
        [metric].into_iter().chain(has_accuracy.then_some(&Metric::Accuracy)).collect();

    let mut values = vec![Vec::new(); metrics.len()];
    let mut predictions = Vec::new();
    let longest = task.iter().map(|example| example.clean.len()).max().unwrap_or(1);
    // An example is run once for each answer or foil of several tokens, and else just once.
    let sequences = |example: &Example| {
        example.answers.iter().chain(&example.foils).filter(|tokens| tokens.len() > 1).count() + 1
    };
    let rows = longest * task.iter().map(sequences).max().unwrap_or(1);
    let predicted = if matches!(metric, Metric::KlAt(_)) { 2 * model.dims().vocab } else { 0 };
    let bytes = rows * (model.dims().d_model + predicted) * size_of::<f32>();
    let what = format_args!("evaluating a prompt of {longest} tokens");
    let at_a_time =
        model.how_many_fit_beside_pass(what, bytes, (BLOCK_TOKENS / rows).max(1), longest)?;
    for block in task.chunks(at_a_time) {
        predictions.extend(measure(model, block, &metrics, &mut values)?);
        progress(predictions.len() as u64, task.len() as u64);
    }
    let mut figures = values.into_iter().map(Figure::of);
    let figure = figures.next().filter(|figure| !figure.mean.is_nan());
    let figure = figure.ok_or_else(|| Error::NotFinite(format!("the metric {metric}")))?;
    let all = Performance { metric: figure, accuracy: figures.next() };

    let mut members: BTreeMap<&String, Vec<usize>> = BTreeMap::new();
    for (index, example) in task.iter().enumerate() {
        example.group.iter().for_each(|group| members.entry(group).or_default().push(index));
    }
    let groups = members.into_iter().map(|(name, own)| (name.clone(), all.of_prompts(&own)));
    Ok(Evaluation { metric: metric.clone(), groups: groups.collect(), all, predictions })
}

/// A prompt with the start of an answer or foil after it, or with nothing.
struct Sequence<'a> {
    example: &'a Example,
    tokens: Vec<u32>,
}

/// One scorer, with the metric and the example that it counts for and the sequence that it reads.
struct Reading {
    metric: usize,
    example: usize,
    sequence: usize,
    scorer: Scorer<'static>,
}

/// Appends each example's figure to each metric's `values`, and returns the predictions.
fn measure(
    model: &Model,
    examples: &[Example],
    metrics: &[&Metric],
    values: &mut [Vec<f64>],
) -> Result<Vec<(u32, f64)>> {
    let unchanged = model.unchanged();
    let mut sequences: Vec<Sequence> = Vec::new();
    let mut first_sequences = Vec::new();
    let mut readings = Vec::new();
    for (index, example) in examples.iter().enumerate() {
        let first = sequences.len();
        first_sequences.push(first);
        for (metric_index, metric) in metrics.iter().enumerate() {
            for scorer in metric.scorers(&unchanged, example)? {
                let tokens = [&example.clean, scorer.continuation()].concat();
                let known = sequences[first..].iter().position(|known| known.tokens == tokens);
                let sequence = known.map_or(sequences.len(), |place| first + place);
                sequences.extend(known.is_none().then_some(Sequence { example, tokens }));
                readings.push(Reading { metric: metric_index, example: index, sequence, scorer });
            }
        }
    }
    let runs = sequences.iter().map(|Sequence { example, tokens }| {
        Run::new(tokens).example(example).read(SiteKind::Final.at(0)).logits(Logits::None)
    });
    let outputs = model.run_all(runs)?;
    let stream = |sequence: usize| &outputs[sequence].reads()[0];

    let scored = readings.iter().map(|Reading { sequence, scorer, .. }| {
        (scorer, &sequences[*sequence].tokens[..], stream(*sequence))
    });
    let mut joined = vec![vec![None; examples.len()]; metrics.len()];
    for (reading, value) in readings.iter().zip(model.score_streams(scored)?) {
        let so_far: &mut Option<f64> = &mut joined[reading.metric][reading.example];
        *so_far =
            Some(so_far.map_or(value, |earlier| metrics[reading.metric].join(earlier, value)));
    }
    for (values, joined) in values.iter_mut().zip(joined) {
        values.extend(joined.into_iter().flatten());
    }

    let last_row = |(example, &first): (&Example, &usize)| &stream(first)[example.clean.len() - 1];
    let last_rows: Vec<&[f32]> = examples.iter().zip(&first_sequences).map(last_row).collect();
    let predictions = model.unembed(&last_rows, |_, logits| {
        let (token, logit) = top_tokens(logits, 1)?[0];
        Ok((token, libm::exp(f64::from(logit) - model.kernels().log_sum_exp(logits))))
    })?;
    predictions.into_iter().collect()
}
