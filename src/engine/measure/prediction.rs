//! A clean prediction, as a divergence is measured from it.

use crate::{Model, Reservation, kernels::Kernels, random::Random};

/// The distribution of the next token at one position.
pub(super) struct Prediction {
    pub logits: Vec<f32>,
    /// In proportion to the probabilities.
    weights: Vec<f32>,
    total: f64,
    log_sum: f64,
    _memory: Reservation,
}

impl Prediction {
    /// The memory of one. A divergence over a corpus holds one for each token of a chunk.
    pub fn bytes(model: &Model) -> usize {
        2 * model.dims().vocab * size_of::<f32>()
    }

    pub fn new(model: &Model, logits: &[f32]) -> Self {
        let (log_sum, weights) = model.kernels().distribution(logits);
        let total = weights.iter().copied().map(f64::from).sum();
        let _memory = model.count_memory(Self::bytes(model));
        Self { logits: logits.to_vec(), weights, total, log_sum, _memory }
    }

    pub fn probabilities(&self) -> impl Iterator<Item = f64> {
        self.weights.iter().map(|&weight| f64::from(weight) / self.total)
    }

    /// KL(this ‖ the softmax of some logits), in nats.
    pub fn divergence(&self, kernels: &Kernels, logits: &[f32]) -> f64 {
        let pairs = self.logits.iter().zip(logits);
        let gaps = pairs.map(|(&clean, &changed)| f64::from(clean) - f64::from(changed));
        let mean_gap = gaps.zip(self.probabilities()).map(|(gap, p)| gap * p).sum::<f64>();
        mean_gap + (kernels.log_sum_exp(logits) - self.log_sum)
    }
}

/// A random direction of the logits, along which a change's mean square is twice its divergence from
/// them. It is multiplied by `scale`.
pub(super) fn probe(kernels: &Kernels, logits: &[f32], seed: u64, scale: f64) -> Vec<f32> {
    let weights = kernels.distribution(logits).1;
    let total: f64 = weights.iter().copied().map(f64::from).sum();
    let probabilities = weights.iter().map(|&weight| f64::from(weight) / total);
    let mut random = Random::new(seed);
    let signed = |p: f64| if random.below(2) == 0 { p.sqrt() } else { -p.sqrt() };
    let draws: Vec<f64> = probabilities.clone().map(signed).collect();
    // A shift of all the logits changes nothing, so the direction must not see one.
    let sum: f64 = draws.iter().sum();
    draws.iter().zip(probabilities).map(|(draw, p)| (scale * (draw - p * sum)) as f32).collect()
}
