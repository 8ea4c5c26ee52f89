//! The product for a few rows, which waits on memory: weights are used as they stream past.

use std::ops::Range;

use super::{
    Finish, Task, for_dtype,
    pack::{load, panel_rows},
};
use crate::kernels::{
    Dtype, Layout, Shape,
    simd::{Job, LANES, Line, Simd, prefetch},
    transpose::transpose,
};

/// The most rows for `[in, out]` weights, and for `[out, in]` ones, which are transposed anyway.
const MOST_ROWS: usize = 24;
const MOST_TRANSPOSED: usize = 3;
/// How many stored rows ahead `[in, out]` weights are prefetched.
const LEAD: usize = 16;
/// A task's running sums, in lines. They fit the first-level cache.
const SUMS: usize = 384;

/// Whether a product is to be computed here.
pub(super) fn suits(rows: usize, shape: &Shape) -> bool {
    rows <= if shape.layout == Layout::InOut { MOST_ROWS } else { MOST_TRANSPOSED }
}

/// The most panels in a task. One more still fits, since panels are shared out in pairs.
pub(super) fn most_panels(rows: usize) -> usize {
    (SUMS / rows - 1).min(96)
}

pub(super) struct Few<'a>(pub &'a Task<'a>);

impl Job for Few<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let task = self.0;
        for_dtype!(task.weights, |dtype| match task.weights.shape().layout {
            Layout::InOut => along_outputs(simd, dtype, task),
            Layout::OutIn if task.input.len() == 1 => along_inputs::<S, 1>(simd, dtype, task),
            Layout::OutIn => along_inputs::<S, MOST_TRANSPOSED>(simd, dtype, task),
        });
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// `[in, out]`: several stored rows at a time go into running sums for all the task's outputs.
#[inline(always)]
fn along_outputs<S: Simd>(simd: S, dtype: Dtype, task: &Task) {
    const STEP: usize = 4;
    let (mut sums, count) = ([[0.0; LANES]; SUMS], task.input.len());
    let sums = &mut sums[..task.panels.len() * count];
    for depth in task.depths() {
        let mut k = depth.start;
        while k + STEP <= depth.end {
            add_rows::<S, STEP>(simd, dtype, task, k, sums);
            k += STEP;
        }
        for k in k..depth.end {
            add_rows::<S, 1>(simd, dtype, task, k, sums);
        }
        for row in 0..count {
            add_block(simd, task, row, 0, &depth, sums[row..].iter().step_by(count));
        }
        sums.fill([0.0; LANES]);
    }
}

/// Adds `N` stored rows from `k` on to `sums`, which are by panel and then by row of input.
#[inline(always)]
fn add_rows<S: Simd, const N: usize>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    k: usize,
    sums: &mut [Line],
) {
    let (outputs, mut factors) = (task.outputs(), [[0.0; N]; MOST_ROWS]);
    let stored: [&[u8]; N] = std::array::from_fn(|i| task.weights.stored(k + i, outputs.clone()));
    let ahead: [*const u8; N] =
        std::array::from_fn(|i| task.weights.address(k + LEAD + i, outputs.start));
    for (factors, row) in factors.iter_mut().zip(task.input) {
        factors.copy_from_slice(&row[k..k + N]);
    }
    for (panel, sums) in sums.chunks_exact_mut(task.input.len()).enumerate() {
        let mut weights = [simd.splat(0.0); N];
        for i in 0..N {
            prefetch(ahead[i].wrapping_add((panel * LANES + LANES - 1) * dtype.bytes()));
            weights[i] = load(simd, dtype, stored[i], panel);
        }
        for (line, factors) in sums.iter_mut().zip(&factors) {
            let mut sum = simd.load(line);
            for i in 0..N {
                sum = simd.splat(factors[i]).mul_add(weights[i], sum);
            }
            *line = sum.line();
        }
    }
    ahead.into_iter().for_each(prefetch);
}

/// `[out, in]`: 16 stored rows at a time are transposed in registers, for up to `R` rows of input.
#[inline(always)]
fn along_inputs<S: Simd, const R: usize>(simd: S, dtype: Dtype, task: &Task) {
    let (count, inputs) = (task.input.len(), task.weights.shape().inputs);
    let input: [&[f32]; R] = std::array::from_fn(|r| &task.input[r.min(count - 1)][..inputs]);
    for (index, panel) in task.panels.clone().enumerate() {
        let rows = panel_rows(&task.weights, panel, 0..inputs);
        // The next panel is one run of memory, and is fetched in order at the pace of this one.
        let mut ahead = task.weights.address((panel + 1) * LANES, 0);
        for depth in task.depths() {
            let mut sums = [simd.splat(0.0); R];
            transpose(
                simd,
                dtype,
                &rows,
                depth.clone(),
                #[inline(always)]
                || {
                    for _ in 0..LANES {
                        prefetch(ahead);
                        ahead = ahead.wrapping_add(size_of::<Line>());
                    }
                },
                #[inline(always)]
                |k, weights| {
                    for r in 0..R {
                        // SAFETY: `k` lies in `depth`, and every row was cut to all the inputs.
                        let x = simd.splat(unsafe { *input[r].get_unchecked(k) });
                        sums[r] = x.mul_add(weights, sums[r]);
                    }
                },
            );
            for (row, sum) in sums.into_iter().enumerate().take(count) {
                add_block(simd, task, row, index, &depth, &[sum.line()]);
            }
        }
    }
}

/// Adds one block's sums to a row of the output, from the task's panel `first` on.
#[inline(always)]
fn add_block<'a, S: Simd>(
    simd: S,
    task: &Task,
    row: usize,
    first: usize,
    depth: &Range<usize>,
    sums: impl IntoIterator<Item = &'a Line>,
) {
    // SAFETY: this is the only part that the task holds, and only within this function.
    let out = unsafe { task.out(row) };
    for (out, sum) in out[first..].iter_mut().zip(sums) {
        *out = if depth.start == 0 { *sum } else { (simd.load(out) + simd.load(sum)).line() };
    }
}
