//! The state of one batch's pass, and what every step ends with: the site's interventions are
//! applied, and what is read of it is copied out.

use rayon::prelude::*;

use super::{cost, edges::Edges, plan::Plan, rows::Rows};
use crate::{
    Arithmetic, Error, Model, Result, Site,
    engine::run::{Activations, COPY_TASK, Ledger, Read, Work, same_bits},
    kernels::Kernels,
};

pub(super) struct Pass<'p> {
    pub model: &'p Model,
    pub kernels: &'p Kernels,
    pub plan: &'p Plan<'p>,
    /// Every run of a batch has the same.
    pub arithmetic: Arithmetic,
    pub edges: Edges<'p>,
    /// By run, then read. One that is not filled yet has no width.
    pub tables: Vec<Vec<Activations>>,
    /// By run.
    pub work: Vec<Work>,
    /// By run.
    pub ledgers: Vec<Ledger>,
    /// By slot: whether anything has been computed for it in this layer.
    has_worked: Vec<bool>,
    /// The error of the batch's hook.
    pub failure: Option<Error>,
}

impl<'p> Pass<'p> {
    pub fn new(
        model: &'p Model,
        kernels: &'p Kernels,
        plan: &'p Plan<'p>,
        arithmetic: Arithmetic,
    ) -> Self {
        let unread = Activations::default();
        Self {
            model,
            kernels,
            plan,
            arithmetic,
            edges: Edges::new(model, kernels, plan),
            tables: plan.runs.iter().map(|run| vec![unread.clone(); run.reads.len()]).collect(),
            work: vec![Work::default(); plan.runs.len()],
            ledgers: vec![Ledger::default(); plan.runs.len()],
            has_worked: vec![false; plan.slots.len()],
            failure: None,
        }
    }

    /// Sets a row aside for each slot at which a site has to be computed.
    pub fn rows_to_compute(&self, site: Site, has_dirty_input: impl Fn(usize) -> bool) -> Rows<'p> {
        Rows::to_compute(self.model, self.plan, site, has_dirty_input)
    }

    /// Finishes a site whose rows have been computed.
    pub fn intervene_and_read(&mut self, mut rows: Rows<'p>) -> Rows<'p> {
        if self.plan.any_run_intervenes(rows.site) {
            self.intervene(&mut rows);
            self.call_hook(&mut rows);
        }
        self.find_unchanged(&mut rows);
        self.skip_small_changes(&mut rows);
        self.edges.note_senders(&rows);
        self.read(&rows);
        rows
    }

    fn intervene(&self, rows: &mut Rows) {
        let plan = self.plan;
        let site = rows.site;
        for slot in (0..plan.slots.len()).filter(|&slot| plan.is_changed(site, slot)) {
            rows.make_room_for(slot);
            rows.dirty[slot] = true;
        }
        let Rows { matrix, slots, computed, .. } = rows;
        let change = |row: usize, values: &mut [f32]| {
            let slot = plan.slots[slots[row]];
            let apply = |intervention: &crate::Intervention, values: &mut [f32]| {
                intervention.apply(plan.dims, slot.position, values);
            };
            if row >= *computed {
                // A row that is neither computed nor in the trace is one that is overwritten.
                if let Some(lent) = plan.base_row(site, slot) {
                    values.copy_from_slice(lent);
                }
                plan.own_interventions(site, slot).for_each(|own| apply(own, values));
            } else if plan.is_intervened(site, slots[row]) {
                plan.all_interventions(site, slot).for_each(|any| apply(any, values));
            }
        };
        if plan.keeps_order {
            (0..slots.len()).for_each(|row| change(row, matrix.row_mut(row)));
        } else {
            matrix.for_each_row(change);
        }
    }

    /// Marks as clean the rows that came out as the trace has them, so that the change stops there.
    fn find_unchanged(&self, rows: &mut Rows) {
        for (row, &slot) in rows.slots.iter().enumerate() {
            if rows.dirty[slot] && self.plan.may_come_out_unchanged(rows.site.layer, slot) {
                let old = self.plan.base_row(rows.site, self.plan.slots[slot]);
                rows.dirty[slot] = old.is_none_or(|old| !same_bits(old, rows.matrix.row(row)));
            }
        }
    }

    /// Fills the table of every read of a site.
    pub fn read(&mut self, rows: &Rows) {
        self.read_some(rows, |_| true);
    }

    pub fn read_some(&mut self, rows: &Rows, is_due: impl Fn(&Read) -> bool + Sync) {
        let plan = self.plan;
        self.fill_reads(rows.site, &|run, read| {
            if !is_due(read) {
                return Activations::default();
            }
            // A whole table that no change has reached is shared with the trace, not copied.
            let lent = plan.runs[run].base().and_then(|base| base.stored(rows.site));
            if let Some(table) = lent.filter(|table| read.positions == (0..table.positions()))
                && !plan.slots_of(run).any(|slot| rows.dirty[slot])
            {
                return table.clone();
            }
            rows.table(run, read.positions.clone())
        });
    }

    /// Forgets what was read of a site, so that it can be read again.
    pub fn forget_reads(&mut self, site: Site) {
        for (tables, run) in self.tables.iter_mut().zip(self.plan.runs) {
            let reads = tables.iter_mut().zip(&run.reads);
            let of_site = reads.filter(|(_, read)| read.site.canonical(self.plan.dims) == site);
            of_site.for_each(|(table, _)| *table = Activations::default());
        }
    }

    /// Sets the table of every read of a site that has none yet to `table(run, read)`.
    pub fn fill_reads(&mut self, site: Site, table: &(dyn Fn(usize, &Read) -> Activations + Sync)) {
        let plan = self.plan;
        if !plan.any_run_reads(site) {
            return;
        }
        let values_in_a_run = plan.slots.len() * plan.dims.d_model / plan.runs.len();
        let runs = self.tables.par_iter_mut().zip(plan.runs).enumerate();
        runs.with_min_len(COPY_TASK / values_in_a_run.max(1) + 1).for_each(
            |(index, (tables, run))| {
                for (place, read) in tables.iter_mut().zip(&run.reads) {
                    if read.site.canonical(plan.dims) == site && place.width() == 0 {
                        *place = table(index, read);
                    }
                }
            },
        );
    }

    /// Notes the computed rows of a projection or of attention, for [`Work::rows`].
    pub fn count_work(&mut self, rows: &Rows) {
        let multiplications = cost::of_row(self.model, rows.site);
        for &slot in &rows.slots[..rows.computed] {
            self.ledgers[self.plan.slots[slot].run].multiplications += multiplications;
            self.has_worked[slot] = true;
        }
    }

    /// `scale` is what the layer has multiplied the stream by.
    pub fn end_layer(&mut self, scale: f32) -> Result<()> {
        self.edges.scale_differences(scale);
        for (slot, has_worked) in self.plan.slots.iter().zip(&mut self.has_worked) {
            self.work[slot.run].rows += u64::from(std::mem::take(has_worked));
        }
        self.check()
    }

    /// Fails if the hook has, or if the work was cancelled.
    pub fn check(&mut self) -> Result<()> {
        self.failure.take().map_or_else(|| self.model.check_cancelled(), Err)
    }
}
