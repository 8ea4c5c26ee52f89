//! Measuring cells: the public calls.

use std::sync::Arc;

use super::{
    chunk::Chunk, fast::Request, needs::Needs, scores::Scores, session::Session,
    settings::Experiment, tally::Measurements, tracer::Tracer,
};
use crate::{Arithmetic, Metric, Result, Target, Widened, error::ensure};

impl Experiment<'_> {
    /// Measures each cell: a set of targets that are changed together.
    ///
    /// # Errors
    /// If the task is empty, an example lacks what the source or the metric needs, or a prompt,
    /// target or position does not fit. That is found before the model runs.
    pub fn measure(&self, cells: &[Vec<Target>]) -> Result<Measurements> {
        let needs = Needs::new(cells.len()).targets(cells.iter().flatten());
        self.measure_with(&needs, |_, scores| {
            scores.measure(|cell, prompt| prompt.run_with(&cells[cell]))
        })
    }

    /// Measures cells that targets cannot describe. The task is traced a [`Chunk`] at a time, and
    /// `score_chunk` puts each cell's figures on that chunk into the [`Scores`]. Under
    /// [`fast`](Self::fast) it is called again for some of the cells, to check them.
    ///
    /// ```
    /// use residuum::{Example, Experiment, Intervention, Model, SiteKind, Source};
    /// use residuum::experiments::Needs;
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// // A dose-response curve: the metric as head 1.2 is turned up.
    /// let doses = [0.0, 1.0, 2.0, 4.0];
    /// let task = [Example::new([5, 17, 42]).answer([8]).foil([9])];
    /// let experiment = Experiment::new(&model, &task).source(Source::Zero);
    /// let curve = experiment.measure_with(&Needs::new(doses.len()), |_, scores| {
    ///     scores.measure(|cell, prompt| {
    ///         Ok(prompt.run().with(Intervention::scale(SiteKind::Z.at(1), doses[cell]).head(2)))
    ///     })
    /// })?;
    /// assert_eq!(curve.cells[1], curve.baseline);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`check`](Self::check), and if `score_chunk` fails.
    pub fn measure_with(
        &self,
        needs: &Needs,
        mut score_chunk: impl for<'c> FnMut(&'c Chunk<'c>, &mut Scores<'c>) -> Result<()>,
    ) -> Result<Measurements> {
        self.check(needs)?;
        let arithmetic = self.first_arithmetic(needs.cells);
        let session = Session::new(self, needs, arithmetic)?;
        let mut measure = |request: Request| session.measure(&request, &mut score_chunk);
        let Some(fast) = self.fast.filter(|_| self.is_smooth()) else {
            self.fast.inspect(|fast| fast.note_widened(Widened::MetricInSteps));
            let cells: Vec<usize> = (0..needs.cells).collect();
            return Ok(measure(Request::main(arithmetic, &cells))?.measurements);
        };
        let mut measurements =
            fast.measure_checked(self.model, needs.cells, self.task.len(), &mut measure)?;
        if !self.per_prompt {
            let figures = measurements.cells.iter_mut().chain([&mut measurements.baseline]);
            figures.for_each(|figure| figure.per_prompt = Vec::new());
        }
        Ok(measurements)
    }

    /// Each cell's mean over just some examples, given by their rising indices. It is for choosing
    /// which cells to measure: under [`fast`](Self::fast) it is in int8, and nothing checks it.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure), and if the indices are not rising ones of the task.
    pub fn screen(&self, cells: &[Vec<Target>], examples: &[usize]) -> Result<Vec<f64>> {
        let needs = Needs::new(cells.len()).targets(cells.iter().flatten());
        self.check(&needs)?;
        ensure!(
            examples.is_sorted_by(|a, b| a < b)
                && examples.last().is_some_and(|&last| last < self.task.len()),
            "expected rising indices of the task's {} examples",
            self.task.len()
        );
        let arithmetic = self.first_arithmetic(cells.len());
        let all: Vec<usize> = (0..cells.len()).collect();
        let request = Request { examples: Some(examples), ..Request::aside(arithmetic, &all) };
        let trial = Session::new(self, &needs, arithmetic)?
            .measure(&request, &mut |_, scores| {
                scores.measure(|cell, prompt| prompt.run_with(&cells[cell]))
            })?;
        Ok(trial.measurements.cells.into_iter().map(|cell| cell.mean).collect())
    }

    /// The same experiment, with the task traced once for all that is measured with it, if those
    /// traces may be in memory together. `needs` should cover every later measurement.
    ///
    /// # Errors
    /// As for [`check`](Self::check).
    pub fn keeping_traces(&self, needs: &Needs) -> Result<Self> {
        self.check(needs)?;
        let chunk = Tracer::new(self, needs, self.first_arithmetic(needs.cells))?.only_chunk()?;
        let mut keeping = self.clone();
        keeping.traced = chunk.map(Arc::new);
        Ok(keeping)
    }

    fn is_smooth(&self) -> bool {
        self.chosen_metric().is_none_or(Metric::is_smooth)
    }

    /// The narrowest arithmetic that so many cells may be measured in.
    fn first_arithmetic(&self, cells: usize) -> Arithmetic {
        match self.fast {
            Some(_) if !self.is_smooth() => Arithmetic::F32,
            Some(fast) => {
                fast.first_arithmetic(self.model, cells, self.task.len()).unwrap_or_default()
            }
            None => self.model.arithmetic(),
        }
    }
}
