//! How good a circuit is: faithfulness, completeness and necessity (Wang et al. 2022).

use serde::Serialize;

use super::{Circuit, Level};
use crate::{
    Error, Experiment, Figure, Metric, Result, Source, error::ensure, limits, random::Random,
};

/// A figure over prompts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Mean {
    /// The figure.
    pub mean: f64,
    /// Its standard error; NaN for a single prompt.
    pub error: f64,
}

impl Mean {
    /// The ratio of two means over some prompts, with its error to first order.
    fn ratio(
        prompts: &[usize],
        above: impl Fn(usize) -> f64,
        below: impl Fn(usize) -> f64,
    ) -> Self {
        let count = prompts.len() as f64;
        let average =
            |value: &dyn Fn(usize) -> f64| prompts.iter().map(|&at| value(at)).sum::<f64>() / count;
        let mean = average(&above) / average(&below);
        let spread = average(&|at| (above(at) - mean * below(at)).powi(2));
        Self { mean, error: (spread / (count - 1.0)).sqrt() / average(&below).abs() }
    }

    fn gap(prompts: &[usize], a: &Figure, b: &Figure) -> Self {
        Self::ratio(prompts, |at| a.per_prompt[at] - b.per_prompt[at], |_| 1.0)
    }
}

/// How much of the model's behaviour a circuit keeps, with everything outside it patched.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Faithfulness {
    /// The prompts that these figures are over.
    pub prompts: usize,
    /// The metric of the whole model.
    pub baseline: Mean,
    /// The metric of the circuit.
    pub metric: Mean,
    /// The metric of a circuit without members.
    pub empty: Mean,
    /// For heads under a logit difference, `metric / baseline`. Otherwise `recovered`.
    pub faithfulness: Mean,
    /// `(metric − empty) / (baseline − empty)`.
    pub recovered: Mean,
}

/// Each prompt's metric under the whole model, the circuit and no members, after whether
/// faithfulness is a plain ratio.
pub(super) struct Figures(bool, [Vec<f64>; 3]);

impl Figures {
    pub fn faithfulness(&self, prompts: &[usize]) -> Faithfulness {
        let [whole, own, none] = &self.1;
        let [baseline, metric, empty] =
            self.1.each_ref().map(|values| Mean::ratio(prompts, |at| values[at], |_| 1.0));
        let recovered = Mean::ratio(prompts, |at| own[at] - none[at], |at| whole[at] - none[at]);
        let ratio = Mean::ratio(prompts, |at| own[at], |at| whole[at]);
        let faithfulness = if self.0 { ratio } else { recovered };
        Faithfulness { prompts: prompts.len(), baseline, metric, empty, faithfulness, recovered }
    }
}

/// How much [`Circuit::judge`] tries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Judging {
    /// The members, from the first, whose necessity is measured.
    pub members: usize,
    /// The random halves of the circuit that are knocked out, and the random circuits at each size.
    pub draws: usize,
    /// Chooses them.
    pub seed: u64,
    /// The indices of the prompts that count, or none for all. A source's means are over the whole task.
    pub prompts: Vec<usize>,
}

impl Default for Judging {
    fn default() -> Self {
        Self { members: 64, draws: 3, seed: 0, prompts: Vec::new() }
    }
}

/// The result of [`Circuit::judge`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Judgement {
    /// The circuit beside the whole model.
    #[serde(flatten)]
    pub faithfulness: Faithfulness,
    /// With some members knocked out of both, the model's metric minus the circuit's: for all the
    /// members, and then for random halves. A complete circuit has gaps near zero.
    pub completeness: Vec<Mean>,
    /// For each member in order, the circuit's metric minus the metric without that member.
    pub necessity: Vec<Mean>,
    /// Faithfulness against size.
    pub curve: Vec<CurvePoint>,
}

/// One size of circuit.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct CurvePoint {
    /// The number of members.
    pub size: usize,
    /// The faithfulness of the circuit's first members.
    pub faithfulness: Mean,
    /// The mean faithfulness of random circuits of this size.
    pub random: Mean,
}

impl Circuit {
    /// Only a logit difference has a zero that means "the job is not done".
    pub(super) fn is_judged_by_ratio(&self, experiment: &Experiment) -> bool {
        self.level == Level::Heads && experiment.metric == Metric::LogitDiff
    }

