//! From a task to a circuit: rank by estimate, then add and prune by exact interventions.

use super::{Circuit, Faithfulness, Level, acdc, rank};
use crate::{Example, Experiment, Result, error::ensure, random::Random};

/// When a search is done.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Goal {
    /// The circuit has at most this many members.
    Size(usize),
    /// It is as small as was found to reach this [`Faithfulness::faithfulness`].
    Faithfulness(f64),
    /// ACDC (Conmy et al. 2023): going back from the logits, each member is dropped if that moves the
    /// metric by less than this. No estimate is used.
    Threshold(f64),
}

/// What [`discover`] looks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Search {
    /// Heads or edges.
    pub level: Level,
    /// When to stop.
    pub goal: Goal,
    /// Steps of integrated gradients; 1 is plain attribution patching.
    pub steps: usize,
    /// The share of the prompts that the search does not see, rounded down.
    pub holdout: f64,
    /// Chooses those prompts.
    pub seed: u64,
}

impl Search {
    /// A search in 5 steps that holds a quarter of the prompts out.
    pub fn new(level: Level, goal: Goal) -> Self {
        Self { level, goal, steps: 5, holdout: 0.25, seed: 0 }
    }
}

/// The result of [`discover`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Discovery {
    /// What was found.
    pub circuit: Circuit,
    /// How it does on the whole task.
    pub whole: Faithfulness,
    /// How it does on the prompts that were held out, if any were.
    pub unseen: Option<Faithfulness>,
    /// The indices of those prompts.
    pub held_out: Vec<usize>,
}

/// The most of the weakest members that meet as many of the best outsiders in one round.
const CONTENDERS: usize = 6;
const ROUNDS: usize = 2;

/// Finds a circuit. Members count by the size of their effect, so those that work against the answer are kept too.
///
/// # Errors
/// As for [`rank`], and if a setting is out of range or a faithfulness is undefined.
pub fn discover(experiment: &Experiment, search: &Search) -> Result<Discovery> {
    ensure!(
        (0.0..1.0).contains(&search.holdout),
        "the share that is held out must be from 0 up to 1"
    );
    let count = experiment.task.len();
    let mut held_out =
        Random::new(search.seed).choose(count, (search.holdout * count as f64) as usize);
    held_out.sort_unstable();
    // A fault in a prompt that is held out should not wait for the search.
    experiment.check(0, [].iter())?;
    let seen: Vec<Example> = (0..count)
        .filter(|index| held_out.binary_search(index).is_err())
        .map(|index| experiment.task[index].clone())
        .collect();
    let own = experiment.on_task(&seen).per_prompt(false);

    let circuit = match search.goal {
        Goal::Size(size) => {
            let ranked = rank(&own, search.level, search.steps)?;
            contest(&own, &ranked, fill(&ranked, size))?
        }
        Goal::Faithfulness(goal) => {
            ensure!(
                goal > 0.0 && goal <= 1.0,
                "the faithfulness must be more than 0 and at most 1"
            );
            reach(&own, &rank(&own, search.level, search.steps)?, goal)?
        }
        Goal::Threshold(threshold) => acdc::search(&own, search.level, threshold)?,
    };
    let figures = circuit.figures(experiment)?;
    let unseen = (!held_out.is_empty()).then(|| figures.faithfulness(&held_out));
    Ok(Discovery {
        circuit,
        whole: figures.faithfulness(&(0..count).collect::<Vec<_>>()),
        unseen,
        held_out,
    })
}

/// The longest start of a ranking that has at most `size` members once it is connected.
fn fill(ranked: &Circuit, size: usize) -> Circuit {
    let lengths: Vec<usize> = (1..=ranked.members.len()).collect();
    ranked
        .first(lengths.partition_point(|&len| ranked.first(len).connected().members.len() <= size))
        .connected()
}

/// Some members and outsiders, by the size of their exact effect within the circuit.
fn by_exact_effect(
    experiment: &Experiment,
    circuit: &Circuit,
    which: &[usize],
) -> Result<Vec<usize>> {
    let found = circuit.toggle(experiment, which)?.cells;
    let sizes = found[1..].iter().map(|cell| (cell.mean - found[0].mean).abs());
    let mut order: Vec<_> = sizes.zip(which).collect();
    order.sort_by(|a, b| b.0.total_cmp(&a.0));
    Ok(order.into_iter().map(|(_, &index)| index).collect())
}

/// Replaces weak members by outsiders whose exact effect is larger. Three quarters are safe: an
/// effect within the circuit means little unless the rest of it works.
fn contest(experiment: &Experiment, ranked: &Circuit, mut circuit: Circuit) -> Result<Circuit> {
    let (kept, places) = (circuit.kept(), CONTENDERS.min(circuit.members.len() / 4));
    let safe = circuit.members.len() - places;
    let mut outsiders = ranked.members.iter().copied().filter(|&index| !kept[index]);
    for _ in 0..ROUNDS {
        let weak = circuit.members[safe..].iter().copied();
        let field: Vec<_> = weak.chain(outsiders.by_ref().take(places)).collect();
        if field.len() == places {
            break;
        }
        let order = by_exact_effect(experiment, &circuit, &field)?;
        circuit.members.splice(safe.., order.into_iter().take(places));
    }
    Ok(circuit.connected())
}

/// The shortest start of a ranking that was found to reach a faithfulness, less the members that it
/// can then do without.
fn reach(experiment: &Experiment, ranked: &Circuit, goal: f64) -> Result<Circuit> {
    let by_ratio = ranked.is_judged_by_ratio(experiment);
    let ends = ranked.first(0).measure(experiment)?;
    let (full, floor) = (ends.baseline.mean, if by_ratio { 0.0 } else { ends.cells[0].mean });
    ensure!(
        (full - floor).is_normal(),
        "patching everything leaves the metric as it is, so faithfulness is undefined"
    );
    // Whether each of some circuits reaches the goal.
    let reached = |circuits: &[Circuit]| -> Result<Vec<bool>> {
        let found = ranked
            .measure_sets(experiment, &circuits.iter().map(Circuit::kept).collect::<Vec<_>>())?;
        Ok(found.cells.iter().map(|cell| (cell.mean - floor) / (full - floor) >= goal).collect())
    };
    // The size `low` is known to fail and `high` to succeed. Sizes between are tried on a log scale.
    let (mut low, mut high) = (0, ranked.members.len());
    while high > low + 1 + low / 50 {
        let at = |step: u8| {
            ((low + 1) as f64 * (high as f64 / (low + 1) as f64).powf(f64::from(step) / 4.0))
                as usize
        };
        let mut sizes: Vec<_> = (1..4).map(|step| at(step).clamp(low + 1, high - 1)).collect();
        sizes.dedup();
        let found = reached(&sizes.iter().map(|&size| ranked.first(size)).collect::<Vec<_>>())?;
        let failures = found.iter().take_while(|&&reached| !reached).count();
        low = sizes[..failures].last().copied().unwrap_or(low);
        high = sizes.get(failures).copied().unwrap_or(high);
    }
    let mut circuit = ranked.first(high).connected();
    let safe = circuit.members.len().saturating_sub(2 * CONTENDERS);
    let weak = by_exact_effect(experiment, &circuit, &circuit.members[safe..])?;
    circuit.members.splice(safe.., weak);
    let pruned: Vec<_> =
        (safe..circuit.members.len()).rev().map(|size| circuit.first(size)).collect();
    let dropped = reached(&pruned)?.into_iter().take_while(|&reached| reached).count();
    Ok(circuit.first(circuit.members.len() - dropped).connected())
}
