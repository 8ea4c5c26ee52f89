//! How good a circuit is: faithfulness, completeness and necessity (Wang et al. 2022).

use serde::Serialize;

use super::{Circuit, Level, SHARES, mib::counts};
use crate::{
    Error, Experiment, Figure, Metric, Result, Source, error::ensure, limits,
    macros::builder_methods, random::Random,
};

/// A figure over prompts.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// # let circuit = residuum::analysis::circuit::Circuit::whole(&model, residuum::analysis::circuit::Level::Heads)?;
/// let baseline = circuit.faithfulness(&experiment)?.baseline;
/// assert!(baseline.mean.is_finite() && baseline.error.is_nan()); // The task has one prompt.
/// # Ok::<(), residuum::Error>(())
/// ```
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
        numerator: impl Fn(usize) -> f64,
        denominator: impl Fn(usize) -> f64,
    ) -> Self {
        let count = prompts.len() as f64;
        let average = |value: &dyn Fn(usize) -> f64| {
            prompts.iter().map(|&prompt| value(prompt)).sum::<f64>() / count
        };
        let mean = average(&numerator) / average(&denominator);
        let spread = average(&|prompt| (numerator(prompt) - mean * denominator(prompt)).powi(2));
        Self { mean, error: (spread / (count - 1.0)).sqrt() / average(&denominator).abs() }
    }

    fn of(prompts: &[usize], value: impl Fn(usize) -> f64) -> Self {
        Self::ratio(prompts, value, |_| 1.0)
    }

    fn gap(prompts: &[usize], a: &Figure, b: &Figure) -> Self {
        Self::of(prompts, |prompt| a.per_prompt[prompt] - b.per_prompt[prompt])
    }

    /// Whether the figure is within two standard errors of zero, or is zero if it has no error.
    fn may_be_zero(self) -> bool {
        self.mean == 0.0 || self.mean.abs() <= 2.0 * self.error
    }
}

/// How much of the model's behaviour a circuit keeps, with everything outside it patched.
///
/// ```
/// use residuum::analysis::circuit::{Circuit, Level};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let every_head = Circuit::whole(&model, Level::Heads)?;
/// assert_eq!(every_head.faithfulness(&experiment)?.ratio.mean, 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// For heads under a logit difference, `ratio`. Otherwise `recovered`.
    pub faithfulness: Mean,
    /// `metric / baseline`. It is not finite under KL, whose baseline is zero.
    pub ratio: Mean,
    /// `(metric − empty) / (baseline − empty)`.
    pub recovered: Mean,
    /// `baseline − empty`: all that there is to recover.
    pub recoverable: Mean,
}

/// A circuit whose faithfulness is further than this from 1 is reported as unfaithful.
const UNFAITHFUL: f64 = 0.5;

impl Faithfulness {
    /// The reasons, if any, not to take these figures of `experiment` as those of a good circuit:
    /// the model does not do the task, patching makes no clear difference, or the faithfulness is
    /// below 0.5 or above 1.5.
    pub fn warnings(&self, experiment: &Experiment) -> Vec<String> {
        let mut warnings = Vec::new();
        let Self { baseline, empty, faithfulness, recoverable, .. } = self;
        // Under the source `clean` the baseline is the corrupt prompts', where the foil may well lead.
        let prefers_foil = baseline.mean < 0.0 && experiment.chosen_source() != Source::Clean;
        if experiment.chosen_metric() == Some(&Metric::LogitDiff)
            && (prefers_foil || baseline.may_be_zero())
        {
            let prompts = match experiment.chosen_source() {
                Source::Clean => "the model has no clear preference on the corrupt prompts",
                _ => "the model does not clearly do this task",
            };
            warnings.push(format!(
                "{prompts}: its logit difference is {baseline}, so a share of that says little about the circuit"
            ));
        }
        if recoverable.may_be_zero() {
            warnings.push(format!(
                "patching everything makes no clear difference: the metric goes from {baseline} to {empty}, so there is little for a circuit to recover"
            ));
        }
        if warnings.is_empty() && (faithfulness.mean - 1.0).abs() > UNFAITHFUL {
            warnings.push(format!(
                "the faithfulness is {faithfulness}, far from 1: this circuit does not account for what the model does"
            ));
        }
        warnings
    }
}

/// Three decimals, with the error after a `±` if there is one.
impl std::fmt::Display for Mean {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{:.3}", self.mean)?;
        if self.error.is_finite() { write!(f, " ± {:.3}", self.error) } else { Ok(()) }
    }
}

