//! The product for many rows: pack a block of weights, then run register tiles over it.
//!
//! The packed block stays in the second-level cache and streams through the tile. The tile's rows
//! of input are read where they lie, and stay in the first-level cache while it crosses the block.

use std::ops::Range;

use super::{
    DEPTH, Finish, Task,
    pack::{Ahead, Pack},
    share,
};
use crate::kernels::{
    Matrix,
    simd::{Job, LANES, Line, Simd, prefetch},
    tile::accumulate,
};

pub(super) fn most_panels() -> usize {
    static V: std::sync::LazyLock<usize> =
        std::sync::LazyLock::new(|| std::env::var("NP").map_or(12, |v| v.parse().unwrap()));
    *V
}

pub(super) struct Tall<'a>(pub &'a Task<'a>, pub &'a mut Matrix);

impl Job for Tall<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, packed) = self;
        let (weights, inputs) = (&task.weights, task.weights.shape().inputs);
        let strips = task.rows.len().div_ceil(S::TILE_ROWS);
        for depth in task.depths() {
            simd.run(Pack(task, depth.clone(), packed));
            let mut ahead =
                Ahead::new(weights, depth.end..inputs.min(depth.end + DEPTH), task.outputs());
            let tiles = strips * task.panels.len().div_ceil(S::TILE_VECTORS);
            let lines = ahead.lines().div_ceil(tiles);
            for strip in 0..strips {
                // Strips of nearly equal height: a last strip of one row would wait on latency.
                let rows = share(task.rows.len(), strips, strip);
                let rows = task.rows.start + rows.start..task.rows.start + rows.end;
                let strip = Strip {
                    task,
                    first: rows.start,
                    depth: &depth,
                    packed,
                    ahead: &mut ahead,
                    lines,
                };
                macro_rules! by_height {
                    ($($height:literal)*) => {
                        match rows.len() {
                            $($height if const { $height <= S::TILE_ROWS } => simd.run(Tiles::<$height>(strip)),)*
                            _ => unreachable!("a strip is at most a tile high"),
                        }
                    };
                }
                by_height!(1 2 3 4 5 6 7 8 9 10 11 12);
                if depth.end == inputs {
                    simd.run(Finish(task, rows));
                }
            }
        }
    }
}

/// A few rows times one packed block.
struct Strip<'a, 'w> {
    task: &'a Task<'a>,
    first: usize,
    depth: &'a Range<usize>,
    packed: &'a Matrix,
    ahead: &'a mut Ahead<'w>,
    /// Lines of the next block to prefetch with each tile.
    lines: usize,
}

struct Tiles<'a, 'w, const R: usize>(Strip<'a, 'w>);

impl<const R: usize> Job for Tiles<'_, '_, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Strip { task, first, depth, packed, ahead, lines } = self.0;
        let input: [&[f32]; R] = std::array::from_fn(|r| &task.input.row(first + r)[depth.clone()]);
        let next: [&[f32]; R] = std::array::from_fn(|r| {
            &task.input.row((first + R + r).min(task.rows.end - 1))[depth.clone()]
        });
        // SAFETY: the rows differ from each other, and the last strip's parts are gone.
        let mut out: [&mut [Line]; R] = std::array::from_fn(|r| unsafe { task.out(first + r) });
        let mut next = next.iter();
        let mut panel = 0;
        while panel < task.panels.len() {
            ahead.fetch(lines);
            for row in next.by_ref().take(S::TILE_VECTORS * S::TILE_VECTORS) {
                row.iter().step_by(LANES).for_each(|x| prefetch(x));
            }
            if S::TILE_VECTORS == 2 && panel + 1 < task.panels.len() {
                tile::<S, R, 2>(simd, &input, packed, panel, depth, &mut out);
                panel += 2;
            } else {
                tile::<S, R, 1>(simd, &input, packed, panel, depth, &mut out);
                panel += 1;
            }
        }
    }
}

#[inline(always)]
fn tile<S: Simd, const R: usize, const C: usize>(
    simd: S,
    input: &[&[f32]; R],
    packed: &Matrix,
    panel: usize,
    depth: &Range<usize>,
    out: &mut [&mut [Line]; R],
) {
    for out in out.iter() {
        out[panel..panel + C].iter().for_each(|line| prefetch(line));
    }
    let panels = std::array::from_fn(|c| &packed.lines(panel + c)[..depth.len()]);
    let sums = accumulate::<S, R, C>(simd, [[simd.splat(0.0); C]; R], input, panels);
    for r in 0..R {
        for c in 0..C {
            let out = &mut out[r][panel + c];
            *out = if depth.start == 0 { sums[r][c] } else { simd.load(out) + sums[r][c] }.line();
        }
    }
}
