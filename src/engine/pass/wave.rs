//! The runs whose results are in memory together, and how they are cut into batches. The backward
//! pass schedules its objectives here too.
//!
//! Under a budget, the batches that run at once and their results each take a [`Purpose`]'s share. A
//! batch that needs more than that may have all of the memory, and runs alone.

use super::{
    footprint::{Footprint, unusual_bytes},
    int8::arithmetic_of,
    plan::span,
};
use crate::{Arithmetic, Model, Purpose, Result, engine::run::Run};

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
fn rows_in_a_batch(model: &Model) -> usize {
    let footprint = Footprint::of(model);
    let preferred = (BATCH_BYTES / footprint.busy_row_bytes).max(LEAST_ROWS);
    model.how_many_fit(footprint.row_bytes, preferred)
}

/// A checked run or objective, with what it takes.
pub(in crate::engine) struct Waiting<T> {
    item: T,
    /// What a refusal calls it, and its number of tokens.
    what: (&'static str, usize),
    arithmetic: Arithmetic,
    slots: usize,
    /// Its slots, or as many more as would take the memory of its senders' differences.
    weight_in_rows: usize,
    unusual_bytes: usize,
    reported_bytes: usize,
}

impl<'a, T> Waiting<(Run<'a>, T)> {
    pub fn of_run(model: &Model, footprint: &Footprint, mut run: Run<'a>, tag: T) -> Result<Self> {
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
            what: ("a pass", run.tokens.len()),
            arithmetic: arithmetic_of(model, &run),
            item: (run, tag),
        })
    }
}

impl<T> Waiting<T> {
    /// For going back through some rows of a prompt of `len` tokens, and reporting some bytes.
    pub fn of_backward(
        model: &Model,
        footprint: &Footprint,
        item: T,
        (rows, len): (usize, usize),
        reported_bytes: usize,
    ) -> Self {
        // Gradients can be so large that a wave has few rows. Each thread should still get a batch.
        let as_rows = reported_bytes.saturating_mul(rows_in_a_batch(model)) / RESULT_BYTES;
        Self {
            item,
            what: ("the backward pass", len),
            arithmetic: Arithmetic::F32,
            slots: 0,
            weight_in_rows: rows.max(as_rows).max(1),
            unusual_bytes: footprint.of_backward(model, rows, len),
            reported_bytes,
        }
    }

    fn working_bytes(&self, footprint: &Footprint) -> usize {
        footprint.of_batch(self.slots).saturating_add(self.unusual_bytes)
    }
}

pub(in crate::engine) struct Wave<T> {
    pub batches: Vec<Vec<T>>,
    /// How many of them may run at once.
    pub at_once: usize,
    /// The memory that those work in.
    pub working_bytes: usize,
    pub result_bytes: usize,
}

impl<T> Wave<T> {
    /// All the runs as one batch.
    pub fn of_one_batch(
        model: &Model,
        footprint: &Footprint,
        runs: Vec<Waiting<T>>,
    ) -> Result<Self> {
        let sum = |of: fn(&Waiting<T>) -> usize| runs.iter().map(of).fold(0, usize::saturating_add);
        let slots = sum(|run| run.slots);
        let working_bytes = footprint.of_batch(slots).saturating_add(sum(|run| run.unusual_bytes));
        let result_bytes = sum(|run| run.reported_bytes);
        let what = format_args!("a hook that sees {slots} tokens at once");
        model.check_memory(what, working_bytes.saturating_add(result_bytes))?;
        let batch: Vec<T> = runs.into_iter().map(|run| run.item).collect();
        let batches = if batch.is_empty() { Vec::new() } else { vec![batch] };
        Ok(Self { batches, at_once: 1, working_bytes, result_bytes })
    }

    /// Takes at least one run, and as many more as fit in `free` bytes.
    pub fn take(
        model: &Model,
        footprint: &Footprint,
        free: usize,
        runs: &mut std::iter::Peekable<impl Iterator<Item = Result<Waiting<T>>>>,
    ) -> Result<Self> {
        let threads = rayon::current_num_threads();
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
                results <= Purpose::Results.share_of(free) && working <= free - results
            };
            let next = runs.next_if(|next| taken.is_empty() || next.as_ref().is_ok_and(fits));
            let Some(next) = next.transpose()? else { break };
            rows += next.weight_in_rows;
            result_bytes += next.reported_bytes;
            largest_run = largest_run.max(next.working_bytes(footprint));
            taken.push(next);
        }
        let (pass, len) = taken.first().map_or(("a pass", 0), |first| first.what);
        let what = format_args!("{pass} over {len} tokens");
        model.check_memory(what, largest_run.saturating_add(result_bytes))?;

        let mut wave = Self { batches: Vec::new(), at_once: 1, working_bytes: 0, result_bytes };
        let largest_batch = wave.cut(footprint, free, taken, rows.div_ceil(batch_rows));
        let room = Purpose::Batches.share_of(free);
        wave.at_once = (room / largest_batch.max(1)).clamp(1, threads).min(wave.batches.len());
        wave.working_bytes = wave.at_once * largest_batch;
        Ok(wave)
    }

    /// Cuts some runs into about `count` batches of nearly equal height, each in one arithmetic.
    /// Returns the memory that the largest works in.
    fn cut(
        &mut self,
        footprint: &Footprint,
        free: usize,
        runs: Vec<Waiting<T>>,
        count: usize,
    ) -> usize {
        let room = free.saturating_sub(self.result_bytes);
        let rows: usize = runs.iter().map(|run| run.weight_in_rows).sum();
        let mut current = None;
        let mut rows_before = 0;
        let mut slots = 0;
        let mut unusual = 0;
        let mut largest = 0;
        for Waiting { item, arithmetic, weight_in_rows, slots: own_slots, unusual_bytes, .. } in
            runs
        {
            // A run goes to the batch that its middle row falls in.
            let key = ((rows_before + weight_in_rows / 2) * count / rows, arithmetic);
            slots += own_slots;
            unusual += unusual_bytes;
            let joins = current == Some(key) && footprint.of_batch(slots) + unusual <= room;
            match self.batches.last_mut().filter(|_| joins) {
                Some(batch) => batch.push(item),
                None => {
                    self.batches.push(vec![item]);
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
