//! The buffer that kernels write rows into.

use std::{marker::PhantomData, ops::Range};

use rayon::prelude::*;

use super::{
    buffer::Buffer,
    simd::{LANES, Line},
};
use crate::{Result, error::ensure};

/// Fewer values than this are not worth handing to another thread.
pub(super) const TASK_VALUES: usize = 16_384;

/// Rows of `f32`, each starting on a cache line. Reshaping keeps the memory, so a matrix that is
/// reused allocates only while it grows.
///
/// ```
/// use residuum::kernels::Matrix;
///
/// let mut matrix = Matrix::zeros(2, 3);
/// matrix[1][2] = 5.0;
/// assert_eq!(matrix.transposed()[2], [0.0, 5.0]);
/// assert_eq!(matrix.get(2), None);
/// ```
#[derive(Debug, Default)]
pub struct Matrix {
    data: Buffer,
    rows: usize,
    columns: usize,
    /// Lines from one row to the next.
    stride: usize,
}

impl Matrix {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// One row, if there is such a row.
    pub fn get(&self, row: usize) -> Option<&[f32]> {
        (row < self.rows).then(|| self.row(row))
    }

    /// The lines from one row to the next. It is odd, because rows that lie a power of two apart
    /// would all compete for the same few places in the cache.
    fn stride_for(columns: usize) -> usize {
        columns.div_ceil(LANES) | 1
    }

    /// The values of memory that a shape needs, or `None` if no allocation can be so large.
    pub(super) fn buffer_len(rows: usize, columns: usize) -> Option<usize> {
        // One more line leaves room to start the first row on a cache line.
        let lines = rows.checked_mul(Self::stride_for(columns))?.checked_add(1)?;
        let bytes = lines.checked_mul(size_of::<Line>())?;
        isize::try_from(bytes).is_ok().then_some(lines * LANES)
    }

    /// The most memory that a matrix of some shape takes, or `usize::MAX` if it cannot exist.
    pub fn bytes_for(rows: usize, columns: usize) -> usize {
        Self::buffer_len(rows, columns).map_or(usize::MAX, Buffer::bytes_for)
    }

    /// The memory that it has now, which is that of the largest shape that it has had.
    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.data)
    }

    /// Takes a new shape. The rows keep their values if the width stays the same and the matrix has
    /// had at least as many rows of that width before. Otherwise the values are unspecified.
    ///
    /// # Panics
    /// If no allocation can be so large, as `Vec` does. The matrix then stays as it was.
    pub(crate) fn reshape(&mut self, rows: usize, columns: usize) {
        let len = Self::buffer_len(rows, columns).expect("a matrix is too large for any memory");
        if self.data.len() < len {
            // The old memory is freed first, so that the two are never held together.
            *self = Self::default();
            self.data = Buffer::new(len);
        }
        self.rows = rows;
        self.columns = columns;
        self.stride = Self::stride_for(columns);
    }

    /// Where some rows lie in `data`, with their padding.
    #[inline]
    fn span(&self, rows: Range<usize>) -> Range<usize> {
        let bytes_to_first_line = self.data.as_ptr().addr().wrapping_neg() % size_of::<Line>();
        let start = bytes_to_first_line / size_of::<f32>();
        start + rows.start * self.stride * LANES..start + rows.end * self.stride * LANES
    }

    /// Every row with its padding.
    fn padded_mut(&mut self) -> &mut [f32] {
        // A matrix without rows may have no memory in which to look for the first line.
        if self.rows == 0 {
            return &mut [];
        }
        let span = self.span(0..self.rows);
        &mut self.data[span]
    }

    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.lines(row).as_flattened()[..self.columns]
    }

    #[inline]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let span = self.span(row..row + 1);
        &mut self.data[span][..self.columns]
    }

    /// A row with its padding, whose values are unspecified.
    #[inline]
    pub(super) fn lines(&self, row: usize) -> &[Line] {
        self.data[self.span(row..row + 1)].as_chunks().0
    }

    #[inline]
    pub(super) fn lines_mut(&mut self, row: usize) -> &mut [Line] {
        let span = self.span(row..row + 1);
        self.data[span].as_chunks_mut().0
    }

    /// Every row with its padding, and the lines from one row to the next.
    #[inline]
    pub(super) fn all_lines(&mut self) -> (&mut [Line], usize) {
        let span = self.span(0..self.rows);
        (self.data[span].as_chunks_mut().0, self.stride)
    }

    /// Every row with its padding, and the values from one row to the next.
    pub(super) fn padded(&self) -> (&[f32], usize) {
        (self.data.get(self.span(0..self.rows)).unwrap_or_default(), self.stride * LANES)
    }

    /// Every row with its padding, as an [`Epilogue`](super::Epilogue) takes its gate.
    pub(crate) fn as_gate(&self) -> &[f32] {
        self.padded().0
    }

    /// The rows, to be changed.
    pub fn rows_mut(&mut self) -> Vec<&mut [f32]> {
        let columns = self.columns;
        let stride = self.stride.max(1) * LANES;
        self.padded_mut().chunks_mut(stride).map(|row| &mut row[..columns]).collect()
    }

    /// Calls `each` on every row with its index, in parallel where there is enough to share.
    pub fn for_each_row(&mut self, each: impl Fn(usize, &mut [f32]) + Sync) {
        self.share_rows(&each);
    }

    /// This is not generic, because a copy of rayon's loop for each closure takes minutes to compile.
    fn share_rows(&mut self, each: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        if self.rows == 0 {
            return;
        }
        let columns = self.columns;
        let stride = self.stride * LANES;
        let rows = self.padded_mut().par_chunks_mut(stride).with_min_len(TASK_VALUES / stride + 1);
        rows.enumerate().for_each(|(index, row)| each(index, &mut row[..columns]));
    }

    /// Lends the matrix to several tasks at once.
    pub(super) fn share(&mut self) -> SharedMatrix<'_> {
        SharedMatrix {
            start: self.padded_mut().as_mut_ptr(),
            rows: self.rows,
            stride: self.stride * LANES,
            matrix: PhantomData,
        }
    }
}

