//! Runs some cells, each at a precision of its own, and keeps account of what that left in doubt.

use std::{fmt, ops::AddAssign, sync::Mutex};

use super::guide::{Guide, Guided, Reach};
use crate::{
    Arithmetic, Error, Keep, Measurements, Model, Result, Site, SiteKind,
    engine::{
        measure::{
            scorer::Scorer,
            scoring::{figures, to_be_scored},
        },
        pass::{Finished, execute, first_order, planned_multiplications},
        run::{Activations, Ledger, Run, Trace, Work},
    },
};

/// How a cell is computed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::engine::measure) struct Precision {
    /// A row whose score is below this, in the metric's units, is skipped.
    pub threshold: f64,
    pub arithmetic: Arithmetic,
}

impl Precision {
    pub const EXACT: Self = Self { threshold: 0.0, arithmetic: Arithmetic::F32 };
    /// Every row, in int8.
    pub const INT8: Self = Self { arithmetic: Arithmetic::Int8, ..Self::EXACT };
    /// Attribution patching.
    pub const ESTIMATE: Self = Self { threshold: f64::INFINITY, ..Self::EXACT };
}

/// Some cells on some of the examples.
pub(in crate::engine::measure) struct Request<'a> {
    /// Rising, each with its precision.
    pub cells: &'a [(usize, Precision)],
    /// Rising.
    pub examples: &'a [usize],
    /// Whether each example's figures are needed, even if the caller did not ask for them.
    pub per_prompt: bool,
    /// Whether this is the bulk of the work, whose progress is reported.
    pub is_main: bool,
}

impl Request<'_> {
    /// Has every cell measured once on every example, all at one precision.
    pub fn all_at(
        precision: Precision,
        cells: usize,
        examples: usize,
        measure: impl FnOnce(&Request) -> Result<Trial>,
    ) -> Result<Trial> {
        let cells: Vec<_> = (0..cells).map(|cell| (cell, precision)).collect();
        let examples: Vec<usize> = (0..examples).collect();
        measure(&Request { cells: &cells, examples: &examples, per_prompt: false, is_main: true })
    }

    /// The cells in each arithmetic that any has, and their thresholds. One batch has one arithmetic.
    pub fn groups(&self) -> impl Iterator<Item = (Arithmetic, Vec<usize>, Vec<f64>)> {
        let group = |arithmetic: Arithmetic| {
            let own = self.cells.iter().filter(|(_, precision)| precision.arithmetic == arithmetic);
            let (cells, thresholds): (Vec<_>, _) =
                own.map(|&(cell, precision)| (cell, precision.threshold)).unzip();
            (!cells.is_empty()).then_some((arithmetic, cells, thresholds))
        };
        [Arithmetic::Int8, Arithmetic::F32].into_iter().filter_map(group)
    }

    /// A cell's place among those that are asked for.
    pub fn place_of(&self, cell: usize) -> usize {
        self.cells.partition_point(|&(other, _)| other < cell)
    }

    pub fn is_exact(&self) -> bool {
        self.cells.iter().all(|&(_, precision)| precision == Precision::EXACT)
    }
}

/// The answer to a [`Request`], with a figure and an account for each of its cells.
pub(in crate::engine::measure) struct Trial {
    pub measurements: Measurements,
    pub accounts: Vec<Account>,
}

/// What the runs of one cell add up to, in the metric's units.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::engine::measure) struct Account {
    /// The sum of the squared scores of the rows that were skipped.
    pub skipped: f64,
    /// A sum of squares that the error of rounding is, or would be, in proportion to.
    pub rounded: f64,
    /// The sum of the effects less their first-order estimates.
    pub bend: f64,
    /// Of the runs that had any effect: their count, the sum of the effects, and that of their squares.
    pub moments: [f64; 3],
    pub multiplications: f64,
    /// Those that exact runs take.
    pub exact_multiplications: f64,
}

impl Account {
    /// That of one run, with its effect.
    pub fn with_effect(self, effect: f64) -> Self {
        Self { moments: [f64::from(effect != 0.0), effect, effect * effect], ..self }
    }
}

impl AddAssign for Account {
    fn add_assign(&mut self, other: Self) {
        self.skipped += other.skipped;
        self.rounded += other.rounded;
        self.bend += other.bend;
        self.moments.iter_mut().zip(other.moments).for_each(|(own, other)| *own += other);
        self.multiplications += other.multiplications;
        self.exact_multiplications += other.exact_multiplications;
    }
}

/// A run that is waiting to be scored.
pub(in crate::engine::measure) struct Entry<'a, T> {
    pub run: Run<'a>,
    pub scorer: &'a Scorer<'a>,
    pub guide: Option<&'a Guide>,
    pub threshold: f64,
    pub tag: T,
}

