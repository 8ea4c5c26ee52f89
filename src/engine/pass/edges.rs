//! Edge patching: gives each receiver of a patched edge a stream of its own.
//!
//! The stream is a sum of senders' terms. A patched edge makes one receiver, and no other, get one
//! sender's term from a *donor* prompt. Summing each receiver's terms afresh would be slow, so the
//! pass keeps each sender's *difference*, and corrects whichever stream is nearer:
//!
//! ```text
//! after each sender:    difference[sender] = its term on the donor − its term in this run
//! before each receiver:
//!     if most of its edges are kept:  input = this run's stream + Σ difference[patched senders]
//!     otherwise:                      input = the donor's stream − Σ difference[kept senders]
//! ```
//!
//! With no edge patched, or with all, no difference is used, so the result has a plain run's bits.

use rayon::prelude::*;

use super::{plan::Plan, rows::Rows};
use crate::{
    Model, Site,
    SiteKind::{MlpOut, PleOut, ResidPre},
    engine::run::{EdgePatch, Receiver, ReceiverInput, Sender, Trace},
    kernels::{Kernels, Matrix},
    model::{Attention, Reader},
};

/// The senders' differences in one batch. If no run patches edges, this does nothing.
pub(super) struct Edges<'p> {
    model: &'p Model,
    kernels: &'p Kernels,
    plan: &'p Plan<'p>,
    any_are_patched: bool,
    /// For each sender so far, in the graph's order.
    differences: Vec<SomeRows>,
}

/// A row for each of some slots.
struct SomeRows {
    /// Rising.
    slots: Vec<usize>,
    rows: Matrix,
}

impl SomeRows {
    fn get(&self, slot: usize) -> Option<&[f32]> {
        self.slots.binary_search(&slot).ok().map(|row| self.rows.row(row))
    }
}

impl<'p> Edges<'p> {
    pub fn new(model: &'p Model, kernels: &'p Kernels, plan: &'p Plan<'p>) -> Self {
        let any_are_patched = plan.runs.iter().any(|run| run.edges.is_some());
        Self { model, kernels, plan, any_are_patched, differences: Vec::new() }
    }

    pub fn any_are_patched(&self) -> bool {
        self.any_are_patched
    }

    /// Keeps the difference of the embedding or an MLP, if a finished site holds one.
    pub fn note_senders(&mut self, rows: &Rows) {
        if !self.any_are_patched {
            return;
        }
        let sender = match rows.site {
            Site { kind: ResidPre, layer: 0 } => Sender::Embed,
            Site { kind: MlpOut, layer } => Sender::Mlp(layer),
            Site { kind: PleOut, layer } => Sender::Ple(layer),
            _ => return,
        };
        let slots = self.slots_that_want(sender, rows.site);
        let rows = self.difference(&slots, rows, 0..self.plan.dims.d_model, |_| [1.0; 2]);
        self.differences.push(SomeRows { slots, rows });
    }

    /// A factor on the whole stream is one on every term so far.
    pub fn scale_differences(&mut self, factor: f32) {
        for SomeRows { rows, .. } in self.differences.iter_mut().filter(|_| factor != 1.0) {
            rows.for_each_row(|_, row| row.iter_mut().for_each(|x| *x *= factor));
        }
    }

    /// Keeps the differences of a layer's heads. `sum` is `z · W_O`, with its bias.
    pub fn note_heads(&mut self, attention: &Attention, z: &Rows, sum: &Rows) {
        if self.any_are_patched {
            let heads = (0..self.plan.dims.of_layer(z.site.layer).heads).into_par_iter();
            let of_heads: Vec<_> =
                heads.map(|head| self.head_difference(attention, head, z, sum)).collect();
            self.differences.extend(of_heads);
        }
    }

    /// A head's difference is taken in `z`, which is narrow, and then projected.
    ///
    /// Under a norm after attention, each prompt's term has the scale of that norm in its own run.
    /// The output's bias then differs between the prompts too, so each head carries a share of it.
    fn head_difference(
        &self,
        attention: &Attention,
        head: usize,
        z: &Rows,
        sum: &Rows,
    ) -> SomeRows {
        let dims = self.plan.dims.of_layer(z.site.layer);
        let slots = self.slots_that_want(Sender::Head { layer: z.site.layer, head }, sum.site);
        let scales = |slot: usize| match attention.norm_after() {
            Some(norm) => [self.donated(sum.site, slot), sum.get(slot)]
                .map(|row| self.kernels.norm_scale(norm, row)),
            None => [1.0; 2],
        };
        let of_z = self.difference(&slots, z, dims.columns(head), scales);
        let mut rows = self.kernels.times(&of_z, attention.output.rows(dims.columns(head)));
        if let Some(norm) = attention.norm_after() {
            rows.for_each_row(|row, difference| {
                if let Some(bias) = attention.output.bias() {
                    let [donors, current] = scales(slots[row]);
                    self.kernels.add_multiple(
                        difference,
                        (donors - current) / dims.heads as f32,
                        bias,
                    );
                }
                norm.apply_with_scale(1.0, difference);
            });
        }
        SomeRows { slots, rows }
    }

