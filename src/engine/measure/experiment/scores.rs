//! The cells' figures on one chunk of prompts, as they come in.

use std::fmt;

use super::{chunk::Chunk, prompt::TracedPrompt};
use crate::{
    Error, Model, Result,
    engine::{
        measure::fast::{self, Account, Entry, score_entries},
        run::{Run, Work},
    },
};

/// Collects each cell's figure on each prompt of a [`Chunk`]. A cell that is given none on some
/// prompt keeps the baseline's there.
///
/// See [`Experiment::measure_with`](crate::Experiment::measure_with) for the whole picture.
///
/// ```
/// use residuum::{Intervention, Result, SiteKind, experiments::Scores};
///
/// /// Cell `n` is the model without the MLP of layer `n`.
/// fn without_each_mlp(scores: &mut Scores) -> Result<()> {
///     scores.measure(|cell, prompt| Ok(prompt.run().with(Intervention::zero(SiteKind::MlpOut.at(cell)))))
/// }
/// ```
pub struct Scores<'c> {
    model: &'c Model,
    chunk: &'c Chunk<'c>,
    cells: &'c [usize],
    /// For each of those, the score below which its runs skip a row.
    thresholds: &'c [f64],
    /// By cell, as `cells` lists them, then by prompt.
    results: Vec<Option<(f64, Account)>>,
    pub(super) work: Work,
    /// Told how many more runs are done.
    progress: &'c (dyn Fn(usize) + Sync),
}

impl<'c> Scores<'c> {
    pub(super) fn new(
        model: &'c Model,
        chunk: &'c Chunk<'c>,
        (cells, thresholds): (&'c [usize], &'c [f64]),
        progress: &'c (dyn Fn(usize) + Sync),
    ) -> Self {
        let results = vec![None; cells.len() * chunk.prompts().len()];
        Self { model, chunk, cells, thresholds, results, work: Work::default(), progress }
    }

    /// The model to run any further passes on. Under [`Fast`](crate::Fast) it has the arithmetic that
    /// these figures are wanted in.
    pub fn model(&self) -> &'c Model {
        self.model
    }

    /// The cells whose figures are wanted now, rising. They may be only some of the experiment's.
    pub fn cells(&self) -> &'c [usize] {
        self.cells
    }

    /// Measures each wanted cell on each prompt, by the run that `run_of(cell, prompt)` gives.
    ///
    /// # Errors
    /// If `run_of` fails, or a run does not fit the model or its prompt.
    pub fn measure<'r>(
        &mut self,
        mut run_of: impl FnMut(usize, &'c TracedPrompt<'c>) -> Result<Run<'r>>,
    ) -> Result<()> {
        let prompts = self.chunk.prompts();
        // Neighbouring cells usually lie in one layer. Taking them a prompt at a time keeps that
        // prompt's trace in the cache.
        let neighbours = self.cells.chunks(self.model.dims().heads.max(8));
        let pairs = neighbours.flat_map(|cells| {
            prompts.iter().flat_map(move |prompt| cells.iter().map(move |&cell| (cell, prompt)))
        });
        self.measure_runs(
            pairs.map(|(cell, prompt)| Ok((cell, prompt.index, run_of(cell, prompt)?))),
        )
    }

    /// Measures some runs, each given after its cell and the index of its prompt.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure), and if a cell is not wanted or a prompt does not exist.
    pub fn measure_runs<'r>(
        &mut self,
        runs: impl IntoIterator<Item = Result<(usize, usize, Run<'r>)>>,
    ) -> Result<()> {
        let Self { model, chunk, cells, thresholds, progress, .. } = *self;
        let prompts = chunk.prompts();
        let entry = |(cell, prompt, run): (usize, usize, Run<'r>)| {
            let place = place_of(cells, prompts.len(), cell, prompt)?;
            let prompt = &prompts[prompt];
            let resumes_prompt = run.tokens == prompt.trace().tokens()
                && run.trace.is_some_and(|trace| std::ptr::eq(trace, prompt.trace()));
            if resumes_prompt && !run.has_changes() {
                return Ok(None);
            }
            let guide = prompt.guide.as_deref().filter(|_| resumes_prompt);
            let threshold = thresholds[place / prompts.len()];
            Ok(Some(Entry { run, scorer: prompt.scorer(), guide, threshold, tag: place }))
        };
        let entries = runs.into_iter().filter_map(|run| run.and_then(entry).transpose());
        score_entries(model, entries, progress, |place, figure, account, work| {
            self.results[place] = Some((figure, account));
            self.work += work;
        })
    }

    /// Moves a cell's figure on one prompt, which starts at the baseline. It is for estimates.
    ///
    /// # Errors
    /// If the cell is not wanted, or the prompt does not exist.
    pub fn add(&mut self, cell: usize, prompt: usize, change: f64) -> Result<()> {
        let prompts = self.chunk.prompts();
        let place = place_of(self.cells, prompts.len(), cell, prompt)?;
        self.results[place].get_or_insert((prompts[prompt].baseline, Account::default())).0 +=
            change;
        Ok(())
    }

    /// Each cell with its figure on one prompt, and its account there.
    pub(super) fn of_prompt(
        &self,
        prompt: &TracedPrompt,
    ) -> impl Iterator<Item = (usize, (f64, Account))> {
        let unchanged = (prompt.baseline, Account::default());
        let results = self.results.iter().skip(prompt.index).step_by(self.chunk.prompts().len());
        self.cells.iter().copied().zip(results.map(move |result| result.unwrap_or(unchanged)))
    }
}

/// Where the figure of a cell on a prompt lies.
fn place_of(cells: &[usize], prompts: usize, cell: usize, prompt: usize) -> Result<usize> {
    if prompt >= prompts {
        return Err(Error::Input(format!("this chunk has no prompt {prompt}")));
    }
    Ok(fast::place_of(cells, cell)? * prompts + prompt)
}

impl fmt::Debug for Scores<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Scores").field("cells", &self.cells.len()).finish_non_exhaustive()
    }
}
