//! The cells that matter: estimate them all, and measure only the likely ones.
//!
//! A gradient misses a cell whose effect saturates, such as a head that decides where a later head
//! looks, and one whose direct and indirect effects cancel (Kramár et al. 2024). Both show in a real
//! run on even one prompt, so the estimates are corrected by a pilot:
//!
//! ```text
//! estimate every cell, on every prompt
//! pilot: measure every cell on a few prompts, and note how far off its estimate was there
//! promise of a cell = the larger of its estimate and its estimate so corrected
//! measure the most promising cells, a quarter more than were asked for, and a sample of the rest
//! while an unmeasured cell promises nearly as much as the last of the top: measure those too
//! ```

use std::collections::BTreeMap;

use super::estimate::{estimate, needs_of_estimate};
use crate::{
    Experiment, Figure, Measurements, Metric, Result, Source, Target, error::ensure, random::Random,
};

/// A cell is a close call if it promises this share of the least effect in the top.
const CLOSE_CALL: f64 = 0.8;
/// One prompt in this many is in the pilot, and at least one.
const PROMPTS_FOR_A_PILOT: usize = 16;

/// KL has no gradient at the clean prompt, so its estimates take this many steps in place of one.
const KL_STEPS: usize = 3;

/// How [`top_cells`] searches.
///
/// ```
/// let search = residuum::analysis::Top::new(20).sample(30).seed(1);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Top {
    count: usize,
    sample: usize,
    steps: usize,
    seed: u64,
}

impl Top {
    /// Looks for the `count` cells with the largest effects, in either direction.
    pub fn new(count: usize) -> Self {
        Self { count, sample: count.div_ceil(4).max(5), steps: 1, seed: 0 }
    }

    /// How many of the other cells are measured, to tell how likely a miss is. The default is a
    /// quarter of the count, and at least 5.
    pub fn sample(self, sample: usize) -> Self {
        Self { sample, ..self }
    }

    /// The steps of the estimates, as for [`estimate`].
    pub fn steps(self, steps: usize) -> Self {
        Self { steps, ..self }
    }

    /// Chooses the sample and the pilot's prompts.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}

/// The result of [`top_cells`].
///
/// ```
/// use residuum::experiments::GridLayout;
/// use residuum::{At, Example, Experiment, Model, SiteKind, analysis::{Top, top_cells}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let task = [Example::new([5, 17, 42]).corrupt([6, 18, 42]).answer([8]).foil([9])];
/// let experiment = Experiment::new(&model, &task);
/// let top = top_cells(&experiment, &experiment.grid(&GridLayout::sites(SiteKind::Z))?.cells, &Top::new(3))?;
/// assert!(top.ranking.iter().all(|&cell| top.measured[cell]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TopCells {
    /// Every cell's figure: measured where `measured` says so, and otherwise an estimate.
    pub measurements: Measurements,
    /// By cell.
    pub measured: Vec<bool>,
    /// The measured cells with the largest effects, largest first.
    pub ranking: Vec<usize>,
    /// How many cells were drawn at random from those that did not look promising, and measured.
    pub sampled: usize,
    /// How many of those turned out to belong in the ranking.
    pub surprises: usize,
}

impl TopCells {
    /// With 95% confidence, at most this share of the unpromising cells belongs in the ranking. It
    /// is the bound of Clopper and Pearson, from the sample alone, and 0 if every cell was measured.
    pub fn miss_bound(&self) -> f64 {
        if !self.measured.contains(&false) {
            return 0.0;
        }
        // The chance of so few surprises falls as the share rises, so bisection finds where it is 5%.
        let chance = |share: f64| {
            let term = |count: usize| {
                let hits = count as f64;
                let rest = (self.sampled - count) as f64;
                let ways = libm::lgamma(hits + rest + 1.0)
                    - libm::lgamma(hits + 1.0)
                    - libm::lgamma(rest + 1.0);
                libm::exp(ways + hits * libm::log(share) + rest * libm::log1p(-share))
            };
            (0..=self.surprises.min(self.sampled)).map(term).sum::<f64>()
        };
        let mut range = 0.0..1.0;
        for _ in 0..50 {
            let middle = f64::midpoint(range.start, range.end);
            range = if chance(middle) > 0.05 { middle..range.end } else { range.start..middle };
        }
        range.end
    }
}

