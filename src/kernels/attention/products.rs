//! Attention's two products, for a block of queries: with the keys, and then with the values.
//!
//! The tile is `R` queries by `C` vectors. It needs about eight registers of sums to hide the latency
//! of a multiply-add, so the fewer the queries, or the more registers a back end has, the wider it is.

use std::ops::Range;

use super::pages::{Pages, by_page};
use crate::kernels::{
    Matrix,
    simd::{Job, LANES, Line, Simd},
    tile::accumulate,
};

/// The most queries in a block, which share each load of a key or value.
pub(super) const BLOCK: usize = 6;
/// How many pages ahead a block of few queries prefetches. It has too little arithmetic to hide the
/// wait for memory behind, and each page lies apart from the last.
const PAGES_AHEAD: usize = 2;

/// Calls `$function::<S, R, C>` with the tile for so many queries.
macro_rules! with_tile_for {
    ($queries:expr, $function:ident($($argument:expr),*)) => {
        match $queries {
            1 => $function::<S, 1, 4>($($argument),*),
            2..=3 if const { S::TILE_VECTORS > 1 } => $function::<S, 3, 4>($($argument),*),
            2..=3 => $function::<S, 3, 1>($($argument),*),
            _ if const { S::TILE_VECTORS > 1 } => $function::<S, BLOCK, 4>($($argument),*),
            _ => $function::<S, BLOCK, 1>($($argument),*),
        }
    };
}

/// Sets a row of `scores` to each query's products with every page of keys that one of them sees.
pub(super) struct Score<'a> {
    /// For each query, the positions that it sees. Both ends rise from query to query.
    pub visible: &'a [Range<usize>],
    pub queries: &'a Matrix,
    pub pages: Pages<'a>,
    pub scores: &'a mut Matrix,
}

impl Job for Score<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        with_tile_for!(self.visible.len(), score(simd, self));
    }
}

#[inline(always)]
fn score<S: Simd, const R: usize, const C: usize>(simd: S, job: Score) {
    let Score { visible, queries, pages, scores } = job;
    let last = visible.len() - 1;
    // A short block repeats its last query, and nothing reads those rows of scores.
    let rows: [&[f32]; R] = std::array::from_fn(|index| queries.row(index.min(last)));
    let scores = scores.all_lines();
    let (mut page, end) = (visible[0].start / LANES, visible[last].end.div_ceil(LANES));
    while page + C <= end {
        score_pages::<S, R, C>(simd, &rows, pages, page, scores.0, scores.1);
        page += C;
    }
    for page in page..end {
        score_pages::<S, R, 1>(simd, &rows, pages, page, scores.0, scores.1);
    }
}

#[inline(always)]
fn score_pages<S: Simd, const R: usize, const C: usize>(
    simd: S,
    queries: &[&[f32]; R],
    pages: Pages,
    first: usize,
    scores: &mut [Line],
    stride: usize,
) {
    let mut keys = [&[][..]; C];
    for (index, keys) in keys.iter_mut().enumerate() {
        *keys = pages.keys(first + index);
        if R < BLOCK {
            pages.prefetch(first + index + PAGES_AHEAD.max(C), 0..pages.d_head);
        }
    }
    let tile = accumulate(simd, [[simd.splat(0.0); C]; R], queries, keys);
    for (row, sums) in tile.into_iter().enumerate() {
        for (out, sum) in scores[row * stride + first..][..C].iter_mut().zip(sums) {
            *out = sum.line();
        }
    }
}

/// Sets a row of `sums` to each query's weighted sum of values.
///
/// The keys that the whole block sees go through one tile, which loads each value once for all the
/// queries. Each query takes its other keys alone, before and after those, which keeps their order.
#[inline(always)]
pub(super) fn sum_values<S: Simd>(
    simd: S,
    visible: &[Range<usize>],
    weights: &Matrix,
    pages: Pages,
    sums: &mut Matrix,
) {
    let common = visible[visible.len() - 1].start..visible[0].end;
    // With fewer common keys than this, setting up the tile costs more than it saves.
    let use_tile = common.len() >= 8;
    sums.all_lines().0.fill([0.0; LANES]);
    let mut add = |queries: Range<usize>, positions: Range<usize>| {
        if !positions.is_empty() {
            simd.run(AddValues { queries, positions, weights, pages, sums });
        }
    };
    for (query, own) in visible.iter().enumerate() {
        add(query..query + 1, own.start..if use_tile { common.start } else { own.end });
    }
    if use_tile {
        add(0..visible.len(), common.clone());
        for (query, own) in visible.iter().enumerate() {
            add(query..query + 1, common.end..own.end);
        }
    }
}

/// Adds the weighted values at some positions to some queries' sums.
struct AddValues<'a> {
    /// One query, or all of a block's.
    queries: Range<usize>,
    positions: Range<usize>,
    weights: &'a Matrix,
    pages: Pages<'a>,
    sums: &'a mut Matrix,
}

impl Job for AddValues<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        with_tile_for!(self.queries.len(), add_values(simd, self));
    }
}

#[inline(always)]
fn add_values<S: Simd, const R: usize, const C: usize>(simd: S, job: AddValues) {
    let AddValues { queries, positions, weights, pages, sums } = job;
    // A short block repeats its last query, and nothing reads those rows of sums.
    let weights: [&[f32]; R] =
        std::array::from_fn(|index| weights.row((queries.start + index).min(queries.end - 1)));
    let (sums, stride) = sums.all_lines();
    let sums = &mut sums[queries.start * stride..];
    let panels = pages.d_head.div_ceil(LANES);
    for (page, positions) in by_page(positions) {
        if R < BLOCK {
            pages.prefetch(page + PAGES_AHEAD, pages.d_head..pages.d_head + panels * LANES);
        }
        let mut rows = weights;
        rows.iter_mut().for_each(|row| *row = &row[positions.clone()]);
        let values = &pages.values(page)[positions.start % LANES..];
        let mut panel = 0;
        while panel + C <= panels {
            add_panels::<S, R, C>(simd, &rows, values, panel, sums, stride);
            panel += C;
        }
        for panel in panel..panels {
            add_panels::<S, R, 1>(simd, &rows, values, panel, sums, stride);
        }
    }
}

#[inline(always)]
fn add_panels<S: Simd, const R: usize, const C: usize>(
    simd: S,
    weights: &[&[f32]; R],
    values: &[Line],
    first: usize,
    sums: &mut [Line],
    stride: usize,
) {
    let mut tile = [[simd.splat(0.0); C]; R];
    for (row, tile) in tile.iter_mut().enumerate() {
        for (sum, line) in tile.iter_mut().zip(&sums[row * stride + first..][..C]) {
            *sum = simd.load(line);
        }
    }
    let mut panels = [values; C];
    for (index, panel) in panels.iter_mut().enumerate() {
        *panel = &values[(first + index) * LANES..][..weights[0].len()];
    }
    for (row, tile) in accumulate(simd, tile, weights, panels).into_iter().enumerate() {
        for (line, sum) in sums[row * stride + first..][..C].iter_mut().zip(tile) {
            *line = sum.line();
        }
    }
}
