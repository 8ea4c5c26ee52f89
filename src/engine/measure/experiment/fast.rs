//! Measuring in int8, with a check on a sample in `f32`.
//!
//! How much rounding a model bears cannot be told from its weights, so it is measured each time:
//!
//! ```text
//! for each arithmetic, narrowest first:
//!     measure every cell in it
//!     measure a sample exactly: the largest changes, the largest effects, and a few at random
//!     while the errors there suggest that some other cell may be too far off:
//!         measure more of the largest changes exactly, up to a fifth of the cells
//!     if they no longer do: done, with the exact figures in the sampled cells
//! ```
//!
//! With too few cells for a sample of them, the sample is of the prompts.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use super::tally::{Figure, Measurements};
use crate::{Arithmetic, Model, Result, engine::run::Work, error::ensure, random::Random};

/// The most that a cell may be off, as a share of the largest effect.
const TOLERANCE: f64 = 0.02;
/// The most that the errors on a sample may suggest for the other cells. It leaves a margin, since a
/// sample of a few can be luckier than the rest.
const SUGGESTED_TOLERANCE: f64 = 0.0125;
/// With fewer cells than this, a sample of them would cost as much as the rest saves.
const LEAST_CELLS: usize = 16;
/// The same for prompts.
const LEAST_PROMPTS: usize = 24;
/// How many standard deviations the worst error is taken to reach.
const DEVIATIONS: f64 = 4.0;

/// Lets experiments run in int8, and checks them. It remembers what the model was found to bear, so
/// use one for each model, and the same one for all the experiments of a method.
///
/// The aim is that no cell's mean is off by more than 2% of the largest effect. That is checked on a sample
/// of the cells, and is not proved. Where the check fails, the arithmetic is widened, as far as `f32`.
/// The baseline is always exact. The figures of single prompts are not checked.
///
/// ```
/// use residuum::{At, Example, Experiment, Fast, Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).corrupt([6, 18, 42]).answer([8]).foil([9])];
/// let fast = Fast::new();
/// let sweep = Experiment::new(&model, &task).fast(&fast).sweep(SiteKind::Z, &At::All)?;
/// let report = fast.report();
/// println!("in {}, off by at most {} on {} cells", report.arithmetic, report.max_error, report.checked);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Fast {
    state: Mutex<State>,
    on_any_cpu: bool,
}

#[derive(Debug, Default)]
struct State {
    /// The narrowest arithmetic that has not failed a check, once one has.
    widened_to: Option<Arithmetic>,
    report: FastReport,
}

/// What a [`Fast`] has done so far.
///
/// ```
/// let report = residuum::Fast::new().report();
/// assert_eq!((report.arithmetic, report.checked), (residuum::experiments::Arithmetic::F32, 0));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct FastReport {
    /// The narrowest arithmetic that any reported figure came from.
    pub arithmetic: Arithmetic,
    /// The cells that were measured in both that and `f32`.
    pub checked: usize,
    /// The largest difference on those, in the metric's units.
    pub max_error: f64,
    /// The largest distance of any cell from its baseline.
    pub largest_effect: f64,
    /// Why some or all figures came from a wider arithmetic than int8, if any did.
    pub widened: Option<Widened>,
}

/// Why a [`Fast`] did not use int8.
///
/// ```
/// assert!(residuum::experiments::Widened::TooInexact.to_string().contains("2%"));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Widened {
    /// There were so few cells and prompts that a check would have cost more than int8 saves.
    TooLittleWork,
    /// The CPU has no instruction for products of bytes.
    SlowKernel,
    /// The model is a mixture of experts, where a small error can choose another expert.
    Experts,
    /// A check failed.
    TooInexact,
    /// The metric is an accuracy or a rank, which a small error can move by a whole step.
    MetricInSteps,
}

impl std::fmt::Display for Widened {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::TooLittleWork => "there are too few cells and prompts to check int8 on a sample",
            Self::SlowKernel => "int8 is no faster on this CPU",
            Self::Experts => "a small error could make this model choose another expert",
            Self::MetricInSteps => "a small error could move this metric by a whole step",
            Self::TooInexact => "int8 could be off by more than 2% of the largest effect",
        })
    }
}

