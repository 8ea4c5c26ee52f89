//! The product for a few rows, which waits on memory: weights are used as they stream past.

use std::ops::Range;

use super::{
    Finish, Task, for_dtype,
    pack::{load, panel_rows},
};
use crate::kernels::{
    Dtype, Layout, Matrix, Shape,
    scratch::Lease,
    simd::{Job, LANES, Line, Simd, Vector, prefetch},
    transpose::transpose,
};

/// The most rows for `[in, out]` weights, and for `[out, in]` ones, which are transposed anyway.
const MOST_ROWS: usize = 24;
const MOST_TRANSPOSED: usize = 3;
/// How many stored rows ahead `[in, out]` weights are prefetched.
const LEAD: usize = 16;
/// A task's running sums, in lines. They outgrow the first-level cache, which costs less than
/// reading memory in shorter runs.
const SUMS: usize = 1536;

/// Whether a product is to be computed here.
pub(super) fn suits(rows: usize, shape: &Shape) -> bool {
    rows <= if shape.layout == Layout::InOut { MOST_ROWS } else { MOST_TRANSPOSED }
}

/// The most panels in a task.
pub(super) fn most_panels(rows: usize) -> usize {
    (SUMS / rows).min(96)
}

/// A task, and room for its running sums.
pub(super) struct Few<'a>(pub &'a Task<'a>, pub &'a mut Matrix);

impl Job for Few<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, sums) = self;
        for_dtype!(task.weights, |dtype| match task.weights.shape().layout {
            Layout::InOut if const { S::TILE_VECTORS == 3 } =>
                along_outputs::<S, 8, 3>(simd, dtype, task, sums),
            Layout::InOut => along_outputs::<S, 4, 1>(simd, dtype, task, sums),
            Layout::OutIn if task.input.len() == 1 => along_inputs::<S, 1>(simd, dtype, task),
            Layout::OutIn => along_inputs::<S, MOST_TRANSPOSED>(simd, dtype, task),
        });
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// Adds up the sums that the blocks of a task's inputs gave on their own, and finishes it.
pub(super) struct Join<'a>(pub &'a Task<'a>, pub &'a [(Range<usize>, Lease<'a>)]);

impl Job for Join<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, blocks) = self;
        for row in task.rows.clone() {
            for (depth, sums) in blocks {
                add_block(simd, task, row, 0, depth, sums.lines(row));
            }
        }
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// `[in, out]`: `N` stored rows at a time go into running sums for all the task's outputs. `P`
/// panels of them are in registers together.
#[inline(always)]
fn along_outputs<S: Simd, const N: usize, const P: usize>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    sums: &mut Matrix,
) {
    let count = task.input.len();
    sums.reshape(1, task.panels.len() * count * LANES);
    let sums = sums.row_mut(0).as_chunks_mut().0;
    for depth in task.depths() {
        sums.fill([0.0; LANES]);
        let mut k = depth.start;
        while k + N <= depth.end {
            add_rows::<S, N, P>(simd, dtype, task, k, sums);
            k += N;
        }
        for k in k..depth.end {
            add_rows::<S, 1, 1>(simd, dtype, task, k, sums);
        }
        for row in 0..count {
            add_block(simd, task, row, 0, &depth, sums[row..].iter().step_by(count));
        }
    }
}

/// Adds `N` stored rows from `k` on to `sums`, which are by panel and then by row of input.
#[inline(always)]
fn add_rows<S: Simd, const N: usize, const P: usize>(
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
    let (count, size) = (task.input.len(), LANES * dtype.bytes());
    let whole = outputs.len() / LANES / P * P;
    let (grouped, rest) = sums.split_at_mut(whole * count);
    for (group, sums) in grouped.chunks_exact_mut(P * count).enumerate() {
        let mut weights = [[simd.splat(0.0); P]; N];
        for i in 0..N {
            for (p, weights) in weights[i].iter_mut().enumerate() {
                let start = (group * P + p) * size;
                // SAFETY: the panel is below `whole`, so its 16 elements are in the stored row.
                *weights = unsafe { dtype.load(simd, stored[i].as_ptr().add(start)) };
            }
        }
        add_panels(
            &weights,
            &factors,
            sums,
            #[inline(always)]
            |i| {
                for p in 0..P {
                    prefetch(ahead[i].wrapping_add((group * P + p + 1) * size - 1));
                }
            },
        );
    }
    for (panel, sums) in (whole..).zip(rest.chunks_exact_mut(count)) {
        let mut weights = [[simd.splat(0.0)]; N];
        for i in 0..N {
            weights[i][0] = load(simd, dtype, stored[i], panel);
        }
        add_panels(&weights, &factors, sums, |i| {
            prefetch(ahead[i].wrapping_add((panel + 1) * size - 1))
        });
    }
    ahead.into_iter().for_each(prefetch);
}

/// Adds each row's factors times `N` stored rows of `P` panels to those panels' `sums`.
///
/// It calls `fetch` once for each of the `N`, between the rows of input as far as they go, so that
/// memory works while the multiply-adds do.
#[inline(always)]
fn add_panels<S: Simd, const N: usize, const P: usize>(
    weights: &[[Vector<S>; P]; N],
    factors: &[[f32; N]],
    sums: &mut [Line],
    fetch: impl Fn(usize),
) {
    let (simd, count) = (weights[0][0].0, sums.len() / P);
    for i in count..N {
        fetch(i);
    }
    for (row, factors) in factors[..count].iter().enumerate() {
        if row < N {
            fetch(row);
        }
        let mut running = [simd.splat(0.0); P];
        for (p, sum) in running.iter_mut().enumerate() {
            // SAFETY: `p < P` and `row < count`, and there are at least `P * count` sums.
            *sum = simd.load(unsafe { sums.get_unchecked(p * count + row) });
        }
        for i in 0..N {
            for p in 0..P {
                running[p] = simd.splat(factors[i]).mul_add(weights[i][p], running[p]);
            }
        }
        for (p, sum) in running.iter().enumerate() {
            // SAFETY: likewise.
            *unsafe { sums.get_unchecked_mut(p * count + row) } = sum.line();
        }
    }
}

/// `[out, in]`: 16 stored rows at a time are transposed in registers, for up to `R` rows of input.
#[inline(always)]
fn along_inputs<S: Simd, const R: usize>(simd: S, dtype: Dtype, task: &Task) {
    let (count, inputs) = (task.input.len(), task.weights.shape().inputs);
    let input: [&[f32]; R] = std::array::from_fn(|r| &task.input[r.min(count - 1)][..inputs]);
    for (index, panel) in task.panels.clone().enumerate() {
        let rows = panel_rows(&task.weights, panel, 0..inputs);
        // The next panel is one run of memory, and is fetched in order at the pace of this one.
        // After the last comes another thread's, so that one asks for its own lines again.
        let next = (panel + 1).min(task.panels.end - 1);
        let mut ahead = task.weights.address(next * LANES, 0);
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
        *out = if depth.start == task.inputs.start {
            *sum
        } else {
            (simd.load(out) + simd.load(sum)).line()
        };
    }
}
