//! The circuit track of MIB, the Mechanistic Interpretability Benchmark (Mueller et al. 2025), as
//! its code defines it.

use std::path::Path;

use serde::Serialize;

use super::{Circuit, Level, Mean, file::read_json, judge::Figures, rank};
use crate::{Error, Experiment, Metric, Model, Result, Source, error::ensure, limits};

/// The benchmark's sizes of circuit, as shares of all the edges.
pub const SHARES: [f64; 10] = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0];

/// Some sizes as numbers of members, rising and each once. They are shares of `all`, rounded down,
/// unless one of them is above 1: then they are numbers already.
pub(super) fn counts(sizes: &[f64], all: usize) -> Result<Vec<usize>> {
    limits::check("the number of sizes", sizes.len(), limits::STEPS)?;
    let are_shares = sizes.iter().all(|size| (0.0..=1.0).contains(size));
    ensure!(
        are_shares || sizes.iter().all(|&size| size >= 0.0 && size.fract() == 0.0),
        "sizes are all shares from 0 to 1, or all whole numbers of members"
    );
    let unit = if are_shares { all as f64 } else { 1.0 };
    let mut counts = Vec::from_iter(sizes.iter().map(|size| all.min((size * unit) as usize)));
    counts.sort_unstable();
    counts.dedup();
    Ok(counts)
}

/// A score for every edge, with the benchmark's sign: an edge that helps with the task is positive.
/// Each head has a key and a value of its own, as in [`Model::ungrouped`].
///
/// ```
/// use residuum::analysis::circuit::{Ranking, SHARES};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let benchmark = Ranking::estimate(&experiment, 5)?.benchmark(&experiment, &SHARES)?;
/// assert!(benchmark.cmd >= 0.0 && benchmark.curve.last().is_some_and(|all| all.faithfulness.mean == 1.0));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ranking(
    /// It has no members.
    Circuit,
);

/// The result of [`Ranking::benchmark`]. Faithfulness is `(circuit − empty) / (model − empty)`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Benchmark {
    /// The *circuit performance ratio*: the area under the `signed` faithfulness, over [`SHARES`].
    /// Higher is better. It passes 1 where leaving out harmful edges beats the model.
    pub cpr: f64,
    /// The *circuit-model distance*: the area between `faithfulness` and 1. Lower is better.
    pub cmd: f64,
    /// The metric of the whole model.
    pub baseline: Mean,
    /// The metric with every edge patched.
    pub empty: Mean,
    /// The sizes that were asked for.
    pub curve: Vec<BenchmarkPoint>,
}

/// The two circuits of one size.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchmarkPoint {
    /// The number of edges that are chosen, before those on no path to the logits are dropped.
    pub size: usize,
    /// That, as a share of all edges.
    pub share: f64,
    /// With the edges whose scores are largest in size.
    pub faithfulness: Mean,
    /// With the edges whose scores are highest.
    pub signed: Mean,
}

fn check_source(experiment: &Experiment) -> Result<()> {
    ensure!(
        experiment.chosen_source() == Source::Corrupt,
        "the benchmark patches edges from the corrupt prompts, so it takes no other source"
    );
    Ok(())
}

impl Ranking {
    /// Scores every edge as [`rank`] does.
    ///
    /// # Errors
    /// As for that, and if the source is not the corrupt prompts or the model's layers differ.
    pub fn estimate(experiment: &Experiment, steps: usize) -> Result<Self> {
        check_source(experiment)?;
        let model = experiment.model().ungrouped();
        Circuit::check_eap(&model)?;
        let mut circuit = rank(&experiment.on_model(&model), Level::Edges, steps)?.first(0);
        // An estimate is the change when the edge is patched, so a helpful edge's raises only a loss.
        if !matches!(
            experiment.chosen_metric(),
            Some(Metric::Kl | Metric::KlAt(_) | Metric::Loss(_))
        ) {
            circuit.scores.iter_mut().for_each(|score| *score = 0.0 - *score);
        }
        Ok(Self(circuit))
    }

