//! The product of a few rows with quantised `[out, in]` weights, as in generating from a GGUF.
//!
//! Here the time goes into widening the weights, so each is used while it is in a register. A sum's
//! next multiply-add has to wait for its last, but the blocks of the sum each start from zero. So
//! several of them take turns:
//!
//! ```text
//! for each panel, and each span of a few blocks of inputs:
//!     transpose the span's bytes in the panel's 16 stored rows
//!     for each 16 inputs of a block, and each block:
//!         for each row of input: sums[block][row] += input[row][those] · their weights
//!     for each block: out[..][panel] += sums[block]
//! ```

use super::{
    few::add_to_output,
    task::{DEPTH, Finish, Task},
};
use crate::kernels::{
    Dtype, Layout, Shape,
    blocks::{for_each_type, sixteen_weights, transpose_rows, words_for},
    simd::{Aligned, Job, LANES, Line, Simd, prefetch},
};

/// The most rows that are computed here. With more, packing the weights pays.
const MAX_ROWS: usize = 8;
/// The blocks of the sum that take turns.
const BLOCKS: usize = 4;
const SPAN: usize = BLOCKS * DEPTH;

/// Whether a product with quantised weights is to be computed here. One head's rows of `W_O` may
/// start or end inside a block.
pub(super) fn suits(rows: usize, shape: &Shape) -> bool {
    rows <= MAX_ROWS && shape.layout == Layout::OutIn && shape.has_whole_blocks()
}

pub(super) struct FewQuantized<'a>(pub &'a Task<'a>);

impl Job for FewQuantized<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task) = self;
        let (weights, shape) = (&task.weights, task.weights.shape());
        let dtype = shape.dtype;
        let words = &mut Aligned([[0.0; LANES]; words_for(SPAN)]).0;
        for (index, panel) in task.panels.clone().enumerate() {
            let stored_rows = panel * LANES..shape.outputs.min((panel + 1) * LANES);
            // The next panel is one run of memory, which is prefetched as fast as this one is read.
            let mut ahead = weights.address((panel + 1) * LANES, 0);
            for start in (0..shape.inputs).step_by(SPAN) {
                let len = SPAN.min(shape.inputs - start);
                let size = dtype.bytes_before(len);
                transpose_rows(simd, weights, stored_rows.clone(), start, size, words);
                let sums = &mut Aligned([[[0.0; LANES]; MAX_ROWS]; BLOCKS]).0;
                for_each_type!(dtype, {
                    for in_block in (0..DEPTH).step_by(LANES) {
                        for (at, sums) in (in_block..len).step_by(DEPTH).zip(&mut *sums) {
                            ahead = prefetch_next(ahead, dtype.bytes_before(LANES * LANES));
                            let weights = sixteen_weights(simd, dtype, words, at);
                            for (sum, row) in sums.iter_mut().zip(task.input) {
                                add_products(simd, &row[start + at..][..LANES], &weights, sum);
                            }
                        }
                    }
                });
                for (at, sums) in (start..start + len).step_by(DEPTH).zip(&*sums) {
                    for (row, sum) in task.rows.clone().zip(sums) {
                        add_to_output(simd, task, row, index, &(at..at + DEPTH), [sum]);
                    }
                }
            }
        }
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// Asks for so many bytes, and gives the address after them.
#[inline(always)]
fn prefetch_next(start: *const u8, bytes: usize) -> *const u8 {
    for offset in (0..bytes).step_by(size_of::<Line>()) {
        prefetch(start.wrapping_add(offset));
    }
    start.wrapping_add(bytes)
}

#[inline(always)]
fn add_products<S: Simd>(simd: S, inputs: &[f32], weights: &[Line; LANES], sum: &mut Line) {
    let mut running = simd.load(sum);
    for (&input, weight) in inputs.iter().zip(weights) {
        running = simd.splat(input).mul_add(simd.load(weight), running);
    }
    *sum = running.line();
}
