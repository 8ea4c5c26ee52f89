//! Measuring cells: the public calls.

use super::{
    chunk::Chunk, needs::Needs, scores::Scores, session::Session, settings::Experiment,
    tally::Measurements,
};
use crate::{
    Fast, Metric, Result, Source, Target, Widened,
    engine::measure::fast::{Precision, Reach, Request, Size},
};

impl Experiment<'_> {
    /// Measures each cell: a set of targets that are changed together.
    ///
    /// # Errors
    /// If the task is empty, an example lacks what the source or the metric needs, or a prompt,
    /// target or position does not fit. That is found before the model runs.
    pub fn measure(&self, cells: &[Vec<Target>]) -> Result<Measurements> {
        Ok(self.measure_top(cells, 0)?.0)
    }

    /// [`measure`](Self::measure), with the `top` cells of the largest effects exact even under
    /// [`fast`](Self::fast). It also says of each cell whether it is exact.
    ///
    /// # Errors
    /// As for [`measure`](Self::measure).
    pub fn measure_top(
        &self,
        cells: &[Vec<Target>],
        top: usize,
    ) -> Result<(Measurements, Vec<bool>)> {
        let mut needs = Needs::new(cells.len()).targets(cells.iter().flatten());
        if self.fast.is_some() {
            self.check(&needs)?;
            let [whole, after_last_change] = self.passes(cells, &needs);
            // A run can skip only from its last change on.
            needs.can_skip = 2.0 * after_last_change >= whole;
            needs.passes = whole;
        }
        self.measure_cells(&needs, top, |_, scores| {
            scores.measure(|cell, prompt| prompt.run_with(&cells[cell]))
        })
    }

    /// What some cells' runs come to in full passes, from their first change on and from their last.
    /// The first example stands for all.
    fn passes(&self, cells: &[Vec<Target>], needs: &Needs) -> [f64; 2] {
        let (dims, example) = (self.model.dims(), &self.task[0]);
        let len = example.clean.len() + self.tokens_after(example);
        let first_of_all = needs.first_position(self, example);
        let mut passes = [0.0; 2];
        for cell in cells.iter().filter(|cell| !cell.is_empty()) {
            let positions = cell.iter().filter(|target| !target.is_frozen());
            let positions = positions.map(|target| target.positions().positions(example, len));
            let first = positions.filter_map(|each| each.ok()?.first().copied()).min();
            let rows = len.saturating_sub(first.unwrap_or(len).max(first_of_all)) as f64;
            // With attention frozen, only the scored position is computed.
            let rows = if cell.iter().any(Target::is_frozen) { rows.min(1.0) } else { rows };
            let layers = cell.iter().map(|target| target.site().canonical(dims).layer);
            for (passes, layer) in passes.iter_mut().zip([layers.clone().min(), layers.max()]) {
                let depth = (dims.layers as f64 - layer.unwrap_or(0) as f64 - 0.5).max(0.0);
                *passes += rows / len as f64 * depth / dims.layers.max(1) as f64;
            }
        }
        passes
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
        score_chunk: impl for<'c> FnMut(&'c Chunk<'c>, &mut Scores<'c>) -> Result<()>,
    ) -> Result<Measurements> {
        Ok(self.measure_cells(needs, 0, score_chunk)?.0)
    }

    fn measure_cells(
        &self,
        needs: &Needs,
        top: usize,
        mut score_chunk: impl for<'c> FnMut(&'c Chunk<'c>, &mut Scores<'c>) -> Result<()>,
    ) -> Result<(Measurements, Vec<bool>)> {
        self.check(needs)?;
        let Some(fast) = self.fast else {
            let precision = Precision { arithmetic: self.model.arithmetic(), ..Precision::EXACT };
            let trial = Request::all_at(precision, needs.cells, self.task.len(), |request| {
                Session::new(self, needs, None)?.measure(request, &mut score_chunk)
            })?;
            return Ok((trial.measurements, vec![precision == Precision::EXACT; needs.cells]));
        };
        let (mut measurements, are_exact) =
            self.approximate(fast, needs.clone(), top, score_chunk)?;
        if !self.per_prompt {
            let figures = measurements.cells.iter_mut().chain([&mut measurements.baseline]);
            figures.for_each(|figure| figure.per_prompt = Vec::new());
        }
        Ok((measurements, are_exact))
    }

    fn approximate(
        &self,
        fast: &Fast,
        mut needs: Needs,
        top: usize,
        mut score_chunk: impl for<'c> FnMut(&'c Chunk<'c>, &mut Scores<'c>) -> Result<()>,
    ) -> Result<(Measurements, Vec<bool>)> {
        let length = |example: &crate::Example| example.clean.len() + self.tokens_after(example);
        let tokens: Vec<usize> = self.task.iter().map(length).collect();
        let unchanged = needs.first_position(self, &self.task[0]) as f64 / tokens[0] as f64;
        let size = Size {
            cells: needs.cells,
            tokens: &tokens,
            passes: needs.passes,
            backward_passes: 1.0 - unchanged,
        };
        // A divergence has only its curvature to skip by, and that can be blind to a change which
        // leaves the distribution, as an ablation does.
        let ablates = !self.source.is_a_prompt() && self.source != Source::Other;
        let is_blind = self.chosen_metric().is_some_and(Metric::is_kl) && ablates;
        let mut method = match self.chosen_metric().is_none_or(Metric::is_smooth) {
            true if is_blind => Err(Widened::TooInexact),
            true => fast.choose(self.model, &size, needs.can_skip && self.has_gradient()?),
            false => Err(Widened::MetricInSteps),
        };
        // A divergence has one random probe to skip by, whose error does not shrink as its mean takes
        // in more positions. There the gradients only tell how much each cell's rounding matters.
        let only_rounds = matches!(self.chosen_metric(), Some(Metric::KlAt(_)));
        if only_rounds && method.is_ok_and(|method| !method.has_int8) {
            method = Err(Widened::SlowKernel);
        }
        let mut reach = None;
        if let Ok(method) = &mut method {
            method.top = top;
            // A log-probability is one token's loss, and an ablation moves far enough to show its bend.
            method.is_convex = match self.chosen_metric() {
                Some(Metric::LogProb) => ablates,
                metric => matches!(metric, Some(Metric::Kl | Metric::KlAt(_) | Metric::Loss(_))),
            };
            needs.keep = needs.keep.and_for_approximating();
            reach =
                method.skips.then(|| Reach::of(self.model, needs.parts.iter().map(|part| part.0)));
            method.skips &= !only_rounds;
        }
        if let Some(reach) = &reach {
            needs.keep = reach.keep().and(needs.keep.sites);
        }
        let mut session = Session::new(self, &needs, reach)?;
        fast.run(method, &size, &mut |request| session.measure(request, &mut score_chunk))
    }

    /// Whether the backward pass can take the metric's gradient, or a stand-in for it.
    fn has_gradient(&self) -> Result<bool> {
        if self.chosen_metric().is_some() {
            return Ok(true);
        }
        let example = &self.task[0];
        let logits = vec![0.0; self.model.dims().vocab];
        let scorer = self.scorers(example)?.swap_remove(0);
        let last = example.clean.len() - 1;
        Ok(scorer.gradient(self.model.kernels(), &example.clean, last, &logits).is_some())
    }
}
