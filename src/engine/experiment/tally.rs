//! Means over prompts. They are summed in `f64`, a prompt at a time, whatever the chunks.

use crate::engine::{Work, metric::log_add};

/// A metric's value under one set of changes.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Figure {
    /// The mean over the task's prompts.
    pub mean: f64,
    /// Each prompt's value, if [`Experiment::per_prompt`](crate::Experiment::per_prompt) asked for it.
    pub per_prompt: Vec<f64>,
}

/// The result of [`Experiment::measure`](crate::Experiment::measure).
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

pub(super) struct Tally {
    prompts: usize,
    /// The baseline and then each cell, with sums for means.
    figures: Vec<Figure>,
    /// The figures of an example whose sequences have not all been run.
    pending: Vec<f64>,
    pub work: Work,
}

impl Tally {
    pub fn new(cells: usize, prompts: usize, per_prompt: bool) -> Self {
        let figure =
            Figure { mean: 0.0, per_prompt: vec![0.0; if per_prompt { prompts } else { 0 }] };
        Self {
            prompts,
            figures: vec![figure; 1 + cells],
            pending: Vec::new(),
            work: Work::default(),
        }
    }

    /// Takes one sequence's figures: the baseline, then each cell's.
    pub fn add(&mut self, example: usize, values: impl Iterator<Item = f64>, completes: bool) {
        if self.pending.is_empty() {
            self.pending.extend(values);
        } else {
            self.pending
                .iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum = log_add(*sum, value));
        }
        if completes {
            for (figure, value) in self.figures.iter_mut().zip(self.pending.drain(..)) {
                figure.mean += value;
                if let Some(own) = figure.per_prompt.get_mut(example) {
                    *own = value;
                }
            }
        }
    }

    pub fn finish(mut self) -> Measurements {
        self.figures.iter_mut().for_each(|figure| figure.mean /= self.prompts as f64);
        Measurements { baseline: self.figures.remove(0), cells: self.figures, work: self.work }
    }
}
