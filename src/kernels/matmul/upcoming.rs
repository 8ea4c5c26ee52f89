//! Prefetching the stored weights that will be packed next, while tiles run.
//!
//! The requests are spread evenly between the tiles' multiply-adds. A burst of them would fill the
//! core's queue of loads, and memory would then stand idle until the next.

use std::ops::Range;

use crate::kernels::{
    Layout, Weights,
    simd::{Line, prefetch},
};

const LINE: usize = size_of::<Line>();

/// A rectangle of weights, whose cache lines are counted along each stored row in turn.
pub(super) struct Upcoming<'a> {
    weights: &'a Weights<'a>,
    first_row: usize,
    first_element: usize,
    lines_in_row: usize,
    lines: usize,
    lines_per_interval: usize,
    /// The tiles' intervals that are still to come.
    intervals_left: usize,
}

impl<'a> Upcoming<'a> {
    /// The weights between some inputs and outputs, to be prefetched in so many intervals of tiles.
    /// Those that lie past the matrix's end are left out.
    #[inline(always)]
    pub fn new(
        weights: &'a Weights<'a>,
        inputs: Range<usize>,
        outputs: Range<usize>,
        intervals: usize,
    ) -> Self {
        let shape = weights.shape();
        let inputs = inputs.start..inputs.end.min(shape.inputs);
        let outputs = outputs.start..outputs.end.min(shape.outputs);
        let (rows, elements) =
            if shape.layout == Layout::InOut { (inputs, outputs) } else { (outputs, inputs) };
        let before = weights.address(rows.start, elements.start).addr() % LINE;
        let bytes = shape.dtype.bytes_before(elements.len() + shape.dtype.block_len() - 1);
        let lines_in_row = (before + bytes).div_ceil(LINE).max(1);
        let lines = if elements.is_empty() { 0 } else { rows.len() * lines_in_row };
        Self {
            weights,
            first_row: rows.start,
            first_element: elements.start,
            lines_in_row,
            lines,
            lines_per_interval: lines.div_ceil(intervals.max(1)),
            intervals_left: intervals,
        }
    }

    /// The share of a tile that is about to run so many intervals.
    ///
    /// If there are more tiles than the lines need, the early ones get none, because the rows of
    /// input that stream through the cache after them would evict what they fetched.
    #[inline(always)]
    pub fn share(&mut self, intervals: usize) -> Share {
        let left = [self.intervals_left, self.intervals_left - intervals];
        let [before, after] = left.map(|left| self.lines.min(left * self.lines_per_interval));
        self.intervals_left -= intervals;
        let first = self.lines - before;
        let (row, line) = (self.first_row + first / self.lines_in_row, first % self.lines_in_row);
        let [start, next] = [row, row + 1].map(|row| self.weights.address(row, self.first_element));
        Share {
            row: start,
            offset: line * LINE,
            row_bytes: self.lines_in_row * LINE,
            stride: next.addr().wrapping_sub(start.addr()),
            lines_per_interval: (before - after).div_ceil(intervals.max(1)),
        }
    }
}

/// The lines that one tile prefetches.
pub(super) struct Share {
    row: *const u8,
    offset: usize,
    row_bytes: usize,
    stride: usize,
    lines_per_interval: usize,
}

impl Share {
    /// Prefetches the lines of one interval.
    #[inline(always)]
    pub fn prefetch_next(&mut self) {
        for _ in 0..self.lines_per_interval {
            prefetch(self.row.wrapping_add(self.offset));
            self.offset += LINE;
            if self.offset == self.row_bytes {
                (self.row, self.offset) = (self.row.wrapping_add(self.stride), 0);
            }
        }
    }
}
