//! The product for a few rows, as in generation.
//!
//! Each weight is used only a few times, so the time goes into reading the weights from memory, and
//! packing them first would not pay. They are read once, in the order in which they are stored, and
//! each is multiplied by every row of input while it is in a register. So each layout has its loops.
//!
//! Under `[in, out]`, a stored row is one input's weights. It adds to all the task's outputs, whose
//! running sums are too many for the registers and are kept in a scratch matrix:
//!
//! ```text
//! for each block of inputs:
//!     sums = 0
//!     for each N stored rows k.., and each P panels of them:
//!         load those N × P vectors of weights
//!         for each row of input: sums[panels][row] += input[row][k..] · weights
//!     out += sums
//! ```
//!
//! Under `[out, in]`, a stored row is one output's weights. A dot product along it would sum in
//! another order, so a panel's 16 stored rows are transposed in registers, where the sums stay too:
//!
//! ```text
//! for each panel, and each block of inputs:
//!     sums = 0
//!     for k in block:
//!         weights = element k of each of the panel's 16 stored rows
//!         for each row of input: sums[row] += input[row][k] · weights
//!     out[..][panel] += sums
//! ```

use std::ops::Range;

use super::{
    pack::{load_panel, panel_rows},
    task::{Finish, Task, for_dtype},
};
use crate::kernels::{
    Dtype, Layout, Matrix, Shape,
    scratch::Lease,
    simd::{Job, LANES, Line, Simd, Vector, prefetch, prefetch_near},
    transpose::transpose,
};

/// The most rows that are computed here with `[in, out]` weights.
const MAX_ROWS_IN_OUT: usize = 24;
/// The same for `[out, in]` weights. It is lower because those must be transposed on either path,
/// so that packing them adds little.
const MAX_ROWS_OUT_IN: usize = 3;
/// How many stored rows ahead `[in, out]` weights are prefetched.
const PREFETCH_ROWS: usize = 16;
/// The most running sums that a task keeps, in lines. They outgrow the first-level cache, which
/// costs less than narrower tasks would lose by reading memory in shorter runs.
const MAX_SUMS: usize = 1536;

/// Whether a product is to be computed here.
pub(super) fn suits(rows: usize, shape: &Shape) -> bool {
    match shape.layout {
        _ if shape.dtype.is_quantized() => super::few_quantized::suits(rows, shape),
        Layout::InOut => rows <= MAX_ROWS_IN_OUT,
        Layout::OutIn => rows <= MAX_ROWS_OUT_IN,
    }
}

/// The most panels in a task.
pub(super) fn max_panels(rows: usize) -> usize {
    (MAX_SUMS / rows).min(96)
}

/// A task with `[in, out]` weights, and a scratch matrix for its running sums.
pub(super) struct FewInOut<'a>(pub &'a Task<'a>, pub &'a mut Matrix);

impl Job for FewInOut<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, sums) = self;
        // A back end with the wide tile has the registers for 8 by 3 vectors of weights.
        for_dtype!(task.weights, |dtype| if const { S::TILE_VECTORS == 3 } {
            multiply_in_out::<S, 8, 3>(simd, dtype, task, sums);
        } else {
            multiply_in_out::<S, 4, 1>(simd, dtype, task, sums);
        });
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// A task with `[out, in]` weights.
pub(super) struct FewOutIn<'a>(pub &'a Task<'a>);

