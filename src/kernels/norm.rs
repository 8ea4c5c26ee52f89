//! LayerNorm and RMSNorm.
//!
//! A sum over a row keeps 16 running sums, element `i` going to lane `i mod 16`, and then adds the
//! lanes with [`Vector::sum`](super::simd::Vector::sum).

use super::simd::{Job, Simd};

/// A norm with its weights.
#[derive(Clone, Debug)]
pub struct Norm {
    /// Whether the mean is removed first: LayerNorm, rather than RMSNorm.
    pub(crate) centred: bool,
    pub(crate) epsilon: f64,
    pub(crate) gain: Vec<f32>,
    /// Zeros, where the model has none.
    pub(crate) bias: Vec<f32>,
}

impl Norm {
    /// LayerNorm: `(x − mean) / √(variance + epsilon) · gain + bias`.
    ///
    /// # Errors
    /// If `gain` and `bias` differ in length.
    pub fn layer(gain: Vec<f32>, bias: Vec<f32>, epsilon: f64) -> crate::Result<Self> {
        crate::error::ensure!(
            gain.len() == bias.len(),
            "{} gains, but {} biases",
            gain.len(),
            bias.len()
        );
        Ok(Self { centred: true, epsilon, gain, bias })
    }

    /// RMSNorm: `x / √(mean square + epsilon) · gain`.
    pub fn rms(gain: Vec<f32>, epsilon: f64) -> Self {
        Self { centred: false, epsilon, bias: vec![0.0; gain.len()], gain }
    }
}

/// What is subtracted from a row, and what it is then multiplied by.
#[inline(always)]
pub(super) fn moments<S: Simd>(simd: S, norm: &Norm, x: &[f32]) -> (f32, f32) {
    let ((lines, rest), width) = (x.as_chunks(), x.len() as f32);
    let mut mean = 0.0;
    if norm.centred {
        let mut sum = simd.splat(0.0);
        for line in lines {
            sum = sum + simd.load(line);
        }
        mean = (sum + simd.load_part(rest, 0.0)).sum() / width;
    }
    let mut squares = simd.splat(0.0);
    for line in lines {
        let centred = simd.load(line) - mean;
        squares = centred.mul_add(centred, squares);
    }
    let last = simd.load_part(rest, mean) - mean;
    let variance = last.mul_add(last, squares).sum() / width;
    // Squares that overflow would give a scale of zero, and a plausible row of biases.
    let scale =
        if variance.is_finite() { 1.0 / (variance + norm.epsilon as f32).sqrt() } else { f32::NAN };
    (mean, scale)
}

/// Normalises the first slice into the second. Both have the norm's width.
pub(super) struct Normalize<'a>(pub &'a Norm, pub &'a [f32], pub &'a mut [f32]);

impl Job for Normalize<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(norm, x, out) = self;
        let ((lines, rest), (mean, scale)) = (x.as_chunks(), moments(simd, norm, x));
        let (gain, bias, out) = (norm.gain.as_chunks(), norm.bias.as_chunks(), out.as_chunks_mut());
        for (((out, x), gain), bias) in out.0.iter_mut().zip(lines).zip(gain.0).zip(bias.0) {
            *out = ((simd.load(x) - mean) * scale).mul_add(simd.load(gain), simd.load(bias)).line();
        }
        if !rest.is_empty() {
            ((simd.load_part(rest, mean) - mean) * scale)
                .mul_add(simd.load_part(gain.1, 0.0), simd.load_part(bias.1, 0.0))
                .store_part(out.1);
        }
    }
}
