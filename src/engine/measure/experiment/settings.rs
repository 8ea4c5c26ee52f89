//! Everything about an experiment but what it changes.

use std::{borrow::Cow, fmt};

use super::source::Source;
use crate::{
    Example, Model, Result,
    engine::measure::{
        fast::Fast,
        metric::Metric,
        scorer::{CustomMetric, Formula, Scorer},
    },
};

/// A model, a task, a source of values and a metric: everything but what to change.
///
/// Prompts go through a few at a time, so memory does not grow with their number. Each is traced
/// once, and every change resumes from that trace.
///
/// ```
/// use residuum::{At, Example, Experiment, Model, SiteKind, Source};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).answer([8]).foil([9])];
/// let sweep = Experiment::new(&model, &task).source(Source::Zero).sweep(SiteKind::Z, &At::All)?;
/// println!("without head 1.3: {:?}", sweep.get(&[1, 3]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Experiment<'a> {
    pub(super) model: &'a Model,
    pub(super) task: &'a [Example],
    pub(super) source: Source,
    pub(super) other: Option<&'a Model>,
    metric: Metric,
    /// Takes the place of `metric`.
    custom_metric: Option<&'a dyn CustomMetric>,
    pub(super) per_prompt: bool,
    pub(super) fast: Option<&'a Fast>,
    pub(super) progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> Experiment<'a> {
    /// An experiment that patches from the corrupt prompts and measures the logit difference.
    pub fn new(model: &'a Model, task: &'a [Example]) -> Self {
        Self {
            model,
            task,
            source: Source::default(),
            other: None,
            metric: Metric::default(),
            custom_metric: None,
            per_prompt: false,
            fast: None,
            progress: &|_, _| {},
        }
    }

    /// Chooses where new values come from.
    pub fn source(self, source: Source) -> Self {
        Self { source, ..self }
    }

    /// Gives a second model of the same shape, such as a fine-tuned copy or a quantised file, and makes
    /// it the [source](Source::Other). Cells may also [swap](crate::Target::swap_weights) its weights
    /// in. It runs the same token ids, under the first model's changes and not its own.
    ///
    /// ```
    /// use residuum::{Example, Experiment, Metric, Model, experiments::GridLayout};
    ///
    /// # let model = Model::load("tests/reference/tiny/qwen3")?;
    /// # let quantised = model.clone();
    /// let task = [Example::new([5, 17, 42])];
    /// let experiment = Experiment::new(&model, &task).other(&quantised).metric(Metric::Kl);
    /// let damage = experiment.grid(&GridLayout::weights())?.fill(|cells| experiment.measure(cells))?;
    /// assert_eq!(damage.axes[1].ticks, ["q", "k", "v", "o", "gate", "up", "down"]);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    pub fn other(self, other: &'a Model) -> Self {
        Self { other: Some(other), source: Source::Other, ..self }
    }

    /// The second model, if there is one.
    pub fn chosen_other(&self) -> Option<&'a Model> {
        self.other
    }

    /// Chooses what is measured.
    pub fn metric(self, metric: Metric) -> Self {
        Self { metric, custom_metric: None, ..self }
    }

    /// Measures a function of your own, of each example and its last token's logits.
    ///
    /// ```
    /// use residuum::{At, Example, Experiment, Model, SiteKind, Source};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// let top_logit = |_: &Example, logits: &[f32]| f64::from(logits.iter().copied().fold(f32::MIN, f32::max));
    /// let task = [Example::new([5, 17, 42])];
    /// let experiment = Experiment::new(&model, &task).source(Source::Zero).custom_metric(&top_logit);
    /// let sweep = experiment.sweep(SiteKind::MlpOut, &At::last())?;
    /// # Ok::<(), residuum::Error>(())
    /// ```
    pub fn custom_metric(self, metric: &'a dyn CustomMetric) -> Self {
        Self { custom_metric: Some(metric), ..self }
    }

    /// Whether to keep each prompt's figures beside their mean.
    pub fn per_prompt(self, per_prompt: bool) -> Self {
        Self { per_prompt, ..self }
    }

    /// Leaves small changes to the gradient and rounds the rest, which is faster and not exact.
    /// `fast` says afterwards what was done, and how large the error was on a sample.
    pub fn fast(self, fast: &'a Fast) -> Self {
        Self { fast: Some(fast), ..self }
    }

    /// The same experiment without [`fast`](Self::fast).
    pub fn exactly(&self) -> Self {
        Self { fast: None, ..self.clone() }
    }

    /// Whether it may approximate.
    pub fn is_fast(&self) -> bool {
        self.fast.is_some()
    }

    /// Reports progress now and then, from any thread, as the runs done and the runs in all.
    pub fn on_progress(self, progress: &'a (dyn Fn(u64, u64) + Sync)) -> Self {
        Self { progress, ..self }
    }

    /// The same experiment on other prompts.
    pub fn on_task(&self, task: &'a [Example]) -> Self {
        Self { task, ..self.clone() }
    }

    /// The same experiment on another model.
    pub fn on_model(&self, model: &'a Model) -> Self {
        Self { model, ..self.clone() }
    }

    /// The model.
    pub fn model(&self) -> &'a Model {
        self.model
    }

    /// The prompts.
    pub fn task(&self) -> &'a [Example] {
        self.task
    }

    /// Where new values come from.
    pub fn chosen_source(&self) -> Source {
        self.source
    }

    /// What is measured, unless that is a [`CustomMetric`].
    pub fn chosen_metric(&self) -> Option<&Metric> {
        self.custom_metric.is_none().then_some(&self.metric)
    }

    /// Whether each prompt's figures are kept.
    pub fn is_per_prompt(&self) -> bool {
        self.per_prompt
    }

    /// The scorers of a checked example. A divergence still has to be given its clean prediction.
    pub(super) fn scorers(&self, example: &'a Example) -> Result<Vec<Scorer<'a>>> {
        let run = self.run_example(example)?;
        match self.custom_metric {
            Some(metric) => Ok(vec![Scorer::at_last_token(
                self.model,
                &run,
                Formula::Custom { metric, example },
            )]),
            None => self.metric.scorers_without_running(self.model, &run),
        }
    }

    /// An example as it is for the prompt that is changed and scored.
    pub(super) fn run_example(&self, example: &'a Example) -> Result<Cow<'a, Example>> {
        if self.source == Source::Clean { example.of_corrupt() } else { Ok(Cow::Borrowed(example)) }
    }
}

impl fmt::Debug for Experiment<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Experiment")
            .field("prompts", &self.task.len())
            .field("source", &self.source)
            .field("metric", &self.chosen_metric())
            .finish_non_exhaustive()
    }
}
