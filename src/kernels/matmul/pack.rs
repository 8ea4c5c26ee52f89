//! Copies a block of stored weights into aligned `f32` panels of 16 outputs.

use std::ops::Range;

use super::{Task, for_dtype};
use crate::kernels::{
    Dtype, Layout, Matrix, Weights,
    simd::{Job, LANES, Line, Simd, Vector, prefetch},
    transpose::transpose_into,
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
                    let out = packed.row_mut(index).as_chunks_mut().0;
                    // No tile ran ahead of a first block, so each panel fetches the next.
                    let (next, mut line) = (panel_rows(weights, panel + 1, depth.clone()), 0);
                    transpose_into(
                        simd,
                        dtype,
                        &rows,
                        out,
                        #[inline(always)]
                        || {
                            if depth.start == 0 {
                                next.iter()
                                    .for_each(|row| prefetch(row.as_ptr().wrapping_add(line)));
                                line += size_of::<Line>();
                            }
                        },
                    );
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
    let mut rows = [&[][..]; LANES];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = weights.stored(last.min(panel * LANES + i), depth.clone());
    }
    rows
}

/// The stored rows of the block that will be packed next, to be prefetched while the tiles run.
pub(super) struct Ahead<'a> {
    weights: &'a Weights<'a>,
    rows: Range<usize>,
    elements: Range<usize>,
}

impl<'a> Ahead<'a> {
    #[inline(always)]
    pub fn new(weights: &'a Weights<'a>, inputs: Range<usize>, outputs: Range<usize>) -> Self {
        let (rows, elements) = match weights.shape().layout {
            Layout::InOut => (inputs, outputs),
            Layout::OutIn => (outputs, inputs),
        };
        Self { weights, rows: if elements.is_empty() { 0..0 } else { rows }, elements }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Takes `count` rows. It prefetches all but the last, and returns that one's address.
    #[inline(always)]
    pub fn take(&mut self, count: usize) -> Option<*const u8> {
        for row in self.rows.by_ref().take(count.saturating_sub(1)) {
            let stored = self.weights.stored(row, self.elements.clone());
            stored.iter().step_by(size_of::<Line>()).for_each(|byte| prefetch(byte));
            prefetch(stored.as_ptr_range().end);
        }
        self.rows.next().map(|row| self.weights.address(row, self.elements.start))
    }
}