impl Job for FewOutIn<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task) = self;
        for_dtype!(task.weights, |dtype| if task.input.len() == 1 {
            multiply_out_in::<S, 1>(simd, dtype, task);
        } else {
            multiply_out_in::<S, MAX_ROWS_OUT_IN>(simd, dtype, task);
        });
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// Finishes a task whose blocks of inputs were summed apart. It is given each block with its sums.
pub(super) struct JoinBlocks<'a>(pub &'a Task<'a>, pub &'a [(Range<usize>, Lease<'a>)]);

impl Job for JoinBlocks<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, blocks) = self;
        for row in task.rows.clone() {
            for (block, sums) in blocks {
                add_to_output(simd, task, row, 0, block, sums.lines(row));
            }
        }
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// The loops for `[in, out]` weights, of which `N` stored rows by `P` panels are in registers.
#[inline(always)]
fn multiply_in_out<S: Simd, const N: usize, const P: usize>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    sums: &mut Matrix,
) {
    let rows = task.input.len();
    // The sums of a panel and a row of input are line `panel * rows + row`.
    sums.reshape(1, task.panels.len() * rows * LANES);
    let sums = sums.row_mut(0).as_chunks_mut().0;
    for block in task.blocks() {
        sums.fill([0.0; LANES]);
        let mut k = block.start;
        while k + N <= block.end {
            add_stored_rows::<S, N, P>(simd, dtype, task, k, sums);
            k += N;
        }
        for k in k..block.end {
            add_stored_rows::<S, 1, 1>(simd, dtype, task, k, sums);
        }
        for row in 0..rows {
            add_to_output(simd, task, row, 0, &block, sums[row..].iter().step_by(rows));
        }
    }
}

/// Adds what inputs `k..k + N` contribute to the running `sums` of all the task's panels.
#[inline(always)]
fn add_stored_rows<S: Simd, const N: usize, const P: usize>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    k: usize,
    sums: &mut [Line],
) {
    let outputs = task.outputs();
    let mut inputs = [[0.0; N]; MAX_ROWS_IN_OUT];
    let stored: [&[u8]; N] = std::array::from_fn(|i| task.weights.stored(k + i, outputs.clone()));
    let ahead: [*const u8; N] =
        std::array::from_fn(|i| task.weights.address(k + PREFETCH_ROWS + i, outputs.start));
    for (inputs, row) in inputs.iter_mut().zip(task.input) {
        inputs.copy_from_slice(&row[k..k + N]);
    }
    let rows = task.input.len();
    let panel_bytes = LANES * dtype.block_bytes();

    // Full panels go `P` at a time.
    let grouped_panels = outputs.len() / LANES / P * P;
    let (grouped_sums, other_sums) = sums.split_at_mut(grouped_panels * rows);
    for (group, sums) in grouped_sums.chunks_exact_mut(P * rows).enumerate() {
        let mut weights = [[simd.splat(0.0); P]; N];
        for i in 0..N {
            for (p, weights) in weights[i].iter_mut().enumerate() {
                let start = (group * P + p) * panel_bytes;
                // SAFETY: the panel is one of the full ones, so its 16 elements are in `stored[i]`.
                *weights = unsafe { dtype.load(simd, stored[i].as_ptr().add(start)) };
            }
        }
        add_panels(&weights, &inputs, sums, &ahead, group * P, panel_bytes);
    }
    // The others go one at a time, and the last of them may be short.
    for (panel, sums) in (grouped_panels..).zip(other_sums.chunks_exact_mut(rows)) {
        let mut weights = [[simd.splat(0.0)]; N];
        for i in 0..N {
            weights[i][0] = load_panel(simd, dtype, stored[i], panel);
        }
        add_panels(&weights, &inputs, sums, &ahead, panel, panel_bytes);
    }
    // Each panel asked for the cache line in which it ends, which leaves out a row's first line.
    ahead.into_iter().for_each(prefetch);
}

