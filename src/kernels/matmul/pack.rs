//! Copies a block of stored weights into aligned `f32` panels of 16 outputs.

use std::ops::Range;

use super::{Task, for_dtype};
use crate::kernels::{
    Dtype, Layout, Matrix, Weights,
    simd::{Job, LANES, Line, Simd, Vector, prefetch},
    transpose::transpose,
};

/// Fills a matrix with a row for each of the task's panels, and in it a line for each input.
pub(super) struct Pack<'a>(pub &'a Task<'a>, pub Range<usize>, pub &'a mut Matrix);

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, depth, packed) = self;
        let weights = &task.weights;
        packed.reshape(task.panels.len(), depth.len() * LANES);
        for_dtype!(weights, |dtype| match weights.shape().layout {
            Layout::InOut => {
                let (lines, stride) = packed.all_lines();
                for (k, input) in depth.enumerate() {
                    let stored = weights.stored(input, task.outputs());
                    let ahead = weights.address(input + 8, task.outputs().start);
                    for panel in 0..task.panels.len() {
                        prefetch(ahead.wrapping_add(panel * LANES * dtype.bytes()));
                        lines[panel * stride + k] = load(simd, dtype, stored, panel).line();
                    }
                }
            }
            Layout::OutIn => {
                for (index, panel) in task.panels.clone().enumerate() {
                    let rows = panel_rows(weights, panel, depth.clone());
                    transpose(simd, dtype, &rows, 0, packed.row_mut(index).as_chunks_mut().0);
                }
            }
        });
    }
}

/// Elements `16 · panel` onward of a stored row, with zeros past its end.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, dtype: Dtype, stored: &[u8], panel: usize) -> Vector<S> {
    let size = LANES * dtype.bytes();
    match stored.get(panel * size..(panel + 1) * size) {
        // SAFETY: the slice holds 16 elements.
        Some(bytes) => unsafe { dtype.load(simd, bytes.as_ptr()) },
        None => simd.load(&last_panel(dtype, &stored[panel * size..])),
    }
}

#[cold]
fn last_panel(dtype: Dtype, stored: &[u8]) -> Line {
    std::array::from_fn(
        |i| if i * dtype.bytes() < stored.len() { dtype.get(stored, i) } else { 0.0 },
    )
}

/// The stored rows of one panel of `[out, in]` weights. Past the last output, it repeats that one.
#[inline(always)]
pub(super) fn panel_rows<'a>(
    weights: &Weights<'a>,
    panel: usize,
    depth: Range<usize>,
) -> [&'a [u8]; LANES] {
    let last = weights.shape().outputs - 1;
    std::array::from_fn(|i| weights.stored(last.min(panel * LANES + i), depth.clone()))
}

/// Walks over the cache lines of the block that will be packed next, prefetching a few at a time,
/// so that memory works while the tiles do.
pub(super) struct Ahead<'a> {
    weights: &'a Weights<'a>,
    rows: Range<usize>,
    first_element: usize,
    lines_in_row: usize,
    next: *const u8,
    left_in_row: usize,
}

impl<'a> Ahead<'a> {
    #[inline(always)]
    pub fn new(weights: &'a Weights<'a>, inputs: Range<usize>, outputs: Range<usize>) -> Self {
        let (mut rows, elements) = match weights.shape().layout {
            Layout::InOut => (inputs, outputs),
            Layout::OutIn => (outputs, inputs),
        };
        if elements.is_empty() {
            rows = 0..0;
        }
        let lines_in_row =
            (elements.len() * weights.shape().dtype.bytes()).div_ceil(size_of::<Line>()) + 1;
        Self {
            weights,
            rows,
            first_element: elements.start,
            lines_in_row,
            next: std::ptr::null(),
            left_in_row: 0,
        }
    }

    #[inline(always)]
    pub fn lines(&self) -> usize {
        self.rows.len() * self.lines_in_row
    }

    #[inline(always)]
    pub fn fetch(&mut self, lines: usize) {
        for _ in 0..lines {
            if self.left_in_row == 0 {
                let Some(row) = self.rows.next() else { return };
                (self.next, self.left_in_row) =
                    (self.weights.address(row, self.first_element), self.lines_in_row);
            }
            prefetch(self.next);
            (self.next, self.left_in_row) =
                (self.next.wrapping_add(size_of::<Line>()), self.left_in_row - 1);
        }
    }
}
