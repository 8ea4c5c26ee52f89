//! The product for many rows: pack a block of weights, then run register tiles over it.
//!
//! The packed block stays in the second-level cache and streams through the tile. The tile's rows
//! of input are read where they lie, and stay in the first-level cache while it crosses the block.

use std::ops::Range;

use super::{
    Finish, Task,
    cuts::share,
    pack::{Ahead, Pack},
};
use crate::kernels::{
    Matrix,
    simd::{Job, LANES, Line, Simd, prefetch},
    tile::{LEG, accumulate_paced},
};

/// The most panels in a task, for a tile of `width` vectors.
///
/// A packed block of 12 and the stored one after it fit a second-level cache of 512 KiB. CPUs with
/// the wide tile have twice that, and larger blocks read a tall input half as often.
pub(super) fn most_panels(rows: usize, width: usize) -> usize {
    if width > 1 && rows >= 256 { 24 } else { 12 }
}

/// Asks a back end how many vectors wide its tile is.
pub(super) struct Width;

impl Job for Width {
    type Output = usize;

    #[inline(always)]
    fn run<S: Simd>(self, _: S) -> usize {
        S::TILE_VECTORS
    }
}

pub(super) struct Tall<'a>(pub &'a Task<'a>, pub &'a mut Matrix);

impl Job for Tall<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, packed) = self;
        let inputs = task.weights.shape().inputs;
        let strips = task.rows.len().div_ceil(S::TILE_ROWS);
        for depth in task.depths() {
            simd.run(Pack(task, depth.clone(), packed));
            let (packed, stride) = packed.all_lines();
            let packed = (&*packed, stride);
            let across = task.panels.len() / S::TILE_VECTORS + task.panels.len() % S::TILE_VECTORS;
            let mut ahead = Ahead::new(task, &depth, strips * across);
            for strip in 0..strips {
                // Strips of nearly equal height: a last strip of one row would wait on latency.
                let rows = share(task.rows.len(), strips, strip);
                let rows = task.rows.start + rows.start..task.rows.start + rows.end;
                let strip =
                    Strip { task, first: rows.start, depth: &depth, packed, ahead: &mut ahead };
                macro_rules! by_height {
                    ($($height:literal)*) => {
                        match rows.len() {
                            $($height if const { $height <= S::TILE_ROWS } => simd.run(Tiles::<$height>(strip)),)*
                            _ => unreachable!("a strip is at most a tile high"),
                        }
                    };
                }
                by_height!(1 2 3 4 5 6 7 8);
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
    /// The panels, and the lines from one to the next.
    packed: (&'a [Line], usize),
    ahead: &'a mut Ahead<'w>,
}

struct Tiles<'a, 'w, const R: usize>(Strip<'a, 'w>);

impl<const R: usize> Job for Tiles<'_, '_, R> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Strip { task, first, depth, packed, ahead } = self.0;
        let input: [&[f32]; R] = std::array::from_fn(|r| &task.input[first + r][depth.clone()]);
        // SAFETY: the rows differ from each other, and the last strip's parts are gone.
        let mut out: [&mut [Line]; R] = std::array::from_fn(|r| unsafe { task.out(first + r) });
        let mut next = task.input[first + R..task.rows.end].iter().take(R);
        let mut next = || next.next().map_or(input[0], |row| &row[depth.clone()]).as_ptr().cast();
        let mut panel = 0;
        while panel < task.panels.len() {
            // While it runs, a tile fetches two rows of the next strip and a piece of the next block.
            let wanted = [next(), next(), ahead.take().unwrap_or(input[0].as_ptr().cast())];
            if const { S::TILE_VECTORS == 3 } && panel + 3 <= task.panels.len() {
                tile::<S, R, 3>(simd, &input, packed, panel, depth, &mut out, wanted);
                panel += 3;
            } else {
                tile::<S, R, 1>(simd, &input, packed, panel, depth, &mut out, wanted);
                panel += 1;
            }
        }
    }
}

#[inline(always)]
fn tile<S: Simd, const R: usize, const C: usize>(
    simd: S,
    input: &[&[f32]; R],
    (packed, stride): (&[Line], usize),
    panel: usize,
    depth: &Range<usize>,
    out: &mut [&mut [Line]; R],
    wanted: [*const u8; 3],
) {
    let mut panels = [packed; C];
    for (c, lines) in panels.iter_mut().enumerate() {
        *lines = &packed[(panel + c) * stride..][..depth.len()];
    }
    let sums = accumulate_paced(
        simd,
        [[simd.splat(0.0); C]; R],
        input,
        panels,
        #[inline(always)]
        |leg| {
            for row in wanted {
                for line in 0..LEG / LANES {
                    prefetch(row.cast::<Line>().wrapping_add(leg * (LEG / LANES) + line));
                }
            }
            if let Some(out) = out.get(leg) {
                for c in 0..C {
                    prefetch(out.as_ptr().wrapping_add(panel + c));
                }
            }
        },
    );
    for r in 0..R {
        for (out, sum) in out[r][panel..][..C].iter_mut().zip(sums[r]) {
            *out = if depth.start == 0 { sum } else { simd.load(out) + sum }.line();
        }
    }
}
