//! Finds the precision that each cell needs, and checks a sample of the cells in `f32`.
//!
//! ```text
//! on the pilot, which is the whole task unless that is large:
//!     estimate every cell, and measure the two largest exactly, which sets the scale
//!     if the rest look costly: try a few of them, and if that saves nothing, measure all exactly
//!     until every cell has settled:
//!         run each cell that is in doubt, more precisely than before
//!         measure the largest cells exactly, and a sample of the others
//!         if the sample is further off than its doubts suggested: doubt every cell more
//!         if it is off by half of what is promised: take another; if by all of it: measure all exactly
//! on the whole task: run every cell as the pilot found best, and let them settle likewise
//! ```
//!
//! Nothing here depends on time, threads or memory, so neither do the figures.

use super::{
    attempt::{Precision, Request, Trial},
    doubt::{Doubt, Likeness},
    settings::{FastReport, Widened},
};
use crate::{Arithmetic, Figure, Measurements, Result, Work, random::Random};

/// No cell is to be further off than this share of the largest effect.
const PROMISE: f64 = 0.02;
/// The error that a cell which just passes may be expected to reach. It leaves a margin.
const TOLERANCE: f64 = 0.01;
/// An estimate stands if its score is below this share of the largest effect.
const TRUST_IN_ESTIMATES: f64 = 3e-4;
/// Where that leaves more cells than this to run, as it does of a model's neurons, each changes little
/// and is close to linear. The search is then up to `MOST_LENIENCY` times as lenient, or less on a few
/// examples, whose errors cannot cancel.
const MOST_RUNS: usize = 2048;
const MOST_LENIENCY: f64 = 10.0;
/// So many of a sweep's largest cells are exact.
const LARGEST: usize = 3;
/// With fewer cells than this there is no sample of them to check, so the sample is of the examples.
const LEAST_CELLS: usize = 16;
const LEAST_EXAMPLES: usize = 24;
/// The most tokens in a pilot, unless one example has more. Their traces are in memory together.
pub(in crate::engine::measure) const PILOT_TOKENS: usize = 192;
/// What a multiplication costs in int8.
const COST_OF_INT8: f64 = 0.4;
/// Reading the weights once takes about as long as computing this many rows, and rounding them this many.
const ROWS_FOR_READING: f64 = 32.0;
const ROWS_FOR_ROUNDING: f64 = 100.0;

/// How much there is to measure.
pub(in crate::engine::measure) struct Size<'a> {
    pub cells: usize,
    /// By example.
    pub tokens: &'a [usize],
    /// What exact runs of all the cells come to, in full passes over the task.
    pub passes: f64,
    /// Likewise for the gradients.
    pub backward_passes: f64,
}

impl Size<'_> {
    fn rows(&self, passes: f64) -> f64 {
        passes * self.tokens.iter().sum::<usize>() as f64
    }

    /// Whether the gradients are so small a part of the work that little is lost if they save nothing.
    pub fn repays_gradients(&self) -> bool {
        self.cells >= LEAST_CELLS
            && self.rows(self.passes) >= 12.0 * (self.rows(self.backward_passes) + ROWS_FOR_READING)
    }

    /// Likewise for rounding the weights, and for a check.
    pub fn repays_int8(&self) -> bool {
        (self.cells >= LEAST_CELLS || self.tokens.len() >= LEAST_EXAMPLES)
            && self.passes >= 1.0
            && self.rows(self.passes) >= 5.0 * ROWS_FOR_ROUNDING
    }

    /// The examples on which precisions are chosen. They are spread over the task.
    fn pilot(&self) -> Vec<usize> {
        let examples = self.tokens.len();
        let tokens: usize = self.tokens.iter().sum();
        let count = match self.cells {
            ..LEAST_CELLS => 6,
            _ if tokens <= PILOT_TOKENS => examples,
            _ => (examples / 8).min(PILOT_TOKENS * examples / tokens).clamp(1, 8),
        };
        (0..count.min(examples)).map(|nth| nth * examples / count.min(examples)).collect()
    }
}

