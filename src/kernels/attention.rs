//! Causal attention, one row of scores for each query.
//!
//! A score is summed over the head's dimensions in order, and an output over the visible keys in
//! order, both from zero with fused multiply-adds. Masked keys are skipped, not weighted by zero.
//! So a query's result does not depend on which other queries are computed with it.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    Dtype, Kernels, Matrix, Norm, Rotary,
    matrix::Shared,
    norm::Normalize,
    simd::{Job, LANES, Line, Simd, prefetch},
    softmax::softmax,
    tile::accumulate,
    transpose::transpose_into,
};

/// Queries that share each load of a key or value.
const BLOCK: usize = 6;

/// One layer's attention.
pub(crate) struct Attention<'a> {
    pub heads: usize,
    pub kv_heads: usize,
    pub d_head: usize,
    pub scale: f32,
    /// A query sees this many keys, its own included.
    pub window: usize,
    /// The norms of each query and each key, which come before the rotation.
    pub norms: Option<&'a [Norm; 2]>,
    pub rotary: Option<&'a Rotary>,
}

/// Where the queries, keys and values lie. Each slice holds every head of one position.
pub(crate) trait Sequences: Sync {
    /// The sequence and position of an output row. A sequence's rows lie together, in order.
    fn place(&self, row: usize) -> (usize, usize);
    /// Whether a head of an output row is to be computed. If not, it is left as it is.
    fn due(&self, row: usize, head: usize) -> bool;
    fn query(&self, row: usize) -> &[f32];
    fn key(&self, sequence: usize, position: usize) -> &[f32];
    fn value(&self, sequence: usize, position: usize) -> &[f32];
    /// May change a query's weights on the keys from 0 to its own, before they are used.
    fn edit_pattern(&self, row: usize, head: usize, weights: &mut [f32]);
}

impl Kernels {
    /// One head's query (`which` is 0) or key (1) as it enters a score.
    pub(crate) fn prepare(
        &self,
        layer: &Attention,
        which: usize,
        position: usize,
        stored: &[f32],
        out: &mut [f32],
    ) {
        self.backend.run(Prepare(layer, which, position, stored, out));
    }

    /// Attends for the rows of `z`, which has its shape already.
    ///
    /// `pattern` has a row for each row of `z` that `kept` lists, in rising order. Each head's
    /// share of such a row receives the weights that were used.
    pub(crate) fn attend(
        &self,
        layer: &Attention,
        inputs: &dyn Sequences,
        z: &mut Matrix,
        (pattern, kept): (&mut Matrix, &[usize]),
    ) {
        let is_end =
            |&end: &usize| end == z.rows() || inputs.place(end).0 != inputs.place(end - 1).0;
        let ends: Vec<usize> = (1..=z.rows()).filter(is_end).collect();
        let groups = ends.len() * layer.kv_heads;
        if groups == 0 {
            return;
        }
        // Few sequences are cut further. Parts take blocks in turn, since later ones cost more.
        let blocks = (z.rows() * layer.heads / groups).div_ceil(BLOCK);
        let parts = (4 * rayon::current_num_threads() / groups).min(blocks / 4).max(1);
        let keys = pattern.columns() / layer.heads;
        let (z, pattern) = (z.share(), pattern.share());
        (0..groups * parts).into_par_iter().for_each_init(
            || [self.scratch(), self.scratch(), self.scratch(), self.scratch(), self.scratch()],
            |scratch, index| {
                let (group, part) = (index / parts, index % parts);
                let (sequence, kv_head) = (group / layer.kv_heads, group % layer.kv_heads);
                let rows = sequence.checked_sub(1).map_or(0, |before| ends[before])..ends[sequence];
                let task = Task {
                    layer,
                    inputs,
                    rows,
                    kv_head,
                    part,
                    parts,
                    z: &z,
                    pattern: &pattern,
                    kept,
                    keys,
                };
                self.backend.run(Attend(task, scratch.each_mut().map(|lease| &mut **lease)));
            },
        );
    }
}

/// Normalises a query (0) or a key (1) of one head, and turns it as at a position.
struct Prepare<'a>(&'a Attention<'a>, usize, usize, &'a [f32], &'a mut [f32]);

impl Job for Prepare<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(layer, which, position, stored, out) = self;
        match layer.norms {
            Some(norms) => simd.run(Normalize(&norms[which], stored, out)),
            None => out.copy_from_slice(stored),
        }
        if let Some(rotary) = layer.rotary {
            rotary.rotate(simd, position, out);
        }
    }
}

