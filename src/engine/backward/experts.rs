//! Back through a mixture of experts. The choice of experts is held fixed, and their weights pass
//! the gradient on to the router.

use super::state::{Backward, Gradient, Recorded, sum};
use crate::{
    Result,
    SiteKind::{MlpLinear, MlpNormed, MlpParts, MlpPost, MlpPre, Routing},
    kernels::{Activation, Matrix},
    model::{Experts, Linear, Projections, Router},
};

/// The weights that a layer's experts had on the way forward.
struct Weights<'a>(Option<Recorded<'a>>);

impl Weights<'_> {
    fn of(&self, row: usize, expert: usize) -> f32 {
        self.0.as_ref().map_or(1.0, |routing| routing.row(row)[expert])
    }

    fn ran(&self, row: usize, expert: usize) -> bool {
        self.of(row, expert) != 0.0
    }
}

impl Backward<'_> {
    /// From the sum of the experts' outputs to their normalised input.
    pub fn through_experts(
        &mut self,
        layer: usize,
        activation: Activation,
        experts: &Experts,
        output: &Gradient,
    ) -> Result<Gradient> {
        let parts = self.through_branches(layer, experts, output)?;
        let output = if experts.branches.is_some() { &parts } else { output };
        let neurons = self.through_outputs(layer, experts, output)?;
        let neurons = self.visit(MlpPost.at(layer), neurons);
        let [pre, linear, weights] = self.through_neurons(layer, activation, experts, neurons)?;
        let pre = self.visit(MlpPre.at(layer), pre);
        let linear = self.visit(MlpLinear.at(layer), linear);
        let mut normed = sum(
            self.through_inputs(layer, experts, |expert| &expert.input, pre)?,
            self.through_inputs(layer, experts, Projections::gate, linear)?,
        );
        if let Some(router) = &experts.router {
            let biases = experts.output_biases.as_ref();
            let weights = sum(weights, biases.and_then(|it| self.through_linear(it, output)));
            let weights = self.visit(Routing.at(layer), weights);
            normed = sum(normed, self.through_router(layer, router, weights)?);
        }
        Ok(normed)
    }

    /// From the sum of the branches to what each had before its norm, if there are branches.
    fn through_branches(
        &mut self,
        layer: usize,
        experts: &Experts,
        sum: &Gradient,
    ) -> Result<Gradient> {
        let (Some(branches), site) = (&experts.branches, MlpParts.at(layer)) else {
            return Ok(None);
        };
        let mut gradient = None;
        if let Some(sum) = sum {
            let (parts, width) = (self.recorded(site)?, sum.columns());
            gradient = Some(Matrix::from_fn(sum.rows(), 2 * width, |row, out| {
                let inputs = parts.row(row).chunks(width);
                for ((out, input), branch) in out.chunks_mut(width).zip(inputs).zip(branches) {
                    out.copy_from_slice(sum.row(row));
                    self.through_one_norm(&branch.norm_after, input, out);
                }
            }));
        }
        Ok(self.visit(site, gradient))
    }

    fn weights(&self, layer: usize, experts: &Experts) -> Result<Weights<'_>> {
        let routing = experts.router.as_ref().map(|_| self.recorded(Routing.at(layer)));
        Ok(Weights(routing.transpose()?))
    }

    /// The neurons' gradient. That of an expert which did not run goes no further, and so is
    /// computed only if it is to be reported.
    fn through_outputs(
        &self,
        layer: usize,
        experts: &Experts,
        output: &Gradient,
    ) -> Result<Gradient> {
        let Some(output) = output else { return Ok(None) };
        let weights = self.weights(layer, experts)?;
        let wants_all = self.is_wanted(MlpPost.at(layer));
        let mut neurons = Matrix::zeros(output.rows(), experts.neurons);
        experts.sum_into(
            &mut neurons,
            |row, expert| wants_all || weights.ran(row, expert),
            |expert| experts.block(expert),
            |expert, rows| {
                let transposed = experts.each[expert].output.weights().transposed();
                let own = |index: usize| &output.row(rows[index])[experts.columns_of_sum(expert)];
                self.kernels.affine(rows.len(), own, transposed, None)
            },
        );
        Ok(Some(neurons))
    }

    /// A neuron is `activation(pre) · gate(linear) · weight`. These are the gradients of the three.
    fn through_neurons(
        &self,
        layer: usize,
        activation: Activation,
        experts: &Experts,
        neurons: Gradient,
    ) -> Result<[Gradient; 3]> {
        let Some(neurons) = neurons else { return Ok([None, None, None]) };
        let weights = self.weights(layer, experts)?;
        let pre = self.recorded(MlpPre.at(layer))?;
        let linear = self.recorded(MlpLinear.at(layer))?;
        let mut of_pre = Matrix::zeros(neurons.rows(), experts.neurons);
        let mut of_linear = Matrix::zeros(neurons.rows(), experts.neurons);
        let mut of_weights = Matrix::zeros(neurons.rows(), experts.each.len());
        for row in 0..neurons.rows() {
            for expert in (0..experts.each.len()).filter(|&expert| weights.ran(row, expert)) {
                let block = experts.block(expert);
                let weight = weights.of(row, expert);
                let gradient = &neurons.row(row)[block.clone()];
                let pre = &pre.row(row)[block.clone()];
                let linear = &linear.row(row)[block.clone()];
                let gates = Vec::from_iter(linear.iter().map(|&linear| experts.gate(linear)));

                let of_linear = &mut of_linear.row_mut(row)[block.clone()];
                of_linear.copy_from_slice(pre);
                experts.activate(self.kernels, activation, of_linear);
                of_linear.iter_mut().zip(gradient).for_each(|(x, gradient)| *x *= gradient);
                of_weights.row_mut(row)[expert] = self.kernels.sum_products(of_linear, &gates);
                for (x, &linear) in of_linear.iter_mut().zip(linear) {
                    *x *= weight * experts.slope_of_gate(linear);
                }

                let of_pre = &mut of_pre.row_mut(row)[block];
                for ((x, gradient), gate) in of_pre.iter_mut().zip(gradient).zip(gates) {
                    *x = gradient * gate * weight;
                }
                experts.activate_back(self.kernels, activation, pre, of_pre);
            }
        }
        Ok([of_pre, of_linear, of_weights].map(Some))
    }

    /// Back through one of the two projections into the neurons, of each expert that ran.
    fn through_inputs(
        &self,
        layer: usize,
        experts: &Experts,
        projection: fn(&Projections) -> &Linear,
        gradient: Gradient,
    ) -> Result<Gradient> {
        let Some(gradient) = gradient else { return Ok(None) };
        let weights = self.weights(layer, experts)?;
        let d_model = self.model.dims().d_model;
        let mut normed = Matrix::zeros(gradient.rows(), d_model);
        experts.sum_into(
            &mut normed,
            |row, expert| weights.ran(row, expert),
            |_| 0..d_model,
            |expert, rows| {
                let block = |index: usize| &gradient.row(rows[index])[experts.block(expert)];
                let transposed = projection(&experts.each[expert]).weights().transposed();
                let product = self.kernels.affine(rows.len(), block, transposed, None);
                times_gain(product, experts.branch_of(expert).map(|branch| &branch.gain))
            },
        );
        Ok(Some(normed))
    }

    fn through_router(
        &self,
        layer: usize,
        router: &Router,
        mut gradient: Gradient,
    ) -> Result<Gradient> {
        let Some(rows) = &mut gradient else { return Ok(None) };
        // The recorded weights may have been intervened on, so the router's own are found again.
        let normed = self.recorded(MlpNormed.at(layer))?;
        let logits = router.logits_of(self.kernels, rows.rows(), |row| normed.row(row));
        rows.for_each_row(|row, gradient| {
            router.route_back(self.kernels, logits.row(row), gradient)
        });
        let through = |linear: &Linear, first: usize| {
            let columns = first..first + linear.shape.outputs;
            let own =
                Matrix::from_rows(columns.len(), rows.iter().map(|row| &row[columns.clone()]));
            self.through_linear(linear, &Some(own))
        };
        let of_shared = router.gate_of_shared().and_then(|gate| through(gate, router.routed()));
        let normed = sum(through(&router.logits, 0), of_shared);
        Ok(normed.map(|normed| times_gain(normed, router.gain.as_ref())))
    }
}

fn times_gain(mut gradient: Matrix, gain: Option<&Vec<f32>>) -> Matrix {
    if let Some(gain) = gain {
        gradient.for_each_row(|_, row| row.iter_mut().zip(gain).for_each(|(x, gain)| *x *= gain));
    }
    gradient
}