/// What is tried.
#[derive(Clone, Copy, Debug)]
pub(in crate::engine::measure) struct Method {
    pub skips: bool,
    pub has_int8: bool,
    /// Whether int8 is used even for too few rows to repay rounding the weights.
    pub insists_on_int8: bool,
    /// So many of the largest cells are wanted exactly, and in their true order.
    pub top: usize,
    /// Whether the metric is a loss or a divergence. Nearly any change raises those, so the errors of
    /// skipped rows add up where they would otherwise cancel.
    pub is_convex: bool,
}

/// The cells that are to end up exact, though they are in no doubt.
#[derive(Clone, Copy, PartialEq)]
enum Checks {
    None,
    LargestAndSample,
}

#[derive(Clone, Default)]
struct Cell {
    /// What the figure was last measured at, on the current examples.
    precision: Option<Precision>,
    figure: Option<Figure>,
    effect: f64,
    doubt: Doubt,
    /// The same, for a mean over only the examples that it was measured on.
    doubt_as_measured: Doubt,
    doubt_of_estimate: Doubt,
    /// The last precision at which it passed, or that it needed.
    sufficient: Option<Precision>,
    /// How often it has been run and found wanting.
    failures: usize,
    exact_multiplications: f64,
    /// Its last run's share of those.
    share: f64,
}

impl Cell {
    fn is_exact(&self) -> bool {
        self.precision == Some(Precision::EXACT)
    }
}

struct Search<'a> {
    method: Method,
    size: &'a Size<'a>,
    measure: &'a mut dyn FnMut(&Request) -> Result<Trial>,
    examples: Vec<usize>,
    cells: Vec<Cell>,
    baseline: Figure,
    /// How many times further off than its doubts suggested the worst checked cell was, or is feared to be.
    caution: f64,
    leniency: f64,
    likeness: Likeness,
    needs_sample: bool,
    /// Whether a cell that had passed was found to break the promise, so that none can be trusted.
    has_missed: bool,
    /// Without gradients: the error for each unit of a cell's size, and the figures that this rests on.
    error_of_rounding: (f64, usize),
    /// Whether the bulk of the work has been reported as progress.
    has_reported: bool,
    /// The multiplications so far, with those in int8 at what they cost.
    cost: f64,
    work: Work,
    report: FastReport,
}

/// Every cell's figure, whether it is exact, and what was done.
pub(super) fn search(
    method: Method,
    size: &Size,
    measure: &mut dyn FnMut(&Request) -> Result<Trial>,
) -> Result<(Measurements, Vec<bool>, FastReport)> {
    let mut search = Search {
        method,
        size,
        measure,
        examples: size.pilot(),
        cells: vec![Cell::default(); size.cells],
        baseline: Figure::new(0.0, Vec::new()),
        caution: if method.is_convex { 2.0 } else { 1.0 },
        leniency: 1.0,
        likeness: Likeness::default(),
        needs_sample: true,
        has_missed: false,
        error_of_rounding: (0.0, 0),
        has_reported: false,
        cost: 0.0,
        work: Work::default(),
        report: FastReport::default(),
    };
    let all: Vec<usize> = (0..size.cells).collect();
    if method.skips {
        search.estimate(&all)?;
    }
    let is_worthwhile = search.is_worthwhile()?;
    if is_worthwhile {
        search.settle(&all, Checks::LargestAndSample)?;
    } else {
        search.report.widened = Some(Widened::TooInexact);
    }
    search.go_on_to_whole_task(is_worthwhile)?;
    Ok(search.finish())
}

