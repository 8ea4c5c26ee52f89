//! The loop of an experiment: trace a chunk, score the cells on it, and add that to the means.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{
    chunk::Chunk, fit::figure_bytes, needs::Needs, scores::Scores, settings::Experiment,
    tally::Tally, tracer::Tracer,
};
use crate::{
    Arithmetic, Reservation, Result,
    engine::measure::{
        fast::{Account, Reach, Request, Trial},
        metric::Metric,
    },
};

/// The passes over a task that one measurement takes: one, or several if it is approximate.
pub(super) struct Session<'e, 'a> {
    experiment: &'e Experiment<'a>,
    tracer: Tracer<'e, 'a>,
    /// The examples of the last pass and their traces, if those were one chunk.
    kept: Option<(Vec<usize>, Chunk<'a>)>,
    _figures: Reservation,
}

impl<'e, 'a> Session<'e, 'a> {
    /// `needs` must cover what approximate runs need, if there will be any. With a `reach`, they skip.
    pub fn new(
        experiment: &'e Experiment<'a>,
        needs: &'e Needs,
        reach: Option<Reach>,
    ) -> Result<Self> {
        let tracer = Tracer::new(experiment, needs, reach)?;
        let _figures = experiment.model.make_room(figure_bytes(experiment, needs));
        Ok(Self { experiment, tracer, kept: None, _figures })
    }

    pub fn measure(
        &mut self,
        request: &Request,
        score_chunk: &mut impl for<'c> FnMut(&'c Chunk<'c>, &mut Scores<'c>) -> Result<()>,
    ) -> Result<Trial> {
        let experiment = self.experiment;
        let cells = request.cells.len();
        let per_prompt = experiment.per_prompt || request.per_prompt;
        let mut tally =
            Tally::new(experiment.chosen_metric(), cells, experiment.task.len(), per_prompt);
        let mut accounts = vec![Account::default(); cells];
        let runs = cells * self.sequences()?;
        let report_progress = |done: usize| {
            if request.is_main {
                (experiment.progress)(done as u64, runs as u64);
            }
        };
        let mut done = 0;
        report_progress(done);

        let mut groups: Vec<_> = request.groups().collect();
        if groups.is_empty() {
            // A method without cells may still want to see the chunks.
            groups.push((Arithmetic::F32, Vec::new(), Vec::new()));
        }
        let models: Vec<_> =
            groups.iter().map(|group| experiment.model.with_arithmetic(group.0)).collect();
        let mut add_chunk = |chunk: &Chunk| {
            let after_chunk = done + cells * chunk.prompts().len();
            let count = AtomicUsize::new(done);
            let progress = |runs| {
                report_progress(after_chunk.min(count.fetch_add(runs, Ordering::Relaxed) + runs))
            };
            let mut scored = Vec::new();
            for (model, (_, cells, thresholds)) in models.iter().zip(&groups) {
                let mut scores = Scores::new(model, chunk, (cells, thresholds), &progress);
                score_chunk(chunk, &mut scores)?;
                tally.work += scores.work;
                scored.push(scores);
            }
            for prompt in chunk.prompts() {
                let mut figures = vec![prompt.baseline; 1 + cells];
                for (cell, (figure, account)) in scored.iter().flat_map(|own| own.of_prompt(prompt))
                {
                    let place = request.place_of(cell);
                    figures[1 + place] = figure;
                    accounts[place] += account.with_effect(figure - prompt.baseline);
                }
                tally.add(prompt.example_index, figures.into_iter(), prompt.completes_example);
            }
            done = after_chunk;
            report_progress(done);
            Ok(())
        };

        let guides = !request.is_exact();
        let serves = |(examples, chunk): &mut (Vec<usize>, Chunk)| {
            examples == request.examples && (!guides || self.tracer.has_guided(chunk))
        };
        self.kept.take_if(|kept| !serves(kept));
        if let Some((_, chunk)) = &self.kept {
            add_chunk(chunk)?;
        } else {
            self.tracer.for_each_chunk(request.examples, guides, |chunk, is_only| {
                add_chunk(&chunk)?;
                self.kept = is_only.then(|| (request.examples.to_vec(), chunk));
                Ok(())
            })?;
        }
        Ok(Trial { measurements: tally.finish(), accounts })
    }

    /// The number of sequences that each cell is run on, over the whole task.
    fn sequences(&self) -> Result<usize> {
        let experiment = self.experiment;
        if !experiment.chosen_metric().is_some_and(Metric::follows_answers) {
            return Ok(experiment.task.len());
        }
        experiment.task.iter().map(|example| Ok(experiment.scorers(example)?.len())).sum()
    }
}