    pub(super) fn figures(&self, experiment: &Experiment) -> Result<Figures> {
        let sets = [self.kept(), self.first(0).kept()];
        let found = self.measure_sets(&experiment.clone().per_prompt(true), &sets)?;
        let all = [&found.baseline, &found.cells[0], &found.cells[1]];
        if !all.iter().all(|figure| figure.mean.is_finite()) {
            return Err(Error::NotFinite("the metric".into()));
        }
        Ok(Figures(
            self.is_judged_by_ratio(experiment),
            all.map(|figure| figure.per_prompt.clone()),
        ))
    }

    /// Runs the circuit beside the whole model.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure), and if the metric is not finite.
    pub fn faithfulness(&self, experiment: &Experiment) -> Result<Faithfulness> {
        Ok(self.figures(experiment)?.faithfulness(&(0..experiment.task.len()).collect::<Vec<_>>()))
    }

    /// Measures the circuit in every way, all with the experiment's source.
    ///
    /// # Errors
    /// As for [`faithfulness`](Self::faithfulness).
    pub fn judge(&self, experiment: &Experiment, judging: &Judging) -> Result<Judgement> {
        limits::check("the number of draws", judging.draws, limits::STEPS)?;
        let (task, mut random) = (experiment.task, Random::new(judging.seed));
        let chosen = judging.prompts.iter().filter_map(|&index| task.get(index).cloned());
        let chosen: Vec<_> = chosen.collect();
        ensure!(chosen.len() == judging.prompts.len(), "the task has only {} prompts", task.len());
        let (task, prompts): (_, &Vec<usize>) = match experiment.source {
            _ if chosen.is_empty() => (task, &(0..task.len()).collect()),
            Source::Mean | Source::CorruptMean => (task, &judging.prompts),
            _ => (&chosen, &(0..chosen.len()).collect()),
        };
        let experiment = &experiment.on_task(task).per_prompt(true);
        let figures = self.figures(experiment)?;
        let (size, all) = (self.members.len(), self.scores.len());
        // The whole model and random circuits keep their heads at every position.
        let anywhere = Self { places: Default::default(), ..self.clone() };

        let toggled = self.toggle(experiment, &self.members[..size.min(judging.members)])?.cells;
        let necessity =
            toggled[1..].iter().map(|without| Mean::gap(prompts, &toggled[0], without)).collect();

        let halves = (0..judging.draws).map(|_| random.choose(size, size / 2));
        let knocked: Vec<Vec<usize>> = [(0..size).collect()].into_iter().chain(halves).collect();
        let less = |circuit: &Self, start: Vec<bool>| {
            let mut sets = vec![start; knocked.len()];
            for (set, knocked) in sets.iter_mut().zip(&knocked) {
                knocked.iter().for_each(|&place| set[self.members[place]] = false);
            }
            circuit.measure_sets(experiment, &sets).map(|found| found.cells)
        };
        let (model, own) = (less(&anywhere, vec![true; all])?, less(self, self.kept())?);
        let completeness =
            model.iter().zip(&own).map(|(model, own)| Mean::gap(prompts, model, own)).collect();

        let mut sizes: Vec<usize> = (1..=6).map(|step| (size * step).div_ceil(6)).collect();
        sizes.dedup();
        let firsts = self.measure_sets(
            experiment,
            &sizes.iter().map(|&n| self.first(n).kept()).collect::<Vec<_>>(),
        )?;
        let drawn = sizes.iter().flat_map(|&size| vec![size; judging.draws]);
        let drawn = anywhere.measure_sets(
            experiment,
            &drawn.map(|n| self.with(random.choose(all, n)).kept()).collect::<Vec<_>>(),
        )?;
        let of = |cells: &[Figure]| {
            let mean = |at: usize| {
                cells.iter().map(|cell| cell.per_prompt[at]).sum::<f64>() / cells.len() as f64
            };
            let [whole, _, none] = figures.1.clone();
            Figures(figures.0, [whole, (0..task.len()).map(mean).collect(), none])
                .faithfulness(prompts)
                .faithfulness
        };
        let point = |(index, &size)| CurvePoint {
            size,
            faithfulness: of(&firsts.cells[index..=index]),
            random: of(&drawn.cells[index * judging.draws..][..judging.draws]),
        };
        let curve = sizes.iter().enumerate().map(point).collect();
        Ok(Judgement {
            faithfulness: figures.faithfulness(prompts),
            completeness,
            necessity,
            curve,
        })
    }
}
