//! The product for a row or two, which waits on memory: weights are used as they stream past.

use std::ops::Range;

use super::{
    Finish, Task, for_dtype,
    pack::{load, panel_rows},
};
use crate::kernels::{
    Dtype, Layout,
    simd::{Job, LANES, Line, Simd, prefetch},
    tile::accumulate,
    transpose::transpose,
};

pub(super) const MOST_ROWS: usize = 3;
/// A task's running sums fit the first-level cache.
pub(super) const MOST_PANELS: usize = 96;

pub(super) struct Few<'a>(pub &'a Task<'a>);

impl Job for Few<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let task = self.0;
        let count = task.rows.len();
        let input: [&[f32]; MOST_ROWS] = std::array::from_fn(|r| task.input.row(r.min(count - 1)));
        for_dtype!(task.weights, |dtype| match task.weights.shape().layout {
            Layout::InOut => along_outputs(simd, dtype, task, &input[..count]),
            Layout::OutIn => along_inputs(simd, dtype, task, &input[..count]),
        });
        simd.run(Finish(task, 0..count));
    }
}

/// `[in, out]`: several stored rows at a time go into running sums for all the task's outputs.
#[inline(always)]
fn along_outputs<S: Simd>(simd: S, dtype: Dtype, task: &Task, input: &[&[f32]]) {
    const STEP: usize = 4;
    let panels = task.panels.len();
    for depth in task.depths() {
        let mut sums = [[[0.0; LANES]; MOST_PANELS]; MOST_ROWS];
        let mut k = depth.start;
        while k + STEP <= depth.end {
            add_rows::<S, STEP>(simd, dtype, task, input, k, &mut sums);
            k += STEP;
        }
        for k in k..depth.end {
            add_rows::<S, 1>(simd, dtype, task, input, k, &mut sums);
        }
        for (row, sums) in sums[..input.len()].iter().enumerate() {
            add_block(simd, task, row, 0, &depth, &sums[..panels]);
        }
    }
}

#[inline(always)]
fn add_rows<S: Simd, const N: usize>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    input: &[&[f32]],
    k: usize,
    sums: &mut [[Line; MOST_PANELS]; MOST_ROWS],
) {
    let outputs = task.outputs();
    let stored: [&[u8]; N] = std::array::from_fn(|i| task.weights.stored(k + i, outputs.clone()));
    let ahead: [*const u8; N] =
        std::array::from_fn(|i| task.weights.address(k + N + i, outputs.start));
    for (row, sums) in input.iter().zip(sums) {
        let row = &row[k..k + N];
        for (panel, line) in sums[..task.panels.len()].iter_mut().enumerate() {
            let mut sum = simd.load(line);
            for i in 0..N {
                prefetch(ahead[i].wrapping_add(panel * LANES * dtype.bytes()));
                sum = simd.splat(row[i]).mul_add(load(simd, dtype, stored[i], panel), sum);
            }
            *line = sum.line();
        }
    }
}

/// `[out, in]`: 16 stored rows at a time are transposed, a short stretch after another.
#[inline(always)]
fn along_inputs<S: Simd>(simd: S, dtype: Dtype, task: &Task, input: &[&[f32]]) {
    const STEP: usize = 32;
    let mut stretch = [[0.0; LANES]; STEP];
    for (index, panel) in task.panels.clone().enumerate() {
        let rows = panel_rows(&task.weights, panel, 0..task.weights.shape().inputs);
        // The next panel is one run of memory, and is fetched in order at the pace of this one.
        let mut ahead = task.weights.address((panel + 1) * LANES, 0);
        for depth in task.depths() {
            let mut sums = [[[simd.splat(0.0)]]; MOST_ROWS];
            for k in depth.clone().step_by(STEP) {
                for _ in 0..STEP * dtype.bytes() / size_of::<f32>() {
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(size_of::<Line>());
                }
                let stretch = &mut stretch[..STEP.min(depth.end - k)];
                transpose(simd, dtype, &rows, k, stretch);
                for (row, sum) in input.iter().zip(&mut sums) {
                    *sum = accumulate(simd, *sum, &[&row[k..]], [stretch]);
                }
            }
            for (row, [[sum]]) in sums[..input.len()].iter().enumerate() {
                add_block(simd, task, row, index, &depth, &[sum.line()]);
            }
        }
    }
}

/// Adds one block's sums to a row of the output, from the task's panel `first` on.
#[inline(always)]
fn add_block<S: Simd>(
    simd: S,
    task: &Task,
    row: usize,
    first: usize,
    depth: &Range<usize>,
    sums: &[Line],
) {
    // SAFETY: this is the only part that the task holds, and only within this function.
    let out = unsafe { task.out(row) };
    for (out, sum) in out[first..].iter_mut().zip(sums) {
        *out = if depth.start == 0 { *sum } else { (simd.load(out) + simd.load(sum)).line() };
    }
}
