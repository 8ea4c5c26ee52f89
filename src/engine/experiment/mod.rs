//! Measuring sets of changes over the prompts of a task.

mod chunk;
mod figures;
mod sweep;
mod tally;

use std::collections::BTreeMap;

pub(crate) use chunk::Chunk;
use chunk::Sequence;
pub(crate) use figures::Figures;
pub use sweep::{Grid, Sweep};
use tally::Tally;
pub use tally::{Figure, Measurements};

use super::{Activations, Example, Metric, Target, batch::Engine, mean, target::Change};
use crate::{Error, Model, Result, Site, error::ensure, limits};

/// Where a [`Target`]'s new values come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Zeros, on the clean prompt.
    Zero,
    /// The mean over every token of every clean prompt, on the clean prompt.
    Mean,
    /// The corrupt prompt's values, on the clean prompt.
    #[default]
    Corrupt,
    /// Each position's mean over the corrupt prompts of the same group, on the clean prompt.
    /// Examples without a group are grouped by length.
    CorruptMean,
    /// The clean prompt's values, on the corrupt prompt.
    Clean,
}

/// A model, a task, a source of values and a metric: everything but what to change.
///
/// Prompts go through a few at a time, so memory does not grow with their number. Each is traced
/// once, and every change resumes from that trace.
///
/// ```no_run
/// use residuum::{At, Example, Experiment, Model, SiteKind, Source};
///
/// let model = Model::load("openai-community/gpt2")?;
/// let task = [Example::new([2215, 5335, 290, 1757, 2921, 284]).answer([5335]).foil([1757])];
/// let sweep = Experiment::new(&model, &task).source(Source::Zero).sweep(SiteKind::Z, &At::All)?;
/// println!("without head 9.6: {:?}", sweep.get(&[9, 6]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Experiment<'a> {
    pub(crate) model: &'a Model,
    pub(crate) task: &'a [Example],
    pub(crate) source: Source,
    pub(crate) metric: Metric,
    pub(crate) per_prompt: bool,
    progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl<'a> Experiment<'a> {
    /// An experiment that patches from the corrupt prompts and measures the logit difference.
    pub fn new(model: &'a Model, task: &'a [Example]) -> Self {
        Self {
            model,
            task,
            source: Source::default(),
            metric: Metric::default(),
            per_prompt: false,
            progress: &|_, _| {},
        }
    }

    /// Chooses where new values come from.
    pub fn source(self, source: Source) -> Self {
        Self { source, ..self }
    }

    /// Chooses what is measured.
    pub fn metric(self, metric: Metric) -> Self {
        Self { metric, ..self }
    }

    /// Whether to keep each prompt's figures beside their mean.
    pub fn per_prompt(self, per_prompt: bool) -> Self {
        Self { per_prompt, ..self }
    }

    /// Reports progress now and then, as the runs done and the runs in all.
    pub fn on_progress(self, progress: &'a (dyn Fn(u64, u64) + Sync)) -> Self {
        Self { progress, ..self }
    }

    /// The same experiment on other prompts.
    pub fn on_task(&self, task: &'a [Example]) -> Self {
        Self { task, ..self.clone() }
    }

    /// Measures each cell: a set of targets that are changed together.
    ///
    /// # Errors
    /// If the task is empty, an example lacks what the source or the metric needs, or a prompt,
    /// target or position does not fit. That is found before the model runs.
    pub fn measure(&self, cells: &[Vec<Target>]) -> Result<Measurements> {
        self.drive(cells.len(), cells.iter().flatten(), [], |chunk, figures| {
            figures.score(chunk.cells(cells))
        })
    }

    /// Traces the task a chunk at a time, and lets `body` find each chunk's figures for some cells.
    /// It may apply any of `targets`, and read `more_sites` of the source.
    pub(crate) fn drive<'t>(
        &self,
        cells: usize,
        targets: impl Iterator<Item = &'t Target> + Clone,
        more_sites: impl IntoIterator<Item = Site>,
        mut body: impl FnMut(&Chunk, &mut Figures) -> Result<()>,
    ) -> Result<Measurements> {
        let total = self.check(cells, targets.clone())? * cells as u64;
        let patched = targets.filter(|target| target.change == Change::Source);
        let mut sites: Vec<Site> = patched.map(|target| target.site).chain(more_sites).collect();
        sites.sort_unstable_by_key(|site| site.order());
        sites.dedup();

        let (mut engine, mut done) = (Engine::new(self.model), 0);
        let mut tally = Tally::new(cells, self.task.len(), self.per_prompt);
        (self.progress)(0, total);
        for group in self.groups() {
            let means = self.means(&sites, &group)?;
            let mut run = |sequences: &mut Vec<Sequence>| {
                let chunk =
                    Chunk::record(self, &mut engine, std::mem::take(sequences), &sites, &means)?;
                let progress = move |runs: usize| (self.progress)(done + runs as u64, total);
                let mut figures = Figures::new(&mut engine, &chunk, cells, &progress)?;
                body(&chunk, &mut figures)?;
                for (at, sequence) in chunk.sequences.iter().enumerate() {
                    tally.add(sequence.index, figures.of(at), sequence.completes);
                }
                tally.work += figures.work;
                progress(cells * chunk.len());
                done += (cells * chunk.len()) as u64;
                Ok::<_, Error>(())
            };
            let mut sequences = Vec::new();
            for &index in &group {
                for sequence in Sequence::all(self, index)? {
                    if !Chunk::has_room(self.model, cells, &sequences, &sequence) {
                        run(&mut sequences)?;
                    }
                    sequences.push(sequence);
                }
            }
            run(&mut sequences)?;
        }
        Ok(tally.finish())
    }

    /// Refuses what cannot be measured, and counts the sequences that each cell is run on.
    pub(crate) fn check<'t>(
        &self,
        cells: usize,
        targets: impl Iterator<Item = &'t Target>,
    ) -> Result<u64> {
        ensure!(!self.task.is_empty(), "the task has no prompts");
        limits::check("the number of cells", cells, limits::CELLS)?;
        let figures = if self.per_prompt { cells.saturating_mul(self.task.len()) } else { 0 };
        limits::check(
            "the number of figures for single prompts",
            figures,
            limits::PER_PROMPT_FIGURES,
        )?;
        let mut places = Vec::new();
        for target in targets {
            target.part.check(self.model, target.site)?;
            places.push(&target.at);
        }
        places.sort_unstable();
        places.dedup();

        let mut sequences = 0;
        for (index, example) in self.task.iter().enumerate() {
            let check = || {
                self.model.check_tokens(&example.clean)?;
                if matches!(self.source, Source::Corrupt | Source::CorruptMean | Source::Clean) {
                    let missing = || {
                        Error::Input(
                            "there is no `corrupt` prompt, which only zero and mean do without"
                                .into(),
                        )
                    };
                    let (len, corrupt) =
                        (example.clean.len(), example.corrupt.as_ref().ok_or_else(missing)?);
                    ensure!(
                        corrupt.len() == len,
                        "the clean prompt has {len} tokens and the corrupt one {}",
                        corrupt.len()
                    );
                    self.model.check_tokens(corrupt)?;
                }
                places.iter().try_for_each(|at| at.resolve(example).map(drop))?;
                self.metric.check(self.model, example)?;
                Ok(if self.metric == Metric::LogProb {
                    self.metric.probes(self.model, example)?.len()
                } else {
                    1
                })
            };
            sequences += check()
                .map_err(|error: Error| Error::Input(format!("{}: {error}", example.name(index))))?
                as u64;
        }
        Ok(sequences)
    }

    /// The examples, by index, in the sets that share their means.
    fn groups(&self) -> Vec<Vec<usize>> {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        for (index, example) in self.task.iter().enumerate() {
            let key = (self.source == Source::CorruptMean)
                .then(|| example.group.as_ref().ok_or(example.clean.len()));
            groups.entry(key).or_default().push(index);
        }
        groups.into_values().collect()
    }

    /// A table for each site, if the source is a mean.
    fn means(&self, sites: &[Site], group: &[usize]) -> Result<Vec<Activations>> {
        let examples = group.iter().map(|&index| &self.task[index]);
        match self.source {
            Source::Mean => mean::over_tokens(
                self.model,
                sites,
                &examples.map(|e| &e.clean[..]).collect::<Vec<_>>(),
            ),
            Source::CorruptMean => mean::by_position(
                self.model,
                sites,
                &examples.filter_map(|e| e.corrupt.as_deref()).collect::<Vec<_>>(),
            ),
            _ => Ok(Vec::new()),
        }
    }
}

impl std::fmt::Debug for Experiment<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Experiment")
            .field("prompts", &self.task.len())
            .field("source", &self.source)
            .field("metric", &self.metric)
            .finish_non_exhaustive()
    }
}
