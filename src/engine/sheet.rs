//! A site's rows for a whole batch: the recomputed ones in one tall matrix, the rest in the traces.

use std::ops::Range;

use super::{
    activations::same_bits,
    plan::{Plan, Slot},
};
use crate::{Model, Site, SiteKind, kernels::Matrix};

pub(super) struct Sheet {
    pub site: Site,
    pub values: Matrix,
    /// The slot of each row of `values`.
    pub slots: Vec<usize>,
    /// How many of the rows were computed. The others were copied from a trace to be edited.
    pub computed: usize,
    /// For each slot, its row.
    rows: Vec<Option<u32>>,
    /// For each slot, whether it may differ from the trace.
    pub dirty: Vec<bool>,
}

impl Default for Sheet {
    fn default() -> Self {
        let (slots, rows, dirty) = Default::default();
        Self {
            site: SiteKind::Embed.at(0),
            values: Matrix::default(),
            slots,
            computed: 0,
            rows,
            dirty,
        }
    }
}

impl Sheet {
    /// Starts on a site, with a dirty row for each slot that is `due`.
    pub fn select(
        &mut self,
        plan: &Plan,
        site: Site,
        width: usize,
        mut due: impl FnMut(usize) -> bool,
    ) {
        self.site = site;
        self.slots.clear();
        self.rows.clear();
        self.dirty.clear();
        for slot in 0..plan.slots.len() {
            let due = due(slot);
            self.dirty.push(due);
            self.rows.push(due.then_some(self.slots.len() as u32));
            self.slots.extend(due.then_some(slot));
        }
        self.computed = self.slots.len();
        // Room for every slot first, so that rows stay in place when more are added.
        self.values.reshape(plan.slots.len(), width);
        self.values.reshape(self.computed, width);
    }

    /// Gives a row, with unspecified values, to each slot that is `wanted` and has none.
    pub fn extend(&mut self, wanted: impl Fn(usize) -> bool) {
        for (slot, row) in self.rows.iter_mut().enumerate() {
            if row.is_none() && wanted(slot) {
                *row = Some(self.slots.len() as u32);
                self.slots.push(slot);
            }
        }
        self.values.reshape(self.slots.len(), self.values.columns());
    }

    /// A slot's row, to be changed. If it has none, it gets a copy of the trace's.
    pub fn own(&mut self, plan: &Plan, slot: usize) -> &mut [f32] {
        let row = self.rows[slot].map_or(self.slots.len(), |row| row as usize);
        if self.rows[slot].replace(row as u32).is_none() {
            self.slots.push(slot);
            self.values.reshape(row + 1, self.values.columns());
            let old = self.traced(plan, plan.slots[slot]);
            self.values.row_mut(row).copy_from_slice(old);
        }
        self.dirty[slot] = true;
        self.values.row_mut(row)
    }

    /// A slot's values: its own row, or else the trace's.
    pub fn get<'s>(&'s self, plan: &'s Plan, slot: usize) -> &'s [f32] {
        match self.rows[slot] {
            Some(row) => self.values.row(row as usize),
            None => self.traced(plan, plan.slots[slot]),
        }
    }

    /// The values at any position of a run, which need not be a slot.
    pub fn at<'s>(&'s self, plan: &'s Plan, run: usize, position: usize) -> &'s [f32] {
        match plan.slot(run, position) {
            Some(slot) => self.get(plan, slot),
            None => self.traced(plan, Slot { run, position }),
        }
    }

    pub fn traced<'s>(&self, plan: &'s Plan, slot: Slot) -> &'s [f32] {
        plan.base_row(self.site, slot.run, slot.position)
            .expect("a row that is needed and clean is in the trace")
    }

    /// Whether some columns of a slot may differ from the trace. An edit to one head of a clean row
    /// leaves the others clean.
    pub fn changed(&self, plan: &Plan, slot: usize, columns: Range<usize>) -> bool {
        let Some(row) = self.rows[slot].filter(|_| self.dirty[slot]).map(|row| row as usize) else {
            return false;
        };
        let Slot { run, position } = plan.slots[slot];
        let differs =
            |old: &[f32]| !same_bits(&old[columns.clone()], &self.values.row(row)[columns]);
        row < self.computed || plan.base_row(self.site, run, position).is_none_or(differs)
    }
}

/// Every sheet that a pass uses. Each layer reuses them, and so does the next batch.
#[derive(Default)]
pub(super) struct Sheets {
    pub stream: Sheet,
    pub normed: Sheet,
    pub qkv: [Sheet; 3],
    pub z: Sheet,
    /// What is about to be added to the stream.
    pub term: Sheet,
    pub mid: Sheet,
    pub neurons: Sheet,
    /// The activations of a gated MLP, before its gate.
    pub gate: Matrix,
    /// For each slot and head, whether it is attended for.
    pub due: Vec<bool>,
    pub pattern: Matrix,
}

impl Sheets {
    /// The memory that one slot takes.
    pub fn row_bytes(model: &Model) -> usize {
        let dims = model.dims();
        let gated = model.parts.blocks.iter().any(|block| block.mlp_linear.is_some());
        let attention = 2 * (dims.heads + dims.kv_heads) * dims.d_head;
        (4 * dims.d_model + attention + (1 + usize::from(gated)) * dims.d_mlp) * size_of::<f32>()
    }
}