/// One call's share of a measurement under [`Fast::measure`](crate::Fast::measure): some of the cells,
/// on some of the examples. Its runs are scored through it, so that it can skip and keep account.
pub struct Attempt<'a> {
    pub(in crate::engine::measure) model: &'a Model,
    pub(in crate::engine::measure) cells: &'a [usize],
    pub(in crate::engine::measure) thresholds: &'a [f64],
    pub(in crate::engine::measure) examples: &'a [usize],
    /// By cell, as `cells` lists them.
    pub(in crate::engine::measure) accounts: Vec<Account>,
    pub(in crate::engine::measure) is_main: bool,
}

impl<'a> Attempt<'a> {
    /// The cells whose figures are wanted, rising.
    pub fn cells(&self) -> &'a [usize] {
        self.cells
    }

    /// The examples that they are wanted on, rising.
    pub fn examples(&self) -> &'a [usize] {
        self.examples
    }

    /// Whether this is the bulk of the work, and so worth reporting the progress of.
    pub fn is_main(&self) -> bool {
        self.is_main
    }

    fn is_exact(&self) -> bool {
        self.model.arithmetic() == Arithmetic::F32 && self.thresholds.iter().all(|&any| any == 0.0)
    }

    /// What a trace has to keep, for runs that change some sites.
    pub fn keep(&self, changed: &[Site]) -> Keep {
        if self.is_exact() {
            return Keep::for_resuming();
        }
        Reach::of(self.model, changed.iter().copied()).keep()
    }

    /// The guide for runs that resume from a trace and change some sites, if any of them needs one.
    ///
    /// # Errors
    /// As for [`Model::backward`], and if the scorer has no gradient.
    pub fn guide(&self, trace: &Trace, scorer: &Scorer, changed: &[Site]) -> Result<Option<Guide>> {
        if self.is_exact() {
            return Ok(None);
        }
        let reach = Reach::of(self.model, changed.iter().copied());
        let guided = Guided { trace, scorer, first_position: 0, flat: None };
        Ok(Guide::all(trace.model(), &reach, &[guided])?.pop())
    }

    /// The figure of each of some runs that resume from the guide's trace. Each comes with the cells
    /// that it counts in, and its weight in one example's figure of each.
    ///
    /// # Errors
    /// As for [`Model::score_all`], and if a cell is not wanted.
    pub fn score<'r>(
        &mut self,
        scorer: &'r Scorer<'r>,
        guide: Option<&'r Guide>,
        runs: impl IntoIterator<Item = (Run<'r>, Vec<(usize, f64)>)>,
    ) -> Result<Vec<f64>> {
        let (cells, thresholds) = (self.cells, self.thresholds);
        let mut model = None;
        let mut entries = Vec::new();
        for (index, (run, mut weights)) in runs.into_iter().enumerate() {
            for (cell, _) in &mut weights {
                *cell = place_of(cells, *cell)?;
            }
            let of_cells = weights.iter().map(|&(place, _)| thresholds[place]);
            let threshold = of_cells.reduce(f64::min).unwrap_or(0.0);
            model = model.or(run.trace.map(Trace::model));
            entries.push(Ok(Entry { run, scorer, guide, threshold, tag: (index, weights) }));
        }
        // A run resumes only under the very changes that its trace was recorded under.
        let mut on_trace = self.model.clone();
        on_trace.standing = model.unwrap_or(self.model).standing.clone();
        let mut figures = vec![0.0; entries.len()];
        let mut accounts = vec![None; entries.len()];
        score_entries(&on_trace, entries, &|_| {}, |(index, weights), figure, account, _| {
            figures[index] = figure;
            accounts[index] = Some((weights, account));
        })?;
        for (scored, figure) in accounts.into_iter().zip(&figures) {
            let Some((weights, account)) = scored else { continue };
            let effect = guide.map_or(0.0, |guide| figure - guide.baseline);
            for (place, weight) in weights {
                let [skipped, rounded] =
                    [account.skipped, account.rounded].map(|x| x * weight * weight);
                let account = Account { skipped, rounded, bend: account.bend * weight, ..account };
                self.accounts[place] += account.with_effect(effect * weight);
            }
        }
        Ok(figures)
    }
}

impl fmt::Debug for Attempt<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Attempt").field("cells", &self.cells.len()).finish_non_exhaustive()
    }
}

/// A cell's place among some that are wanted.
pub(in crate::engine::measure) fn place_of(cells: &[usize], cell: usize) -> Result<usize> {
    let is_in_place = cells.get(cell) == Some(&cell);
    let place = if is_in_place { Some(cell) } else { cells.binary_search(&cell).ok() };
    place.ok_or_else(|| Error::Input(format!("cell {cell} is not wanted now")))
}

