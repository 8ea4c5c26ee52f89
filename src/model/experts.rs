//! A mixture of experts, seen as one wide MLP most of whose neurons are zero.
//!
//! A row of neurons has a block for each expert. The blocks of the experts that the router chooses
//! hold their neurons times their weights, and the others hold zeros. So the MLP's output is that
//! row times the experts' stacked output matrices, as in a dense MLP, and whatever works on neurons
//! works here. Only the products are different: each expert takes just the rows that need it.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    description::{Description, Setting},
    linear::Linear,
    projections::Projections,
};
use crate::kernels::{Activation, Kernels, Matrix, Norm, Weights};

/// The experts of one layer.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    /// A dense layer among layers of experts has none. It is one expert, whose weight is always 1.
    pub router: Option<Router>,
    /// A shared expert comes last, and may have another width.
    pub each: Vec<Projections>,
    /// The width of a row of neurons, which is the same in every layer, and so may end in padding.
    pub neurons: usize,
    pub clamp: Option<Clamp>,
    /// From the experts' weights to the stream: each expert's output has a bias, which is weighted
    /// with the rest of it.
    pub output_biases: Option<Linear>,
    /// The routed experts', and then the shared one's.
    pub branches: Option<[Branch; 2]>,
}

/// In Gemma 4 the routed experts lie between two norms, and the shared one between two others. The norms
/// before them differ only in their gains, so the MLP's own has none.
#[derive(Clone, Debug)]
pub(crate) struct Branch {
    pub gain: Vec<f32>,
    pub norm_after: Norm,
}

/// gpt-oss's neurons. With `x = min(pre, limit)`, one is
/// `activation(steepness · x) / steepness · (clamp(linear, ±limit) + 1)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Clamp {
    pub limit: f32,
    pub steepness: f32,
}

impl Clamp {
    /// Adding `x · 0` turns an infinite value into NaN, which the limit would otherwise hide.
    fn within(self, least: f32, x: f32) -> f32 {
        x.max(least).min(self.limit) + x * 0.0
    }

    fn steepen(self, pre: &mut [f32]) {
        pre.iter_mut().for_each(|x| *x = self.within(f32::MIN, *x) * self.steepness);
    }
}

/// Chooses the experts with the highest logits, and weights them by a softmax.
#[derive(Clone, Debug)]
pub(crate) struct Router {
    pub logits: Linear,
    /// How many experts a position gets.
    pub chosen: usize,
    /// Whether the softmax is over the chosen experts only, so that their weights sum to 1.
    pub renormalizes: bool,
    /// What its input is multiplied by.
    pub gain: Option<Vec<f32>>,
    /// What each routed expert's weight is multiplied by.
    pub scales: Option<Vec<f32>>,
    pub shared: Option<Shared>,
}

/// The weight of an expert that runs at every position.
#[derive(Clone, Debug)]
pub(crate) enum Shared {
    One,
    SigmoidOf(Box<Linear>),
}

/// A product whose input is first multiplied by a gain, if there is one.
pub(super) fn gained_product<'a>(
    kernels: &Kernels,
    gain: Option<&[f32]>,
    count: usize,
    input: impl Fn(usize) -> &'a [f32] + Sync,
    weights: Weights,
    bias: Option<&[f32]>,
) -> Matrix {
    let Some(gain) = gain else { return kernels.affine(count, input, weights, bias) };
    let gained = Matrix::from_fn(count, gain.len(), |row, out| {
        out.iter_mut().zip(input(row)).zip(gain).for_each(|((out, x), gain)| *out = x * gain);
    });
    kernels.affine(count, |row| gained.row(row), weights, bias)
}

impl Experts {
    /// The plainest experts. A family sets what they have beyond this.
    pub fn new(router: Option<Router>, each: Vec<Projections>, neurons: usize) -> Self {
        Self { router, each, neurons, clamp: None, output_biases: None, branches: None }
    }