impl Search<'_> {
    fn is_on_whole_task(&self) -> bool {
        self.examples.len() == self.size.tokens.len()
    }

    fn independent_examples(&self) -> f64 {
        self.likeness.independent(self.size.tokens.len())
    }

    /// The largest effect. An estimate may be far too large, so it does not count.
    fn largest(&self) -> f64 {
        let is_run = |cell: &&Cell| cell.precision != Some(Precision::ESTIMATE);
        let effects = self.cells.iter().filter(is_run).map(|cell| cell.effect.abs());
        effects.fold(f64::MIN_POSITIVE, f64::max)
    }

    /// The cells from the largest effect down, with NaN before them all.
    fn by_effect(&self) -> Vec<usize> {
        descending(0..self.cells.len(), |cell| self.cells[cell].effect.abs())
    }

    fn estimate(&mut self, all: &[usize]) -> Result<()> {
        self.run(all.iter().map(|&cell| (cell, Precision::ESTIMATE)).collect())?;
        self.cells.iter_mut().for_each(|cell| cell.doubt_of_estimate = cell.doubt);
        self.run(self.by_effect().iter().take(2).map(|&cell| (cell, Precision::EXACT)).collect())?;
        let by_score = descending(all.iter().copied(), |cell| self.cells[cell].doubt.skipped);
        if let Some(&last) = by_score.get(MOST_RUNS) {
            // A few of so many cells cost little, and may show that the largest effect is larger.
            self.settle(&by_score[..MOST_RUNS / 32], Checks::None)?;
            let score = self.cells[last].doubt.skipped / self.largest();
            let most = MOST_LENIENCY.min(3.0 * self.independent_examples());
            self.leniency = most.min(score / TRUST_IN_ESTIMATES).max(1.0);
        }
        let rows = self.size.rows(self.size.passes) * self.likely_cost(1.0);
        self.method.has_int8 &=
            self.method.insists_on_int8 || rows * (1.0 - COST_OF_INT8) > ROWS_FOR_ROUNDING;
        Ok(())
    }

    /// The share of the exact runs' cost that the first run of every cell is likely to come to.
    fn likely_cost(&self, cost_of_int8: f64) -> f64 {
        let largest = self.largest();
        let cost = |cell: &Cell| match self.next_precision(cell, largest) {
            None => 0.0,
            Some(Precision { threshold, arithmetic }) => {
                let share = cell.doubt.likely_share(threshold, self.independent_examples());
                let each = if arithmetic == Arithmetic::Int8 { cost_of_int8 } else { 1.0 };
                share * each * cell.exact_multiplications
            }
        };
        let exact: f64 = self.cells.iter().map(|cell| cell.exact_multiplications).sum();
        self.cells.iter().map(cost).sum::<f64>() / exact.max(1.0)
    }

    /// Unless approximating is sure to pay, settles a few cells of every size to find out.
    fn is_worthwhile(&mut self) -> Result<bool> {
        let is_small_pilot = 8 * self.examples.len() <= self.size.tokens.len();
        if self.cells.len() < LEAST_CELLS
            || self.method.skips && self.likely_cost(COST_OF_INT8) < 0.3
            || !self.method.skips && is_small_pilot
        {
            return Ok(true);
        }
        let by_doubt = descending(0..self.cells.len(), |cell| self.cells[cell].doubt.skipped);
        let step = (self.cells.len() / 4).min(13);
        let mut tried: Vec<usize> = by_doubt.into_iter().skip(step / 2).step_by(step).collect();
        tried.retain(|&cell| !self.cells[cell].is_exact());
        tried.sort_unstable();
        let before = self.cost;
        if self.method.skips {
            self.settle(&tried, Checks::None)?;
        } else {
            self.run(tried.iter().map(|&cell| (cell, Precision::INT8)).collect())?;
            let rough: Vec<f64> = tried.iter().map(|&cell| self.cells[cell].effect).collect();
            self.run(tried.iter().map(|&cell| (cell, Precision::EXACT)).collect())?;
            // The largest of all the cells is probably several times as large as that of these.
            let allowed = 6.0 * TOLERANCE * self.largest();
            let mut pairs = tried.iter().zip(rough);
            return Ok(
                pairs.all(|(&cell, rough)| (self.cells[cell].effect - rough).abs() <= allowed)
            );
        }
        let exact: f64 = tried.iter().map(|&cell| self.cells[cell].exact_multiplications).sum();
        // The pilot's examples are run again with the others.
        let again = self.examples.len() as f64 / self.size.tokens.len() as f64;
        let again = if self.is_on_whole_task() { 0.0 } else { again };
        Ok((self.cost - before) * (1.0 + again) <= 0.8 * exact)
    }

    /// Runs some cells until none is in doubt.
    fn settle(&mut self, among: &[usize], checks: Checks) -> Result<()> {
        loop {
            let largest = self.largest();
            let mut next = vec![None; self.cells.len()];
            for &index in among {
                let cell = &self.cells[index];
                next[index] = self.next_precision(cell, largest);
                if !cell.is_exact() {
                    self.cells[index].sufficient = next[index].or(cell.precision);
                }
            }
            // Before every cell has been run, it is not known which are the largest.
            let is_first_run = |&cell: &usize| {
                let before = self.cells[cell].precision;
                next[cell].is_some() && before.is_none_or(|before| before == Precision::ESTIMATE)
            };
            let are_most_run =
                among.iter().filter(|cell| is_first_run(cell)).count() * 8 <= among.len();
            if checks != Checks::None && are_most_run {
                let mut exact = self.wanted_exactly(largest);
                if std::mem::take(&mut self.needs_sample) || self.report.checked == 0 {
                    exact.extend(self.sample(&next, largest));
                }
                for cell in exact.into_iter().filter(|&cell| !self.cells[cell].is_exact()) {
                    next[cell] = Some(Precision::EXACT);
                }
            }
            let next: Vec<_> = (0..).zip(next).filter_map(|(cell, at)| Some((cell, at?))).collect();
            if next.is_empty() {
                return Ok(());
            }
            self.run(next)?;
        }
    }

    /// How a cell has to be run next, unless it has settled.
    fn next_precision(&self, cell: &Cell, largest: f64) -> Option<Precision> {
        let Some(last) = cell.precision else { return Some(Precision::INT8) };
        if cell.is_exact() || self.has_missed {
            return (!cell.is_exact()).then_some(Precision::EXACT);
        }
        let [skipping, rounding] = self.risks(last, &cell.doubt, largest);
        if !self.method.skips {
            let is_known = self.error_of_rounding.1 > 0 || self.has_reported;
            return (rounding > 1.0 && is_known).then_some(Precision::EXACT);
        }
        let examples = self.independent_examples();
        let first = cell.doubt_of_estimate.first_threshold(largest, examples);
        let first = first * libm::pow(self.leniency, 0.75) / self.caution;
        // The largest effect may have turned out smaller than it seemed when the cell was run.
        let is_loose =
            skipping > 1.0 || last.threshold > 3.0 * first && last != Precision::ESTIMATE;
        if !is_loose && rounding <= 1.0 {
            return None;
        }
        if cell.failures >= 3 || !(skipping + rounding).is_finite() {
            return Some(Precision::EXACT);
        }
        let (threshold, share) = if last == Precision::ESTIMATE {
            (first, cell.doubt.likely_share(first, examples))
        } else {
            let tighter = first.min(last.threshold * libm::pow(0.5 / skipping, 1.3));
            let threshold = if is_loose { tighter } else { last.threshold };
            (threshold, cell.share * libm::pow(last.threshold / threshold, 0.4))
        };
        let bears_int8 = (last == Precision::ESTIMATE || last.arithmetic == Arithmetic::Int8)
            && cell.doubt.risk_of_rounding(largest) * self.caution <= 1.0;
        Some(match share {
            _ if self.method.has_int8 && bears_int8 => Precision { threshold, ..Precision::INT8 },
            ..0.6 => Precision { threshold, ..Precision::EXACT },
            _ => Precision::EXACT,
        })
    }

    /// The risks of skipping and of rounding in a figure. It passes if neither is above 1.
    fn risks(&self, precision: Precision, doubt: &Doubt, largest: f64) -> [f64; 2] {
        let skipping = match precision {
            Precision::ESTIMATE => doubt.skipped / (TRUST_IN_ESTIMATES * self.leniency * largest),
            _ => doubt.risk_of_skipping(largest, self.leniency),
        };
        let rounding = match precision.arithmetic {
            Arithmetic::F32 => 0.0,
            _ if self.method.skips => doubt.risk_of_rounding(largest) * self.caution,
            _ => self.risk_without_gradient(doubt.rounded, largest),
        };
        [skipping * self.caution, rounding]
            .map(|risk| if risk.is_nan() { f64::INFINITY } else { risk })
    }

    /// Without a gradient, only the cells that were checked tell how the error goes with the size.
    fn risk_without_gradient(&self, size: f64, largest: f64) -> f64 {
        match self.error_of_rounding {
            _ if size == 0.0 => 0.0,
            (_, ..4) => f64::INFINITY,
            (error, _) => 2.5 * error * size / (TOLERANCE * largest),
        }
    }

    /// The largest cells, and for a top those that may belong in it.
    fn wanted_exactly(&self, largest: f64) -> Vec<usize> {
        let mut cells = self.by_effect();
        let top = self.method.top.min(cells.len());
        let least = top.checked_sub(1).map(|last| self.cells[cells[last]].effect.abs());
        let is_close = |cell: &&usize| {
            let cell = &self.cells[**cell];
            let error = self.risk(cell, &cell.doubt, largest).min(1.0) * TOLERANCE * largest;
            least.is_some_and(|least| cell.effect.abs() + error > least)
        };
        let close: Vec<usize> = cells[top..].iter().take(top).filter(is_close).copied().collect();
        // A pilot's order is not quite the task's, and a cell that it missed costs another pass.
        let margin = if self.is_on_whole_task() { 0 } else { 2 + top / 4 };
        cells.truncate(if cells.len() < LEAST_CELLS { top } else { top.max(LARGEST) + margin });
        [cells, close].concat()
    }

    /// Some of the cells that have passed: those that did so most narrowly, and some at random.
    fn sample(&self, next: &[Option<Precision>], largest: f64) -> Vec<usize> {
        let has_passed = |&cell: &usize| next[cell].is_none() && !self.cells[cell].is_exact();
        let mut passed = descending((0..self.cells.len()).filter(has_passed), |cell| {
            let Cell { precision, doubt, .. } = &self.cells[cell];
            match precision.filter(|_| self.method.skips) {
                Some(precision) => self.risks(precision, doubt, largest).iter().sum(),
                None => doubt.rounded,
            }
        });
        // A cell of an early layer costs several of a later one, and shows no more.
        let typical =
            passed.iter().map(|&cell| self.cells[cell].exact_multiplications).sum::<f64>()
                / passed.len() as f64;
        passed.retain(|&cell| {
            self.cells[cell].exact_multiplications <= typical * 1.001 || !self.method.skips
        });
        let count = (self.cells.len() / 500).clamp(1, 4) * if self.method.skips { 1 } else { 3 };
        let (narrowest, rest) = passed.split_at(count.min(passed.len()));
        let random = Random::new(0).choose(rest.len(), count).into_iter().map(|nth| rest[nth]);
        narrowest.iter().copied().chain(random).collect()
    }

    /// Measures the cells on all of the task, as the pilot found best, or else exactly.
    fn go_on_to_whole_task(&mut self, is_worthwhile: bool) -> Result<()> {
        let all = 0..self.cells.len();
        let exactly = |cell| (cell, Precision::EXACT);
        if self.is_on_whole_task() {
            let left = all.filter(|&cell| !is_worthwhile && !self.cells[cell].is_exact());
            return self.run(left.map(exactly).collect());
        }
        let mut scale = self.largest();
        let largest = self.wanted_exactly(scale);
        let is_steady = self.cells[self.by_effect()[0]]
            .figure
            .as_ref()
            .is_some_and(|figure| figure.effect_error.is_some_and(|error| 3.0 * error < scale));
        let anew =
            |cell: &Cell| Cell { doubt_of_estimate: cell.doubt_of_estimate, ..Cell::default() };
        let cells = self.cells.iter().map(anew).collect();
        let on_pilot = std::mem::replace(&mut self.cells, cells);
        self.examples = (0..self.size.tokens.len()).collect();
        if !is_worthwhile {
            return self.run(all.map(exactly).collect());
        }
        // The pilot's checks were of other figures. With few cells they are all that can be afforded.
        if self.cells.len() >= LEAST_CELLS {
            (self.report.checked, self.report.max_error, self.needs_sample) = (0, 0.0, true);
        }
        // Effects whose sign differs between examples may cancel over the task, and then every cell
        // needs more precision than the pilot found. It is cheaper to learn that from a few cells.
        if !is_steady && !largest.is_empty() {
            self.run(largest.iter().copied().map(exactly).collect())?;
            scale = scale.min(self.largest());
        }
        let precision = |cell: &Cell| self.next_precision(cell, scale).or(cell.sufficient);
        let next = all.clone().filter(|&cell| !self.cells[cell].is_exact()).map(|cell| {
            let precision = precision(&on_pilot[cell]).filter(|_| !largest.contains(&cell));
            (cell, precision.unwrap_or(Precision::EXACT))
        });
        let next = next.collect();
        drop(on_pilot);
        self.run(next)?;
        self.settle(&Vec::from_iter(all), Checks::LargestAndSample)
    }

    fn run(&mut self, mut wanted: Vec<(usize, Precision)>) -> Result<()> {
        if wanted.is_empty() {
            return Ok(());
        }
        wanted.sort_by_key(|&(cell, _)| cell);
        let runs = wanted.iter().filter(|(_, precision)| *precision != Precision::ESTIMATE).count();
        let is_main = self.is_on_whole_task() && !self.has_reported && 4 * runs > self.cells.len();
        self.has_reported |= is_main;
        let per_prompt = !self.method.skips && self.examples == self.size.pilot();
        let request = Request { cells: &wanted, examples: &self.examples, per_prompt, is_main };
        let Trial { measurements, accounts } = (self.measure)(&request)?;
        self.work += measurements.work;
        self.baseline = measurements.baseline;

        if 2 * wanted.len() > self.cells.len() {
            self.likeness = Likeness::of(&accounts);
        }
        let (measured, independent) = (self.examples.len(), self.independent_examples());
        let mut checks = Vec::new();
        for ((&(index, precision), figure), account) in
            wanted.iter().zip(measurements.cells).zip(accounts)
        {
            let is_int8 = precision.arithmetic == Arithmetic::Int8;
            self.report.multiplications += account.multiplications;
            self.cost += account.multiplications * if is_int8 { COST_OF_INT8 } else { 1.0 };
            let was_run =
                |cell: &Cell| cell.precision.is_some_and(|last| last != Precision::ESTIMATE);
            let cell = &mut self.cells[index];
            let is_untouched =
                account.skipped == 0.0 && (!is_int8 || account.multiplications == 0.0);
            let new = Cell {
                precision: Some(if is_untouched { Precision::EXACT } else { precision }),
                effect: figure.mean - self.baseline.mean,
                figure: Some(figure),
                doubt: Doubt::new(&account, measured, independent),
                doubt_as_measured: Doubt::new(
                    &account,
                    measured,
                    self.likeness.independent(measured),
                ),
                failures: cell.failures + usize::from(was_run(cell)),
                exact_multiplications: account.exact_multiplications,
                share: account.multiplications / account.exact_multiplications.max(1.0),
                sufficient: cell.sufficient.or(Some(precision)),
                doubt_of_estimate: cell.doubt_of_estimate,
            };
            let old = std::mem::replace(cell, new);
            if precision == Precision::EXACT && old.precision.is_some() {
                checks.push((index, old));
            }
        }
        let largest = self.largest();
        if !self.method.skips {
            checks.iter().for_each(|(index, old)| self.learn_error_of_rounding(old, *index));
        }
        // A cell that had failed would not have been reported, so its error says nothing.
        checks.retain(|(_, old)| self.risk(old, &old.doubt, largest) <= 1.0);
        checks.into_iter().for_each(|(index, old)| self.check(&old, index, largest));
        Ok(())
    }

    /// The greater of a cell's risks.
    fn risk(&self, cell: &Cell, doubt: &Doubt, largest: f64) -> f64 {
        let [skipping, rounding] =
            self.risks(cell.precision.unwrap_or(Precision::EXACT), doubt, largest);
        skipping.max(rounding)
    }

    /// Learns from a cell that had passed as an approximation, and has now been measured exactly.
    fn check(&mut self, rough: &Cell, index: usize, largest: f64) {
        let error = (rough.effect - self.cells[index].effect).abs();
        if self.method.skips {
            let risk = self.risk(rough, &rough.doubt_as_measured, largest) / self.caution;
            // An error that is small anyway says little, however small the cell's risk was.
            self.caution = self.caution.max(error / (TOLERANCE * largest * risk.max(0.5)));
        }
        if self.is_on_whole_task() {
            self.needs_sample |= error > TOLERANCE * largest;
            self.has_missed |= error > PROMISE * largest;
        }
        self.report.checked += 1;
        self.report.max_error = self.report.max_error.max(error);
    }

    fn learn_error_of_rounding(&mut self, rough: &Cell, index: usize) {
        if let (Some(rough_figure), Some(exact)) = (&rough.figure, &self.cells[index].figure)
            && !exact.per_prompt.is_empty()
        {
            let pairs = rough_figure.per_prompt.iter().zip(&exact.per_prompt);
            let errors = self.examples.iter().filter_map(|&at| pairs.clone().nth(at));
            let errors: Vec<f64> = errors.map(|(rough, exact)| rough - exact).collect();
            let squares =
                errors.iter().map(|error| error * error).sum::<f64>() / errors.len() as f64;
            let size =
                rough.doubt_as_measured.rounded * self.likeness.independent(errors.len()).sqrt();
            let (worst, count) = &mut self.error_of_rounding;
            *worst = worst.max(squares.sqrt() / size.max(f64::MIN_POSITIVE));
            *count += errors.iter().filter(|&&error| error != 0.0).count();
        }
    }

    fn finish(mut self) -> (Measurements, Vec<bool>, FastReport) {
        if self.has_missed {
            self.report.widened = Some(Widened::TooInexact);
        }
        if self.cells.iter().all(Cell::is_exact) {
            (self.report.checked, self.report.max_error) = (0, 0.0);
        }
        let are_exact: Vec<bool> = self.cells.iter().map(Cell::is_exact).collect();
        let arithmetics = self.cells.iter().filter_map(|cell| Some(cell.precision?.arithmetic));
        let report = FastReport {
            approximated: are_exact.iter().filter(|&&is_exact| !is_exact).count(),
            arithmetic: arithmetics.min().unwrap_or_default(),
            largest_effect: self.cells.iter().map(|cell| cell.effect.abs()).fold(0.0, f64::max),
            exact_multiplications: self.cells.iter().map(|cell| cell.exact_multiplications).sum(),
            ..self.report
        };
        let figures = self.cells.into_iter().filter_map(|cell| cell.figure).collect();
        (Measurements::new(self.baseline, figures, self.work), are_exact, report)
    }
}

/// Some cells from the largest value down, with NaN before them all.
fn descending(cells: impl Iterator<Item = usize>, value: impl Fn(usize) -> f64) -> Vec<usize> {
    let mut valued: Vec<_> = cells.map(|cell| (value(cell).abs(), cell)).collect();
    valued.sort_by(|a, b| b.0.total_cmp(&a.0));
    valued.into_iter().map(|(_, cell)| cell).collect()
}
