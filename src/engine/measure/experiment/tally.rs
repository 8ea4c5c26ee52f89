//! Means over prompts. They are summed in `f64`, a prompt at a time, whatever the chunks.

use crate::{Metric, Work};

/// A metric's value under one set of changes. Two are equal if their means and their values for
/// single prompts are.
///
/// ```
/// let figure = residuum::Figure::new(2.0, vec![1.0, 3.0]);
/// assert_eq!(figure.error, Some(1.0));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Figure {
    /// The mean over the task's prompts.
    pub mean: f64,
    /// Each prompt's value, if [`Experiment::per_prompt`](crate::Experiment::per_prompt) asked for it.
    pub per_prompt: Vec<f64>,
    /// The standard error of the mean, if there were at least two prompts.
    pub error: Option<f64>,
    /// For a cell, the standard error of its effect: of each prompt's value less that prompt's baseline.
    pub effect_error: Option<f64>,
}

impl Figure {
    /// A figure from elsewhere, such as a file. `per_prompt` may be empty.
    pub fn new(mean: f64, per_prompt: Vec<f64>) -> Self {
        let mut figure = Self { mean, per_prompt, error: None, effect_error: None };
        figure.error = figure.standard_error();
        figure
    }

    /// The mean of some values with its standard error. The values are kept.
    pub fn of(values: Vec<f64>) -> Self {
        Self::new(values.iter().sum::<f64>() / values.len() as f64, values)
    }

    /// The standard error of the mean, if the values of at least two prompts were kept.
    /// [`error`](Self::error) does not need them.
    pub(crate) fn standard_error(&self) -> Option<f64> {
        let squares: f64 = self.per_prompt.iter().map(|value| (value - self.mean).powi(2)).sum();
        Spread { mean: self.mean, squares }.standard_error(self.per_prompt.len())
    }
}

impl PartialEq for Figure {
    fn eq(&self, other: &Self) -> bool {
        self.mean == other.mean && self.per_prompt == other.per_prompt
    }
}

/// The mean of some values, and the sum of their squared distances from it. Welford's method keeps
/// both up to date without cancellation.
#[derive(Clone, Copy, Default)]
struct Spread {
    mean: f64,
    squares: f64,
}

impl Spread {
    /// Takes in a value, which makes `count` of them.
    fn add(&mut self, value: f64, count: usize) {
        let distance = value - self.mean;
        self.mean += distance / count as f64;
        self.squares += distance * (value - self.mean);
    }

    fn standard_error(self, count: usize) -> Option<f64> {
        let count = count as f64;
        (count > 1.0).then(|| (self.squares / (count - 1.0) / count).sqrt())
    }
}

/// The result of [`Experiment::measure`](crate::Experiment::measure).
///
/// ```
/// use residuum::{Figure, Measurements, control::Work};
///
/// let figure = |mean| Figure::new(mean, Vec::new());
/// let measurements = Measurements::new(figure(3.0), vec![figure(1.0)], Work::default());
/// assert_eq!(measurements.effects().collect::<Vec<_>>(), [-2.0]);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurements {
    /// The metric with nothing changed: on the corrupt prompts for [`Source::Clean`](crate::Source::Clean),
    /// and otherwise on the clean ones.
    pub baseline: Figure,
    /// The metric under each cell's changes.
    pub cells: Vec<Figure>,
    /// What the cells recomputed, all together. Tracing the prompts is not counted.
    pub work: Work,
}

impl Measurements {
    /// Figures from elsewhere, such as a file.
    pub fn new(baseline: Figure, cells: Vec<Figure>, work: Work) -> Self {
        Self { baseline, cells, work }
    }

    /// For each cell, how far its mean lies above the baseline's.
    pub fn effects(&self) -> impl ExactSizeIterator<Item = f64> + Clone {
        self.cells.iter().map(|cell| cell.mean - self.baseline.mean)
    }
}

pub(super) struct Tally<'m> {
    /// It joins an example's sequences. A custom metric has only one.
    metric: Option<&'m Metric>,
    /// The examples that have been added.
    examples: usize,
    /// The baseline and then each cell, with sums in place of means.
    figures: Vec<Figure>,
    /// For each of those, the spread of its values and that of its effects.
    spreads: Vec<[Spread; 2]>,
    /// The figures of an example whose sequences have not all been run.
    pending: Vec<f64>,
    pub work: Work,
}

impl<'m> Tally<'m> {
    pub fn new(
        metric: Option<&'m Metric>,
        cells: usize,
        examples: usize,
        per_prompt: bool,
    ) -> Self {
        let figure = Figure::new(0.0, vec![0.0; if per_prompt { examples } else { 0 }]);
        Self {
            metric,
            examples: 0,
            figures: vec![figure; 1 + cells],
            spreads: vec![Default::default(); 1 + cells],
            pending: Vec::new(),
            work: Work::default(),
        }
    }

    /// Takes one sequence's figures: the baseline, then each cell's.
    pub fn add(
        &mut self,
        example: usize,
        values: impl Iterator<Item = f64>,
        completes_example: bool,
    ) {
        match self.metric.filter(|_| !self.pending.is_empty()) {
            None => self.pending.extend(values),
            Some(metric) => {
                for (so_far, value) in self.pending.iter_mut().zip(values) {
                    *so_far = metric.join(*so_far, value);
                }
            }
        }
        if !completes_example {
            return;
        }
        self.examples += 1;
        for ([of_values, of_effects], value) in self.spreads.iter_mut().zip(&self.pending) {
            of_values.add(*value, self.examples);
            of_effects.add(value - self.pending[0], self.examples);
        }
        for (figure, value) in self.figures.iter_mut().zip(self.pending.drain(..)) {
            figure.mean += value;
            if let Some(of_prompt) = figure.per_prompt.get_mut(example) {
                *of_prompt = value;
            }
        }
    }

    pub fn finish(mut self) -> Measurements {
        for (figure, [of_values, of_effects]) in self.figures.iter_mut().zip(self.spreads) {
            figure.mean /= self.examples as f64;
            figure.error = of_values.standard_error(self.examples);
            figure.effect_error = of_effects.standard_error(self.examples);
        }
        self.figures[0].effect_error = None;
        Measurements::new(self.figures.remove(0), self.figures, self.work)
    }
}
