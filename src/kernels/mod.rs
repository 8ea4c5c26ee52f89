//! The arithmetic, for tools that want only that.
//!
//! Every kernel sums in one fixed order, so its result has the same bits on every back end, with
//! any number of threads and whatever else is in the batch. Work runs in the current rayon pool.
//!
//! ```
//! use residuum::kernels::{Dtype, Kernels, Layout, Matrix, Weights};
//!
//! let stored: Vec<u8> = [1.0f32, 2.0, 3.0, 4.0].iter().flat_map(|w| w.to_le_bytes()).collect();
//! let weights = Weights::new(&stored, Dtype::F32, Layout::InOut, 2, 2)?;
//! let mut out = Matrix::default();
//! Kernels::default().matmul(&[1.0, 10.0], weights, &mut out)?;
//! assert_eq!(out.get(0), Some(&[31.0, 42.0][..]));
//! # Ok::<(), residuum::Error>(())
//! ```
#![allow(unsafe_code)]

mod activation;
mod attention;
mod buffer;
mod dense;
mod exp;
mod isa;
mod machine;
mod matmul;
mod matrix;
mod norm;
mod rotary;
mod scratch;
mod simd;
mod slopes;
mod softmax;
#[cfg(test)]
mod tests;
mod tile;
mod transpose;
mod weights;

pub use activation::Activation;
pub(crate) use attention::{Attention, Sequences};
use isa::Backend;
pub use isa::Isa;
pub(crate) use matmul::Epilogue;
pub use matrix::Matrix;
pub use norm::Norm;
pub(crate) use rotary::Rotary;
pub(crate) use weights::Shape;
pub use weights::{Dtype, Layout, Weights};

use crate::{Result, error::ensure};

/// One back end's kernels, and the scratch memory that they reuse from call to call.
#[derive(Debug)]
pub struct Kernels {
    backend: Backend,
    pool: scratch::Pool,
}

/// The widest back end that this CPU has.
impl Default for Kernels {
    fn default() -> Self {
        Self { backend: Backend::best(), pool: scratch::Pool::default() }
    }
}

/// The same back end, with scratch memory of its own.
impl Clone for Kernels {
    fn clone(&self) -> Self {
        Self { backend: self.backend, pool: scratch::Pool::default() }
    }
}

impl Kernels {
    /// The kernels of one back end.
    ///
    /// # Errors
    /// If this CPU lacks it.
    pub fn new(isa: Isa) -> Result<Self> {
        Ok(Self { backend: Backend::new(isa)?, pool: scratch::Pool::default() })
    }

    /// The back end.
    pub fn isa(&self) -> Isa {
        self.backend.isa()
    }

    /// Sets `out` to `input · weights`, where `input` holds its rows one after another.
    ///
    /// # Errors
    /// If `input` is not a whole number of rows.
    pub fn matmul(&self, input: &[f32], weights: Weights, out: &mut Matrix) -> Result<()> {
        let width = weights.shape().inputs;
        ensure!(
            input.len().is_multiple_of(width),
            "{} values are not rows of {width}",
            input.len()
        );
        self.product(
            input.len() / width,
            |row| &input[row * width..][..width],
            weights,
            Epilogue::default(),
            out,
        );
        Ok(())
    }

    /// Applies an activation function in place.
    pub fn activate(&self, activation: Activation, values: &mut [f32]) {
        self.backend.run(activation.on(values));
    }

    /// Normalises one row into `out`.
    ///
    /// # Errors
    /// If either slice differs in length from the norm's gain.
    pub fn normalize(&self, norm: &Norm, row: &[f32], out: &mut [f32]) -> Result<()> {
        let width = norm.gain.len();
        ensure!(row.len() == width && out.len() == width, "the norm takes rows of {width} values");
        self.backend.run(norm::Normalize(norm, row, out));
        Ok(())
    }

    /// Sets `out` to `count` normalised rows of the norm's width.
    pub(crate) fn normalize_rows<'a>(
        &self,
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
        norm: &Norm,
        out: &mut Matrix,
    ) {
        out.reshape(count, norm.gain.len());
        out.for_each_row(|row, out| self.backend.run(norm::Normalize(norm, input(row), out)));
    }

    /// [`normalize_rows`](Self::normalize_rows), into a new matrix.
    pub(crate) fn normalized<'a>(
        &self,
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
        norm: &Norm,
    ) -> Matrix {
        let mut out = Matrix::default();
        self.normalize_rows(count, input, norm, &mut out);
        out
    }

    /// `ln Σ exp(logit)`, which turns logits into log probabilities. NaN if any logit is.
    pub fn log_sum_exp(&self, logits: &[f32]) -> f64 {
        self.backend.run(softmax::LogSumExp(logits, None))
    }

    /// [`log_sum_exp`](Self::log_sum_exp), and weights in proportion to the probabilities.
    pub(crate) fn distribution(&self, logits: &[f32]) -> (f64, Vec<f32>) {
        let mut weights = vec![0.0; logits.len()];
        (self.backend.run(softmax::LogSumExp(logits, Some(&mut weights))), weights)
    }
}
