//! Packing: copying one block of stored weights into the form that the tile reads fastest.
//!
//! A file's weights may have 16 bits or fewer, either layout and any alignment. The tile wants, for one panel
//! of outputs, an aligned `f32` vector for each input, one after another. When many rows are
//! multiplied, making that copy costs little beside the arithmetic that reads it:
//!
//! ```text
//! for each panel of the task, and each input k of the block:
//!     packed[panel][k] = weights[k][the panel's 16 outputs], widened to f32
//! ```
//!
//! Under `[in, out]` those 16 weights lie side by side, and under `[out, in]` they come from
//! transposing 16 stored rows. Packing has no arithmetic to hide the wait for memory behind, so the
//! tiles that run before it prefetch its weights (`upcoming.rs`).

use std::ops::Range;

use super::task::{Task, for_dtype};
use crate::kernels::{
    Dtype, Layout, Matrix, Weights,
    blocks::widen_panel,
    simd::{Job, LANES, Line, Simd, Vector, prefetch},
    transpose::transpose_into,
};

/// How many stored rows ahead `[in, out]` weights are prefetched while they are packed.
const PREFETCH_ROWS: usize = 8;

/// Packs a task's weights for one block of inputs. The matrix gets a row for each of the task's
/// panels, and in it a line for each input.
pub(super) struct Pack<'a>(pub &'a Task<'a>, pub Range<usize>, pub &'a mut Matrix);

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, block, packed) = self;
        packed.reshape(task.panels.len(), block.len() * LANES);
        if task.weights.shape().dtype.is_quantized() {
            for (index, panel) in task.panels.clone().enumerate() {
                widen_panel(simd, &task.weights, panel, block.clone(), packed.lines_mut(index));
            }
            return;
        }
        for_dtype!(task.weights, |dtype| match task.weights.shape().layout {
            Layout::InOut => pack_in_out(simd, dtype, task, block, packed),
            Layout::OutIn => pack_out_in(simd, dtype, task, block, packed),
        });
    }
}

#[inline(always)]
fn pack_in_out<S: Simd>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    block: Range<usize>,
    packed: &mut Matrix,
) {
    let (lines, stride) = packed.all_lines();
    for (k, input) in block.enumerate() {
        let stored = task.weights.stored(input, task.outputs());
        let ahead = task.weights.address(input + PREFETCH_ROWS, task.outputs().start);
        for panel in 0..task.panels.len() {
            prefetch(ahead.wrapping_add(panel * LANES * dtype.block_bytes()));
            lines[panel * stride + k] = load_panel(simd, dtype, stored, panel).line();
        }
    }
}

#[inline(always)]
fn pack_out_in<S: Simd>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    block: Range<usize>,
    packed: &mut Matrix,
) {
    for (index, panel) in task.panels.clone().enumerate() {
        let stored = panel_rows(&task.weights, panel, block.clone());
        transpose_into(simd, dtype, &stored, packed.row_mut(index).as_chunks_mut().0);
    }
}

/// Elements `16 · panel` onward of a stored row, with zeros past its end.
#[inline(always)]
pub(in crate::kernels) fn load_panel<S: Simd>(
    simd: S,
    dtype: Dtype,
    stored: &[u8],
    panel: usize,
) -> Vector<S> {
    let panel_bytes = LANES * dtype.block_bytes();
    match stored.get(panel * panel_bytes..(panel + 1) * panel_bytes) {
        // SAFETY: the slice holds 16 elements.
        Some(bytes) => unsafe { dtype.load(simd, bytes.as_ptr()) },
        None => simd.load(&short_panel(dtype, &stored[panel * panel_bytes..])),
    }
}

#[cold]
fn short_panel(dtype: Dtype, stored: &[u8]) -> Line {
    std::array::from_fn(|i| {
        if i * dtype.block_bytes() < stored.len() { dtype.get(stored, i) } else { 0.0 }
    })
}

/// Some inputs of the 16 stored rows of one panel of `[out, in]` weights. A short panel repeats its
/// last output, and the sums of those copies land in the result's padding.
#[inline(always)]
pub(in crate::kernels) fn panel_rows<'a>(
    weights: &Weights<'a>,
    panel: usize,
    inputs: Range<usize>,
) -> [&'a [u8]; LANES] {
    let last = weights.shape().outputs - 1;
    let mut rows = [&[][..]; LANES];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = weights.stored(last.min(panel * LANES + i), inputs.clone());
    }
    rows
}
