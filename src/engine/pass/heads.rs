//! The step from the heads' `z` to attention's output, with each head's result between the two.
//!
//! Results are as wide as the stream for every head, so they are computed only in a layer where
//! they are read or intervened on. Even there, the output is the one product `z · W_O`, except in
//! the rows whose results an intervention has really changed. So looking at them changes no bit.

use rayon::prelude::*;

use super::{rows::Rows, state::Pass};
use crate::{
    Site,
    SiteKind::AttnResult,
    engine::run::same_bits,
    kernels::{Epilogue, Matrix},
    model::{Attention, Linear},
};

impl<'p> Pass<'p> {
    /// The sum of the heads' results and the bias.
    pub fn sum_heads(&mut self, site: Site, attention: &Attention, z: &Rows) -> Rows<'p> {
        let w_o = attention.output();
        let results = self.results(AttnResult.at(site.layer), w_o, z);
        let mut out = self.rows_to_compute(site, |slot| {
            z.dirty[slot] || results.as_ref().is_some_and(|results| results.dirty[slot])
        });
        self.multiply(w_o, z, site, Epilogue::default(), &mut out);
        if let Some(results) = &results {
            self.sum_changed_results(w_o, z, results, &mut out);
        }
        self.count_work(&out);
        let out = self.intervene_and_read(out);
        self.edges.note_heads(attention, z, &out);
        out
    }

    fn results(&mut self, site: Site, w_o: &Linear, z: &Rows) -> Option<Rows<'p>> {
        if !self.plan.any_run_reads(site) && !self.plan.any_run_intervenes(site) {
            return None;
        }
        let mut out = self.rows_to_compute(site, |slot| z.dirty[slot]);
        self.project_each_head(w_o, z, &out.slots, &mut out.matrix);
        Some(self.intervene_and_read(out))
    }

    /// Fills a row of `out` with the results of each of some slots.
    fn project_each_head(&self, w_o: &Linear, z: &Rows, slots: &[usize], out: &mut Matrix) {
        let dims = self.plan.dims.of_layer(z.site.layer);
        let project = |head| {
            let of_head = |row: usize| &z.get(slots[row])[dims.columns(head)];
            self.kernels.affine(slots.len(), of_head, w_o.rows(dims.columns(head)), None)
        };
        let by_head: Vec<Matrix> = (0..dims.heads).into_par_iter().map(project).collect();
        out.for_each_row(|row, results| {
            for (result, of_head) in results.chunks_mut(dims.d_model).zip(&by_head) {
                result.copy_from_slice(of_head.row(row));
            }
        });
    }

    /// Replaces the rows of `out` whose results no longer follow from their `z`.
    fn sum_changed_results(&self, w_o: &Linear, z: &Rows, results: &Rows, out: &mut Rows) {
        let is_intervened = |&slot: &usize| self.plan.is_intervened(results.site, slot);
        let slots: Vec<usize> = out.slots.iter().copied().filter(is_intervened).collect();
        let mut unchanged = Matrix::zeros(slots.len(), results.matrix.columns());
        self.project_each_head(w_o, z, &slots, &mut unchanged);
        for (&slot, unchanged) in slots.iter().zip(unchanged.iter()) {
            if same_bits(unchanged, results.get(slot)) {
                continue;
            }
            let row = out.make_room_for(slot);
            let sum = out.matrix.row_mut(row);
            sum.fill(0.0);
            for term in results.get(slot).chunks(sum.len()).chain(w_o.bias()) {
                self.kernels.add_multiple(sum, 1.0, term);
            }
        }
    }
}
