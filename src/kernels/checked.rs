//! The public calls on whole matrices. Each checks its shapes, and then runs the kernel that the
//! engine runs, so its result has the same bits.

use std::ops::{Index, IndexMut, Range};

use super::{Kernels, Matrix, Norm, Weights};
use crate::{Result, error::ensure};

impl Matrix {
    /// A copy of some rows, each of `columns` values.
    ///
    /// # Errors
    /// If a row has another length.
    pub fn stack<'a>(columns: usize, rows: impl IntoIterator<Item = &'a [f32]>) -> Result<Self> {
        let rows: Vec<_> = rows.into_iter().collect();
        check_widths(&rows, columns)?;
        Ok(Self::from_rows(columns, rows))
    }

    /// A matrix of one row.
    pub fn of_row(row: &[f32]) -> Self {
        Self::from_rows(row.len(), [row])
    }

    /// A copy of the first `count` rows, or of all if there are fewer.
    #[must_use]
    pub fn first_rows(&self, count: usize) -> Self {
        Self::from_rows(self.columns(), self.iter().take(count))
    }

    /// One row, to be changed, if there is such a row.
    pub fn get_mut(&mut self, row: usize) -> Option<&mut [f32]> {
        (row < self.rows()).then(|| self.row_mut(row))
    }

    /// Adds another matrix to this one.
    ///
    /// # Errors
    /// If their shapes differ.
    pub fn add_matrix(&mut self, other: &Self) -> Result<()> {
        let shape = [self.rows(), self.columns()];
        let other_shape = [other.rows(), other.columns()];
        ensure!(shape == other_shape, "a matrix of {other_shape:?} cannot be added to {shape:?}");
        self.add(other);
        Ok(())
    }
}

/// A row. Like a slice, it panics if there is none; [`Matrix::get`] does not.
impl Index<usize> for Matrix {
    type Output = [f32];

    #[inline]
    fn index(&self, row: usize) -> &[f32] {
        self.get(row).expect("the matrix has no such row")
    }
}

impl IndexMut<usize> for Matrix {
    #[inline]
    fn index_mut(&mut self, row: usize) -> &mut [f32] {
        self.get_mut(row).expect("the matrix has no such row")
    }
}

impl Weights<'_> {
    /// The type in which they are stored.
    pub fn dtype(&self) -> super::Dtype {
        self.shape().dtype
    }

    /// The width of the rows that these weights multiply.
    pub fn input_count(&self) -> usize {
        self.shape().inputs
    }

    /// The width of the product's rows.
    pub fn output_count(&self) -> usize {
        self.shape().outputs
    }

    /// The weights from some of the inputs, such as one head's rows of `W_O`. Nothing is copied.
    ///
    /// # Errors
    /// As for [`slice_outputs`](Self::slice_outputs).
    pub fn slice_inputs(self, inputs: Range<usize>) -> Result<Self> {
        self.transposed().check_slice(&inputs)?;
        Ok(self.inputs(inputs))
    }

    /// The weights to some of the outputs, such as one head's columns of `W_Q`. Nothing is copied.
    ///
    /// # Errors
    /// If there are no such outputs. Where the file interleaves the heads of several projections, as
    /// GPT-NeoX's does, a range must also start at a head or stay within one.
    pub fn slice_outputs(self, outputs: Range<usize>) -> Result<Self> {
        self.check_slice(&outputs)?;
        Ok(self.outputs(outputs))
    }

    fn check_slice(&self, outputs: &Range<usize>) -> Result<()> {
        let count = self.output_count();
        ensure!(
            outputs.start <= outputs.end && outputs.end <= count,
            "{outputs:?} is not a range within 0..{count}"
        );
        ensure!(
            self.shape().can_slice(outputs),
            "these weights are stored head by head, and {outputs:?} starts inside a head and leaves it"
        );
        Ok(())
    }

    /// A row for each of some outputs, with its weights from every input, widened to `f32`.
    ///
    /// # Errors
    /// If there is no such output.
    pub fn gather_outputs(self, outputs: impl IntoIterator<Item = usize>) -> Result<Matrix> {
        let count = self.output_count();
        let existing = |output| {
            ensure!(output < count, "there is no output {output} among {count}");
            Ok(output)
        };
        Ok(self.columns(outputs.into_iter().map(existing).collect::<Result<Vec<_>>>()?))
    }
}

impl Norm {
    /// What each normalised value is multiplied by.
    pub fn gain(&self) -> &[f32] {
        &self.gain
    }