    /// The slots at which a receiver will want the difference of a sender that writes to `site`.
    fn slots_that_want(&self, sender: Sender, site: Site) -> Vec<usize> {
        let is_wanted = |&slot: &usize| {
            self.patch(slot).is_some_and(|(patch, _)| patch.uses(sender))
                && self.plan.must_follow_inputs(site, slot)
        };
        (0..self.plan.slots.len()).filter(is_wanted).collect()
    }

    /// The donor's values less this run's, in some columns. `scales` has a factor for each of the two.
    fn difference(
        &self,
        slots: &[usize],
        rows: &Rows,
        columns: std::ops::Range<usize>,
        scales: impl Fn(usize) -> [f32; 2] + Sync,
    ) -> Matrix {
        Matrix::from_fn(slots.len(), columns.len(), |row, out| {
            let donated = &self.donated(rows.site, slots[row])[columns.clone()];
            let current = &rows.get(slots[row])[columns.clone()];
            let [donors_scale, current_scale] = scales(slots[row]);
            for ((out, donated), current) in out.iter_mut().zip(donated).zip(current) {
                *out = donated * donors_scale - current * current_scale;
            }
        })
    }

    /// The stream as anything but a head receives it, under the name `site`.
    pub fn receive(&self, receiver: Receiver, site: Site, stream: &Rows) -> Rows<'p> {
        let mut out = Rows::to_compute(self.model, self.plan, site, |slot| {
            stream.dirty[slot] || self.input(receiver, slot).is_some()
        });
        out.matrix
            .for_each_row(|row, values| self.assemble(receiver, out.slots[row], stream, values));
        out
    }

    /// Computes again, in one of the projections to a layer's heads, each head that has a patched edge.
    pub fn redo_patched_heads(
        &self,
        attention: &Attention,
        Reader { projection, input, .. }: Reader,
        stream: &Rows,
        out: &mut Rows,
    ) {
        if !self.any_are_patched {
            return;
        }
        let dims = self.plan.dims;
        let site = out.site;
        let patched_input = |head, slot| {
            let receiver = Receiver::Head { layer: site.layer, head, input };
            self.input(receiver, slot).filter(|_| self.plan.must_follow_inputs(site, slot))
        };
        let project_head = |head: usize| {
            let is_mixed = |&slot: &usize| {
                patched_input(head, slot).is_some_and(|input| !input.swapped.is_empty())
            };
            let slots: Vec<_> = (0..self.plan.slots.len()).filter(is_mixed).collect();
            let receiver = Receiver::Head { layer: site.layer, head, input };
            let mut rows = Matrix::from_fn(slots.len(), dims.d_model, |row, values| {
                self.assemble(receiver, slots[row], stream, values);
            });
            if let Some(norm) = attention.norm_before() {
                rows = self.kernels.normalized(rows.rows(), |row| rows.row(row), norm);
            }
            let projection = projection.outputs(site.columns(dims, head));
            SomeRows { slots, rows: projection.apply(self.kernels, &rows) }
        };
        let heads = 0..site.heads(dims).unwrap_or(0);
        let projected: Vec<_> = heads.into_par_iter().map(project_head).collect();
        for (head, projected) in projected.iter().enumerate() {
            let columns = site.columns(dims, head);
            for slot in
                (0..self.plan.slots.len()).filter(|&slot| patched_input(head, slot).is_some())
            {
                // With every edge patched, the donor has the result already.
                let new = projected
                    .get(slot)
                    .unwrap_or_else(|| &self.donated(site, slot)[columns.clone()]);
                out.get_mut(slot)[columns.clone()].copy_from_slice(new);
            }
        }
    }

    /// Writes a receiver's stream at a slot.
    fn assemble(&self, receiver: Receiver, slot: usize, stream: &Rows, out: &mut [f32]) {
        let Some(input) = self.input(receiver, slot) else {
            return out.copy_from_slice(stream.get(slot));
        };
        let (start, sign) = match input.starts_from_donor {
            true => (self.donated(stream.site, slot), -1.0),
            false => (stream.get(slot), 1.0),
        };
        out.copy_from_slice(start);
        for &sender in &input.swapped {
            let difference = self.differences[sender].get(slot);
            let difference = difference.expect("the terms of a needed row are needed");
            self.kernels.add_multiple(out, sign, difference);
        }
    }

    fn patch(&self, slot: usize) -> Option<(&'p EdgePatch, &'p Trace)> {
        self.plan.runs[self.plan.slots[slot].run].edges
    }

    /// How a receiver's stream is put together at a slot, if any edge into it is patched.
    fn input(&self, receiver: Receiver, slot: usize) -> Option<&'p ReceiverInput> {
        self.patch(slot)?.0.input(receiver)
    }

    fn donated(&self, site: Site, slot: usize) -> &'p [f32] {
        let table = self.patch(slot).and_then(|(_, donor)| donor.stored(site));
        table
            .expect("the run was checked for the donor's sites")
            .row(self.plan.slots[slot].position)
    }
}