    pub(super) fn describe<'a>(&'a self, all: &mut Description<'a>) {
        let widened = |values: &'a Vec<f32>| values.iter().map(|&x| f64::from(x));
        all.matrices(&self.output_biases);
        let clamp = self.clamp.iter().flat_map(|clamp| [clamp.limit, clamp.steepness]);
        all.set(Setting::Clamp, clamp.map(f64::from));
        let Some(router) = &self.router else { return };
        all.others("routers", [&router.logits].into_iter().chain(router.gate_of_shared()));
        all.set(Setting::ChosenExperts, [router.chosen as f64]);
        all.set(Setting::Renormalizes, router.renormalizes.then_some(1.0));
        all.set(Setting::RouterScale, router.gain.iter().chain(&router.scales).flat_map(widened));
        for branch in self.branches.iter().flatten() {
            all.set(Setting::BranchGain, widened(&branch.gain));
            all.norms.push(&branch.norm_after);
        }
    }

    fn index_of_branch(&self, expert: usize) -> usize {
        usize::from(self.branches.is_some() && expert + 1 == self.each.len())
    }

    pub fn branch_of(&self, expert: usize) -> Option<&Branch> {
        Some(&self.branches.as_ref()?[self.index_of_branch(expert)])
    }

    /// Where an expert's output is added, in a row of the sum or, if there are branches, of their two sums.
    pub fn columns_of_sum(&self, expert: usize) -> Range<usize> {
        let (branch, width) = (self.index_of_branch(expert), self.each[0].output.shape.outputs);
        branch * width..(branch + 1) * width
    }

    /// One of an expert's two projections into its neurons, of some rows.
    pub fn project<'a>(
        &self,
        kernels: &Kernels,
        (expert, linear): (usize, &Linear),
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Matrix {
        let gain = self.branch_of(expert).map(|branch| &branch.gain[..]);
        gained_product(kernels, gain, count, input, linear.weights(), linear.bias())
    }

    /// Where an expert's block lies in a row of neurons.
    pub fn block(&self, expert: usize) -> Range<usize> {
        Projections::neurons_among(&self.each, expert)
    }

    /// Turns the first projection of some neurons into their first factor.
    pub fn activate(&self, kernels: &Kernels, activation: Activation, pre: &mut [f32]) {
        self.clamp.iter().for_each(|clamp| clamp.steepen(pre));
        kernels.activate(activation, pre);
        self.clamp.iter().for_each(|clamp| pre.iter_mut().for_each(|x| *x /= clamp.steepness));
    }

    /// Turns the gradient of that factor into the projection's.
    pub fn activate_back(
        &self,
        kernels: &Kernels,
        activation: Activation,
        pre: &[f32],
        gradient: &mut [f32],
    ) {
        let Some(clamp) = self.clamp else {
            return kernels.activate_back(activation, pre, gradient);
        };
        let mut steep = pre.to_vec();
        clamp.steepen(&mut steep);
        kernels.activate_back(activation, &steep, gradient);
        gradient
            .iter_mut()
            .zip(pre)
            .for_each(|(gradient, &x)| *gradient *= f32::from(x <= clamp.limit));
    }

    /// A neuron's second factor, from its second projection.
    pub fn gate(&self, linear: f32) -> f32 {
        self.clamp.map_or(linear, |clamp| clamp.within(-clamp.limit, linear) + 1.0)
    }

    /// The derivative of [`gate`](Self::gate).
    pub fn slope_of_gate(&self, linear: f32) -> f32 {
        f32::from(self.clamp.is_none_or(|clamp| linear.abs() <= clamp.limit))
    }

    /// Runs each expert on the rows that need it, and sets `out` to the sum of the results.
    ///
    /// `needs(row, expert)` chooses the rows, and `compute(expert, rows)` gives a result for each of
    /// them, which is added to the `columns(expert)` of that row. The sum is in the experts' order,
    /// so a row's bits do not depend on the other rows.
    pub fn sum_into(
        &self,
        out: &mut Matrix,
        needs: impl Fn(usize, usize) -> bool + Sync,
        columns: impl Fn(usize) -> Range<usize> + Sync,
        compute: impl Fn(usize, &[usize]) -> Matrix + Sync,
    ) {
        let count = out.rows();
        let run_expert = |expert: usize| {
            let rows: Vec<usize> = (0..count).filter(|&row| needs(row, expert)).collect();
            (!rows.is_empty()).then(|| (expert, compute(expert, &rows), rows))
        };
        let results: Vec<_> = (0..self.each.len()).into_par_iter().filter_map(run_expert).collect();
        out.for_each_row(|row, sums| {
            sums.fill(0.0);
            for (expert, result, rows) in &results {
                let Ok(index) = rows.binary_search(&row) else { continue };
                let sums = sums[columns(*expert)].iter_mut();
                sums.zip(result.row(index)).for_each(|(sum, term)| *sum += term);
            }
        });
    }
}

