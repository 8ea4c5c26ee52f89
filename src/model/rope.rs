//! The frequencies of a rotary position embedding.

use std::f64::consts::TAU;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Rope {
    pub theta: f64,
    /// How many of a head's dimensions are turned; an even number.
    pub dims: usize,
    pub llama3: Option<Llama3>,
}

/// Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Llama3 {
    pub factor: f64,
    /// The blend runs between these numbers of waves in the original context.
    pub low: f64,
    pub high: f64,
    pub original_context: f64,
}

impl Rope {
    /// Radians per position, for each pair of dimensions.
    pub fn frequencies(&self) -> Vec<f64> {
        let plain = (0..self.dims / 2)
            .map(|pair| libm::pow(self.theta, -2.0 * pair as f64 / self.dims as f64));
        let scale = |frequency: f64| {
            self.llama3.map_or(frequency, |Llama3 { factor, low, high, original_context }| {
                let kept =
                    ((original_context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            })
        };
        plain.map(scale).collect()
    }
}
