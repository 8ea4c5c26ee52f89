//! The values of one site, or of one term of the residual sum.

use std::{ops::Range, sync::Arc};

use rayon::prelude::*;

use crate::{Result, error::ensure, kernels::Matrix};

/// Values that one task copies, at the least.
pub(in crate::engine) const COPY_TASK: usize = 1 << 15;

/// A row of values for each position of a prompt. Clones share their values.
///
/// [`SiteKind`](crate::SiteKind) gives the shape of a row. Where it has heads, they lie one after
/// another. A pattern is therefore `[query, head, key]`.
///
/// ```
/// let table = residuum::Activations::new(vec![1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 3)?;
/// assert_eq!(table.positions(), 2);
/// assert_eq!(table.get(1), Some(&[4.0, 5.0, 6.0][..]));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activations {
    width: usize,
    values: Arc<Vec<f32>>,
}

impl Activations {
    /// Rows of `width` values, one after another: for patching in values from elsewhere.
    ///
    /// # Errors
    /// If `values` is not a whole number of rows.
    pub fn new(values: Vec<f32>, width: usize) -> Result<Self> {
        let count = values.len();
        ensure!(width > 0 && count.is_multiple_of(width), "{count} values are not rows of {width}");
        Ok(Self::of_whole_rows(values, width))
    }

    pub(crate) fn of_whole_rows(values: Vec<f32>, width: usize) -> Self {
        Self { width, values: Arc::new(values) }
    }

    pub(crate) fn zeros(positions: usize, width: usize) -> Self {
        Self::of_whole_rows(vec![0.0; positions * width], width)
    }

    /// A table that `fill` writes. It is given each row's index and the row as zeros. The cores share
    /// a large table, since the first write to each page of new memory is slow.
    pub(crate) fn from_fn(
        positions: usize,
        width: usize,
        fill: &(dyn Fn(usize, &mut [f32]) + Sync),
    ) -> Self {
        let mut values = vec![0.0; positions * width];
        let rows = values.par_chunks_mut(width.max(1)).with_min_len(COPY_TASK / width.max(1) + 1);
        rows.enumerate().for_each(|(index, row)| fill(index, row));
        Self::of_whole_rows(values, width)
    }

    /// Some rows of a matrix.
    pub(crate) fn of(matrix: &Matrix, rows: Range<usize>) -> Self {
        let rows: Vec<_> = rows.map(|row| matrix.row(row)).collect();
        Self::of_whole_rows(rows.concat(), matrix.columns())
    }

    /// The number of rows.
    pub fn positions(&self) -> usize {
        self.values.len() / self.width.max(1)
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Every row, one after another.
    pub fn as_slice(&self) -> &[f32] {
        &self.values
    }

    /// Every row, to be changed. Values that a clone shares are copied first.
    pub fn as_mut_slice(&mut self) -> &mut [f32] {
        Arc::make_mut(&mut self.values).as_mut_slice()
    }

    /// Every row, one after another, without a copy unless a clone shares them.
    pub fn into_vec(self) -> Vec<f32> {
        Arc::unwrap_or_clone(self.values)
    }

    /// The row of one position, if there is such a position.
    pub fn get(&self, position: usize) -> Option<&[f32]> {
        self.values.get(position.checked_mul(self.width)?..)?.get(..self.width)
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> + DoubleEndedIterator {
        self.values.chunks_exact(self.width.max(1))
    }

    pub(crate) fn row(&self, position: usize) -> &[f32] {
        &self.values[position * self.width..][..self.width]
    }
}

/// The row of a position. Like a slice, it panics if there is none; [`Activations::get`] does not.
impl std::ops::Index<usize> for Activations {
    type Output = [f32];

    fn index(&self, position: usize) -> &[f32] {
        self.row(position)
    }
}

impl From<&Activations> for Vec<f32> {
    fn from(table: &Activations) -> Self {
        table.as_slice().to_vec()
    }
}

impl From<&Matrix> for Activations {
    fn from(matrix: &Matrix) -> Self {
        Self::of(matrix, 0..matrix.rows())
    }
}

/// Equality of bit patterns, under which an untouched NaN is still untouched.
pub(in crate::engine) fn same_bits(a: &[f32], b: &[f32]) -> bool {
    bytemuck::cast_slice::<_, u32>(a) == bytemuck::cast_slice::<_, u32>(b)
}
