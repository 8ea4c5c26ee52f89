//! How an experiment is fitted into the model's budget, before anything runs.
//!
//! A chunk has as many prompts as fit. If even the longest prompt alone does not fit, its trace
//! keeps only the streams, and each run or gradient computes the layers that it needs from those.

use super::{needs::Needs, settings::Experiment, source::Source};
use crate::{
    Arithmetic, Result,
    engine::{
        measure::{
            fast::{PILOT_TOKENS, Reach},
            metric::Metric,
            prediction::Prediction,
        },
        run::Keep,
    },
};

/// The memory that a chunk's traces should take. More prompts than that would be no faster.
const TRACE_BYTES: usize = 48 << 20;
/// However large the model, a chunk may have this many tokens, if the model's budget allows.
const LEAST_TOKENS: usize = 128;
/// The memory of a cell's targets, its sums, and its figure with a copy in JSON.
const CELL_BYTES: usize = 512;
/// What an approximate measurement keeps of a cell beyond that.
const APPROXIMATED_CELL_BYTES: usize = 512;
/// Likewise for its figure on one prompt.
const PER_PROMPT_BYTES: usize = 56;

/// What a chunk's traces keep, and how large the chunk may be.
pub(super) struct Fit {
    pub trace_keeps: Keep,
    pub most_tokens: usize,
    pub most_sequences: usize,
}

impl Fit {
    pub fn find(
        experiment: &Experiment,
        needs: &Needs,
        donor_keeps: &Keep,
        reach: Option<&Reach>,
    ) -> Result<Self> {
        let model = experiment.model;
        let len = longest_sequence(experiment);
        let unembedded = match experiment.chosen_metric() {
            Some(Metric::LogitDiff) => 0,
            Some(Metric::Loss(_) | Metric::KlAt(_)) => len,
            _ => {
                1 + experiment
                    .task
                    .iter()
                    .map(|one| experiment.tokens_after(one))
                    .max()
                    .unwrap_or(0)
            }
        };
        // Each sequence holds a figure and an account for each cell, and perhaps whole distributions.
        let is_kl = experiment.chosen_metric().is_some_and(Metric::is_kl);
        let distributions = 1 + if is_kl { unembedded } else { 0 };
        let beside_trace = 64 * needs.cells + distributions * Prediction::bytes(model);
        // The logits are held twice while a chunk's are dealt out to its guides.
        let guide_bytes = reach.map_or(0, |reach| reach.bytes(model, len, 2 * unembedded));
        let source_bytes = match experiment.source {
            Source::Corrupt | Source::Clean | Source::Other => donor_keeps.bytes(model, len),
            // Means are summed in `f64`, while a prompt's own values are held.
            Source::CorruptMean => 3 * donor_keeps.bytes(model, len),
            Source::Mean => donor_keeps.bytes(model, len),
            Source::Zero => 0,
        };
        let mut trace_keeps = needs.trace_keeps();
        let mut held = needs.held.clone();
        let sequence_bytes = |trace_keeps: &Keep, held: &[Keep]| {
            let tables = held.iter().chain([trace_keeps]).map(|keep| keep.bytes(model, len));
            tables.fold(source_bytes + guide_bytes, usize::saturating_add)
        };
        let pass_bytes = match trace_keeps.for_gradients {
            true => model.memory_for_gradients(len),
            false => model.memory_for_pass(len),
        };
        let rounding = model.with_arithmetic(Arithmetic::Int8).memory_for_pass(len);
        let pass_bytes = pass_bytes.max(if trace_keeps.for_approximating { rounding } else { 0 });
        let fixed = figure_bytes(experiment, needs) + needs.held_bytes + beside_trace + pass_bytes;
        if !model.has_room_for(sequence_bytes(&trace_keeps, &held).saturating_add(fixed))
            && !trace_keeps.has_projections(model)
        {
            trace_keeps = trace_keeps.lean(model);
            held = held.iter().map(|keep| keep.lean(model)).collect();
        }
        let sequence_bytes = sequence_bytes(&trace_keeps, &held);
        let what = format_args!("this experiment on a prompt of {len} tokens");
        model.check_memory(what, sequence_bytes.saturating_add(fixed))?;

        let preferred = (TRACE_BYTES / trace_keeps.bytes_per_token(model).max(1)).max(LEAST_TOKENS);
        // A pilot is run many times, so it should be traced only once.
        let preferred = preferred.max(if trace_keeps.for_approximating { PILOT_TOKENS } else { 0 });
        // With more threads, a chunk needs more prompts for even one cell to keep them all busy.
        let preferred = preferred * rayon::current_num_threads().div_ceil(4);
        let room = model.room_for(crate::Purpose::Traces, fixed);
        Ok(Self {
            trace_keeps,
            most_tokens: preferred.min(room / sequence_bytes.div_ceil(len).max(1)),
            most_sequences: TRACE_BYTES.min(model.room_for(crate::Purpose::Figures, fixed))
                / beside_trace,
        })
    }
}

/// The memory of the cells and their figures, which is held from the first chunk to the last.
pub(super) fn figure_bytes(experiment: &Experiment, needs: &Needs) -> usize {
    let prompts = if experiment.per_prompt { experiment.task.len() } else { 0 };
    let approximated = if needs.keep.for_approximating { APPROXIMATED_CELL_BYTES } else { 0 };
    needs.cells * (CELL_BYTES + approximated + prompts * PER_PROMPT_BYTES)
}

/// The most tokens in a prompt, together with any of an answer that are run after it.
fn longest_sequence(experiment: &Experiment) -> usize {
    let runs_answers = experiment.chosen_metric() != Some(&Metric::LogitDiff);
    let lengths = experiment.task.iter().map(|example| {
        let answers = example.answers.iter().filter(|_| runs_answers);
        let corrupt = example.corrupt.as_ref().filter(|_| experiment.source.is_a_prompt());
        example.clean.len().max(corrupt.map_or(0, Vec::len))
            + answers.map(Vec::len).max().unwrap_or(0).saturating_sub(1)
    });
    lengths.max().unwrap_or(1)
}
