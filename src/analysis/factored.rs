//! A matrix of low rank, kept as two thin factors.

use super::linalg;
use crate::{
    Result,
    error::ensure,
    kernels::{Kernels, Matrix},
};

/// The matrix `leftᵀ · right`, which is never formed. Each factor has a row for each inner dimension.
///
/// ```
/// use residuum::analysis::Factored;
///
/// // [[3, 6], [4, 8]], the product of a column and a row.
/// let matrix = Factored::new(&[3.0, 4.0], &[1.0, 2.0], 1)?;
/// assert!((matrix.norm() - 125f64.sqrt()).abs() < 1e-6);
/// assert_eq!(matrix.eigenvalues()?, [(11.0, 0.0)]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Factored {
    pub(super) left: Matrix,
    pub(super) right: Matrix,
    pub(super) kernels: Kernels,
}

/// A singular value decomposition: the sum of `values[i]` times the outer product of row `i` of
/// `left` and of `right`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Svd {
    /// The directions that are read.
    pub left: Matrix,
    /// The singular values, largest first.
    pub values: Vec<f64>,
    /// The directions that are written.
    pub right: Matrix,
}

impl Factored {
    /// From factors that each hold `inner` rows, one after another.
    ///
    /// # Errors
    /// If either does not.
    pub fn new(left: &[f32], right: &[f32], inner: usize) -> Result<Self> {
        let factor = |values: &[f32]| {
            let count = values.len();
            ensure!(
                count > 0 && count.is_multiple_of(inner),
                "{count} values are not {inner} rows"
            );
            Ok(Matrix::from_rows(count / inner, values.chunks(count / inner)))
        };
        Ok(Self { left: factor(left)?, right: factor(right)?, kernels: Kernels::default() })
    }

    /// The rows and the columns of the whole matrix.
    pub fn shape(&self) -> (usize, usize) {
        (self.left.columns(), self.right.columns())
    }

    /// The transpose.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self { left: self.right, right: self.left, ..self }
    }

    /// `vector · self`.
    ///
    /// # Errors
    /// If the vector's length is not the number of rows.
    pub fn apply(&self, vector: &[f32]) -> Result<Vec<f32>> {
        ensure!(
            vector.len() == self.shape().0,
            "expected {} values, not {}",
            self.shape().0,
            vector.len()
        );
        let inner = self.kernels.dots(&Matrix::from_rows(vector.len(), [vector]), &self.left);
        Ok(self.kernels.times(&inner, self.right.weights()).to_vec())
    }

    /// `self · other`.
    ///
    /// # Errors
    /// If the shapes do not agree.
    pub fn times(&self, other: &Self) -> Result<Self> {
        let (ours, theirs) = (self.shape(), other.shape());
        ensure!(ours.1 == theirs.0, "a matrix of {ours:?} cannot multiply one of {theirs:?}");
        let middle = self.kernels.dots(&self.right, &other.left);
        let right = self.kernels.times(&middle, other.right.weights());
        Ok(Self { left: self.left.clone(), right, kernels: self.kernels.clone() })
    }

    /// The Frobenius norm.
    pub fn norm(&self) -> f64 {
        let [left, right] =
            [&self.left, &self.right].map(|factor| self.kernels.dots(factor, factor));
        let terms = left.iter().flatten().zip(right.iter().flatten());
        let square: f64 = terms.map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
        square.abs().sqrt()
    }

    /// The singular values that the factors' width allows, with their vectors.
    ///
    /// # Errors
    /// If a factor is not finite.
    pub fn svd(&self) -> Result<Svd> {
        // With `left = U · S · B`, the matrix is `Bᵀ · (S · Uᵀ · right)`, and `B` is orthonormal.
        let (mut mix, scales, basis) = linalg::svd(&self.left)?;
        mix.for_each_row(|row, mix| mix.iter_mut().for_each(|x| *x *= scales[row] as f32));
        let (turn, values, right) = linalg::svd(&self.kernels.times(&mix, self.right.weights()))?;
        Ok(Svd { left: self.kernels.times(&turn, basis.weights()), values, right })
    }

    /// The real and imaginary parts of the eigenvalues that need not be zero, one for each inner dimension.
    ///
    /// # Errors
    /// If the matrix is not square, or not finite.
    pub fn eigenvalues(&self) -> Result<Vec<(f64, f64)>> {
        ensure!(self.shape().0 == self.shape().1, "a matrix of {:?} is not square", self.shape());
        linalg::eigenvalues(&self.kernels.dots(&self.right, &self.left))
    }
}
