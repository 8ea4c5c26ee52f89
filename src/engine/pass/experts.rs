//! The steps of a mixture of experts: routing, the chosen experts' neurons, and their sum.
//!
//! `model/experts.rs` describes the rows. A model with experts never runs in int8.

use super::{rows::Rows, state::Pass};
use crate::{
    Site,
    SiteKind::{MlpLinear, MlpParts, MlpPost, MlpPre, Routing},
    kernels::{Activation, Kernels, Matrix},
    model::{Block, Experts, Linear, Mlp, Router},
};

/// A layer's experts, and their weights in each slot.
struct Routed<'a> {
    experts: &'a Experts,
    activation: Activation,
    routing: Option<&'a Rows<'a>>,
}

impl Routed<'_> {
    fn weight(&self, slot: usize, expert: usize) -> f32 {
        self.routing.map_or(1.0, |routing| routing.get(slot)[expert])
    }

    fn is_dirty(&self, slot: usize) -> bool {
        self.routing.is_some_and(|routing| routing.dirty[slot])
    }

    /// Fills the chosen experts' blocks with `compute(expert, its slots)`, and the rest with zeros.
    fn fill(&self, out: &mut Rows, compute: impl Fn(usize, &[usize]) -> Matrix + Sync) {
        let slots = &out.slots;
        self.experts.sum_into(
            &mut out.matrix,
            |row, expert| self.weight(slots[row], expert) != 0.0,
            |expert| self.experts.block(expert),
            |expert, rows| compute(expert, &Vec::from_iter(rows.iter().map(|&row| slots[row]))),
        );
    }

    /// One of an expert's projections of some slots, gathered into one tall product.
    fn project(
        &self,
        kernels: &Kernels,
        of: (usize, &Linear),
        slots: &[usize],
        input: &Rows,
    ) -> Matrix {
        self.experts.project(kernels, of, slots.len(), |row| input.get(slots[row]))
    }

    /// Turns an expert's first projection in some slots into its neurons, times its weights there.
    /// `linear` gives the second projection for the index of a slot.
    fn neurons<'l>(
        &self,
        kernels: &Kernels,
        (expert, slots): (usize, &[usize]),
        mut pre: Matrix,
        linear: impl Fn(usize) -> &'l [f32] + Sync,
    ) -> Matrix {
        pre.for_each_row(|row, neurons| {
            self.experts.activate(kernels, self.activation, neurons);
            let weight = self.weight(slots[row], expert);
            for (neuron, &linear) in neurons.iter_mut().zip(linear(row)) {
                *neuron = *neuron * self.experts.gate(linear) * weight;
            }
        });
        pre
    }
}