/// Adds each row's `N` inputs times the `weights` of `P` panels to those panels' `sums`.
///
/// It also prefetches the same panels, from `first_panel` on, of the `N` stored rows that start at
/// `ahead`. Those requests are spread between the rows of input, as far as there are rows, so that
/// memory works while the multiply-adds do.
#[inline(always)]
fn add_panels<S: Simd, const N: usize, const P: usize>(
    weights: &[[Vector<S>; P]; N],
    inputs: &[[f32; N]],
    sums: &mut [Line],
    ahead: &[*const u8; N],
    first_panel: usize,
    panel_bytes: usize,
) {
    let simd = weights[0][0].0;
    let rows = sums.len() / P;
    for &stored_row in &ahead[rows.min(N)..] {
        prefetch_panels::<P>(stored_row, first_panel, panel_bytes);
    }
    for (row, inputs) in inputs[..rows].iter().enumerate() {
        if row < N {
            prefetch_panels::<P>(ahead[row], first_panel, panel_bytes);
        }
        let mut running = [simd.splat(0.0); P];
        for (p, sum) in running.iter_mut().enumerate() {
            // SAFETY: `p < P` and `row < rows`, and there are at least `P * rows` sums.
            *sum = simd.load(unsafe { sums.get_unchecked(p * rows + row) });
        }
        for i in 0..N {
            for p in 0..P {
                running[p] = simd.splat(inputs[i]).mul_add(weights[i][p], running[p]);
            }
        }
        for (p, sum) in running.iter().enumerate() {
            // SAFETY: these are the indices that were read above.
            *unsafe { sums.get_unchecked_mut(p * rows + row) } = sum.line();
        }
    }
}

/// Prefetches `P` panels of a stored row. It asks for each panel's last byte, since a row need not
/// be aligned, and the cache line of the first byte came with the panel before.
#[inline(always)]
fn prefetch_panels<const P: usize>(stored_row: *const u8, first_panel: usize, panel_bytes: usize) {
    for p in 0..P {
        prefetch(stored_row.wrapping_add((first_panel + p + 1) * panel_bytes - 1));
    }
}

/// The loops for `[out, in]` weights, for up to `R` rows of input.
#[inline(always)]
fn multiply_out_in<S: Simd, const R: usize>(simd: S, dtype: Dtype, task: &Task) {
    let rows = task.input.len();
    let inputs = task.weights.shape().inputs;
    // With fewer than `R` rows, the last is computed again and those sums are dropped.
    let input: [&[f32]; R] = std::array::from_fn(|r| &task.input[r.min(rows - 1)][..inputs]);
    for (index, panel) in task.panels.clone().enumerate() {
        let stored = panel_rows(&task.weights, panel, 0..inputs);
        // The next panel is one run of memory, which is prefetched as fast as this one is read.
        // The panel after the task's last is another thread's, so the last prefetches itself.
        let next_panel = (panel + 1).min(task.panels.end - 1);
        let mut ahead = task.weights.address(next_panel * LANES, 0);
        for block in task.blocks() {
            let mut sums = [simd.splat(0.0); R];
            transpose(
                simd,
                dtype,
                &stored,
                block.clone(),
                #[inline(always)]
                || {
                    prefetch_near(ahead);
                    ahead = ahead.wrapping_add(size_of::<Line>());
                },
                #[inline(always)]
                |k, weights| {
                    for r in 0..R {
                        // SAFETY: `k` lies in `block`, and every row was cut to all the inputs.
                        let x = simd.splat(unsafe { *input[r].get_unchecked(k) });
                        sums[r] = x.mul_add(weights, sums[r]);
                    }
                },
            );
            for (row, sum) in sums.into_iter().enumerate().take(rows) {
                add_to_output(simd, task, row, index, &block, &[sum.line()]);
            }
        }
    }
}

/// Adds one block's sums to a row of the output, from the task's panel `first_panel` on. The first
/// block replaces whatever the output held.
#[inline(always)]
pub(super) fn add_to_output<'a, S: Simd>(
    simd: S,
    task: &Task,
    row: usize,
    first_panel: usize,
    block: &Range<usize>,
    sums: impl IntoIterator<Item = &'a Line>,
) {
    // SAFETY: this is the only row of the output that the task holds, and only in this function.
    let out = unsafe { task.out_row(row) };
    for (out, sum) in out[first_panel..].iter_mut().zip(sums) {
        *out = if block.start == task.inputs.start {
            *sum
        } else {
            (simd.load(out) + simd.load(sum)).line()
        };
    }
}
