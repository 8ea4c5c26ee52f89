//! What a caller asks of an approximate measurement, and what it is told afterwards.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{
    attempt::{Account, Attempt, Precision, Request, Trial},
    search::{Method, Size, search},
};
use crate::{Arithmetic, Figure, Measurements, Model, Result, SiteKind, Work, error::ensure};

/// Lets experiments leave small changes to the gradient, and compute the rest in int8.
///
/// The aim is that no cell's mean is off by more than 2% of the largest effect. Each cell is run as
/// precisely as its own runs suggest that it needs, and a sample is checked in `f32`; nothing is
/// proved. The baseline and a sweep's three largest cells are exact. The figures of single prompts
/// are not held to the aim.
///
/// ```
/// use residuum::{At, Example, Experiment, Fast, Model, SiteKind};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).corrupt([6, 18, 42]).answer([8]).foil([9])];
/// let fast = Fast::new();
/// let sweep = Experiment::new(&model, &task).fast(&fast).sweep(SiteKind::Z, &At::All)?;
/// let report = fast.report();
/// println!("{:.0}% of the work, off by {} on {} cells", 100.0 * report.work(), report.max_error, report.checked);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct Fast {
    report: Mutex<FastReport>,
    on_any_cpu: bool,
    threshold: Option<f64>,
}

/// What a [`Fast`] has done so far, in all of its experiments.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct FastReport {
    /// The cells whose figures are not exact.
    pub approximated: usize,
    /// The narrowest arithmetic that any of those came from.
    pub arithmetic: Arithmetic,
    /// The cells that passed as approximations, and were then measured exactly too.
    pub checked: usize,
    /// The largest difference on those, in the metric's units.
    pub max_error: f64,
    /// The largest distance of any cell from its baseline.
    pub largest_effect: f64,
    /// Why some experiment was measured exactly, if one was.
    pub widened: Option<Widened>,
    /// The multiplications of all the cells' runs, repeats and checks included.
    pub multiplications: f64,
    /// Those that exact runs of the cells take.
    pub exact_multiplications: f64,
}

impl FastReport {
    /// The share of the exact runs' multiplications that were done, in either arithmetic.
    pub fn work(&self) -> f64 {
        if self.exact_multiplications > 0.0 {
            self.multiplications / self.exact_multiplications
        } else {
            1.0
        }
    }

    fn add(&mut self, other: &Self) {
        self.approximated += other.approximated;
        self.arithmetic = self.arithmetic.min(other.arithmetic);
        self.checked += other.checked;
        self.max_error = self.max_error.max(other.max_error);
        self.largest_effect = self.largest_effect.max(other.largest_effect);
        self.widened = self.widened.max(other.widened);
        self.multiplications += other.multiplications;
        self.exact_multiplications += other.exact_multiplications;
    }
}

/// Why a [`Fast`] measured an experiment exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Widened {
    /// The gradients and the check would have cost more than they save.
    TooLittleWork,
    /// The runs have no gradient to skip by, and the CPU has no instruction for products of bytes.
    SlowKernel,
    /// The model is a mixture of experts, where a small error can choose another expert.
    Experts,
    /// The first cells needed nearly all of their work.
    TooInexact,
    /// The metric is an accuracy or a rank, which a small error can move by a whole step.
    MetricInSteps,
}

impl std::fmt::Display for Widened {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(match self {
            Self::TooLittleWork => "there are too few cells and prompts to gain anything",
            Self::SlowKernel => "these runs cannot skip, and int8 is no faster on this CPU",
            Self::Experts => "a small error could make this model choose another expert",
            Self::MetricInSteps => "a small error could move this metric by a whole step",
            Self::TooInexact => "staying within 2% of the largest effect would save nothing",
        })
    }
}

impl Fast {
    /// One that uses int8 where the CPU is faster in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses int8 even where that is no faster, to get the figures that another CPU would.
    #[must_use]
    pub fn on_any_cpu(self) -> Self {
        Self { on_any_cpu: true, ..self }
    }

    /// Runs every cell once, in `f32`, and skips the rows that score below a threshold in the metric's
    /// units. Nothing is checked. Zero gives the exact figures, and infinity attribution patching.
    #[must_use]
    pub fn at_threshold(self, threshold: f64) -> Self {
        Self { threshold: Some(threshold), ..self }
    }

    /// What has been done so far.
    pub fn report(&self) -> FastReport {
        *self.state()
    }