/// Each prompt's metric under the whole model, the circuit, and a circuit without members.
#[derive(Clone)]
pub(super) struct Figures {
    model: Vec<f64>,
    circuit: Vec<f64>,
    empty: Vec<f64>,
    is_judged_by_ratio: bool,
}

impl Figures {
    pub fn of(all: [&Figure; 3], is_judged_by_ratio: bool) -> Result<Self> {
        if !all.iter().all(|figure| figure.mean.is_finite()) {
            return Err(Error::NotFinite("the metric".into()));
        }
        let [model, circuit, empty] = all.map(|figure| figure.per_prompt.clone());
        Ok(Self { model, circuit, empty, is_judged_by_ratio })
    }

    pub fn faithfulness(&self, prompts: &[usize]) -> Faithfulness {
        let Self { model, circuit, empty, .. } = self;
        let recoverable = |prompt: usize| model[prompt] - empty[prompt];
        let recovered = Mean::ratio(prompts, |prompt| circuit[prompt] - empty[prompt], recoverable);
        let ratio = Mean::ratio(prompts, |prompt| circuit[prompt], |prompt| model[prompt]);
        Faithfulness {
            prompts: prompts.len(),
            baseline: Mean::of(prompts, |prompt| model[prompt]),
            metric: Mean::of(prompts, |prompt| circuit[prompt]),
            empty: Mean::of(prompts, |prompt| empty[prompt]),
            faithfulness: if self.is_judged_by_ratio { ratio } else { recovered },
            ratio,
            recovered,
            recoverable: Mean::of(prompts, recoverable),
        }
    }

    /// The faithfulness of other circuits in this one's place, on average.
    fn faithfulness_of(&self, prompts: &[usize], circuits: &[Figure]) -> Mean {
        let average = |prompt: usize| {
            circuits.iter().map(|cell| cell.per_prompt[prompt]).sum::<f64>() / circuits.len() as f64
        };
        let circuit = (0..self.model.len()).map(average).collect();
        Self { circuit, ..self.clone() }.faithfulness(prompts).faithfulness
    }
}

/// How much [`Circuit::judge`] tries.
///
/// ```
/// use residuum::analysis::circuit::Judging;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// # let circuit = residuum::analysis::circuit::Circuit::whole(&model, residuum::analysis::circuit::Level::Heads)?;
/// let judgement = circuit.judge(&experiment, &Judging::default().members(2).draws(1))?;
/// assert_eq!(judgement.necessity.len(), 2);
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// The sizes on the curve, as shares of all the model's heads or edges, or if one is above 1 as
    /// numbers of them. They start as [`SHARES`]. The circuit's own size stands for any that is larger.
    pub sizes: Vec<f64>,
}

impl Judging {
    builder_methods!(members: usize, draws: usize, seed: u64, prompts: Vec<usize>, sizes: Vec<f64>);
}

impl Default for Judging {
    fn default() -> Self {
        Self { members: 64, draws: 3, seed: 0, prompts: Vec::new(), sizes: SHARES.into() }
    }
}

