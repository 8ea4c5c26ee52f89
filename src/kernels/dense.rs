//! Whole matrices and vectors, for gradients and for work on weights.

use rayon::prelude::*;

use super::{
    Dtype, Epilogue, Kernels, Layout, Matrix, Shape, Update, Weights,
    matrix::check_len,
    simd::{Job, LANES, Simd},
};
use crate::Result;

impl Matrix {
    /// A matrix of zeros.
    ///
    /// # Panics
    /// If no allocation can be so large, as `vec!` does.
    pub fn zeros(rows: usize, columns: usize) -> Self {
        let mut matrix = Self::default();
        matrix.reshape(rows, columns);
        matrix
    }

    /// A matrix that `fill` writes. It is given each row's index and the row as zeros, from any thread.
    ///
    /// # Panics
    /// As for [`zeros`](Self::zeros).
    pub fn from_fn(rows: usize, columns: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Self {
        let mut matrix = Self::zeros(rows, columns);
        matrix.for_each_row(fill);
        matrix
    }

    pub(crate) fn from_rows<'a>(columns: usize, rows: impl IntoIterator<Item = &'a [f32]>) -> Self {
        let rows: Vec<_> = rows.into_iter().collect();
        Self::from_fn(rows.len(), columns, |row, out| out.copy_from_slice(rows[row]))
    }

    /// The rows, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[f32]> + Clone {
        (0..self.rows()).map(|row| self.row(row))
    }

    /// Every row, one after another.
    pub fn to_vec(&self) -> Vec<f32> {
        self.iter().collect::<Vec<_>>().concat()
    }

    /// The matrix as the right side of a product.
    pub fn weights(&self) -> Weights<'_> {
        let (values, stride) = self.padded();
        let whole = Shape::new(Dtype::F32, Layout::InOut, self.rows(), stride);
        whole.outputs(0..self.columns()).over(bytemuck::cast_slice(values))
    }

    /// A copy whose rows are this matrix's columns.
    #[must_use]
    pub fn transposed(&self) -> Self {
        let mut out = Self::zeros(self.columns(), self.rows());
        // A task fills 16 new rows, so that it uses all of each cache line that it reads.
        let mut rows = out.rows_mut();
        rows.par_chunks_mut(LANES)
            .with_min_len(4096 / self.rows().max(1) + 1)
            .enumerate()
            .for_each(|(block, out)| {
                for (index, row) in self.iter().enumerate() {
                    out.iter_mut().zip(&row[block * LANES..]).for_each(|(out, &x)| out[index] = x);
                }
            });
        out
    }

    /// Calls `each` on every value, with the value at the same place in `other`.
    pub(crate) fn update(&mut self, other: &Self, each: impl Fn(&mut f32, f32) + Sync) {
        self.for_each_row(|index, row| {
            row.iter_mut().zip(other.row(index)).for_each(|(x, &other)| each(x, other));
        });
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.update(other, |sum, x| *sum += x);
    }
}

impl Clone for Matrix {
    fn clone(&self) -> Self {
        Self::from_rows(self.columns(), self.iter())
    }
}

impl Weights<'_> {
    /// The same weights, from outputs to inputs. Nothing is copied.
    #[must_use]
    pub fn transposed(self) -> Self {
        self.viewed(self.shape().transposed(), Update::transposed)
    }

    pub(crate) fn inputs(self, range: std::ops::Range<usize>) -> Self {
        self.transposed().outputs(range).transposed()
    }

    pub(crate) fn outputs(self, range: std::ops::Range<usize>) -> Self {
        self.viewed(self.shape().outputs(range.clone()), |update| update.outputs(range))
    }

    /// A row for each of some outputs, with its weights from every input.
    pub(crate) fn columns(self, outputs: impl IntoIterator<Item = usize>) -> Matrix {
        let outputs: Vec<_> = outputs.into_iter().collect();
        Matrix::from_fn(outputs.len(), self.shape().inputs, |row, out| {
            self.copy_column(outputs[row], out);
        })
    }
}

impl Kernels {
    /// `input · weights`.
    pub(crate) fn times(&self, input: &Matrix, weights: Weights) -> Matrix {
        self.affine(input.rows(), |row| input.row(row), weights, None)
    }

    /// `a · bᵀ`: each row of one with each row of the other.
    pub(crate) fn dots(&self, a: &Matrix, b: &Matrix) -> Matrix {
        self.times(a, b.weights().transposed())
    }