    fn state(&self) -> MutexGuard<'_, FastReport> {
        self.report.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Measures a method that is no [`Experiment`](crate::Experiment), in which each cell takes about
    /// half a pass over each example's `tokens`. `measure` is called for some cells and examples at a
    /// time, and returns those cells' figures.
    ///
    /// # Errors
    /// If `measure` fails, or returns another number of figures.
    pub fn measure(
        fast: Option<&Self>,
        model: &Model,
        cells: usize,
        tokens: &[usize],
        mut measure: impl FnMut(&mut Attempt) -> Result<Measurements>,
    ) -> Result<Measurements> {
        let size = Size { cells, tokens, passes: cells as f64 / 2.0, backward_passes: 1.0 };
        let mut trial = |request: &Request| {
            let mut figures = vec![Figure::new(0.0, Vec::new()); request.cells.len()];
            let mut accounts = vec![Account::default(); request.cells.len()];
            let mut baseline = Figure::new(0.0, Vec::new());
            for (arithmetic, cells, thresholds) in request.groups() {
                let mut attempt = Attempt {
                    model: &model.with_arithmetic(arithmetic),
                    cells: &cells,
                    thresholds: &thresholds,
                    examples: request.examples,
                    accounts: vec![Account::default(); cells.len()],
                    is_main: request.is_main && 2 * cells.len() >= request.cells.len(),
                };
                let measured = measure(&mut attempt)?;
                let count = cells.len();
                ensure!(
                    measured.cells.len() == count,
                    "expected a figure for each of {count} cells"
                );
                baseline = measured.baseline;
                for ((&cell, figure), account) in
                    cells.iter().zip(measured.cells).zip(attempt.accounts)
                {
                    figures[request.place_of(cell)] = figure;
                    accounts[request.place_of(cell)] = account;
                }
            }
            Ok(Trial {
                measurements: Measurements::new(baseline, figures, Work::default()),
                accounts,
            })
        };
        let exact = Self::new();
        let method = match fast.map(|fast| fast.choose(model, &size, true)) {
            Some(Ok(method)) if method.skips => Ok(method),
            other => Err(other.and_then(Result::err).unwrap_or(Widened::TooLittleWork)),
        };
        Ok(fast.unwrap_or(&exact).run(method, &size, &mut trial)?.0)
    }

    /// What is worth trying on a measurement of some size, or why nothing is.
    pub(in crate::engine::measure) fn choose(
        &self,
        model: &Model,
        size: &Size,
        can_skip: bool,
    ) -> Result<Method, Widened> {
        if !model.runs_in_int8() {
            return Err(Widened::Experts);
        }
        // The backward pass cannot go through a changed attention pattern.
        let can_skip = can_skip
            && model.changes().iter().all(|target| target.site().kind != SiteKind::Pattern);
        let has_int8 = self.on_any_cpu || model.kernels().int8().beats_f32();
        let skips = can_skip && (self.threshold.is_some() || size.repays_gradients());
        let method =
            Method { skips, has_int8, insists_on_int8: self.on_any_cpu, top: 0, is_convex: false };
        match (skips, has_int8) {
            (true, _) => Ok(method),
            (false, false) if !can_skip => Err(Widened::SlowKernel),
            (false, true) if self.threshold.is_none() && size.repays_int8() => Ok(method),
            (false, _) => Err(Widened::TooLittleWork),
        }
    }

    /// Measures every cell, and says which of them are exact.
    pub(in crate::engine::measure) fn run(
        &self,
        method: Result<Method, Widened>,
        size: &Size,
        measure: &mut dyn FnMut(&Request) -> Result<Trial>,
    ) -> Result<(Measurements, Vec<bool>)> {
        let threshold = match (method, self.threshold) {
            (Ok(method), None) => {
                let (measurements, are_exact, report) = search(method, size, measure)?;
                self.state().add(&report);
                return Ok((measurements, are_exact));
            }
            (Ok(_), Some(threshold)) => threshold,
            (Err(_), _) => 0.0,
        };
        let precision = Precision { threshold, ..Precision::EXACT };
        let Trial { measurements, accounts } =
            Request::all_at(precision, size.cells, size.tokens.len(), measure)?;
        let are_exact: Vec<bool> = accounts.iter().map(|account| account.skipped == 0.0).collect();
        self.state().add(&FastReport {
            approximated: are_exact.iter().filter(|&&is_exact| !is_exact).count(),
            largest_effect: measurements.effects().map(f64::abs).fold(0.0, f64::max),
            widened: method.err().filter(|_| size.cells > 0),
            multiplications: accounts.iter().map(|account| account.multiplications).sum(),
            exact_multiplications: accounts
                .iter()
                .map(|account| account.exact_multiplications)
                .sum(),
            ..FastReport::default()
        });
        Ok((measurements, are_exact))
    }
}
