//! From a task to a circuit: rank by estimate, test by exact patching, and measure the result.

use super::{
    Circuit, Effect, Faithfulness, Level, acdc,
    effects::Changes,
    rank,
    refine::{self, Refined},
};
use crate::{
    Example, Experiment, Needs, Result, Source, error::ensure, macros::builder_methods,
    random::Random,
};

/// When a search is done.
///
/// ```
/// use residuum::analysis::circuit::{Goal, Level, Search, discover};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// // With a threshold that nothing reaches, ACDC drops every head.
/// let search = Search::new(Level::Heads, Goal::Threshold(1e9));
/// assert!(discover(&experiment, &search)?.circuit.heads().is_empty());
/// # Ok::<(), residuum::Error>(())
/// ```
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
///
/// ```
/// use residuum::{Source, analysis::circuit::{Goal, Level, Search}};
///
/// let search = Search::new(Level::Heads, Goal::Size(20)).holdout(0.5).for_source(Source::Mean);
/// assert_eq!(search.steps, 1);
/// ```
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
    builder_methods!(level: Level, goal: Goal, steps: usize, holdout: f64, seed: u64);

    /// Takes one step if the source is not another prompt, since there is then no line between two
    /// prompts to integrate along.
    #[must_use]
    pub fn for_source(self, source: Source) -> Self {
        if source.is_a_prompt() { self } else { self.steps(1) }
    }

    /// The indices of the prompts that are held out, and the task as those that are seen and those.
    ///
    /// # Errors
    /// If the share is out of range, or a prompt does not fit the experiment.
    pub fn split(&self, experiment: &Experiment) -> Result<(Vec<usize>, [Vec<Example>; 2])> {
        ensure!(
            (0.0..1.0).contains(&self.holdout),
            "the share that is held out must be from 0 up to 1"
        );
        let task = experiment.task();
        let mut held_out =
            Random::new(self.seed).choose(task.len(), (self.holdout * task.len() as f64) as usize);
        held_out.sort_unstable();
        // A fault in a prompt that is held out should not wait for the search.
        experiment.check(&Needs::new(0))?;
        let mut parts = [Vec::new(), Vec::new()];
        for (index, example) in task.iter().enumerate() {
            parts[usize::from(held_out.binary_search(&index).is_ok())].push(example.clone());
        }
        Ok((held_out, parts))
    }

    /// A search in 5 steps that holds a quarter of the prompts out.
    pub fn new(level: Level, goal: Goal) -> Self {
        Self { level, goal, steps: 5, holdout: 0.25, seed: 0 }
    }
}

/// The result of [`discover`].
///
/// ```
/// use residuum::analysis::circuit::{Goal, Level, Search, discover};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let discovery = discover(&experiment, &Search::new(Level::Heads, Goal::Size(3)))?;
/// assert!(discovery.circuit.heads().len() <= 3);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Discovery {
    /// What was found.
    pub circuit: Circuit,
    /// Each member's exact effect beside its estimate, in the circuit's order.
    pub effects: Vec<Effect>,
    /// The same for whatever the estimates had chosen and the exact tests turned away.
    pub rejected: Vec<Effect>,
    /// How it does on the whole task.
    pub whole: Faithfulness,
    /// How it does on the prompts that were held out, if any were.
    pub unseen: Option<Faithfulness>,
    /// The indices of those prompts.
    pub held_out: Vec<usize>,
}

/// Finds a circuit. Members count by the size of their effect, so those that work against the answer
/// are kept too. Every member is tested by patching it, which takes a run of the task for each.
///
/// # Errors
/// As for [`rank`], and if a setting is out of range or a faithfulness is undefined.
pub fn discover(experiment: &Experiment, search: &Search) -> Result<Discovery> {
    let count = experiment.task().len();
    let (held_out, [seen, unseen]) = search.split(experiment)?;
    let searched = experiment.on_task(&seen).per_prompt(false);

    let refined = match search.goal {
        Goal::Size(size) => {
            refine::to_size(&searched, &rank(&searched, search.level, search.steps)?, size)?
        }
        Goal::Faithfulness(goal) => {
            ensure!(
                goal > 0.0 && goal <= 1.0,
                "the faithfulness must be more than 0 and at most 1"
            );
            let ranked = rank(&searched, search.level, search.steps)?;
            refine::to_faithfulness(&searched, &ranked, goal)?
        }
        Goal::Threshold(threshold) => {
            let circuit = acdc::search(&searched, search.level, threshold)?;
            Refined { circuit, rejected: Vec::new(), alone: Changes::new() }
        }
    };

    let exact = changes_on_whole_task(experiment, &unseen, &refined)?;
    let circuit = refined.circuit;
    let has_estimates = !matches!(search.goal, Goal::Threshold(_));
    let effect = |&index: &usize| {
        let estimate = has_estimates.then(|| circuit.scores[index]);
        Effect::new(circuit.name(index), estimate, exact[&index])
    };
    let figures = circuit.figures(experiment)?;
    Ok(Discovery {
        effects: circuit.members.iter().map(effect).collect(),
        rejected: refined.rejected.iter().map(effect).collect(),
        whole: figures.faithfulness(&(0..count).collect::<Vec<_>>()),
        unseen: (!held_out.is_empty()).then(|| figures.faithfulness(&held_out)),
        circuit,
        held_out,
    })
}

/// The change when each member, and each rejected one, is patched alone, as a sweep of the whole
/// task would give it. What the search has measured already is run on the `unseen` prompts only.
fn changes_on_whole_task(
    experiment: &Experiment,
    unseen: &[Example],
    refined: &Refined,
) -> Result<Changes> {
    let experiment = experiment.clone().per_prompt(false);
    let Refined { circuit, rejected, alone } = refined;
    // A mean over some of the prompts is another source than the mean over all of them.
    let can_reuse = unseen.is_empty()
        || !matches!(experiment.chosen_source(), Source::Mean | Source::CorruptMean);
    let indices = circuit.members.iter().chain(rejected);
    let (tested, untested): (Vec<usize>, Vec<usize>) =
        indices.partition(|index| can_reuse && alone.contains_key(index));

    let mut changes = circuit.changes_alone(&experiment, &untested)?;
    if unseen.is_empty() {
        changes.extend(alone);
        return Ok(changes);
    }
    for (index, change) in circuit.changes_alone(&experiment.on_task(unseen), &tested)? {
        changes.insert(index, alone[&index].pooled(change));
    }
    Ok(changes)
}