impl<'p> Pass<'p> {
    /// What a layer's experts add up to at `site`, from their normalised input.
    pub fn mix_experts(
        &mut self,
        site: Site,
        activation: Activation,
        experts: &Experts,
        normed: &Rows,
    ) -> Rows<'p> {
        let layer = site.layer;
        let routing = experts.router.as_ref().map(|router| self.route(layer, router, normed));
        let routed = Routed { experts, activation, routing: routing.as_ref() };
        let neurons = if self.can_fuse(layer, true) {
            self.fused_experts(layer, &routed, normed)
        } else {
            self.experts_step_by_step(layer, &routed, normed)
        };
        let neurons = self.intervene_and_read(neurons);
        let Some(branches) = &experts.branches else {
            return self.sum_experts(site, &routed, &neurons);
        };
        let parts = self.sum_experts(MlpParts.at(layer), &routed, &neurons);
        let mut out = self.rows_to_compute(site, |slot| parts.dirty[slot]);
        out.matrix.for_each_row(|row, sum| {
            let (routed, shared) = parts.get(out.slots[row]).split_at(sum.len());
            self.kernels.normalize_parts(&branches[0].norm_after, routed, sum);
            let shared = self.kernels.parts_under(Some(&branches[1].norm_after), shared);
            self.kernels.add_multiple(sum, 1.0, &shared);
        });
        self.intervene_and_read(out)
    }

    /// The sum of the experts' outputs. Any expert that has a neuron which is not zero takes part,
    /// so an intervention on the neurons of one that was not chosen has its effect too.
    fn sum_experts(&mut self, site: Site, routed: &Routed, neurons: &Rows) -> Rows<'p> {
        let experts = routed.experts;
        let mut out = self.rows_to_compute(site, |slot| {
            neurons.dirty[slot] || experts.output_biases.is_some() && routed.is_dirty(slot)
        });
        let sum = |weights: &Block, out: &mut Rows| {
            let block = |row: usize, expert| &neurons.get(out.slots[row])[experts.block(expert)];
            experts.sum_into(
                &mut out.matrix,
                |row, expert| block(row, expert).iter().any(|&neuron| neuron != 0.0),
                |expert| experts.columns_of_sum(expert),
                |expert, rows| {
                    let output = weights.matrix(site.kind, expert).weights();
                    self.kernels.affine(
                        rows.len(),
                        |index| block(rows[index], expert),
                        output,
                        None,
                    )
                },
            );
            let biases = weights.mlp().and_then(Mlp::biases_of_experts);
            if let Some((biases, routing)) = biases.zip(routed.routing) {
                let of_row = |row: usize| routing.get(out.slots[row]);
                let weighted = self.kernels.affine(out.slots.len(), of_row, biases.weights(), None);
                out.matrix.add(&weighted);
            }
        };
        sum(&self.model.blocks()[site.layer], &mut out);
        self.redo_swapped(&mut out, sum);
        self.count_work(&out);
        self.intervene_and_read(out)
    }

    fn route(&mut self, layer: usize, router: &Router, normed: &Rows) -> Rows<'p> {
        let mut out = self.rows_to_compute(Routing.at(layer), |slot| normed.dirty[slot]);
        let logits =
            router.logits_of(self.kernels, out.slots.len(), |row| normed.get(out.slots[row]));
        out.matrix.for_each_row(|row, weights| {
            weights.copy_from_slice(logits.row(row));
            router.route(self.kernels, weights);
        });
        self.intervene_and_read(out)
    }

    fn experts_step_by_step(&mut self, layer: usize, routed: &Routed, normed: &Rows) -> Rows<'p> {
        let pre = self.project_experts(MlpPre.at(layer), routed, normed);
        let linear = self.project_experts(MlpLinear.at(layer), routed, normed);
        let mut out = self.rows_to_compute(MlpPost.at(layer), |slot| {
            pre.dirty[slot] || linear.dirty[slot] || routed.is_dirty(slot)
        });
        routed.fill(&mut out, |expert, slots| {
            let block = routed.experts.block(expert);
            let of_slots = slots.iter().map(|&slot| &pre.get(slot)[block.clone()]);
            let linear = |row: usize| &linear.get(slots[row])[block.clone()];
            routed.neurons(
                self.kernels,
                (expert, slots),
                Matrix::from_rows(block.len(), of_slots),
                linear,
            )
        });
        out
    }

    /// The same bits, without the two wide rows on the way.
    fn fused_experts(&mut self, layer: usize, routed: &Routed, normed: &Rows) -> Rows<'p> {
        let has_dirty_input = |slot| normed.dirty[slot] || routed.is_dirty(slot);
        let mut out = self.rows_to_compute(MlpPost.at(layer), has_dirty_input);
        routed.fill(&mut out, |expert, slots| {
            let projections = &routed.experts.each[expert];
            let [pre, linear] = [&projections.input, projections.gate()]
                .map(|linear| routed.project(self.kernels, (expert, linear), slots, normed));
            routed.neurons(self.kernels, (expert, slots), pre, |row| linear.row(row))
        });
        self.count_work(&out);
        out
    }

    /// One of the two projections into the neurons, for the chosen experts.
    fn project_experts(&mut self, site: Site, routed: &Routed, normed: &Rows) -> Rows<'p> {
        let mut out =
            self.rows_to_compute(site, |slot| normed.dirty[slot] || routed.is_dirty(slot));
        let project = |weights: &Block, out: &mut Rows| {
            routed.fill(out, |expert, slots| {
                let linear = weights.matrix(site.kind, expert);
                routed.project(self.kernels, (expert, linear), slots, normed)
            });
        };
        project(&self.model.blocks()[site.layer], &mut out);
        self.redo_swapped(&mut out, project);
        self.count_work(&out);
        self.intervene_and_read(out)
    }
}