/// Some cells on some of the prompts, in some arithmetic.
pub(super) struct Request<'a> {
    pub arithmetic: Arithmetic,
    /// Rising.
    pub cells: &'a [usize],
    /// The examples, rising, if not all of them.
    pub examples: Option<&'a [usize]>,
    /// Whether each prompt's figures are needed, even if the caller did not ask for them.
    pub per_prompt: bool,
    /// Whether this is the measurement itself, whose progress is reported, and not a check of it.
    pub is_main: bool,
}

impl<'a> Request<'a> {
    pub fn main(arithmetic: Arithmetic, cells: &'a [usize]) -> Self {
        Self { is_main: true, ..Self::aside(arithmetic, cells) }
    }

    pub fn aside(arithmetic: Arithmetic, cells: &'a [usize]) -> Self {
        Self { arithmetic, cells, examples: None, per_prompt: false, is_main: false }
    }
}

/// The answer to a [`Request`].
pub(super) struct Trial {
    pub measurements: Measurements,
    /// For each cell, how far its runs moved the final stream. The error of int8 grows with that.
    pub change_sizes: Vec<f64>,
    /// The same for each example, over all the cells.
    pub change_sizes_by_example: Vec<f64>,
}

type Measure<'a> = &'a mut dyn FnMut(Request) -> Result<Trial>;

impl Fast {
    /// One that starts with int8, if the CPU is faster in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses int8 even on a CPU that is no faster in it, to get the figures that others would.
    #[must_use]
    pub fn on_any_cpu(self) -> Self {
        Self { on_any_cpu: true, ..self }
    }

    /// What has been done so far.
    pub fn report(&self) -> FastReport {
        self.state().report
    }