/// Every `parts`-th block of the queries that share one sequence's key-value head. No two tasks
/// have a query in common.
struct Task<'a> {
    layer: &'a Attention<'a>,
    inputs: &'a dyn Sequences,
    rows: Range<usize>,
    kv_head: usize,
    part: usize,
    parts: usize,
    z: &'a Shared<'a>,
    pattern: &'a Shared<'a>,
    kept: &'a [usize],
    /// The width of a head's share of `pattern`.
    keys: usize,
}

#[derive(Clone, Default)]
struct Query {
    row: usize,
    head: usize,
    visible: Range<usize>,
}

struct Attend<'a>(Task<'a>, [&'a mut Matrix; 5]);

impl Job for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, [keys, values, turned, scores, sums]) = self;
        let Task { layer, inputs, .. } = task;
        let group = layer.heads / layer.kv_heads;
        let heads = task.kv_head * group..(task.kv_head + 1) * group;
        let mut queries = (task.rows.clone())
            .flat_map(|row| heads.clone().map(move |head| (row, head)))
            .filter(|&(row, head)| inputs.due(row, head))
            .enumerate()
            .filter(|(index, _)| index / BLOCK % task.parts == task.part)
            .map(|(_, (row, head))| Query { row, head, visible: task.visible(row) })
            .peekable();
        let Some(first) = queries.peek() else { return };
        let seen = first.visible.start..task.visible(task.rows.end - 1).end;
        task.gather(simd, seen.clone(), keys, values, turned);
        scores.reshape(BLOCK, seen.end);
        sums.reshape(BLOCK, layer.d_head);

        let mut block: [Query; BLOCK] = Default::default();
        loop {
            let count =
                block.iter_mut().zip(queries.by_ref()).map(|(slot, query)| *slot = query).count();
            if count == 0 {
                return;
            }
            let block = &block[..count];
            for (index, query) in block.iter().enumerate() {
                let stored = read(inputs.query(query.row), &task.columns(query.head));
                Prepare(layer, 0, query.visible.end - 1, stored, turned.row_mut(index)).run(simd);
            }
            score(simd, block, turned, keys, scores);
            for (index, query) in block.iter().enumerate() {
                task.weigh(simd, query, scores.lines_mut(index));
            }
            mix(simd, block, scores, values, sums);
            for (index, query) in block.iter().enumerate() {
                // SAFETY: this head of this row is this query's alone.
                unsafe { task.z.part(query.row, task.columns(query.head)) }
                    .copy_from_slice(sums.row(index));
            }
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn columns(&self, head: usize) -> Range<usize> {
        head * self.layer.d_head..(head + 1) * self.layer.d_head
    }

    #[inline(always)]
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.inputs.place(row).1 + 1;
        end.saturating_sub(self.layer.window)..end
    }

    /// Lays the `seen` positions out as panels: `keys` has a row for each 16 positions, with a line
    /// for each dimension, and `values` a row for each 16 dimensions, with a line for each position.
    #[inline(always)]
    fn gather<S: Simd>(
        &self,
        simd: S,
        seen: Range<usize>,
        keys: &mut Matrix,
        values: &mut Matrix,
        turned: &mut Matrix,
    ) {
        let (d_head, sequence, columns) =
            (self.layer.d_head, self.inputs.place(self.rows.start).0, self.columns(self.kv_head));
        keys.reshape(seen.end.div_ceil(LANES), d_head * LANES);
        values.reshape(d_head.div_ceil(LANES), seen.end * LANES);
        turned.reshape(LANES, d_head);
        let plain = self.layer.norms.is_none() && self.layer.rotary.is_none();
        for panel in seen.start / LANES..keys.rows() {
            let positions = seen.start.max(panel * LANES)..seen.end.min((panel + 1) * LANES);
            // Lanes outside `seen` hold any key at all: they are masked.
            let mut stored = [&self.inputs.key(sequence, positions.start)[columns.clone()]; LANES];
            for position in positions.clone() {
                stored[position % LANES] = read(self.inputs.key(sequence, position), &columns);
            }
            if !plain {
                for position in positions {
                    let lane = position % LANES;
                    Prepare(self.layer, 1, position, stored[lane], turned.row_mut(lane)).run(simd);
                }
                stored = std::array::from_fn(|lane| turned.row(lane));
            }
            transpose_into(
                simd,
                Dtype::F32,
                &stored.map(bytemuck::cast_slice),
                &mut keys.lines_mut(panel)[..d_head],
                || {},
            );
        }
        let (lines, stride) = values.all_lines();
        for position in seen {
            let (whole, rest) = read(self.inputs.value(sequence, position), &columns).as_chunks();
            for (panel, line) in whole.iter().enumerate() {
                lines[panel * stride + position] = *line;
            }
            if !rest.is_empty() {
                lines[whole.len() * stride + position] = simd.load_part(rest, 0.0).line();
            }
        }
    }

    /// Turns a query's scores into the weights that are used, and records them.
    #[inline(always)]
    fn weigh<S: Simd>(&self, simd: S, query: &Query, scores: &mut [Line]) {
        let Query { row, head, visible } = query.clone();
        softmax(simd, scores, visible.clone(), self.layer.scale);
        let weights = &mut scores.as_flattened_mut()[..visible.end];
        weights[..visible.start].fill(0.0);
        self.inputs.edit_pattern(row, head, weights);
        if let Ok(row) = self.kept.binary_search(&row) {
            // SAFETY: this head of this row is this query's alone.
            let out = unsafe { self.pattern.part(row, head * self.keys..(head + 1) * self.keys) };
            out.fill(0.0);
            out[visible.clone()].copy_from_slice(&weights[visible]);
        }
    }
}

