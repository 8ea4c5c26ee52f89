//! The product for many rows: pack a block of weights, then run register tiles over it.
//!
//! Each weight is used many times, so the aim is to keep the multiply-add units fed from the caches.
//! The packed block stays in the second-level cache. The task's rows are cut into *strips* as high
//! as a tile. A strip's inputs are read where they lie, and stay in the first-level cache while the
//! tile moves across the block's panels:
//!
//! ```text
//! for each block of inputs:
//!     packed = the task's weights for this block                  (pack.rs)
//!     for each strip of rows:
//!         for each 1 to 3 panels:
//!             sums = input[strip][block] · packed[panels]         (tile.rs)
//!             out[strip][panels] += sums
//!         after the last block, apply the epilogue to the strip
//! ```
//!
//! While it runs, each tile prefetches some of what comes later: rows of the next strip, weights of
//! the next block, and its own part of the output.
//!
//! With only tens of rows, reading and packing the weights take as long as the arithmetic. Under
//! `[out, in]` such a task is worked off in *narrow* parts of one or two panels. A packed block then
//! stays in the first-level cache, and the next part's weights are one run of memory.

use std::ops::Range;

use super::{
    pack::Pack,
    task::{DEPTH, Finish, Task, even_part},
    upcoming::{Share, Upcoming},
};
use crate::kernels::{
    Layout, Matrix, Shape,
    simd::{Job, LANES, Line, Simd, prefetch},
    tile::{PREFETCH_INTERVAL, accumulate_prefetching},
};

/// The most panels in a task, for a tile that is `tile_vectors` wide.
///
/// A packed block of 12 panels and the stored one after it fit a second-level cache of 512 KiB. CPUs
/// with the wide tile have twice that, and blocks twice as wide read a tall input half as often.
pub(super) fn max_panels(rows: usize, tile_vectors: usize) -> usize {
    if tile_vectors > 1 && rows >= 256 { 24 } else { 12 }
}

/// Whether a product goes in narrow parts. Each reads all the input, which must stay in the cache.
pub(super) fn is_narrow(rows: usize, shape: &Shape) -> bool {
    shape.layout == Layout::OutIn && rows <= 96 && rows.saturating_mul(shape.inputs) <= 1 << 18
}

/// Asks a back end how many vectors wide its tile is.
pub(super) struct TileVectors;

impl Job for TileVectors {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> usize {
        S::TILE_VECTORS
    }
}

/// A task, and a scratch matrix for its packed weights.
pub(super) struct Tall<'a>(pub &'a Task<'a>, pub &'a mut Matrix);

impl Job for Tall<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, packed) = self;
        let is_narrow = task.packed.is_none() && is_narrow(task.input.len(), task.weights.shape());
        let width = if is_narrow { S::TILE_VECTORS.min(2) } else { task.panels.len().max(1) };
        for first in task.panels.clone().step_by(width) {
            let part = Task { panels: first..task.panels.end.min(first + width), ..task.clone() };
            run_blocks(simd, &part, is_narrow, packed);
        }
    }
}

#[inline(always)]
fn run_blocks<S: Simd>(simd: S, task: &Task, is_narrow: bool, packed: &mut Matrix) {
    let inputs = task.weights.shape().inputs;
    let strips = task.rows.len().div_ceil(S::TILE_ROWS);
    let tiles = strips * task.panels.len().div_ceil(S::TILE_VECTORS);
    // These are the outputs of the next part or task, which the same thread is likely to run.
    let (own, width) = (task.outputs(), task.panels.len() * LANES);
    let to_the_right = own.end..own.end + width;
    let upcoming_during = |depth: usize, inputs, outputs| {
        // Weights that were packed ahead lie in long runs, which the CPU prefetches by itself.
        let outputs = if task.packed.is_some() { 0..0 } else { outputs };
        Upcoming::new(&task.weights, inputs, outputs, tiles * (depth / PREFETCH_INTERVAL))
    };
    let mut upcoming = upcoming_during(inputs, 0..inputs, to_the_right.clone());
    for block in task.blocks() {
        let packed = match task.packed {
            Some(whole) => Packed::within(whole, task.panels.start, block.start),
            None => {
                simd.run(Pack(task, block.clone(), packed));
                Packed::within(packed, 0, 0)
            }
        };
        if !is_narrow {
            let (next, outputs) =
                if block.end < inputs { (block.end, &own) } else { (0, &to_the_right) };
            upcoming = upcoming_during(block.len(), next..next + DEPTH, outputs.clone());
        }
        for index in 0..strips {
            // Strips are of nearly equal height. A last strip of one row would have too few
            // independent sums to hide the latency of a multiply-add.
            let rows = even_part(task.rows.len(), strips, index);
            let rows = task.rows.start + rows.start..task.rows.start + rows.end;
            let upcoming = &mut upcoming;
            let strip = Strip { task, first_row: rows.start, block: &block, packed, upcoming };
            // Sums stay in registers only if their number is a constant, so each height has
            // code of its own.
            macro_rules! by_height {
                ($($height:literal)*) => {
                    match rows.len() {
                        $($height if const { $height <= S::TILE_ROWS } => {
                            simd.run(Tiles::<$height>(strip))
                        })*
                        _ => unreachable!("a strip is at most a tile high"),
                    }
                };
            }
            by_height!(1 2 3 4 5 6 7 8);
            if block.end == inputs {
                simd.run(Finish(task, rows));
            }
        }
    }
}

