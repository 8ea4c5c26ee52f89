//! The step from an MLP's normalised input to its neurons.

use super::{rows::Rows, state::Pass};
use crate::{
    SiteKind::{MlpLinear, MlpPost, MlpPre},
    kernels::{Activation, Epilogue},
    model::Projections,
};

impl<'p> Pass<'p> {
    /// `activation(normed · W_in)`, which a gated MLP multiplies by `normed · W_linear`.
    pub fn neurons(
        &mut self,
        layer: usize,
        activation: Activation,
        mlp: &Projections,
        normed: &Rows,
    ) -> Rows<'p> {
        let neurons = if self.can_fuse(layer, mlp.linear.is_some()) {
            self.fused_neurons(layer, activation, mlp, normed)
        } else {
            self.neurons_step_by_step(layer, activation, mlp, normed)
        };
        self.intervene_and_read(neurons)
    }

    fn neurons_step_by_step(
        &mut self,
        layer: usize,
        activation: Activation,
        mlp: &Projections,
        normed: &Rows,
    ) -> Rows<'p> {
        let pre = self.project(MlpPre.at(layer), &mlp.input, normed);
        let linear =
            mlp.linear.as_ref().map(|weights| self.project(MlpLinear.at(layer), weights, normed));
        let out = self.gate(MlpPost.at(layer), activation, &pre, linear.as_ref(), None);
        self.count_work(&out);
        out
    }

    /// The same bits, with the activation function and the gate applied inside the products, while
    /// each output is still in the cache.
    fn fused_neurons(
        &mut self,
        layer: usize,
        activation: Activation,
        mlp: &Projections,
        normed: &Rows,
    ) -> Rows<'p> {
        let new_rows = || self.rows_to_compute(MlpPost.at(layer), |slot| normed.dirty[slot]);
        let mut out = new_rows();
        let activate = Epilogue { activation: Some(activation), ..Epilogue::default() };
        self.multiply(&mlp.input, normed, MlpPre.at(layer), activate, &mut out);
        if let Some(linear) = &mlp.linear {
            let activations = std::mem::replace(&mut out, new_rows());
            let gate = Epilogue { gate: Some(activations.matrix.as_gate()), ..Epilogue::default() };
            self.multiply(linear, normed, MlpLinear.at(layer), gate, &mut out);
        }
        self.count_work(&out);
        out
    }

    /// Whether the sites between the projections and the neurons can be skipped.
    pub fn can_fuse(&self, layer: usize, is_gated: bool) -> bool {
        let mut between = [MlpPre].into_iter().chain(is_gated.then_some(MlpLinear));
        between.all(|kind| self.plan.can_skip(kind.at(layer), MlpPost.at(layer)))
    }
}
