//! The runs whose results are in memory together, and how they are cut into batches.
//!
//! Under a budget, the batches that run at once take at most half of the free memory, and their
//! results a quarter. A batch that needs more than that may have all of it, and runs alone.

use super::{
    footprint::{Footprint, unusual_bytes},
    int8::arithmetic_of,
    plan::span,
};
use crate::{Model, Result, engine::run::Run};

/// The memory that a batch's rows should take: little enough to stay in the last cache.
const BATCH_BYTES: usize = 18 << 20;
/// However wide the model, a batch may have this many rows.
const LEAST_ROWS: usize = 384;
/// A run that skips takes about one of this many slots through a product, so its batches are taller.
const SLOTS_FOR_A_ROW: usize = 4;
/// The memory for each thread's share of the results of a wave.
const RESULT_BYTES: usize = 28 << 20;
/// Batches for each thread in a wave. At its end some threads have to help with others' products.
const BATCHES_IN_A_WAVE: usize = 32;

/// The slots that a batch should have. One long run may have more.
pub(in crate::engine) fn rows_in_a_batch(model: &Model) -> usize {
    let footprint = Footprint::of(model);
    let preferred = (BATCH_BYTES / footprint.busy_row_bytes).max(LEAST_ROWS);
    model.how_many_fit(footprint.row_bytes, preferred)
}

/// A checked run, with what it takes.
pub(super) struct Waiting<'a, T> {
    run: Run<'a>,
    tag: T,
    slots: usize,
    /// Its slots, or as many more as would take the memory of its senders' differences.
    weight_in_rows: usize,
    unusual_bytes: usize,
    reported_bytes: usize,
}

impl<'a, T> Waiting<'a, T> {
    pub fn new(model: &Model, footprint: &Footprint, mut run: Run<'a>, tag: T) -> Result<Self> {
        model.put_changes_into(&mut run)?;
        run.check(model)?;
        let slots = span(&run, model.dims()).len();
        let senders = run.edges.map_or(0, |(patch, _)| patch.senders_used());
        let difference_bytes = slots * senders * model.dims().d_model * size_of::<f32>();
        let rows = if run.skipping.is_some() { slots.div_ceil(SLOTS_FOR_A_ROW) } else { slots };
        Ok(Self {
            slots,
            // Differences are read once, so they need not stay in the cache, and count for less.
            weight_in_rows: rows.max(difference_bytes / footprint.busy_row_bytes / 2).max(1),
            unusual_bytes: unusual_bytes(model, &run, slots),
            reported_bytes: run.reported_bytes(model.dims()),
            run,
            tag,
        })
    }

    fn working_bytes(&self, footprint: &Footprint) -> usize {
        footprint.of_batch(self.slots).saturating_add(self.unusual_bytes)
    }
}

pub(super) struct Wave<'a, T> {
    pub batches: Vec<Vec<(Run<'a>, T)>>,
    /// How many of them may run at once.
    pub at_once: usize,
    /// The memory that those work in.
    pub working_bytes: usize,
    pub result_bytes: usize,
}

impl<'a, T> Wave<'a, T> {
    /// Takes at least one run.
    pub fn take(
        model: &Model,
        footprint: &Footprint,
        runs: &mut std::iter::Peekable<impl Iterator<Item = Result<Waiting<'a, T>>>>,
    ) -> Result<Self> {
        let threads = rayon::current_num_threads();
        let free = model.free_memory();
        let batch_rows = rows_in_a_batch(model);
        let mut taken: Vec<Waiting<T>> = Vec::new();
        let mut rows = 0;
        let mut result_bytes = 0;
        let mut largest_run = 0;
        while rows < batch_rows * BATCHES_IN_A_WAVE * threads
            && result_bytes < RESULT_BYTES * threads.max(2)
        {
            let fits = |next: &Waiting<T>| {
                let results = result_bytes + next.reported_bytes;
                let working = next.working_bytes(footprint).max(largest_run);
                results <= free / 4 && working <= free - results
            };
            let next = runs.next_if(|next| taken.is_empty() || next.as_ref().is_ok_and(fits));
            let Some(next) = next.transpose()? else { break };
            rows += next.weight_in_rows;
            result_bytes += next.reported_bytes;
            largest_run = largest_run.max(next.working_bytes(footprint));
            taken.push(next);
        }
        let len = taken.first().map_or(0, |first| first.run.tokens.len());
        let what = format_args!("a pass over {len} tokens");
        model.check_memory(what, largest_run.saturating_add(result_bytes))?;

        let mut wave = Self { batches: Vec::new(), at_once: 1, working_bytes: 0, result_bytes };
        let largest_batch = wave.cut(model, footprint, taken, rows.div_ceil(batch_rows));
        wave.at_once = (free / 2 / largest_batch.max(1)).clamp(1, threads).min(wave.batches.len());
        wave.working_bytes = wave.at_once * largest_batch;
        Ok(wave)
    }

    /// Cuts some runs into about `count` batches of nearly equal height, each in one arithmetic.
    /// Returns the memory that the largest works in.
    fn cut(
        &mut self,
        model: &Model,
        footprint: &Footprint,
        runs: Vec<Waiting<'a, T>>,
        count: usize,
    ) -> usize {
        let room = model.free_memory().saturating_sub(self.result_bytes);
        let rows: usize = runs.iter().map(|run| run.weight_in_rows).sum();
        let mut current = None;
        let mut rows_before = 0;
        let mut slots = 0;
        let mut unusual = 0;
        let mut largest = 0;
        for Waiting { run, tag, weight_in_rows, slots: own_slots, unusual_bytes, .. } in runs {
            // A run goes to the batch that its middle row falls in.
            let key =
                ((rows_before + weight_in_rows / 2) * count / rows, arithmetic_of(model, &run));
            slots += own_slots;
            unusual += unusual_bytes;
            let joins = current == Some(key) && footprint.of_batch(slots) + unusual <= room;
            match self.batches.last_mut().filter(|_| joins) {
                Some(batch) => batch.push((run, tag)),
                None => {
                    self.batches.push(vec![(run, tag)]);
                    slots = own_slots;
                    unusual = unusual_bytes;
                }
            }
            largest = largest.max(footprint.of_batch(slots) + unusual);
            current = Some(key);
            rows_before += weight_in_rows;
        }
        largest
    }
}
