//! The cells' figures on one chunk of prompts, as they come in.

use std::{fmt, sync::Mutex};

use super::{chunk::Chunk, prompt::TracedPrompt};
use crate::{
    Error, Model, Result, SiteKind,
    engine::{
        measure::scoring::{figures, to_be_scored},
        pass::{Finished, execute},
        run::{Activations, Run, Work},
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
    /// By prompt.
    baselines: Vec<f64>,
    /// By cell, as `cells` lists them, then by prompt.
    figures: Vec<Option<f64>>,
    /// Likewise, how far each run moved the final stream.
    change_sizes: Vec<f64>,
    pub(super) work: Work,
    /// Told how many more runs are done.
    progress: &'c (dyn Fn(usize) + Sync),
}

impl<'c> Scores<'c> {
    /// Starts with the baseline.
    pub(super) fn new(
        model: &'c Model,
        chunk: &'c Chunk<'c>,
        cells: &'c [usize],
        progress: &'c (dyn Fn(usize) + Sync),
    ) -> Result<Self> {
        let unchanged = chunk.prompts().iter().map(|prompt| (prompt.run(), prompt.scorer()));
        let baselines = model.score_all(unchanged)?;
        let figures = vec![None; cells.len() * baselines.len()];
        let change_sizes = vec![0.0; figures.len()];
        Ok(Self {
            model,
            chunk,
            cells,
            baselines,
            change_sizes,
            figures,
            work: Work::default(),
            progress,
        })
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
        let Self { model, chunk, cells, progress, .. } = *self;
        let prompts = chunk.prompts();
        let prepare = |(cell, prompt, run): (usize, usize, Run<'r>)| {
            let place = place_of(cells, prompts.len(), cell, prompt)?;
            let prompt = &prompts[prompt];
            let resumes_prompt = run.trace.is_some_and(|trace| std::ptr::eq(trace, prompt.trace()));
            if resumes_prompt && !run.has_changes() && run.tokens == prompt.trace().tokens() {
                return Ok(None);
            }
            Ok(Some((to_be_scored(model, run, prompt.scorer())?, (place, prompt))))
        };
        // Reports come from the cores, and the lock keeps them in order.
        let reporting = Mutex::new(());
        let score_batch = |kernels: &_, batch: Vec<Finished<(usize, &TracedPrompt)>>| {
            let figures = figures(model, kernels, &batch, |(_, prompt)| prompt.scorer());
            if let Ok(_in_turn) = reporting.lock() {
                progress(batch.len());
            }
            let result = |(run, figure): (&Finished<(usize, &TracedPrompt)>, f64)| {
                let (place, prompt) = run.tag;
                (place, figure, change_size(prompt, &run.tables[0]), run.work)
            };
            batch.iter().zip(figures).map(result).collect()
        };
        let runs = runs.into_iter().filter_map(|run| run.and_then(prepare).transpose());
        execute(model, runs, score_batch, |(place, figure, change_size, work)| {
            self.change_sizes[place] = change_size;
            self.figures[place] = Some(figure);
            self.work += work;
            Ok(())
        })
    }

    /// Moves a cell's figure on one prompt, which starts at the baseline. It is for estimates.
    ///
    /// # Errors
    /// If the cell is not wanted, or the prompt does not exist.
    pub fn add(&mut self, cell: usize, prompt: usize, change: f64) -> Result<()> {
        let place = place_of(self.cells, self.baselines.len(), cell, prompt)?;
        self.figures[place] = Some(self.figures[place].unwrap_or(self.baselines[prompt]) + change);
        Ok(())
    }

    /// How far each cell moved the final stream on one prompt.
    pub(super) fn change_sizes_of(&self, prompt: usize) -> impl Iterator<Item = f64> {
        self.change_sizes.iter().skip(prompt).step_by(self.baselines.len()).copied()
    }

    /// One prompt's figures: the baseline, then each cell's.
    pub(super) fn of_prompt(&self, prompt: usize) -> impl Iterator<Item = f64> {
        let baseline = self.baselines[prompt];
        let figures = self.figures.iter().skip(prompt).step_by(self.baselines.len());
        std::iter::once(baseline).chain(figures.map(move |figure| figure.unwrap_or(baseline)))
    }
}

/// How far some rows of the final stream lie from a prompt's own, relative to the length of those.
fn change_size(prompt: &TracedPrompt, rows: &Activations) -> f64 {
    let Some(unchanged) = prompt.trace().stored(SiteKind::Final.at(0)) else { return 1.0 };
    let unchanged = &unchanged.as_slice()[prompt.scorer().positions().start * rows.width()..];
    let mut distance = 0.0;
    let mut length = f64::MIN_POSITIVE;
    for (&new, &old) in rows.as_slice().iter().zip(unchanged) {
        distance += f64::from(new - old).powi(2);
        length += f64::from(old).powi(2);
    }
    (distance / length).sqrt()
}

/// Where the figure of a cell on a prompt lies.
fn place_of(cells: &[usize], prompts: usize, cell: usize, prompt: usize) -> Result<usize> {
    let is_in_place = cells.get(cell) == Some(&cell);
    let index = if is_in_place { Some(cell) } else { cells.binary_search(&cell).ok() };
    let place = index.filter(|_| prompt < prompts).map(|index| index * prompts + prompt);
    place.ok_or_else(|| Error::Input(format!("cell {cell} is not wanted on prompt {prompt}")))
}

impl fmt::Debug for Scores<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Scores").field("cells", &self.cells.len()).finish_non_exhaustive()
    }
}
