//! The step of a DeltaNet layer, in which a change spreads to every later position.
//!
//! A trace keeps no state, since one is as large as a hundred rows. A run takes it up from the trace's
//! rows, and the runs of a batch that have one trace share that work up to their first changes.

use std::{ops::Range, sync::Arc};

use rayon::prelude::*;

use super::{cost, rows::Rows, state::Pass};
use crate::{
    Site,
    engine::run::Past,
    kernels::{DeltaRow, DeltaRule, Matrix},
};

/// What one run wants of the step.
struct Due {
    run: usize,
    /// From its first changed or computed position to its last computed one.
    positions: Range<usize>,
}

impl<'p> Pass<'p> {
    /// Each head's output, from the rows that [`DeltaRow`] lists.
    pub fn recur(&mut self, site: Site, rule: &DeltaRule, inputs: &[Rows; 5]) -> Rows<'p> {
        let plan = self.plan;
        let first_change = Vec::from_iter((0..plan.runs.len()).map(|run| {
            let is_dirty = |&slot: &usize| inputs.iter().any(|rows| rows.dirty[slot]);
            plan.slots_of(run).find(is_dirty).unwrap_or(usize::MAX)
        }));
        let mut out = self.rows_to_compute(site, |slot| slot >= first_change[plan.slots[slot].run]);

        let mut due = Vec::new();
        for slots in out.slots.chunk_by(|&a, &b| plan.slots[a].run == plan.slots[b].run) {
            let run = plan.slots[slots[0]].run;
            let [first, last] = [slots[0].min(first_change[run]), slots[slots.len() - 1]];
            due.push(Due {
                run,
                positions: plan.slots[first].position..plan.slots[last].position + 1,
            });
            let heads = (slots.len() * rule.heads()) as u64;
            self.work[run].queries += heads;
            self.ledgers[run].multiplications += heads * cost::of_query(self.model, site.layer, 0);
        }
        for (run, past) in (0..).zip(plan.runs).filter_map(|(run, it)| Some((run, it.past?))) {
            let rows = plan.span(run).map(|position| row_of(inputs, run, position));
            past.recurrence(site.layer).rows.extend(rows.map(|row| row.concat().into()));
        }

        let trace_of = |due: &Due| plan.runs[due.run].base().map(std::ptr::from_ref);
        due.sort_by_key(|due| (trace_of(due), due.positions.start));
        let groups = Vec::from_iter(
            due.chunk_by(|a, b| trace_of(a).is_some() && trace_of(a) == trace_of(b)),
        );
        let of_group = |group: &[Due]| match plan.runs[group[0].run].past {
            Some(past) => self.go_on((rule, site.layer), past, inputs, &group[0]),
            None => self.take_up(rule, inputs, group),
        };
        let outputs: Vec<Vec<Vec<Matrix>>> = groups.par_iter().map(|it| of_group(it)).collect();

        let mut places = vec![None; plan.runs.len()];
        for (group, by_head) in groups.iter().zip(&outputs) {
            for (index, due) in group.iter().enumerate() {
                places[due.run] = Some((by_head, index, due.positions.start));
            }
        }
        out.matrix.for_each_row(|row, values| {
            let slot = plan.slots[out.slots[row]];
            let (by_head, index, first) = places[slot.run].expect("each run with a row was due");
            for (values, by_run) in values.chunks_mut(rule.d_head).zip(by_head) {
                values.copy_from_slice(by_run[index].row(slot.position - first));
            }
        });
        self.count_work(&out);
        self.intervene_and_read(out)
    }

    /// By head, the outputs of some runs that have one trace, and are in the order of their first changes.
    fn take_up(&self, rule: &DeltaRule, inputs: &[Rows; 5], group: &[Due]) -> Vec<Vec<Matrix>> {
        let of_head = |head| {
            let (mut unchanged, mut reached) = (rule.new_state(), 0);
            let of_run = |Due { run, positions }: &Due| {
                let (row, start) = (&|position| row_of(inputs, *run, position), positions.start);
                self.kernels.recur((rule, head), &mut unchanged, row, reached..start, start);
                reached = start;
                self.kernels.recur(
                    (rule, head),
                    &mut unchanged.clone(),
                    row,
                    positions.clone(),
                    start,
                )
            };
            group.iter().map(of_run).collect()
        };
        (0..rule.heads()).into_par_iter().map(of_head).collect()
    }

    /// The same for a sequence, which keeps the states at its end.
    fn go_on(
        &self,
        (rule, layer): (&DeltaRule, usize),
        past: &Past,
        inputs: &[Rows; 5],
        Due { positions, .. }: &Due,
    ) -> Vec<Vec<Matrix>> {
        let recurrence = &mut *past.recurrence(layer);
        let (rows, reached) = (&recurrence.rows, recurrence.reached);
        let row = |position: usize| {
            let mut rest = &rows[position][..];
            inputs
                .each_ref()
                .map(|input| rest.split_off(..input.matrix.columns()).unwrap_or_default())
        };
        recurrence.states.resize_with(rule.heads(), || Arc::new(rule.new_state()));
        recurrence.reached = positions.end;
        let of_head = |(head, state)| {
            let (state, all) = (Arc::make_mut(state), reached..positions.end);
            vec![self.kernels.recur((rule, head), state, &row, all, positions.start)]
        };
        recurrence.states.par_iter_mut().enumerate().map(of_head).collect()
    }
}

fn row_of<'a>(inputs: &'a [Rows; 5], run: usize, position: usize) -> DeltaRow<'a> {
    inputs.each_ref().map(|rows| rows.at(run, position))
}