/// Finds and measures the cells with the largest effects, at a fraction of the cost of measuring
/// them all. It may miss some; [`TopCells::miss_bound`] says how many.
///
/// # Errors
/// As for [`estimate`], and if no cell is asked for.
pub fn top_cells(experiment: &Experiment, cells: &[Vec<Target>], top: &Top) -> Result<TopCells> {
    ensure!(top.count > 0, "the top needs at least one cell");
    let is_flat_at_start = experiment.chosen_metric() == Some(&Metric::Kl)
        && experiment.chosen_source() == Source::Corrupt;
    let top = &if is_flat_at_start && top.steps == 1 { top.steps(KL_STEPS) } else { *top };
    let experiment =
        experiment.keeping_traces(&needs_of_estimate(experiment, cells, top.steps)?)?;
    let mut random = Random::new(top.seed);
    let (mut measurements, promises) = screen(&experiment, cells, top, &mut random)?;

    let mut candidates: Vec<usize> = (0..cells.len()).collect();
    candidates.sort_by(|&a, &b| promises[b].total_cmp(&promises[a]));
    let rest =
        candidates.split_off(cells.len().min(top.count.saturating_add(top.count.div_ceil(4))));
    let sample: Vec<usize> =
        random.choose(rest.len(), top.sample).into_iter().map(|index| rest[index]).collect();

    let mut effects = BTreeMap::new();
    let mut ranking = Vec::new();
    let mut round = [candidates, sample.clone()].concat();
    while !round.is_empty() {
        round.sort_unstable();
        let chosen: Vec<_> = round.iter().map(|&cell| cells[cell].clone()).collect();
        let measured = experiment.measure(&chosen)?;
        effects.extend(round.iter().copied().zip(measured.effects().map(f64::abs)));
        measurements.work += measured.work;
        for (&cell, figure) in round.iter().zip(measured.cells) {
            measurements.cells[cell] = figure;
        }

        ranking = effects.keys().copied().collect();
        ranking.sort_by(|a, b| effects[b].total_cmp(&effects[a]));
        ranking.truncate(top.count);
        let least = ranking.last().map_or(0.0, |cell| effects[cell]);
        let is_close_call =
            |cell: &usize| !effects.contains_key(cell) && promises[*cell] > CLOSE_CALL * least;
        round = rest.iter().copied().filter(is_close_call).take(top.count).collect();
    }
    Ok(TopCells {
        measurements,
        measured: (0..cells.len()).map(|cell| effects.contains_key(&cell)).collect(),
        sampled: sample.len(),
        surprises: sample.iter().filter(|cell| ranking.contains(cell)).count(),
        ranking,
    })
}

/// Every cell's estimate, and how large its effect may be.
fn screen(
    experiment: &Experiment,
    cells: &[Vec<Target>],
    top: &Top,
    random: &mut Random,
) -> Result<(Measurements, Vec<f64>)> {
    let task = experiment.task();
    let pilot_len = task.len().div_ceil(PROMPTS_FOR_A_PILOT);
    // The pilot must cost no more than twice what measuring the top does.
    let has_pilot = pilot_len < task.len()
        && cells.len() * pilot_len <= top.count.saturating_mul(2 * task.len())
        && cells.len() * task.len() <= crate::limits::PER_PROMPT_FIGURES;
    let per_prompt = has_pilot || experiment.is_per_prompt();
    let mut estimates = estimate(&experiment.clone().per_prompt(per_prompt), cells, top.steps)?;
    let mut promises: Vec<f64> = estimates.effects().map(f64::abs).collect();
    if has_pilot {
        let mut pilot = random.choose(task.len(), pilot_len);
        pilot.sort_unstable();
        let measured = experiment.screen(cells, &pilot)?;
        for (((promise, effect), estimated), measured) in
            promises.iter_mut().zip(estimates.effects()).zip(&estimates.cells).zip(measured)
        {
            let estimated = pilot.iter().map(|&prompt| estimated.per_prompt[prompt]).sum::<f64>()
                / pilot_len as f64;
            *promise = promise.max((effect + measured - estimated).abs());
        }
    }
    if !experiment.is_per_prompt() {
        let figures = estimates.cells.iter_mut().chain([&mut estimates.baseline]);
        figures.for_each(|figure: &mut Figure| figure.per_prompt = Vec::new());
    }
    Ok((estimates, promises))
}