    /// Reads the benchmark's `importances.json`, which is EAP-IG's graph JSON.
    ///
    /// # Errors
    /// If it is not, belongs to a model of another shape, or has no scores on its edges.
    pub fn load(model: &Model, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let circuit = Circuit::from_eap(&model.ungrouped(), read_json(path)?, Some(0));
        circuit.map(Self).map_err(|error| Error::file(path, error))
    }

    /// Writes that file.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.0.save_eap(path)
    }

    /// Every edge, with the scores that are largest in size first.
    pub fn by_size(&self) -> Circuit {
        let mut circuit = self.0.with(self.0.candidates());
        circuit.sort();
        circuit
    }

    /// Runs the circuits of [`SHARES`], and of `sizes` for the curve. Those are shares of all the
    /// edges, or else numbers of them. Use prompts that the scores did not come from.
    ///
    /// # Errors
    /// As for [`Circuit::faithfulness`], and if patching every edge changes nothing.
    pub fn benchmark(&self, experiment: &Experiment, sizes: &[f64]) -> Result<Benchmark> {
        check_source(experiment)?;
        let (scores, by_size) = (&self.0.scores, self.by_size());
        let mut by_sign = by_size.clone();
        by_sign.members.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let (all, asked) = (scores.len(), counts(sizes, scores.len())?);
        let own = SHARES.map(|share| (share * all as f64) as usize);

        // Small circuits are often the same once they are pruned, and the whole model is the baseline.
        let mut sets = vec![self.0.kept()];
        let mut cell = |order: &Circuit, size: usize| {
            let kept = (size < all).then(|| order.first(size).connected().kept())?;
            sets.iter().position(|set| *set == kept).or_else(|| {
                sets.push(kept);
                Some(sets.len() - 1)
            })
        };
        let cells = own
            .iter()
            .chain(&asked)
            .map(|&size| (size, [cell(&by_size, size), cell(&by_sign, size)]));
        let cells = Vec::from_iter(cells);
        let measured = self.0.measure_sets(&experiment.clone().per_prompt(true), &sets)?;

        let prompts = Vec::from_iter(0..experiment.task().len());
        let judged = |cell: Option<usize>| {
            let circuit = cell.map_or(&measured.baseline, |cell| &measured.cells[cell]);
            Ok(Figures::of([&measured.baseline, circuit, &measured.cells[0]], false)?
                .faithfulness(&prompts))
        };
        let whole = judged(None)?;
        ensure!(
            whole.recoverable.mean != 0.0,
            "patching every edge changes nothing, so there is no faithfulness"
        );
        whole.warnings(experiment).iter().for_each(|warning| log::warn!("{warning}"));
        let point = |(size, [of_size, of_sign]): (usize, [Option<usize>; 2])| -> Result<_> {
            let (faithfulness, signed) = (judged(of_size)?.recovered, judged(of_sign)?.recovered);
            Ok(BenchmarkPoint { size, share: size as f64 / all as f64, faithfulness, signed })
        };
        let mut points = cells.into_iter().map(point).collect::<Result<Vec<_>>>()?;
        let area = |height: fn(&BenchmarkPoint) -> f64| {
            let pairs = SHARES.windows(2).zip(points.windows(2));
            pairs.map(|(x, y)| (x[1] - x[0]) * (height(&y[0]) + height(&y[1])) / 2.0).sum::<f64>()
        };
        let (cpr, cmd) = (area(|it| it.signed.mean), area(|it| (1.0 - it.faithfulness.mean).abs()));
        if cpr < 0.0 && cmd < 0.5 {
            log::warn!(
                "the edges with the highest scores work against the task, so the scores may have the wrong sign: the benchmark wants a helpful edge's to be positive, as `discover --mib` writes it"
            );
        }
        // The benchmark's own curve has ten points, even where a small model makes some of them equal.
        let curve = if sizes == SHARES {
            points.drain(..own.len()).collect()
        } else {
            points.split_off(own.len())
        };
        Ok(Benchmark { cpr, cmd, baseline: whole.baseline, empty: whole.empty, curve })
    }
}