/// Scores some runs. `each` gets every one's tag, figure, account and work, in no particular order.
/// `progress` is told how many more are done.
pub(in crate::engine::measure) fn score_entries<'a, T: Send + Sync>(
    model: &Model,
    entries: impl IntoIterator<Item = Result<Entry<'a, T>>>,
    progress: &(dyn Fn(usize) + Sync),
    each: impl FnMut(T, f64, Account, Work),
) -> Result<()> {
    let each = std::cell::RefCell::new(each);
    let is_rounded = model.arithmetic() == Arithmetic::Int8;
    let prepare = |Entry { run, scorer, guide, threshold, tag }: Entry<'a, T>| {
        let guide = guide.filter(|_| threshold > 0.0 || is_rounded);
        let mut run = to_be_scored(model, run, scorer)?;
        if let Some(guide) = guide {
            run = guide.lead(model, run, threshold);
            run.check(model)?;
            if let Some(ledger) = first_order(model, &run) {
                let (figure, account) = settle(model, &run, scorer, guide, guide.baseline, &ledger);
                each.borrow_mut()(tag, figure, account, Work::default());
                return Ok(None);
            }
        }
        Ok(Some((run, (scorer, guide, tag))))
    };
    // Reports come from the cores, and the lock keeps them in order.
    let reporting = Mutex::new(());
    let score_batch = |kernels: &_, batch: Vec<Finished<(&'a Scorer, Option<&'a Guide>, T)>>| {
        let scored = figures(model, kernels, &batch, |&(scorer, guide, _)| (scorer, guide));
        if let Ok(_in_turn) = reporting.lock() {
            progress(batch.len());
        }
        let result = |(finished, (computed, unembedded)): (Finished<_>, (f64, usize))| {
            let Finished { run, tag: (scorer, guide, tag), tables, work, mut ledger } = finished;
            ledger.multiplications += unembedding_cost(model, unembedded);
            let (figure, account) = match guide {
                Some(guide) => settle(model, &run, scorer, guide, computed, &ledger),
                None => {
                    let multiplications = ledger.multiplications as f64;
                    let slope = scorer.steepness(computed, computed).unwrap_or(1.0);
                    let moved = if is_rounded { moved(&run, scorer, &tables[0]) } else { 0.0 };
                    let rounded = moved * slope * slope;
                    let exact_multiplications = multiplications;
                    let account = Account::default();
                    (
                        computed,
                        Account { rounded, multiplications, exact_multiplications, ..account },
                    )
                }
            };
            (tag, figure, account, work)
        };
        batch.into_iter().zip(scored).map(result).collect()
    };
    let runs = entries.into_iter().filter_map(|entry| entry.and_then(prepare).transpose());
    execute(model, runs, score_batch, |(tag, figure, account, work)| {
        each.borrow_mut()(tag, figure, account, work);
        Ok(())
    })
}

fn unembedding_cost(model: &Model, rows: usize) -> u64 {
    (rows * model.dims().d_model * model.dims().vocab) as u64
}

/// A guided run's figure and account, given the figure of what it computed.
fn settle(
    model: &Model,
    run: &Run,
    scorer: &Scorer,
    guide: &Guide,
    computed: f64,
    ledger: &Ledger,
) -> (f64, Account) {
    /// The sizes of all the rows that a run computes usually come to this many times those of its first.
    const SPREAD: f64 = 1.5;
    let reading = guide.read(scorer, computed, ledger);
    let is_estimate = run.skipping.is_some_and(|skipping| skipping.threshold == f64::INFINITY);
    let sizes = if is_estimate { SPREAD * SPREAD * ledger.at_first_gate } else { ledger.computed };
    let unembedded = if scorer.skips_logits() { 0 } else { scorer.positions.len() };
    let planned = planned_multiplications(model, run) + unembedding_cost(model, unembedded);
    let account = Account {
        skipped: reading.skipped.powi(2),
        // An effect far from its estimate shows that the run is steeper than the gradient says.
        rounded: sizes * reading.slope.powi(2) + (2.0 * reading.surprise).powi(2),
        bend: reading.bend,
        moments: [0.0; 3],
        multiplications: ledger.multiplications as f64,
        exact_multiplications: planned.max(ledger.multiplications) as f64,
    };
    (reading.figure, account)
}

/// The squared distance of a run's final rows from its trace's, relative to the length of those.
/// Without a gradient, that is the best guide to the error of rounding.
fn moved(run: &Run, scorer: &Scorer, rows: &Activations) -> f64 {
    let unchanged = run.trace.and_then(|trace| trace.stored(SiteKind::Final.at(0)));
    let Some(unchanged) = unchanged else { return 0.0 };
    let unchanged = &unchanged.as_slice()[scorer.positions().start * rows.width()..];
    let mut distance = 0.0;
    let mut length = f64::MIN_POSITIVE;
    for (&new, &old) in rows.as_slice().iter().zip(unchanged) {
        distance += f64::from(new - old).powi(2);
        length += f64::from(old).powi(2);
    }
    distance / length
}
