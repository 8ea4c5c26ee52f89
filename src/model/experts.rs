//! A mixture of experts, seen as one wide MLP most of whose neurons are zero.
//!
//! A row of neurons has a block for each expert. The blocks of the experts that the router chooses
//! hold their neurons times their weights, and the others hold zeros. So the MLP's output is that
//! row times the experts' stacked output matrices, as in a dense MLP, and whatever works on neurons
//! works here. Only the products are different: each expert takes just the rows that need it.

use std::ops::Range;

use rayon::prelude::*;

use super::{linear::Linear, projections::Projections};
use crate::kernels::{Activation, Kernels, Matrix};

/// The experts of one layer.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    /// A dense layer among layers of experts has none. It is one expert, whose weight is always 1.
    pub router: Option<Router>,
    pub each: Vec<Projections>,
    /// The width of a row of neurons, which is the same in every layer, and so may end in padding.
    pub neurons: usize,
    pub clamp: Option<Clamp>,
    /// From the experts' weights to the stream: each expert's output has a bias, which is weighted
    /// with the rest of it.
    pub output_biases: Option<Linear>,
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
}

impl Experts {
    /// Where an expert's block lies in a row of neurons.
    pub fn block(&self, expert: usize) -> Range<usize> {
        self.each[expert].neurons_at(expert)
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
    /// Turns one position's logits into the experts' weights.
    pub fn route(&self, kernels: &Kernels, logits: &mut [f32]) {
        let (probabilities, is_chosen) = self.choose(kernels, logits);
        for ((weight, probability), is_chosen) in
            logits.iter_mut().zip(probabilities).zip(is_chosen)
        {
            *weight = if is_chosen { probability as f32 } else { 0.0 };
        }
    }

    /// Turns the gradient of the weights into that of the logits, with the choice held fixed.
    pub fn route_back(&self, kernels: &Kernels, logits: &[f32], gradient: &mut [f32]) {
        let (probabilities, is_chosen) = self.choose(kernels, logits);
        let of_weights: Vec<f64> = (gradient.iter().zip(is_chosen))
            .map(|(&gradient, is_chosen)| if is_chosen { gradient.into() } else { 0.0 })
            .collect();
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
