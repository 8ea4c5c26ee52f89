//! The steps that the forward pass is made of.

use rayon::prelude::*;

use super::{
    Activations, Work,
    activations::same_bits,
    plan::{Plan, Slot, transient},
    sheet::Sheet,
};
use crate::{
    Model, Site, SiteKind,
    kernels::{Epilogue, Kernels, Norm},
    model::Linear,
};

pub(super) struct Pass<'a> {
    pub model: &'a Model,
    pub kernels: &'a Kernels,
    pub plan: &'a Plan<'a>,
    /// By run, then read.
    tables: Vec<Vec<Activations>>,
    /// By run.
    pub work: Vec<Work>,
    /// By slot: whether anything was computed for it in this layer.
    busy: Vec<bool>,
}

impl<'a> Pass<'a> {
    pub fn new(model: &'a Model, kernels: &'a Kernels, plan: &'a Plan<'a>) -> Self {
        let tables =
            plan.runs.iter().map(|run| vec![Activations::default(); run.reads.len()]).collect();
        Self {
            model,
            kernels,
            plan,
            tables,
            work: vec![Work::default(); plan.runs.len()],
            busy: vec![false; plan.slots.len()],
        }
    }

    /// Embeds each token or position that the base does not have.
    pub fn look_up(&mut self, site: Site, table: &Linear, out: &mut Sheet) {
        let plan = self.plan;
        let index = |tokens: &[u32], position: usize| {
            tokens
                .get(position)
                .map(|&token| if site.kind == SiteKind::Embed { token as usize } else { position })
        };
        let new = |slot: usize| {
            let Slot { run, position } = plan.slots[slot];
            let run = &plan.runs[run];
            index(run.tokens, position).filter(|&new| {
                run.base.is_none_or(|base| index(base.tokens(), position) != Some(new))
            })
        };
        out.select(plan, site, plan.dims.d_model, |slot| {
            plan.computes(site, slot) && new(slot).is_some()
        });
        let (slots, weights) = (&out.slots, table.weights());
        out.values.for_each_row(|row, values| {
            let embedding = new(slots[row]).into_iter().flat_map(|index| weights.column(index));
            values.iter_mut().zip(embedding).for_each(|(value, weight)| *value = weight);
        });
        self.settle(out);
    }

    /// Sums one sheet or two.
    pub fn add(&mut self, site: Site, (a, b): (&Sheet, Option<&Sheet>), out: &mut Sheet) {
        let plan = self.plan;
        out.select(plan, site, plan.dims.d_model, |slot| {
            (a.dirty[slot] || b.is_some_and(|b| b.dirty[slot])) && plan.computes(site, slot)
        });
        let slots = &out.slots;
        out.values.for_each_row(|row, sum| {
            let a = a.get(plan, slots[row]);
            let Some(b) = b else { return sum.copy_from_slice(a) };
            let terms = a.iter().zip(b.get(plan, slots[row]));
            sum.iter_mut().zip(terms).for_each(|(sum, (a, b))| *sum = a + b);
        });
        self.settle(out);
    }

    /// Normalises the slots that are `due`. The result is no site: nothing reads or edits it.
    pub fn normalize(
        &self,
        norm: &Norm,
        input: &Sheet,
        due: impl Fn(usize) -> bool,
        out: &mut Sheet,
    ) {
        out.select(self.plan, input.site, self.plan.dims.d_model, due);
        let slots = &out.slots;
        self.kernels.normalize_rows(
            slots.len(),
            |row| input.get(self.plan, slots[row]),
            norm,
            &mut out.values,
        );
    }