/// A matrix that several tasks write, each in columns and rows of its own.
pub(super) struct SharedMatrix<'a> {
    start: *mut f32,
    rows: usize,
    /// Values from one row to the next.
    stride: usize,
    matrix: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only access is `part`, whose callers promise that no two parts in use overlap.
unsafe impl Sync for SharedMatrix<'_> {}

impl<'a> SharedMatrix<'a> {
    /// Rows of `columns` values that lie one after another, with no padding.
    pub fn over(values: &'a mut [f32], columns: usize) -> Self {
        let rows = values.len() / columns;
        Self { start: values.as_mut_ptr(), rows, stride: columns, matrix: PhantomData }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Some columns of a row. They may reach into the row's padding.
    ///
    /// # Safety
    /// While the result lives, no other part that overlaps it may.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees exclusive access")]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(row < self.rows && columns.start <= columns.end && columns.end <= self.stride);
        // SAFETY: the assertion keeps the part inside the matrix, which `self` borrows mutably.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.start.add(row * self.stride + columns.start),
                columns.len(),
            )
        }
    }
}

/// The number of rows of `width` values in one of a caller's slices.
pub(super) fn count_rows(what: &str, values: &[f32], width: usize) -> Result<usize> {
    let len = values.len();
    ensure!(width > 0, "{what} would have rows of no values, so their number cannot be told");
    ensure!(
        len.is_multiple_of(width),
        "expected rows of {width} values for {what}, not {len} in all"
    );
    Ok(len / width)
}

pub(super) fn check_len(what: &str, values: &[f32], expected: usize) -> Result<()> {
    let len = values.len();
    ensure!(len == expected, "expected {expected} values for {what}, not {len}");
    Ok(())
}

#[cfg(test)]
#[test]
fn a_shape_whose_size_overflows_is_refused_and_leaves_the_matrix_as_it_was() {
    // Unchecked, the number of lines would wrap round to zero in the first case, and the number of
    // values in the second. The third has more bytes than an allocation may.
    let most_lines = usize::MAX / size_of::<Line>();
    for rows in [usize::MAX, usize::MAX / LANES, most_lines / 2 + 1] {
        assert_eq!(Matrix::buffer_len(rows, 1), None);
        let mut matrix = Matrix::default();
        matrix.reshape(2, 3);
        let reshape = std::panic::AssertUnwindSafe(|| matrix.reshape(rows, 1));
        assert!(std::panic::catch_unwind(reshape).is_err());
        assert_eq!(matrix.get(1), Some(&[0.0; 3][..]));
        assert_eq!(matrix.get(2), None);
    }
}