/// The result of [`Circuit::judge`].
///
/// ```
/// use residuum::analysis::circuit::{Circuit, Judging, Level};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let every_head = Circuit::whole(&model, Level::Heads)?;
/// let judgement = every_head.judge(&experiment, &Judging::default())?;
/// assert!(judgement.completeness.iter().all(|gap| gap.mean == 0.0));
/// # Ok::<(), residuum::Error>(())
/// ```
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
///
/// ```
/// use residuum::analysis::circuit::Judging;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// # let circuit = residuum::analysis::circuit::Circuit::whole(&model, residuum::analysis::circuit::Level::Heads)?;
/// let curve = circuit.judge(&experiment, &Judging::default())?.curve;
/// assert_eq!(curve.last().map(|point| point.size), Some(circuit.members().len()));
/// # Ok::<(), residuum::Error>(())
/// ```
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
        self.level == Level::Heads && experiment.chosen_metric() == Some(&Metric::LogitDiff)
    }

    pub(super) fn figures(&self, experiment: &Experiment) -> Result<Figures> {
        let sets = [self.kept(), self.first(0).kept()];
        let measured = self.measure_sets(&experiment.clone().per_prompt(true), &sets)?;
        let all = [&measured.baseline, &measured.cells[0], &measured.cells[1]];
        Figures::of(all, self.is_judged_by_ratio(experiment))
    }

    /// Runs the circuit beside the whole model.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure), and if the metric is not finite.
    pub fn faithfulness(&self, experiment: &Experiment) -> Result<Faithfulness> {
        Ok(self
            .figures(experiment)?
            .faithfulness(&(0..experiment.task().len()).collect::<Vec<_>>()))
    }

    /// Measures the circuit in every way, all with the experiment's source.
    ///
    /// # Errors
    /// As for [`faithfulness`](Self::faithfulness).
    pub fn judge(&self, experiment: &Experiment, judging: &Judging) -> Result<Judgement> {
        limits::check("the number of draws", judging.draws, limits::STEPS)?;
        if self.ungroups(experiment.model()) {
            // The weights are copied once here, and not for each measurement.
            return self.judge(&experiment.on_model(&experiment.model().ungrouped()), judging);
        }
        let mut sizes = counts(&judging.sizes, self.candidates().len())?;
        sizes.retain(|size| (1..self.members.len()).contains(size));
        sizes.push(self.members.len());
        let task = experiment.task();
        let chosen = judging.prompts.iter().filter_map(|&index| task.get(index).cloned());
        let chosen: Vec<_> = chosen.collect();
        ensure!(chosen.len() == judging.prompts.len(), "the task has only {} prompts", task.len());
        // Means need the whole task to be run. Otherwise only the prompts that count are.
        let (task, prompts): (_, &Vec<usize>) = match experiment.chosen_source() {
            _ if chosen.is_empty() => (task, &(0..task.len()).collect()),
            Source::Mean | Source::CorruptMean => (task, &judging.prompts),
            _ => (&chosen, &(0..chosen.len()).collect()),
        };
        let experiment = &experiment.on_task(task).per_prompt(true);
        let figures = self.figures(experiment)?;
        let measured = &self.members[..self.members.len().min(judging.members)];
        let toggled = self.toggle(experiment, measured)?.cells;
        let necessity =
            toggled[1..].iter().map(|without| Mean::gap(prompts, &toggled[0], without)).collect();

        let mut random = Random::new(judging.seed);
        let completeness = self.completeness(experiment, prompts, judging.draws, &mut random)?;
        let curve =
            self.curve(experiment, prompts, &figures, &sizes, judging.draws, &mut random)?;
        Ok(Judgement {
            faithfulness: figures.faithfulness(prompts),
            completeness,
            necessity,
            curve,
        })
    }

    /// This circuit with its heads kept at every position, as the whole model and random circuits
    /// keep theirs.
    fn at_every_position(&self) -> Self {
        Self { places: Default::default(), ..self.clone() }
    }

    fn completeness(
        &self,
        experiment: &Experiment,
        prompts: &[usize],
        draws: usize,
        random: &mut Random,
    ) -> Result<Vec<Mean>> {
        let size = self.members.len();
        let halves = (0..draws).map(|_| random.choose(size, size / 2));
        let knockouts: Vec<Vec<usize>> = [(0..size).collect()].into_iter().chain(halves).collect();
        let knock_out = |circuit: &Self, kept: Vec<bool>| {
            let mut sets = vec![kept; knockouts.len()];
            for (set, knockout) in sets.iter_mut().zip(&knockouts) {
                knockout.iter().for_each(|&place| set[self.members[place]] = false);
            }
            circuit.measure_sets(experiment, &sets).map(|measured| measured.cells)
        };
        let model = knock_out(&self.at_every_position(), vec![true; self.scores.len()])?;
        let circuit = knock_out(self, self.kept())?;
        let pairs = model.iter().zip(&circuit);
        Ok(pairs.map(|(model, circuit)| Mean::gap(prompts, model, circuit)).collect())
    }

    fn curve(
        &self,
        experiment: &Experiment,
        prompts: &[usize],
        figures: &Figures,
        sizes: &[usize],
        draws: usize,
        random: &mut Random,
    ) -> Result<Vec<CurvePoint>> {
        let starts: Vec<_> = sizes.iter().map(|&size| self.first(size).kept()).collect();
        let starts = self.measure_sets(experiment, &starts)?.cells;
        let all = self.candidates();
        let draw = |size| {
            self.with(random.choose(all.len(), size).into_iter().map(|it| all[it]).collect()).kept()
        };
        let drawn: Vec<_> = sizes.iter().flat_map(|&size| vec![size; draws]).map(draw).collect();
        let drawn = self.at_every_position().measure_sets(experiment, &drawn)?.cells;
        let point = |(index, &size)| CurvePoint {
            size,
            faithfulness: figures.faithfulness_of(prompts, &starts[index..=index]),
            random: figures.faithfulness_of(prompts, &drawn[index * draws..][..draws]),
        };
        Ok(sizes.iter().enumerate().map(point).collect())
    }
}
