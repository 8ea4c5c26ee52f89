//! LayerNorm and RMSNorm.
//!
//! A sum over a row keeps 16 running sums, element `i` going to lane `i mod 16`, and then adds the
//! lanes with [`Vector::sum`](super::simd::Vector::sum).

use std::borrow::Cow;

use rayon::prelude::*;

use super::{
    Kernels, Matrix,
    matrix::{TASK_VALUES, check_len, count_rows},
    simd::{Job, Simd},
};
use crate::{Result, error::ensure};

/// A norm with its weights.
///
/// ```
/// use residuum::kernels::{Kernels, Norm};
///
/// let norm = Norm::rms(vec![1.0, 3.0], 0.0);
/// let mut normed = [0.0; 2];
/// Kernels::default().normalize(&norm, &[2.0, 2.0], &mut normed)?;
/// assert_eq!(normed, norm.gain());
/// # Ok::<(), residuum::Error>(())
/// ```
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
    pub fn layer(gain: Vec<f32>, bias: Vec<f32>, epsilon: f64) -> Result<Self> {
        ensure!(gain.len() == bias.len(), "{} gains, but {} biases", gain.len(), bias.len());
        Ok(Self { centred: true, epsilon, gain, bias })
    }

    /// RMSNorm: `x / √(mean square + epsilon) · gain`.
    pub fn rms(gain: Vec<f32>, epsilon: f64) -> Self {
        Self { centred: false, epsilon, bias: vec![0.0; gain.len()], gain }
    }

    /// What this norm makes of one term of its input, if its scale is held: the term is centred,
    /// scaled and multiplied by the gain. The bias belongs to no term.
    pub(crate) fn apply_with_scale(&self, scale: f32, term: &mut [f32]) {
        let mean = if self.centred { term.iter().sum::<f32>() / term.len() as f32 } else { 0.0 };
        term.iter_mut().zip(&self.gain).for_each(|(x, gain)| *x = (*x - mean) * scale * gain);
    }

    /// This norm up to where its gain and bias come in.
    pub(crate) fn without_gain(&self) -> Self {
        let width = self.gain.len();
        // Adding −0 changes no bit, whereas adding 0 would turn −0 into 0.
        Self { gain: vec![1.0; width], bias: vec![-0.0; width], ..*self }
    }
}

impl Kernels {
    /// Normalises each of some rows into `out`.
    ///
    /// # Errors
    /// If they are not whole rows of the norm's width, or `out` has another length.
    pub fn normalize(&self, norm: &Norm, rows: &[f32], out: &mut [f32]) -> Result<()> {
        let width = norm.gain.len();
        count_rows("the norm's input", rows, width)?;
        check_len("its output", out, rows.len())?;
        let rows = rows.par_chunks(width).zip(out.par_chunks_mut(width));
        rows.with_min_len(TASK_VALUES / width + 1)
            .for_each(|(row, out)| self.backend.run(Normalize(norm, row, out)));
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
        out.for_each_row(|row, out| self.backend.run(Normalize(norm, input(row), out)));
    }

    /// Normalises each part of a row that is as wide as the norm: each head, or the whole row.
    pub(crate) fn normalize_parts(&self, norm: &Norm, row: &[f32], out: &mut [f32]) {
        let width = norm.gain.len();
        for (part, out) in row.chunks(width).zip(out.chunks_mut(width)) {
            self.backend.run(Normalize(norm, part, out));
        }
    }

    /// A row after [`normalize_parts`](Self::normalize_parts), or without a norm as it is.
    pub(crate) fn parts_under<'a>(&self, norm: Option<&Norm>, row: &'a [f32]) -> Cow<'a, [f32]> {
        let mut out = Cow::Borrowed(row);
        norm.inspect(|norm| self.normalize_parts(norm, row, out.to_mut()));
        out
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
}

/// What is subtracted from a row, and what it is then multiplied by.
#[inline(always)]
pub(super) fn mean_and_scale<S: Simd>(simd: S, norm: &Norm, x: &[f32]) -> (f32, f32) {
    let (lines, rest) = x.as_chunks();
    let width = x.len() as f32;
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
    // If the squares overflow, the scale would be zero and the output would be the bias, which looks
    // like a sound result. NaN makes the fault show.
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
        let (mean, scale) = mean_and_scale(simd, norm, x);
        let (x_lines, x_rest) = x.as_chunks();
        let (gain_lines, gain_rest) = norm.gain.as_chunks();
        let (bias_lines, bias_rest) = norm.bias.as_chunks();
        let (out_lines, out_rest) = out.as_chunks_mut();
        for (((out, x), gain), bias) in
            out_lines.iter_mut().zip(x_lines).zip(gain_lines).zip(bias_lines)
        {
            let normalized = (simd.load(x) - mean) * scale;
            *out = normalized.mul_add(simd.load(gain), simd.load(bias)).line();
        }
        if !x_rest.is_empty() {
            let normalized = (simd.load_part(x_rest, mean) - mean) * scale;
            let gain = simd.load_part(gain_rest, 0.0);
            let bias = simd.load_part(bias_rest, 0.0);
            normalized.mul_add(gain, bias).store_part(out_rest);
        }
    }
}