impl Router {
    /// The plainest router. A family sets what it has beyond this.
    pub fn new(logits: Linear, chosen: usize, renormalizes: bool) -> Self {
        Self { logits, chosen, renormalizes, gain: None, scales: None, shared: None }
    }

    /// The number of routed experts.
    pub fn routed(&self) -> usize {
        self.logits.shape.outputs
    }

    pub fn gate_of_shared(&self) -> Option<&Linear> {
        if let Some(Shared::SigmoidOf(gate)) = &self.shared { Some(gate) } else { None }
    }

    pub fn scale_of(&self, expert: usize) -> f64 {
        self.scales.as_ref().map_or(1.0, |scales| scales[expert].into())
    }

    /// A logit for each expert, for some rows of the MLP's normalised input.
    pub fn logits_of<'a>(
        &self,
        kernels: &Kernels,
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
    ) -> Matrix {
        let project = |linear: &Linear| {
            let gain = self.gain.as_deref();
            gained_product(kernels, gain, count, &input, linear.weights(), linear.bias())
        };
        let (routed, gate) = (project(&self.logits), self.gate_of_shared().map(project));
        Matrix::from_fn(count, self.routed() + usize::from(self.shared.is_some()), |row, out| {
            let gate = gate.iter().flat_map(|gate| gate.row(row));
            out.iter_mut().zip(routed.row(row).iter().chain(gate)).for_each(|(out, &x)| *out = x);
        })
    }

    /// Turns one position's logits into the experts' weights.
    pub fn route(&self, kernels: &Kernels, logits: &mut [f32]) {
        let (routed, shared) = logits.split_at_mut(self.routed());
        let (probabilities, is_chosen) = self.choose(kernels, routed);
        for (expert, weight) in routed.iter_mut().enumerate() {
            let scaled = probabilities[expert] * self.scale_of(expert);
            *weight = if is_chosen[expert] { scaled as f32 } else { 0.0 };
        }
        match self.gate_of_shared() {
            Some(_) => kernels.activate(Activation::Sigmoid, shared),
            None => shared.fill(1.0),
        }
    }

    /// Turns the gradient of the weights into that of the logits, with the choice held fixed.
    pub fn route_back(&self, kernels: &Kernels, logits: &[f32], gradient: &mut [f32]) {
        let (logits, logit_of_shared) = logits.split_at(self.routed());
        let (gradient, of_shared) = gradient.split_at_mut(self.routed());
        kernels.activate_back(Activation::Sigmoid, logit_of_shared, of_shared);
        let (probabilities, is_chosen) = self.choose(kernels, logits);
        let of_weight = |(expert, &gradient): (usize, &f32)| {
            if is_chosen[expert] { f64::from(gradient) * self.scale_of(expert) } else { 0.0 }
        };
        let of_weights: Vec<f64> = gradient.iter().enumerate().map(of_weight).collect();
        let mean: f64 = probabilities.iter().zip(&of_weights).map(|(p, g)| p * g).sum();
        for ((out, probability), of_weight) in
            gradient.iter_mut().zip(probabilities).zip(of_weights)
        {
            *out = (probability * (of_weight - mean)) as f32;
        }
    }

    /// The softmax, and whether each expert is chosen. Of equal logits, the first wins.
    fn choose(&self, kernels: &Kernels, logits: &[f32]) -> (Vec<f64>, Vec<bool>) {
        let mut ranked: Vec<usize> = (0..logits.len()).collect();
        ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
        let mut is_chosen = vec![false; logits.len()];
        ranked[..self.chosen].iter().for_each(|&expert| is_chosen[expert] = true);

        // An expert that is left out could hide a fault in its logit, so that one spoils them all.
        let is_sound = logits.iter().all(|logit| logit.is_finite());
        let exponentials = kernels.distribution(logits).1.into_iter().zip(&is_chosen);
        let counted = |(exponential, &is_chosen): (f32, &bool)| {
            if is_chosen || !self.renormalizes { f64::from(exponential) } else { 0.0 }
        };
        let exponentials: Vec<f64> = exponentials.map(counted).collect();
        let total = if is_sound { exponentials.iter().sum() } else { f64::NAN };
        (exponentials.into_iter().map(|exponential| exponential / total).collect(), is_chosen)
    }
}
