//! Gathers runs into batches: tall enough to read each weight for many rows, and of bounded size.

use rayon::prelude::*;

use super::{Activations, Run, Work, forward::forward, head::Head, plan::Plan, sheet::Sheets};
use crate::{Model, Result};

/// The memory that a batch's rows may take: little enough to stay in the last cache. It is the same
/// on every machine, so that a sink sees the same batches on each.
const BATCH_BYTES: usize = 18 << 20;
/// The memory that the batches which run at once may read out, together.
const READ_BYTES: usize = 56 << 20;
/// However wide the model, a batch may have this many rows.
const LEAST_ROWS: usize = 384;
/// Batches that run at once. Where one is serial, or waits for its last task, the other has work.
const LANES: usize = 2;

/// The forward pass, with the memory that it reuses from batch to batch.
pub(crate) struct Engine<'m> {
    pub model: &'m Model,
    sheets: [Sheets; LANES],
    pub head: Head<'m>,
}

/// A run that is over.
pub(crate) struct Done<'a, T> {
    pub run: Run<'a>,
    /// What the caller attached to the run.
    pub tag: T,
    /// One for each of the run's reads.
    pub tables: Vec<Activations>,
    pub work: Work,
}

impl<'m> Engine<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self { model, sheets: Default::default(), head: Head::new(model) }
    }

    /// Runs everything, and hands the results to `sink` in order, a batch at a time.
    pub fn stream<'a, T>(
        &mut self,
        runs: impl IntoIterator<Item = (Run<'a>, T)>,
        mut sink: impl FnMut(&mut Head, Vec<Done<'a, T>>),
    ) -> Result<()> {
        let dims = self.model.dims();
        let row_bytes = Sheets::row_bytes(self.model);
        let most_rows = (BATCH_BYTES / row_bytes).max(LEAST_ROWS);
        let (mut batches, mut batch, mut rows, mut bytes) = (Vec::new(), Vec::new(), 0, 0);
        for (run, tag) in runs {
            run.check(self.model)?;
            let (span, gaps) = (Plan::span(&run).len(), run.edges.map_or(0, |(own, _)| own.gaps()));
            let gap_bytes = span * gaps * dims.d_model * size_of::<f32>();
            let size = (span.max(1), run.read_bytes(dims) + gap_bytes);
            if !batch.is_empty() && (rows + size.0 > most_rows || bytes + size.1 > READ_BYTES) {
                batches.push(std::mem::take(&mut batch));
                if batches.len() == LANES || bytes + size.1 > READ_BYTES {
                    self.run(std::mem::take(&mut batches), &mut sink);
                    bytes = 0;
                }
                rows = 0;
            }
            (rows, bytes) = (rows + size.0, bytes + size.1);
            batch.push((run, tag));
        }
        if !batch.is_empty() {
            batches.push(batch);
            self.run(batches, &mut sink);
        }
        Ok(())
    }

    /// Runs everything, and returns each run's reads.
    pub fn read<'a>(
        &mut self,
        runs: impl IntoIterator<Item = Run<'a>>,
    ) -> Result<Vec<Vec<Activations>>> {
        let mut tables = Vec::new();
        self.stream(runs.into_iter().map(|run| (run, ())), |_, done| {
            tables.extend(done.into_iter().map(|d| d.tables))
        })?;
        Ok(tables)
    }

    /// Runs a batch in each lane, and hands over their results in order.
    fn run<'a, T>(
        &mut self,
        batches: Vec<Vec<(Run<'a>, T)>>,
        sink: &mut impl FnMut(&mut Head, Vec<Done<'a, T>>),
    ) {
        let (runs, tags): (Vec<Vec<_>>, Vec<Vec<_>>) =
            batches.into_iter().map(|batch| batch.into_iter().unzip()).unzip();
        let (model, kernels) = (self.model, &self.head.kernels);
        let lanes = runs.par_iter().zip(&mut self.sheets);
        // Inside the pool, a stage starts without waking a thread from outside.
        let found: Vec<_> = rayon::scope(|_| {
            lanes
                .map(|(runs, sheets)| forward(model, kernels, &Plan::new(model, runs), sheets))
                .collect()
        });
        for ((runs, tags), (tables, work)) in runs.into_iter().zip(tags).zip(found) {
            let done = runs.into_iter().zip(tags).zip(tables.into_iter().zip(work));
            let done = done.map(|((run, tag), (tables, work))| Done { run, tag, tables, work });
            sink(&mut self.head, done.collect());
        }
    }
}
