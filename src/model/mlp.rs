//! A layer's MLP: one network, or a mixture of experts.

use std::ops::Range;

use super::{
    experts::{Branch, Experts, Router, gained_product},
    linear::Linear,
    projections::Projections,
};
use crate::{
    Result,
    error::ensure,
    kernels::{Activation, Kernels, Matrix, Norm, Weights},
};

/// A layer's MLP. A neuron's *value* is the vector that it adds to the MLP's output when it is 1.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let values = model.mlp(0)?.values([3, 7])?;
/// assert_eq!((values.rows(), values.columns()), (2, model.dims().d_model));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Mlp {
    pub(crate) norm_before: Option<Norm>,
    pub(crate) activation: Activation,
    pub(crate) network: Network,
    pub(crate) norm_after: Option<Norm>,
}

#[derive(Clone, Debug)]
pub(crate) enum Network {
    Dense(Box<Projections>),
    Experts(Box<Experts>),
}

impl Network {
    pub fn dense(&self) -> Option<&Projections> {
        match self {
            Self::Dense(projections) => Some(projections),
            Self::Experts(_) => None,
        }
    }

    pub fn experts(&self) -> Option<&Experts> {
        if let Self::Experts(experts) = self { Some(experts) } else { None }
    }

    pub fn router(&self) -> Option<&Router> {
        self.experts()?.router.as_ref()
    }

    pub fn branches(&self) -> Option<&[Branch; 2]> {
        self.experts()?.branches.as_ref()
    }

    /// The branch that one of the [`parts`](Self::parts) lies in, if there are branches.
    pub fn branch_of(&self, part: usize) -> Option<&Branch> {
        self.experts()?.branch_of(part)
    }

    /// The projections of each expert, or the only ones. All but a shared expert have the same shape.
    pub fn parts(&self) -> &[Projections] {
        match self {
            Self::Dense(projections) => std::slice::from_ref(projections),
            Self::Experts(experts) => &experts.each,
        }
    }

    pub fn parts_mut(&mut self) -> &mut [Projections] {
        match self {
            Self::Dense(projections) => std::slice::from_mut(projections),
            Self::Experts(experts) => &mut experts.each,
        }
    }

    /// Where one of the [`parts`](Self::parts) lies in a row of neurons.
    pub fn neurons_of(&self, part: usize) -> Range<usize> {
        Projections::neurons_among(self.parts(), part)
    }

    /// The width of a row of neurons.
    pub fn neurons(&self) -> usize {
        match self {
            Self::Dense(projections) => projections.output.shape.inputs,
            Self::Experts(experts) => experts.neurons,
        }
    }

    pub fn is_gated(&self) -> bool {
        self.parts()[0].linear.is_some()
    }
}

impl Mlp {
    /// A dense MLP with no gate, and no norm after it.
    pub(crate) fn plain(norm: Norm, activation: Activation, input: Linear, output: Linear) -> Self {
        let network = Network::Dense(Box::new(Projections { input, linear: None, output }));
        Self { norm_before: Some(norm), activation, network, norm_after: None }
    }

    /// The norm between the stream and the neurons, if there is one.
    pub fn norm_before(&self) -> Option<&Norm> {
        self.norm_before.as_ref()
    }

    /// The activation function.
    pub fn activation(&self) -> Activation {
        self.activation
    }

    /// The norm between the MLP's output and the stream, if there is one.
    pub fn norm_after(&self) -> Option<&Norm> {
        self.norm_after.as_ref()
    }

    /// A row for each of some neurons: the weights that its activation function's input is read by.
    ///
    /// # Errors
    /// If there is no such neuron.
    pub fn keys(&self, neurons: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        self.gather(neurons, |part| part.input.weights(), |branch| &branch.gain)
    }

    /// Likewise for the projection that multiplies the activations, if the MLP is gated.
    ///
    /// # Errors
    /// If there is no such neuron.
    pub fn linear_keys(&self, neurons: impl IntoIterator<Item = usize>) -> Result<Option<Matrix>> {
        self.network
            .is_gated()
            .then(|| self.gather(neurons, |part| part.gate().weights(), |branch| &branch.gain))
            .transpose()
    }

    /// A row for each of some neurons: its value. It has the gain of any norm among the experts, and
    /// leaves that norm's scale to [`scale_by_parts`](Self::scale_by_parts).
    ///
    /// # Errors
    /// If there is no such neuron.
    pub fn values(&self, neurons: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        self.gather(neurons, |part| part.output.weights().transposed(), |it| &it.norm_after.gain)
    }

