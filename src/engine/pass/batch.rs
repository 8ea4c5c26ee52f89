//! Hands whole batches of runs to the cores.
//!
//! A batch should be tall, so that each weight that is read serves many rows, and yet small enough
//! to stay in the cache. A sweep has thousands of runs, so each core takes a batch of its own, and
//! plans, computes and scores it there. Only when there are fewer batches than cores do several
//! share one batch's products. No result depends on how the runs were cut.
//!
//! ```text
//! while there are runs:
//!     take a wave of them: many batches, or as many as may have their results in memory at once
//!     on each core, while the wave has batches:  plan, forward, finish
//!     hand the wave's results over, in order
//! ```

use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::{
    footprint::Footprint,
    forward::forward,
    int8::{arithmetic_of, round_weights},
    plan::{Plan, closures_of_sequence},
    state::Pass,
    wave::{Waiting, Wave},
};
use crate::{
    Arithmetic, Model, Result,
    SiteKind::ResidPre,
    engine::run::{Activations, Intervention, Ledger, Run, Work},
    kernels::Kernels,
};

/// A run that is over.
pub(in crate::engine) struct Finished<'a, T> {
    pub run: Run<'a>,
    /// What the caller attached to the run.
    pub tag: T,
    /// One for each of the run's reads.
    pub tables: Vec<Activations>,
    pub work: Work,
    pub ledger: Ledger,
}

/// Runs everything. `finish` turns each batch into one result for each of its runs, on the core that
/// ran it, and `sink` then gets the results in the order of the runs.
pub(in crate::engine) fn execute<'a, T: Send, R: Send>(
    model: &Model,
    runs: impl IntoIterator<Item = Result<(Run<'a>, T)>>,
    finish: impl Fn(&Kernels, Vec<Finished<'a, T>>) -> Vec<R> + Sync,
    mut sink: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    let footprint = Footprint::of(model);
    let check = |(run, tag)| Waiting::of_run(model, &footprint, run, tag);
    let mut runs = runs.into_iter().map(|run| run.and_then(check)).peekable();
    while runs.peek().is_some() {
        let Wave { batches, at_once, working_bytes, result_bytes } =
            Wave::take(model, &footprint, model.free_memory(), &mut runs)?;
        if batches.iter().any(|batch| arithmetic_of(model, &batch[0].0) != Arithmetic::F32) {
            let rounds_logits = batches.iter().flatten().any(|(run, _)| run.rounds_logits);
            round_weights(model, rounds_logits, working_bytes + result_bytes);
        }
        let _results = model.count_memory(result_bytes);
        let working = model.make_room(working_bytes);
        // Forks share a closure's lock. A thread that waited inside the closure, for parallel work of
        // its own, could take up another batch and then wait for itself.
        let has_state = |(run, _): &(Run, T)| closures_of_sequence(run).next().is_some();
        let at_once = if batches.iter().flatten().any(has_state) { 1 } else { at_once };
        let results = share_among_cores(model, batches, at_once, &|kernels, batch| {
            Ok(finish(kernels, run_batch(model, kernels, batch)?))
        })?;
        drop(working);
        results.into_iter().flatten().try_for_each(&mut sink)?;
    }
    Ok(())
}

/// Runs everything as one batch and on the caller's thread, as a hook needs it.
pub(super) fn execute_as_one<'a>(
    model: &Model,
    runs: Vec<Run<'a>>,
) -> Result<Vec<Finished<'a, ()>>> {
    let (model, footprint) = (&model.with_arithmetic(Arithmetic::F32), Footprint::of(model));
    let runs = runs.into_iter().map(|run| Waiting::of_run(model, &footprint, run, ()));
    let Wave { batches, working_bytes, result_bytes, .. } =
        Wave::of_one_batch(model, &footprint, runs.collect::<Result<_>>()?)?;
    let _memory = model.make_room(working_bytes + result_bytes);
    batches.into_iter().next().map_or(Ok(Vec::new()), |all| run_batch(model, &model.kernels, all))
}

fn run_batch<'a, T>(
    model: &Model,
    kernels: &Kernels,
    batch: Vec<(Run<'a>, T)>,
) -> Result<Vec<Finished<'a, T>>> {
    let (mut runs, tags): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
    let has_start: Vec<bool> = runs.iter_mut().map(|run| start_from_stream(model, run)).collect();
    let plan = Plan::new(model, &runs);
    let mut pass = Pass::new(model, kernels, &plan, arithmetic_of(model, &runs[0]));
    forward(&mut pass)?;
    let results = pass.tables.into_iter().zip(pass.work).zip(pass.ledgers);
    // The start is no change of the caller's, so a trace of the run must not remember it.
    for (run, _) in runs.iter_mut().zip(has_start).filter(|(_, has_start)| *has_start) {
        drop(run.interventions.remove(0));
    }
    let runs = runs.into_iter().zip(tags).zip(results);
    let finished =
        |((run, tag), ((tables, work), ledger))| Finished { run, tag, tables, work, ledger };
    Ok(runs.map(finished).collect())
}

/// A trace that cannot be resumed row by row may still have the stream before the first layer that a
/// run changes or reads. Patching that in spares the layers before it. Says whether it did.
fn start_from_stream(model: &Model, run: &mut Run) -> bool {
    let is_plain = run.base().is_none() && run.edges.is_none() && run.undone.is_empty();
    let Some(trace) = run.trace.filter(|trace| is_plain && trace.tokens() == run.tokens) else {
        return false;
    };
    let reads = run.reads.iter().filter(|read| !read.positions.is_empty()).map(|read| read.site);
    let sites =
        reads.chain(run.interventions.iter().map(Intervention::site)).chain(run.hooked_sites());
    let first_layer = sites.map(|site| site.canonical(model.dims()).layer).min().unwrap_or(0);
    let mut streams = (1..=first_layer).rev().map(|layer| ResidPre.at(layer));
    let start = streams.find_map(|site| Some(Intervention::patch(site, trace.stored(site)?)));
    start.map(|start| run.interventions.insert(0, start)).is_some()
}

/// Does some work on each batch, with each core taking the next batch that is left. The results
/// are in order, and an error is that of the first batch which had one.
pub(in crate::engine) fn share_among_cores<B: Send, R: Send>(
    model: &Model,
    batches: Vec<B>,
    at_once: usize,
    work: &(dyn Fn(&Kernels, B) -> Result<R> + Sync),
) -> Result<Vec<R>> {
    let workers = at_once.min(batches.len());
    let queue = Mutex::new(batches.into_iter().enumerate());
    let next_batch = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work_through_queue = |_| {
        let share = (workers > 1)
            .then(|| model.kernels.for_threads(rayon::current_num_threads() / workers));
        let kernels = share.as_ref().unwrap_or(&model.kernels);
        let batches = std::iter::from_fn(next_batch);
        batches.map(|(index, batch)| (index, work(kernels, batch))).collect::<Vec<_>>()
    };
    // Inside the pool, a step starts without having to wake a thread from outside.
    let mut results: Vec<_> = rayon::scope(|_| {
        (0..workers).into_par_iter().with_max_len(1).flat_map_iter(work_through_queue).collect()
    });
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
