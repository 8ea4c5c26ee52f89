//! The buffer that kernels write rows into.

use std::{marker::PhantomData, ops::Range};

use rayon::prelude::*;

use super::{
    buffer::Buffer,
    simd::{LANES, Line},
};

/// Rows of `f32`, each starting on a cache line. Reshaping keeps the memory, so a matrix that is
/// reused allocates only while it grows.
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

    /// Takes a new shape. The values are unspecified, unless only the number of rows fell or they
    /// fit in an earlier shape of the same width: then the rows keep theirs.
    pub(crate) fn reshape(&mut self, rows: usize, columns: usize) {
        // An odd stride spreads the rows of a tile over the cache's sets.
        (self.rows, self.columns, self.stride) = (rows, columns, columns.div_ceil(LANES) | 1);
        let len = (rows * self.stride + 1) * LANES;
        if self.data.len() < len {
            // Free the old memory first.
            self.data = Buffer::default();
            self.data = Buffer::new(len);
        }
    }

    #[inline]
    fn span(&self, rows: Range<usize>) -> Range<usize> {
        let start = self.data.as_ptr().addr().wrapping_neg() % size_of::<Line>() / size_of::<f32>();
        start + rows.start * self.stride * LANES..start + rows.end * self.stride * LANES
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

    pub(crate) fn rows_mut(&mut self) -> Vec<&mut [f32]> {
        let (span, columns) = (self.span(0..self.rows), self.columns);
        let rows =
            self.data.get_mut(span).unwrap_or_default().chunks_mut(self.stride.max(1) * LANES);
        rows.map(|row| &mut row[..columns]).collect()
    }

    /// Calls `each` on every row, in parallel where there is enough to share.
    pub(crate) fn for_each_row(&mut self, each: impl Fn(usize, &mut [f32]) + Sync) {
        if self.rows == 0 {
            return;
        }
        let (span, columns, stride) = (self.span(0..self.rows), self.columns, self.stride * LANES);
        let rows = self.data[span].par_chunks_mut(stride).with_min_len(16_384 / stride + 1);
        rows.enumerate().for_each(|(index, row)| each(index, &mut row[..columns]));
    }

    pub(super) fn share(&mut self) -> Shared<'_> {
        let span = self.span(0..self.rows);
        let start = self.data.get_mut(span).unwrap_or_default().as_mut_ptr();
        Shared { start, rows: self.rows, stride: self.stride * LANES, matrix: PhantomData }
    }
}

/// A matrix that several tasks write, each in columns and rows of its own.
pub(super) struct Shared<'a> {
    start: *mut f32,
    rows: usize,
    stride: usize,
    matrix: PhantomData<&'a mut Matrix>,
}

// SAFETY: the only access is `part`, whose callers promise that no two parts in use overlap.
unsafe impl Sync for Shared<'_> {}

impl Shared<'_> {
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