    /// For each row of `directions`, its product with every neuron's value: `[rows, d_mlp]`.
    ///
    /// # Errors
    /// If the directions are not as wide as the stream.
    pub fn dots_with_values(&self, kernels: &Kernels, directions: &Matrix) -> Result<Matrix> {
        let width = self.d_model();
        ensure!(
            directions.columns() == width,
            "a direction in the stream needs {width} values, not {}",
            directions.columns()
        );
        let mut dots = Matrix::zeros(directions.rows(), self.network.neurons());
        for (index, part) in self.network.parts().iter().enumerate() {
            let gain = self.network.branch_of(index).map(|branch| &branch.norm_after.gain[..]);
            let (rows, values) = (directions.rows(), part.output.weights().transposed());
            let of_part =
                gained_product(kernels, gain, rows, |row| directions.row(row), values, None);
            let columns = self.network.neurons_of(index);
            dots.for_each_row(|row, out| out[columns.clone()].copy_from_slice(of_part.row(row)));
        }
        Ok(dots)
    }

    /// Multiplies a number for each neuron by the scale of the norm that its expert's output goes through,
    /// given a row of [`MlpParts`](crate::SiteKind::MlpParts). Without such norms nothing changes.
    ///
    /// # Errors
    /// If either row has another width than its site.
    pub fn scale_by_parts(&self, kernels: &Kernels, parts: &[f32], row: &mut [f32]) -> Result<()> {
        let Some(branches) = self.network.branches() else { return Ok(()) };
        ensure!(
            (parts.len(), row.len()) == (2 * self.d_model(), self.network.neurons()),
            "expected a row of the MLP's parts, and one of its neurons"
        );
        let (routed, shared) =
            row.split_at_mut(self.network.neurons_of(self.network.parts().len() - 1).start);
        for ((neurons, branch), part) in
            [routed, shared].into_iter().zip(branches).zip(parts.chunks(self.d_model()))
        {
            let scale = kernels.norm_scale(&branch.norm_after, part);
            neurons.iter_mut().for_each(|x| *x *= scale);
        }
        Ok(())
    }

    /// The projection into the activation function, unless the MLP is a mixture of experts.
    pub fn input(&self) -> Option<&Linear> {
        Some(&self.network.dense()?.input)
    }

    /// The projection that multiplies the activations, in a gated MLP without experts.
    pub fn linear(&self) -> Option<&Linear> {
        self.network.dense()?.linear.as_ref()
    }

    /// The projection from the neurons to the stream, unless the MLP is a mixture of experts.
    pub fn output(&self) -> Option<&Linear> {
        Some(&self.network.dense()?.output)
    }

    /// What the output has beside the neurons' values, if anything.
    pub fn output_bias(&self) -> Option<&[f32]> {
        self.network.dense()?.output.bias()
    }

    /// If each expert's output has a bias: the projection from the [routing](crate::SiteKind::Routing)
    /// to what those add together.
    pub fn biases_of_experts(&self) -> Option<&Linear> {
        self.network.experts()?.output_biases.as_ref()
    }

    /// What is added to the projection that multiplies the activations: 1 in gpt-oss, and else 0.
    pub fn linear_offset(&self) -> f32 {
        self.network.experts().map_or(0.0, |experts| experts.gate(0.0))
    }

    fn d_model(&self) -> usize {
        self.network.parts()[0].output.shape.outputs
    }

    /// A row for each of some neurons, from a matrix that has an output for each neuron of a part.
    fn gather(
        &self,
        neurons: impl IntoIterator<Item = usize>,
        matrix: fn(&Projections) -> Weights<'_>,
        gain: fn(&Branch) -> &[f32],
    ) -> Result<Matrix> {
        let count = self.network.neurons();
        let check = |neuron| {
            ensure!(neuron < count, "there is no neuron {neuron}: the MLP has {count} neurons");
            Ok(neuron)
        };
        let neurons: Vec<usize> = neurons.into_iter().map(check).collect::<Result<_>>()?;
        let (parts, width) = (self.network.parts(), self.network.neurons_of(0).len());
        Ok(Matrix::from_fn(neurons.len(), self.d_model(), |row, out| {
            let part = (neurons[row] / width).min(parts.len() - 1);
            let own = self.network.neurons_of(part);
            // A neuron past the last part is padding, and its weights are zeros.
            if own.contains(&neurons[row]) {
                let weights = matrix(&parts[part]).column(neurons[row] - own.start);
                out.iter_mut().zip(weights).for_each(|(out, weight)| *out = weight);
                let gain = self.network.branch_of(part).map(gain).unwrap_or_default();
                out.iter_mut().zip(gain).for_each(|(out, gain)| *out *= gain);
            }
        }))
    }
}