/// One block of packed weights.
#[derive(Clone, Copy)]
struct Packed<'a> {
    lines: &'a [Line],
    /// The lines from one panel to the next.
    stride: usize,
}

impl<'a> Packed<'a> {
    /// The block that starts at some panel and input of a matrix with a row for each panel.
    #[inline(always)]
    fn within(panels: &'a Matrix, panel: usize, input: usize) -> Self {
        let (values, stride) = panels.padded();
        Self { lines: &values[panel * stride..].as_chunks().0[input..], stride: stride / LANES }
    }
}

/// A few rows of a task, to be multiplied by one packed block.
struct Strip<'a, 'w> {
    task: &'a Task<'a>,
    first_row: usize,
    block: &'a Range<usize>,
    packed: Packed<'a>,
    upcoming: &'a mut Upcoming<'w>,
}

/// Runs the tiles of a strip that is `R` rows high.
struct Tiles<'a, 'w, const R: usize>(Strip<'a, 'w>);

impl<const R: usize> Job for Tiles<'_, '_, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Strip { task, first_row, block, packed, upcoming } = self.0;
        let input: [&[f32]; R] = std::array::from_fn(|r| &task.input[first_row + r][block.clone()]);
        let mut out: [&mut [Line]; R] =
            // SAFETY: the rows differ from each other, and the strip before this one is done.
            std::array::from_fn(|r| unsafe { task.out_row(first_row + r) });

        // Where there is nothing more to prefetch, a tile asks for a row that is in the cache
        // already, which saves a branch in its loop.
        let mut next_strip = task.input[first_row + R..task.rows.end].iter().take(R);
        let mut next_row =
            || next_strip.next().map_or(input[0], |row| &row[block.clone()]).as_ptr().cast();
        for panel in (0..task.panels.len()).step_by(S::TILE_VECTORS) {
            let ahead = ([next_row(), next_row()], upcoming.share(block.len() / PREFETCH_INTERVAL));
            match task.panels.len() - panel {
                3.. if const { S::TILE_VECTORS == 3 } => {
                    tile::<S, R, 3>(simd, &input, packed, panel, block, &mut out, ahead);
                }
                2 if const { S::TILE_VECTORS == 3 } => {
                    tile::<S, R, 2>(simd, &input, packed, panel, block, &mut out, ahead);
                }
                _ => tile::<S, R, 1>(simd, &input, packed, panel, block, &mut out, ahead),
            }
        }
    }
}

/// Adds one block's sums to `R` rows of the output, in the `C` panels from `first_panel` on.
///
/// It prefetches a block of two later rows of input, and its share of the upcoming weights.
#[inline(always)]
fn tile<S: Simd, const R: usize, const C: usize>(
    simd: S,
    input: &[&[f32]; R],
    packed: Packed,
    first_panel: usize,
    block: &Range<usize>,
    out: &mut [&mut [Line]; R],
    (later_rows, mut weights): ([*const Line; 2], Share),
) {
    const LINES_PER_INTERVAL: usize = PREFETCH_INTERVAL / LANES;
    let mut panels = [packed.lines; C];
    for (c, lines) in panels.iter_mut().enumerate() {
        *lines = &packed.lines[(first_panel + c) * packed.stride..][..block.len()];
    }
    let sums = accumulate_prefetching(
        simd,
        [[simd.splat(0.0); C]; R],
        input,
        panels,
        #[inline(always)]
        |interval| {
            weights.prefetch_next();
            for row in later_rows {
                for line in 0..LINES_PER_INTERVAL {
                    prefetch(row.wrapping_add(interval * LINES_PER_INTERVAL + line));
                }
            }
            // Each of the first `R` intervals also prefetches one row of the tile's output.
            if let Some(out) = out.get(interval) {
                for c in 0..C {
                    prefetch(out.as_ptr().wrapping_add(first_panel + c));
                }
            }
        },
    );
    for r in 0..R {
        for (out, sum) in out[r][first_panel..][..C].iter_mut().zip(sums[r]) {
            let total = if block.start == 0 { sum } else { simd.load(out) + sum };
            *out = total.line();
        }
    }
}
