//! One chunk's figures, as they come in.

use super::Chunk;
use crate::{
    Result,
    engine::{Engine, Run, Work, metric::score},
};

pub(crate) struct Figures<'a, 'm> {
    pub engine: &'a mut Engine<'m>,
    chunk: &'a Chunk<'a>,
    /// The baseline and then each cell, by sequence. A cell that gets no figure keeps the baseline's.
    values: Vec<Option<f64>>,
    pub(super) work: Work,
    /// Told how many of the cells' figures are done.
    progress: &'a dyn Fn(usize),
}

impl<'a, 'm> Figures<'a, 'm> {
    /// Starts with the baseline.
    pub(super) fn new(
        engine: &'a mut Engine<'m>,
        chunk: &'a Chunk<'a>,
        cells: usize,
        progress: &'a dyn Fn(usize),
    ) -> Result<Self> {
        let values = vec![None; (1 + cells) * chunk.len()];
        let mut figures = Self { engine, chunk, values, work: Work::default(), progress };
        figures.fill((0..chunk.len()).map(|at| (chunk.run(at), at)))?;
        Ok(figures)
    }

    /// Scores runs, each given with its cell and its sequence, in that order.
    pub fn score<'r>(&mut self, runs: impl Iterator<Item = (Run<'r>, usize, usize)>) -> Result<()> {
        let count = self.chunk.len();
        self.fill(runs.map(|(run, cell, at)| (run, (1 + cell) * count + at)))
    }

    fn fill<'r>(&mut self, runs: impl Iterator<Item = (Run<'r>, usize)>) -> Result<()> {
        let (chunk, count) = (self.chunk, self.chunk.len());
        let runs =
            runs.map(|(run, place)| (run.read_final(chunk.probe(place % count).reads()), place));
        self.engine.stream(runs, |head, batch| {
            let scored: Vec<_> = (batch.iter())
                .map(|done| (chunk.probe(done.tag % count), done.run.tokens, &done.tables[0]))
                .collect();
            for (done, figure) in batch.iter().zip(score(head, &scored)) {
                self.values[done.tag] = Some(figure);
                self.work += done.work;
            }
            (self.progress)(batch.last().map_or(0, |done| (done.tag + 1).saturating_sub(count)));
        })
    }

    /// Moves a cell's figure for a sequence, which starts at the baseline.
    pub fn shift(&mut self, cell: usize, at: usize, change: f64) {
        let baseline = self.values[at];
        let value = &mut self.values[(1 + cell) * self.chunk.len() + at];
        *value = value.or(baseline).map(|value| value + change);
    }

    /// One sequence's figures: the baseline, then each cell's.
    pub(super) fn of(&self, at: usize) -> impl Iterator<Item = f64> {
        let own = self.values[at..].iter().step_by(self.chunk.len());
        own.map(move |figure| figure.or(self.values[at]).unwrap_or(f64::NAN))
    }
}
