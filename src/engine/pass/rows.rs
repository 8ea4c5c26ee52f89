//! One site's values for a whole batch: the recomputed rows in one tall matrix, and the rest left
//! in the traces.

use std::ops::Range;

use super::plan::{Plan, Slot};
use crate::{
    Model, Site,
    engine::run::{Activations, same_bits},
    model::Borrowed,
};

pub(super) struct Rows<'p> {
    plan: &'p Plan<'p>,
    pub site: Site,
    pub matrix: Borrowed<'p>,
    /// For each row of the matrix, its slot.
    pub slots: Vec<usize>,
    /// How many of the rows were computed. Those after them are there only to be intervened on.
    pub computed: usize,
    /// For each slot, its row in the matrix.
    row_of_slot: Vec<Option<u32>>,
    /// For each slot, whether its values may differ from the trace's.
    pub dirty: Vec<bool>,
}

impl<'p> Rows<'p> {
    /// Sets a row aside, with unspecified values, for each slot that has to be computed: one that
    /// is needed, and either forced or reached by a change.
    pub fn to_compute(
        model: &'p Model,
        plan: &'p Plan<'p>,
        site: Site,
        has_dirty_input: impl Fn(usize) -> bool,
    ) -> Self {
        let site = site.canonical(plan.dims);
        let is_dirty = |slot| {
            (has_dirty_input(slot) || plan.is_stale(site, slot))
                && plan.must_follow_inputs(site, slot)
        };
        let dirty: Vec<bool> = (0..plan.slots.len()).map(is_dirty).collect();
        let slots = (0..dirty.len()).filter(|&slot| dirty[slot] || plan.is_forced(site, slot));
        Self::new(model, plan, site, slots.collect(), dirty)
    }

    /// Sets a row aside for each of some slots.
    pub fn new(
        model: &'p Model,
        plan: &'p Plan<'p>,
        site: Site,
        slots: Vec<usize>,
        dirty: Vec<bool>,
    ) -> Self {
        let mut row_of_slot = vec![None; plan.slots.len()];
        for (row, &slot) in slots.iter().enumerate() {
            row_of_slot[slot] = Some(row as u32);
        }
        // There is room for every slot, so that the rows stay in place if more are added.
        let width = site.width(plan.dims, 0);
        let mut matrix = model.scratch.borrow(plan.slots.len(), width);
        matrix.reshape(slots.len(), width);
        Self { plan, site, matrix, computed: slots.len(), slots, row_of_slot, dirty }
    }

    /// A slot's row in the matrix. If it has none, it gets one with unspecified values.
    pub fn make_room_for(&mut self, slot: usize) -> usize {
        if let Some(row) = self.row_of_slot[slot] {
            return row as usize;
        }
        let row = self.slots.len();
        self.row_of_slot[slot] = Some(row as u32);
        self.slots.push(slot);
        let width = self.matrix.columns();
        self.matrix.reshape(row + 1, width);
        row
    }

    /// Lets a slot have the trace's values from now on.
    pub fn make_clean(&mut self, slot: usize) {
        self.dirty[slot] = false;
        self.row_of_slot[slot] = None;
    }

    /// A slot's values, to be changed. If they are still the trace's, they are copied first.
    pub fn get_mut(&mut self, slot: usize) -> &mut [f32] {
        let is_lent = self.row_of_slot[slot].is_none();
        let row = self.make_room_for(slot);
        if is_lent {
            let lent = self.lent(self.plan.slots[slot]);
            self.matrix.row_mut(row).copy_from_slice(lent);
        }
        self.dirty[slot] = true;
        self.matrix.row_mut(row)
    }

    /// A slot's values: its own row, or else the trace's.
    pub fn get(&self, slot: usize) -> &[f32] {
        match self.row_of_slot[slot] {
            Some(row) => self.matrix.row(row as usize),
            None => self.lent(self.plan.slots[slot]),
        }
    }

    /// The values at any position of a run, even one before its slots.
    pub fn at(&self, run: usize, position: usize) -> &[f32] {
        match self.plan.slot(run, position) {
            Some(slot) => self.get(slot),
            None => self.lent(Slot { run, position }),
        }
    }

    /// A copy of the values at some positions of a run.
    pub fn table(&self, run: usize, positions: Range<usize>) -> Activations {
        Activations::from_fn(positions.len(), self.matrix.columns(), &|row, out| {
            out.copy_from_slice(self.at(run, positions.start + row));
        })
    }

    /// The trace's values.
    pub fn lent(&self, slot: Slot) -> &'p [f32] {
        let row = self.plan.base_row(self.site, slot);
        row.expect("the plan forces every row that is wanted and that the trace lacks")
    }

    /// Whether some columns of a slot may differ from the trace. An intervention on one head of a
    /// clean row leaves the other heads clean.
    pub fn differs_in(&self, slot: usize, columns: Range<usize>) -> bool {
        let Some(row) = self.row_of_slot[slot].filter(|_| self.dirty[slot]) else { return false };
        let row = row as usize;
        if row < self.computed {
            return true;
        }
        let new = &self.matrix.row(row)[columns.clone()];
        let old = self.plan.base_row(self.site, self.plan.slots[slot]);
        old.is_none_or(|old| !same_bits(&old[columns], new))
    }
}
