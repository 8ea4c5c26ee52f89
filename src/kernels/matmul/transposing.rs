//! The product for a few rows, as in generation, with `[out, in]` weights.
//!
//! A stored row is one output's weights. A dot product along it would sum in another order, so a
//! panel's 16 stored rows are transposed in registers. They are used there at once, by as many rows of
//! input as there are registers for sums, and are never packed:
//!
//! ```text
//! for each panel, each group of rows, and each block of inputs:
//!     sums = 0
//!     for k in block:
//!         weights = element k of each of the panel's 16 stored rows
//!         for each row of the group: sums[row] += input[row][k] · weights
//!     out[group][panel] += sums
//! ```

use std::ops::Range;

use super::{
    few::add_to_output,
    pack::panel_rows,
    task::{DEPTH, Finish, Task, even_part, for_dtype},
};
use crate::kernels::{
    Dtype, Matrix,
    simd::{Job, LANES, Line, Simd, prefetch},
    transpose::transpose,
};

/// The most rows in a group, for a back end whose tile is so wide. The transposition takes the
/// other registers.
const fn group_rows(tile_vectors: usize) -> usize {
    if tile_vectors > 1 { 20 } else { 3 }
}

/// With more rows than this, it pays to transpose the weights only once, and pack them.
pub(super) fn most_rows(tile_vectors: usize) -> usize {
    if tile_vectors > 1 { super::kn(5, 60) } else { 3 }
}

/// One block of one row of input. The rows of a group lie together, so that one register addresses
/// them all, and the padding keeps them in different sets of the cache.
type Piece = [f32; DEPTH + LANES];

/// A task, and a scratch matrix for its input.
pub(super) struct Transposing<'a>(pub &'a Task<'a>, pub &'a mut Matrix);

impl Job for Transposing<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, scratch) = self;
        let rows = task.input.len();
        let groups = rows.div_ceil(group_rows(S::TILE_VECTORS));
        // Sums stay in registers only if their number is a constant, so each height has code of its own.
        macro_rules! by_height {
            ($($height:literal)*) => {
                match rows.div_ceil(groups) {
                    $(..=$height if const { $height <= group_rows(S::TILE_VECTORS) } => {
                        simd.run(Groups::<$height> { task, groups, scratch })
                    })*
                    _ => unreachable!("a group is no higher than the registers allow"),
                }
            };
        }
        by_height!(1 3 6 8 10 12 14 16 18 20);
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// A task whose rows are in `groups` of up to `R`.
struct Groups<'a, const R: usize> {
    task: &'a Task<'a>,
    groups: usize,
    scratch: &'a mut Matrix,
}

impl<const R: usize> Job for Groups<'_, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { task, groups, scratch } = self;
        let rows_of = |group| even_part(task.input.len(), groups, group);
        let blocks = task.blocks().count();
        scratch.reshape(groups, blocks * R * size_of::<Piece>() / size_of::<f32>());
        for group in 0..groups {
            let pieces: &mut [Piece] = scratch.row_mut(group).as_chunks_mut().0;
            let rows = rows_of(group);
            for (block, pieces) in task.blocks().zip(pieces.chunks_mut(R)) {
                for (nth, piece) in pieces.iter_mut().enumerate() {
                    // A short group computes its last row again, and those sums are dropped.
                    let row = task.input[(rows.start + nth).min(rows.end - 1)];
                    piece[..block.len()].copy_from_slice(&row[block.clone()]);
                }
            }
        }
        for panel in task.panels.clone() {
            for group in 0..groups {
                let input = scratch.row(group).as_chunks().0.as_chunks().0;
                for_dtype!(task.weights, |dtype| multiply::<S, R>(simd, dtype, task, panel, rows_of(group), input));
            }
        }
    }
}

/// Computes one panel of some rows. `input` has their pieces, by block.
#[inline(always)]
fn multiply<S: Simd, const R: usize>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    panel: usize,
    rows: Range<usize>,
    input: &[[Piece; R]],
) {
    let stored = panel_rows(&task.weights, panel, task.inputs.clone());
    // The next panel is one run of memory, which is prefetched as fast as this one is read.
    // The panel after the task's last is another thread's, so the last prefetches itself.
    let next_panel = (panel + 1).min(task.panels.end - 1);
    let mut ahead = task.weights.address(next_panel * LANES, 0);
    for (block, pieces) in task.blocks().zip(input) {
        let mut sums = [simd.splat(0.0); R];
        transpose(
            simd,
            dtype,
            &stored,
            block.clone(),
            #[inline(always)]
            || {
                for _ in 0..LANES * usize::from(rows.start == 0) {
                    prefetch(ahead);
                    ahead = ahead.wrapping_add(size_of::<Line>());
                }
            },
            #[inline(always)]
            |k, weights| {
                for r in 0..R {
                    // SAFETY: `k` lies in `block`, which is no longer than a piece.
                    let x = simd.splat(unsafe { *pieces[r].get_unchecked(k - block.start) });
                    sums[r] = x.mul_add(weights, sums[r]);
                }
            },
        );
        let sums = sums.map(
            #[inline(always)]
            |sum| sum.line(),
        );
        for (row, sum) in rows.clone().zip(&sums) {
            add_to_output(simd, task, row, panel - task.panels.start, &block, [sum]);
        }
    }
}
