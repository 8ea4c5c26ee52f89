//! The steps of a mixture of experts: routing, the chosen experts' neurons, and their sum.
//!
//! `model/experts.rs` describes the rows. A model with experts never runs in int8.

use super::{rows::Rows, state::Pass};
use crate::{
    Site,
    SiteKind::{MlpLinear, MlpPost, MlpPre, Routing},
    kernels::{Activation, Epilogue, Matrix},
    model::{Block, Experts, Linear, Router},
};

/// A layer's experts, and their weights in each slot.
struct Routed<'a> {
    experts: &'a Experts,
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

    /// Multiplies an expert's neurons in some slots by its weights there.
    fn weigh(&self, expert: usize, slots: &[usize], mut neurons: Matrix) -> Matrix {
        neurons.for_each_row(|row, neurons| {
            let weight = self.weight(slots[row], expert);
            neurons.iter_mut().for_each(|neuron| *neuron *= weight);
        });
        neurons
    }
}

impl<'p> Pass<'p> {
    /// The neurons of the chosen experts, each times its expert's weight.
    pub fn neurons_of_experts(
        &mut self,
        layer: usize,
        activation: Activation,
        experts: &Experts,
        normed: &Rows,
    ) -> Rows<'p> {
        let routing = experts.router.as_ref().map(|router| self.route(layer, router, normed));
        let routed = Routed { experts, routing: routing.as_ref() };
        let neurons = if self.can_fuse(layer, true) {
            self.fused_experts(layer, activation, &routed, normed)
        } else {
            self.experts_step_by_step(layer, activation, &routed, normed)
        };
        self.intervene_and_read(neurons)
    }

    /// The sum of the experts' outputs. Any expert that has a neuron which is not zero takes part,
    /// so an intervention on the neurons of one that was not chosen has its effect too.
    pub fn sum_experts(&mut self, site: Site, experts: &Experts, neurons: &Rows) -> Rows<'p> {
        let mut out = self.rows_to_compute(site, |slot| neurons.dirty[slot]);
        let sum = |weights: &Block, out: &mut Rows| {
            let block = |row: usize, expert| &neurons.get(out.slots[row])[experts.block(expert)];
            experts.sum_into(
                &mut out.matrix,
                |row, expert| block(row, expert).iter().any(|&neuron| neuron != 0.0),
                |_| 0..self.plan.dims.d_model,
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
        };
        sum(&self.model.blocks()[site.layer], &mut out);
        self.redo_swapped(&mut out, sum);
        self.count_work(&out);
        self.intervene_and_read(out)
    }

    fn route(&mut self, layer: usize, router: &Router, normed: &Rows) -> Rows<'p> {
        let mut out = self.rows_to_compute(Routing.at(layer), |slot| normed.dirty[slot]);
        let logits = self.product_at(&out.slots, normed, &router.logits, Epilogue::default());
        out.matrix.for_each_row(|row, weights| {
            weights.copy_from_slice(logits.row(row));
            router.route(self.kernels, weights);
        });
        self.intervene_and_read(out)
    }

    fn experts_step_by_step(
        &mut self,
        layer: usize,
        activation: Activation,
        routed: &Routed,
        normed: &Rows,
    ) -> Rows<'p> {
        let pre = self.project_experts(MlpPre.at(layer), routed, normed);
        let linear = self.project_experts(MlpLinear.at(layer), routed, normed);
        let mut out = self.rows_to_compute(MlpPost.at(layer), |slot| {
            pre.dirty[slot] || linear.dirty[slot] || routed.is_dirty(slot)
        });
        routed.fill(&mut out, |expert, slots| {
            let block = routed.experts.block(expert);
            let neurons = Matrix::from_fn(slots.len(), block.len(), |row, neurons| {
                neurons.copy_from_slice(&pre.get(slots[row])[block.clone()]);
                self.kernels.activate(activation, neurons);
                let gates = &linear.get(slots[row])[block.clone()];
                neurons.iter_mut().zip(gates).for_each(|(neuron, gate)| *neuron *= gate);
            });
            routed.weigh(expert, slots, neurons)
        });
        out
    }

    /// The same bits, without the two wide rows on the way.
    fn fused_experts(
        &mut self,
        layer: usize,
        activation: Activation,
        routed: &Routed,
        normed: &Rows,
    ) -> Rows<'p> {
        let has_dirty_input = |slot| normed.dirty[slot] || routed.is_dirty(slot);
        let mut out = self.rows_to_compute(MlpPost.at(layer), has_dirty_input);
        routed.fill(&mut out, |expert, slots| {
            let projections = &routed.experts.each[expert];
            let activate = Epilogue { activation: Some(activation), ..Epilogue::default() };
            let activations = self.product_at(slots, normed, &projections.input, activate);
            let gate = Epilogue { gate: Some(activations.as_gate()), ..Epilogue::default() };
            routed.weigh(expert, slots, self.product_at(slots, normed, projections.gate(), gate))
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
                self.product_at(slots, normed, linear, Epilogue::default())
            });
        };
        project(&self.model.blocks()[site.layer], &mut out);
        self.redo_swapped(&mut out, project);
        self.count_work(&out);
        self.intervene_and_read(out)
    }

    /// A projection of some slots, gathered into one tall product.
    fn product_at(
        &self,
        slots: &[usize],
        input: &Rows,
        linear: &Linear,
        epilogue: Epilogue,
    ) -> Matrix {
        let mut out = Matrix::default();
        self.kernels.product(
            slots.len(),
            |row| input.get(slots[row]),
            linear.weights(),
            epilogue,
            &mut out,
        );
        out
    }
}