    /// Projects the dirty rows of one input into several sites, whose tasks share the threads.
    /// `adjust` sees them before they are settled.
    pub fn project<const N: usize>(
        &mut self,
        sites: [Site; N],
        linears: [&Linear; N],
        input: &Sheet,
        outs: &mut [Sheet; N],
        adjust: impl FnOnce(&Self, &mut [Sheet; N]),
    ) {
        let plan = self.plan;
        outs.par_iter_mut().enumerate().for_each(|(index, out)| {
            let (site, linear) = (sites[index], linears[index]);
            out.select(plan, site, linear.shape.outputs, |slot| {
                input.dirty[slot] && plan.computes(site, slot)
            });
            self.product(linear, input, Epilogue::default(), out);
        });
        adjust(self, outs);
        for out in outs {
            self.count(out);
            self.settle(out);
        }
    }

    /// Projects the dirty rows of `input` into a term of the stream.
    pub fn write(&mut self, site: Site, linear: &Linear, input: &Sheet, term: &mut Sheet) {
        self.project([site], [linear], input, std::array::from_mut(term), |_, _| ());
    }

    /// Fills the selected rows of `out` with a projection of the same slots of `input`.
    pub fn product(&self, linear: &Linear, input: &Sheet, epilogue: Epilogue, out: &mut Sheet) {
        let (slots, epilogue) = (&out.slots, Epilogue { bias: linear.bias.as_deref(), ..epilogue });
        self.kernels.product(
            slots.len(),
            |row| input.get(self.plan, slots[row]),
            linear.weights(),
            epilogue,
            &mut out.values,
        );
    }

    /// Finishes a site: applies its interventions, finds the rows that came out as the trace has
    /// them, and copies out what is read.
    pub fn settle(&mut self, sheet: &mut Sheet) {
        let (plan, site) = (self.plan, sheet.site);
        let base_row =
            |slot: usize| plan.base_row(site, plan.slots[slot].run, plan.slots[slot].position);
        if plan.any_edit(site) {
            sheet.extend(|slot| !transient(site.kind) && plan.is_edited(site, slot));
            let (slots, computed) = (&sheet.slots, sheet.computed);
            sheet.values.for_each_row(|row, values| {
                let slot = slots[row];
                // A row that was neither computed nor traced is one that an edit overwrites.
                if let Some(old) = base_row(slot).filter(|_| row >= computed) {
                    values.copy_from_slice(old);
                }
                if plan.is_edited(site, slot) {
                    plan.edits(site, slot)
                        .for_each(|edit| edit.apply(plan.dims, plan.slots[slot].position, values));
                }
            });
        }
        for (row, &slot) in sheet.slots.iter().enumerate() {
            if plan.is_touched(site.layer, slot) {
                sheet.dirty[slot] =
                    base_row(slot).is_none_or(|old| !same_bits(old, sheet.values.row(row)));
            }
        }
        self.read(site, |run, position, out| out.copy_from_slice(sheet.at(plan, run, position)));
    }

    /// Fills the tables of every read of a site, with `fill(run, position, row)`.
    pub fn read(&mut self, site: Site, fill: impl Fn(usize, usize, &mut [f32]) + Sync) {
        let plan = self.plan;
        if !plan.any_read(site) {
            return;
        }
        self.tables.par_iter_mut().zip(plan.runs).enumerate().for_each(|(index, (tables, run))| {
            for (table, (read, positions)) in tables.iter_mut().zip(&run.reads) {
                if read.canonical(plan.dims) == site {
                    *table = Activations::zeros(
                        positions.len(),
                        site.kind.width(plan.dims, run.tokens.len()),
                    );
                    let rows = table.values.par_chunks_mut(table.width).with_min_len(32);
                    rows.zip(positions.clone())
                        .for_each(|(row, position)| fill(index, position, row));
                }
            }
        });
    }

    /// Notes a sheet's computed rows as work.
    pub fn count(&mut self, sheet: &Sheet) {
        sheet.slots[..sheet.computed].iter().for_each(|&slot| self.busy[slot] = true);
    }

    pub fn end_layer(&mut self) {
        for (slot, busy) in self.plan.slots.iter().zip(&mut self.busy) {
            self.work[slot.run].rows += u64::from(std::mem::take(busy));
        }
    }

    pub fn finish(self) -> (Vec<Vec<Activations>>, Vec<Work>) {
        (self.tables, self.work)
    }
}