/// One head's columns of a row. It prefetches the next head's, which the same thread is likely to
/// read: the pieces are too short for the CPU to see that.
#[inline(always)]
fn read<'a>(row: &'a [f32], columns: &Range<usize>) -> &'a [f32] {
    row[columns.end..].iter().take(columns.len()).step_by(LANES).for_each(|next| prefetch(next));
    &row[columns.clone()]
}

/// The products of a block of queries with every panel of keys that one of them sees.
#[inline(always)]
fn score<S: Simd>(simd: S, block: &[Query], queries: &Matrix, keys: &Matrix, scores: &mut Matrix) {
    let (last, zero) = (block.len() - 1, [simd.splat(0.0)]);
    let rows: [&[f32]; BLOCK] = std::array::from_fn(|index| queries.row(index.min(last)));
    for panel in block[0].visible.start / LANES..block[last].visible.end.div_ceil(LANES) {
        let keys = [&keys.lines(panel)[..queries.columns()]];
        if last == 0 {
            scores.lines_mut(0)[panel] = accumulate(simd, [zero], &[rows[0]], keys)[0][0].line();
        } else {
            for (index, [sum]) in
                accumulate(simd, [zero; BLOCK], &rows, keys).into_iter().enumerate()
            {
                scores.lines_mut(index)[panel] = sum.line();
            }
        }
    }
}

/// Each query's weighted sum of values. The keys that the whole block sees are taken together.
#[inline(always)]
fn mix<S: Simd>(simd: S, block: &[Query], weights: &Matrix, values: &Matrix, sums: &mut Matrix) {
    let last = block.len() - 1;
    let common = block[last].visible.start..block[0].visible.end;
    let together = last >= 2 && common.len() >= 8;
    for (index, query) in block.iter().enumerate() {
        sums.lines_mut(index).fill([0.0; LANES]);
        let before = query.visible.start..if together { common.start } else { query.visible.end };
        mix_one(simd, weights.row(index), before, values, sums.lines_mut(index));
    }
    if !together {
        return;
    }
    let rows: [&[f32]; BLOCK] =
        std::array::from_fn(|index| &weights.row(index.min(last))[common.clone()]);
    for panel in 0..values.rows() {
        let mut tile = [[simd.splat(0.0)]; BLOCK];
        for (index, [sum]) in tile.iter_mut().enumerate() {
            *sum = simd.load(&sums.lines(index.min(last))[panel]);
        }
        let tile = accumulate(simd, tile, &rows, [&values.lines(panel)[common.clone()]]);
        for (index, [sum]) in tile.into_iter().enumerate() {
            sums.lines_mut(index)[panel] = sum.line();
        }
    }
    for (index, query) in block.iter().enumerate() {
        mix_one(
            simd,
            weights.row(index),
            common.end..query.visible.end,
            values,
            sums.lines_mut(index),
        );
    }
}

/// Carries one query's sums on over some keys.
#[inline(always)]
fn mix_one<S: Simd>(
    simd: S,
    weights: &[f32],
    keys: Range<usize>,
    values: &Matrix,
    sums: &mut [Line],
) {
    if keys.is_empty() {
        return;
    }
    let weights = [&weights[keys.clone()]];
    let panel = |index| &values.lines(index)[keys.clone()];
    let (pairs, rest) = sums[..values.rows()].as_chunks_mut();
    for (index, [a, b]) in pairs.iter_mut().enumerate() {
        let [sums] = accumulate(
            simd,
            [[simd.load(a), simd.load(b)]],
            &weights,
            [panel(2 * index), panel(2 * index + 1)],
        );
        (*a, *b) = (sums[0].line(), sums[1].line());
    }
    if let [a] = rest {
        *a = accumulate(simd, [[simd.load(a)]], &weights, [panel(values.rows() - 1)])[0][0].line();
    }
}