    /// `count` rows of `input · weights + bias`.
    pub(crate) fn affine<'a>(
        &self,
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
        weights: Weights,
        bias: Option<&[f32]>,
    ) -> Matrix {
        let mut out = Matrix::zeros(count, weights.shape().outputs);
        if weights.shape().inputs > 0 && weights.shape().outputs > 0 {
            self.product(count, input, weights, Epilogue { bias, ..Epilogue::default() }, &mut out);
        }
        out
    }

    /// `Σ aᵢbᵢ`, summed as a norm's row is.
    ///
    /// # Errors
    /// If the slices differ in length.
    pub fn dot(&self, a: &[f32], b: &[f32]) -> Result<f32> {
        check_len("the second vector", b, a.len())?;
        Ok(self.sum_products(a, b))
    }

    /// [`dot`](Self::dot), for slices that are known to have one length.
    pub(crate) fn sum_products(&self, a: &[f32], b: &[f32]) -> f32 {
        self.backend.run(Dot(a, &b[..a.len()]))
    }

    /// With `δ` for `new − old`: `gradient · δ` and `δ · δ`. The slices have one length.
    pub(crate) fn change_along(&self, new: &[f32], old: &[f32], gradient: &[f32]) -> [f32; 2] {
        if let ([new], [old], [gradient]) = (new, old, gradient) {
            // One neuron is not worth the call into a back end.
            return [gradient * (new - old), (new - old) * (new - old)];
        }
        self.backend.run(ChangeAlong([new, old, gradient]))
    }

    /// `sum += factor · values`.
    ///
    /// # Errors
    /// If the slices differ in length.
    pub fn add_scaled(&self, sum: &mut [f32], factor: f32, values: &[f32]) -> Result<()> {
        check_len("what is added", values, sum.len())?;
        self.add_multiple(sum, factor, values);
        Ok(())
    }

    /// [`add_scaled`](Self::add_scaled), for slices that are known to have one length.
    pub(crate) fn add_multiple(&self, sum: &mut [f32], factor: f32, values: &[f32]) {
        let values = &values[..sum.len()];
        self.backend.run(AddScaled(sum, factor, values));
    }

    /// [`add_scaled`](Self::add_scaled) for many short terms, each with the place in `sum` where it
    /// starts. The back end is chosen only once, which costs as much as a term does.
    pub(crate) fn add_each_scaled<'a>(
        &self,
        sum: &mut [f32],
        terms: impl Iterator<Item = (usize, f32, &'a [f32])>,
    ) {
        self.backend.run(AddEachScaled(sum, terms));
    }
}

struct Dot<'a>(&'a [f32], &'a [f32]);

impl Job for Dot<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let Self(a, b) = self;
        let (a_lines, a_rest) = a.as_chunks();
        let (b_lines, b_rest) = b.as_chunks();
        let mut sum = simd.splat(0.0);
        for (a, b) in a_lines.iter().zip(b_lines) {
            sum = simd.load(a).mul_add(simd.load(b), sum);
        }
        if !a_rest.is_empty() {
            sum = simd.load_part(a_rest, 0.0).mul_add(simd.load_part(b_rest, 0.0), sum);
        }
        sum.sum()
    }
}

struct ChangeAlong<'a>([&'a [f32]; 3]);

impl Job for ChangeAlong<'_> {
    type Output = [f32; 2];

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> [f32; 2] {
        let [new, old, gradient] = self.0.map(<[f32]>::as_chunks);
        let [mut along, mut squares] = [simd.splat(0.0); 2];
        for ((new, old), gradient) in new.0.iter().zip(old.0).zip(gradient.0) {
            let change = simd.load(new) - simd.load(old);
            along = change.mul_add(simd.load(gradient), along);
            squares = change.mul_add(change, squares);
        }
        if !new.1.is_empty() {
            let change = simd.load_part(new.1, 0.0) - simd.load_part(old.1, 0.0);
            along = change.mul_add(simd.load_part(gradient.1, 0.0), along);
            squares = change.mul_add(change, squares);
        }
        [along.sum(), squares.sum()]
    }
}

struct AddScaled<'a>(&'a mut [f32], f32, &'a [f32]);

impl Job for AddScaled<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(sum, factor, values) = self;
        let (sum_lines, sum_rest) = sum.as_chunks_mut();
        let (value_lines, value_rest) = values.as_chunks();
        let factor = simd.splat(factor);
        for (sum, values) in sum_lines.iter_mut().zip(value_lines) {
            *sum = factor.mul_add(simd.load(values), simd.load(sum)).line();
        }
        if !sum_rest.is_empty() {
            let values = simd.load_part(value_rest, 0.0);
            factor.mul_add(values, simd.load_part(sum_rest, 0.0)).store_part(sum_rest);
        }
    }
}

struct AddEachScaled<'a, T>(&'a mut [f32], T);

impl<'a, T: Iterator<Item = (usize, f32, &'a [f32])>> Job for AddEachScaled<'_, T> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(sum, terms) = self;
        for (start, factor, values) in terms {
            AddScaled(&mut sum[start..][..values.len()], factor, values).run(simd);
        }
    }
}