    /// Checks a method that is no [`Experiment`](crate::Experiment). `measure(model, cells)` has to
    /// trace on the model that it is given, and return a figure for each of the listed cells.
    ///
    /// # Errors
    /// If `measure` fails, or returns another number of figures.
    pub fn measure(
        &self,
        model: &Model,
        cells: usize,
        mut measure: impl FnMut(&Model, &[usize]) -> Result<Measurements>,
    ) -> Result<Measurements> {
        self.measure_checked(model, cells, 1, &mut |request| {
            let measurements = measure(&model.with_arithmetic(request.arithmetic), request.cells)?;
            let count = request.cells.len();
            ensure!(
                measurements.cells.len() == count,
                "expected a figure for each of {count} cells"
            );
            Ok(Trial {
                measurements,
                change_sizes: vec![1.0; count],
                change_sizes_by_example: vec![1.0],
            })
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The arithmetic to try first, or else why none is worth trying.
    pub(super) fn first_arithmetic(
        &self,
        model: &Model,
        cells: usize,
        examples: usize,
    ) -> Result<Arithmetic, Widened> {
        if !model.runs_in_int8() {
            return Err(Widened::Experts);
        }
        if !self.on_any_cpu && !model.kernels().int8().beats_f32() {
            return Err(Widened::SlowKernel);
        }
        if cells == 0 || cells < LEAST_CELLS && examples < LEAST_PROMPTS {
            return Err(Widened::TooLittleWork);
        }
        Ok(self.state().widened_to.unwrap_or(Arithmetic::Int8))
    }

    pub(super) fn measure_checked(
        &self,
        model: &Model,
        cells: usize,
        examples: usize,
        measure: Measure,
    ) -> Result<Measurements> {
        let all: Vec<usize> = (0..cells).collect();
        let mut arithmetic =
            self.first_arithmetic(model, cells, examples).unwrap_or_else(|reason| {
                if cells > 0 {
                    self.note_widened(reason);
                }
                Arithmetic::F32
            });
        let mut exact = ExactCells::default();
        while arithmetic != Arithmetic::F32 {
            let checked = if cells < LEAST_CELLS {
                let trial =
                    measure(Request { per_prompt: true, ..Request::main(arithmetic, &all) })?;
                if changed(&trial.change_sizes_by_example).len() < LEAST_PROMPTS {
                    self.note_widened(Widened::TooLittleWork);
                    break;
                }
                check_on_prompts(trial, measure)?
            } else if exact.rule_out(arithmetic, measure)? {
                None
            } else {
                exact.check(measure(Request::main(arithmetic, &all))?, measure)?
            };
            if let Some(Checked { measurements, cells, max_error }) = checked {
                self.note(arithmetic, &measurements, cells, max_error);
                return Ok(measurements);
            }
            arithmetic = arithmetic.wider(model.dims());
            self.note_widened(Widened::TooInexact);
            self.state().widened_to = Some(arithmetic);
        }
        let measurements = measure(Request::main(Arithmetic::F32, &all))?.measurements;
        self.note(Arithmetic::F32, &measurements, 0, 0.0);
        Ok(measurements)
    }

    fn note(
        &self,
        arithmetic: Arithmetic,
        measurements: &Measurements,
        checked: usize,
        max_error: f64,
    ) {
        let report = &mut self.state().report;
        report.arithmetic = report.arithmetic.min(arithmetic);
        report.checked += checked;
        report.max_error = report.max_error.max(max_error);
        report.largest_effect = report.largest_effect.max(largest(measurements.effects()));
    }

    pub(super) fn note_widened(&self, reason: Widened) {
        let report = &mut self.state().report;
        report.widened = report.widened.max(Some(reason));
    }
}

/// Figures that have passed their check.
struct Checked {
    measurements: Measurements,
    cells: usize,
    max_error: f64,
}

/// The cells that have been measured exactly. They serve for every arithmetic that is tried.
#[derive(Default)]
struct ExactCells {
    figures: BTreeMap<usize, Figure>,
    work: Work,
    largest_effect: f64,
}

impl ExactCells {
    fn add(&mut self, mut cells: Vec<usize>, measure: Measure) -> Result<()> {
        cells.sort_unstable();
        cells.dedup();
        cells.retain(|cell| !self.figures.contains_key(cell));
        if !cells.is_empty() {
            let measured = measure(Request::aside(Arithmetic::F32, &cells))?.measurements;
            self.largest_effect = self.largest_effect.max(largest(measured.effects()));
            self.work += measured.work;
            self.figures.extend(cells.into_iter().zip(measured.cells));
        }
        Ok(())
    }

    /// Whether an arithmetic fails on the cells that a narrower one failed on, which spares trying
    /// it on the rest.
    fn rule_out(&self, arithmetic: Arithmetic, measure: Measure) -> Result<bool> {
        if self.figures.is_empty() {
            return Ok(false);
        }
        let cells: Vec<usize> = self.figures.keys().copied().collect();
        let measured = measure(Request::aside(arithmetic, &cells))?.measurements.cells;
        let errors = measured
            .iter()
            .zip(self.figures.values())
            .map(|(rough, exact)| rough.mean - exact.mean);
        Ok(!is_tolerable(largest(errors), self.largest_effect))
    }

    fn check(&mut self, trial: Trial, measure: Measure) -> Result<Option<Checked>> {
        let Trial { mut measurements, change_sizes, .. } = trial;
        let effects: Vec<f64> = measurements.effects().map(f64::abs).collect();
        let cells = effects.len();
        let by_size = changed(&change_sizes);
        let share = (cells / 144).clamp(1, 6);
        let random =
            Random::new(0).choose(by_size.len(), 2 * share).into_iter().map(|index| by_size[index]);
        let others: Vec<usize> = descending(&effects).take(2 * share).chain(random).collect();

        let mut largest_changes = 3 * share;
        loop {
            self.add(
                by_size.iter().take(largest_changes).chain(&others).copied().collect(),
                measure,
            )?;
            let error_of = |cell: &usize| measurements.cells[*cell].mean - self.figures[cell].mean;
            let max_error = largest(self.figures.keys().map(error_of));
            if !is_tolerable(max_error, self.largest_effect) {
                return Ok(None);
            }

            // Two guesses at the worst error among the cells that are left. One takes errors to be
            // normal, with a spread in proportion to the change. The other does not rely on that.
            let squared_errors: f64 = self.figures.keys().map(|cell| error_of(cell).powi(2)).sum();
            let squared_sizes: f64 =
                self.figures.keys().map(|&cell| change_sizes[cell].powi(2)).sum();
            let error_per_size = (squared_errors / squared_sizes.max(f64::MIN_POSITIVE)).sqrt();
            let largest_left = by_size.iter().find(|cell| !self.figures.contains_key(cell));
            let worst_left = largest_left.map_or(0.0, |&left| {
                let like_those_left =
                    others.iter().filter(|&&cell| change_sizes[cell] <= change_sizes[left]);
                let by_sample = 2.0 * largest(like_those_left.map(error_of));
                largest([DEVIATIONS * error_per_size * change_sizes[left], by_sample].into_iter())
            });
            if worst_left <= SUGGESTED_TOLERANCE * self.largest_effect {
                measurements.work += self.work;
                for (&cell, exact) in &self.figures {
                    measurements.cells[cell] = exact.clone();
                }
                return Ok(Some(Checked { measurements, cells: self.figures.len(), max_error }));
            }
            largest_changes *= 2;
            if largest_changes > cells / 5 {
                return Ok(None);
            }
        }
    }
}

/// Measures every cell exactly on an eighth of the prompts that changed, with the largest changes
/// among them. Each mean's error is bounded by the mean error there, plus some standard errors.
fn check_on_prompts(trial: Trial, measure: Measure) -> Result<Option<Checked>> {
    let mut measurements = trial.measurements;
    let mut sample = changed(&trial.change_sizes_by_example);
    let share_changed = sample.len() as f64 / trial.change_sizes_by_example.len() as f64;
    let half = (sample.len() / 16).max(4);
    let smaller = sample.split_off(half);
    sample
        .extend(Random::new(0).choose(smaller.len(), half).into_iter().map(|index| smaller[index]));
    sample.sort_unstable();
    let cells: Vec<usize> = (0..measurements.cells.len()).collect();
    let request = Request {
        examples: Some(&sample),
        per_prompt: true,
        ..Request::aside(Arithmetic::F32, &cells)
    };
    let exact = measure(request)?.measurements;
    let error_of = |(rough, exact): (&Figure, &Figure)| {
        let errors: Vec<f64> =
            sample.iter().map(|&index| rough.per_prompt[index] - exact.per_prompt[index]).collect();
        Figure::new(errors.iter().sum::<f64>() / errors.len() as f64, errors)
    };
    let errors: Vec<Figure> = measurements.cells.iter().zip(&exact.cells).map(error_of).collect();
    let bounds = errors
        .iter()
        .map(|error| error.mean.abs() + DEVIATIONS * error.standard_error().unwrap_or(0.0));
    if !is_tolerable(share_changed * largest(bounds), largest(measurements.effects())) {
        return Ok(None);
    }
    measurements.work += exact.work;
    let max_error = share_changed * largest(errors.iter().map(|error| error.mean));
    Ok(Some(Checked { measurements, cells: cells.len(), max_error }))
}

/// The cells or examples in which anything changed, largest change first. The others are exact already.
fn changed(sizes: &[f64]) -> Vec<usize> {
    descending(sizes).filter(|&index| sizes[index] != 0.0).collect()
}

/// NaN is not tolerable.
fn is_tolerable(error: f64, largest_effect: f64) -> bool {
    error <= TOLERANCE * largest_effect
}

/// The largest magnitude, which is NaN if any value is.
fn largest(values: impl Iterator<Item = f64>) -> f64 {
    values.map(f64::abs).max_by(f64::total_cmp).unwrap_or(0.0)
}

/// The indices of some values, from the largest to the least, with NaN before them all.
fn descending(values: &[f64]) -> impl Iterator<Item = usize> + use<> {
    let mut indices: Vec<usize> = (0..values.len()).collect();
    indices.sort_by(|&a, &b| values[b].abs().total_cmp(&values[a].abs()));
    indices.into_iter()
}