    /// What is then added. It is all zeros if the model has no bias here.
    pub fn bias(&self) -> &[f32] {
        &self.bias
    }

    /// Whether a row's mean is removed first, as in LayerNorm and not in RMSNorm.
    pub fn is_centred(&self) -> bool {
        self.centred
    }

    /// What is added to the variance before its root is taken.
    pub fn epsilon(&self) -> f64 {
        self.epsilon
    }
}

/// A softmax before its division. See [`Kernels::exponentiate`].
///
/// ```
/// let softmax = residuum::kernels::Kernels::default().exponentiate(&[2.0, 2.0]);
/// assert!((softmax.log_sum - (2.0 + 2f64.ln())).abs() < 1e-6);
/// assert_eq!(softmax.weights[0], softmax.weights[1]);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Exponentials {
    /// `ln Σ exp(logit)`.
    pub log_sum: f64,
    /// Weights in proportion to the probabilities. Dividing by their sum gives the softmax.
    pub weights: Vec<f32>,
}

impl Kernels {
    /// `input · weights`.
    ///
    /// # Errors
    /// If the rows are not as wide as the weights have inputs.
    pub fn multiply(&self, input: &Matrix, weights: Weights) -> Result<Matrix> {
        check_width(input.columns(), weights.input_count())?;
        check_size(input.rows(), weights.output_count())?;
        Ok(self.times(input, weights))
    }

    /// `a · bᵀ`: the dot product of each row of `a` with each row of `b`.
    ///
    /// # Errors
    /// If the two differ in width.
    pub fn multiply_transposed(&self, a: &Matrix, b: &Matrix) -> Result<Matrix> {
        self.multiply(a, b.weights().transposed())
    }

    /// `rows · weights + bias`, for rows that may lie anywhere.
    ///
    /// # Errors
    /// If a row is not as wide as the weights have inputs, or the bias as they have outputs.
    pub fn multiply_rows<'a>(
        &self,
        rows: impl IntoIterator<Item = &'a [f32]>,
        weights: Weights,
        bias: Option<&[f32]>,
    ) -> Result<Matrix> {
        let rows: Vec<_> = rows.into_iter().collect();
        check_widths(&rows, weights.input_count())?;
        check_widths(bias.as_slice(), weights.output_count())?;
        check_size(rows.len(), weights.output_count())?;
        let mut product = self.affine(rows.len(), |row| rows[row], weights, bias);
        // Without inputs no kernel runs, so nothing has added the bias.
        if let Some(bias) = bias.filter(|_| weights.input_count() == 0) {
            product.for_each_row(|_, row| row.copy_from_slice(bias));
        }
        Ok(product)
    }

    /// Normalises each row of a matrix.
    ///
    /// # Errors
    /// If the rows are not as wide as the norm.
    pub fn normalize_matrix(&self, norm: &Norm, input: &Matrix) -> Result<Matrix> {
        check_width(input.columns(), norm.gain.len())?;
        Ok(self.normalized(input.rows(), |row| input.row(row), norm))
    }

    /// What a norm multiplies a row by, after any centring and before its gain.
    ///
    /// # Errors
    /// If the row is not as wide as the norm.
    pub fn scale_of_norm(&self, norm: &Norm, row: &[f32]) -> Result<f32> {
        check_width(row.len(), norm.gain.len())?;
        Ok(self.norm_scale(norm, row))
    }

    /// Turns the gradient of a norm's output into that of its `input`, in place.
    ///
    /// # Errors
    /// If either slice is not as wide as the norm.
    pub fn norm_backward(&self, norm: &Norm, input: &[f32], gradient: &mut [f32]) -> Result<()> {
        check_widths(&[input, gradient], norm.gain.len())?;
        self.normalize_back(norm, input, gradient);
        Ok(())
    }

    /// [`log_sum_exp`](Self::log_sum_exp), with the exponentials that it sums.
    pub fn exponentiate(&self, logits: &[f32]) -> Exponentials {
        let (log_sum, weights) = self.distribution(logits);
        Exponentials { log_sum, weights }
    }
}

fn check_width(width: usize, expected: usize) -> Result<()> {
    ensure!(width == expected, "expected rows of {expected} values, not {width}");
    Ok(())
}

fn check_widths(rows: &[&[f32]], expected: usize) -> Result<()> {
    rows.iter().try_for_each(|row| check_width(row.len(), expected))
}

fn check_size(rows: usize, columns: usize) -> Result<()> {
    ensure!(
        Matrix::buffer_len(rows, columns).is_some(),
        "a result of {rows} by {columns} values is too large for any memory"
    );
    Ok(())
}
