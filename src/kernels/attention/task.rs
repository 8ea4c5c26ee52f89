//! How attention is cut into tasks, and what one task does.

use std::ops::Range;

use rayon::prelude::*;

use super::{
    layer::{CausalAttention, Prepare, QUERY},
    pages::{KeyValues, Pack, Pages, by_page, page_lines, read_head},
    products::{BLOCK, Score, sum_values},
};
use crate::kernels::{
    Kernels, Matrix,
    matrix::SharedMatrix,
    simd::{Job, LANES, Line, Simd},
    softmax::attention_weights,
};

/// Where the queries, keys and values lie. Each slice holds every head of one position.
pub(crate) trait Sequences: Sync {
    /// The sequence and position of an output row. A sequence's rows lie together, in order.
    fn place(&self, row: usize) -> (usize, usize);
    fn query(&self, row: usize) -> &[f32];
    /// The keys and values that are packed already, and how many of their pages hold for the sequence.
    fn packed(&self, sequence: usize) -> Option<(&KeyValues, usize)>;
    /// The keys and then the values at a position after those pages.
    fn unpacked(&self, sequence: usize, position: usize) -> [&[f32]; 2];

    /// Whether a head of an output row is to be computed. If not, it keeps its values. Tasks deal
    /// out the queries by this, so it must give each of them the same answer.
    fn due(&self, _row: usize, _head: usize) -> bool {
        true
    }

    /// Whether the edits have state, so that one thread must make them all, in a fixed order.
    fn edits_in_order(&self) -> bool {
        false
    }

    /// Whether [`edit_scores`](Self::edit_scores) has to be called for a row.
    fn edits_scores(&self, _row: usize) -> bool {
        false
    }

    /// May change a query's scores on the keys from 0 to its own. Masked keys stay masked.
    fn edit_scores(&self, _row: usize, _head: usize, _scores: &mut [f32]) {}

    /// May change a query's weights on the keys from 0 to its own, before they are used.
    fn edit_pattern(&self, _row: usize, _head: usize, _weights: &mut [f32]) {}
}

impl Kernels {
    /// Computes attention for the rows of `z`, which has its shape already.
    ///
    /// `copies` is for the scores and then the weights. Each lists, in rising order, the rows of `z`
    /// that are wanted. Its matrix has a row for each of those, which receives the values that were
    /// used for the visible keys, head after head.
    pub(crate) fn attend_rows(
        &self,
        layer: &CausalAttention,
        inputs: &dyn Sequences,
        z: &mut Matrix,
        copies: [(&mut Matrix, &[usize]); 2],
    ) {
        self.attend_into(layer, inputs, &z.share(), copies);
    }

    pub(super) fn attend_into(
        &self,
        layer: &CausalAttention,
        inputs: &dyn Sequences,
        z: &SharedMatrix,
        copies: [(&mut Matrix, &[usize]); 2],
    ) {
        let ends_a_sequence =
            |&end: &usize| end == z.rows() || inputs.place(end).0 != inputs.place(end - 1).0;
        let sequence_ends: Vec<usize> = (1..=z.rows()).filter(ends_a_sequence).collect();
        // A group is the queries of one sequence and one key-value head.
        let groups = sequence_ends.len() * layer.kv_heads;
        if groups == 0 {
            return;
        }
        // With too few groups for the threads, each is cut into parts of at least four blocks.
        let blocks_per_group = (z.rows() * layer.heads / groups).div_ceil(BLOCK);
        let parts = (4 * self.threads() / groups).min(blocks_per_group / 4).max(1);
        let (parts, least_tasks) = if inputs.edits_in_order() { (1, groups) } else { (parts, 1) };
        let [score_copies, weight_copies] = copies.map(|(matrix, rows)| Copies {
            keys: matrix.columns() / layer.heads,
            matrix: matrix.share(),
            rows,
        });
        (0..groups * parts).into_par_iter().with_min_len(least_tasks).for_each_init(
            || [(); 4].map(|()| self.scratch()),
            |[own_pages, prepared, scores, sums], index| {
                let group = index / parts;
                let sequence = group / layer.kv_heads;
                let first_row = sequence.checked_sub(1).map_or(0, |before| sequence_ends[before]);
                let task = Task {
                    layer,
                    inputs,
                    rows: first_row..sequence_ends[sequence],
                    kv_head: group % layer.kv_heads,
                    part: index % parts,
                    parts,
                    z,
                    score_copies: &score_copies,
                    weight_copies: &weight_copies,
                };
                self.backend.run(Attend { task, own_pages, prepared, scores, sums });
            },
        );
    }
}

/// Some of the queries that share one sequence's key-value head. No two tasks have one in common.
struct Task<'a> {
    layer: &'a CausalAttention<'a>,
    inputs: &'a dyn Sequences,
    /// The sequence's rows of `z`.
    rows: Range<usize>,
    kv_head: usize,
    /// The task takes blocks `part`, `part + parts` and so on. Later queries see more keys, so
    /// taking turns gives the parts about equal work.
    part: usize,
    parts: usize,
    z: &'a SharedMatrix<'a>,
    score_copies: &'a Copies<'a>,
    weight_copies: &'a Copies<'a>,
}

/// Where the scores or the weights of some rows of `z` are copied to.
struct Copies<'a> {
    matrix: SharedMatrix<'a>,
    rows: &'a [usize],
    /// The columns that each head has in a row of the matrix.
    keys: usize,
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
}

/// A task with its scratch matrices.
struct Attend<'a> {
    task: Task<'a>,
    /// A row for each page that the task packs for itself.
    own_pages: &'a mut Matrix,
    /// Keys, and later a block's queries, after their norm and rotation: one in each row.
    prepared: &'a mut Matrix,
    /// A row for each query of a block: its scores, which become its weights.
    scores: &'a mut Matrix,
    /// A row for each query of a block: its weighted sum of values.
    sums: &'a mut Matrix,
}

impl Job for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { task, own_pages, prepared, scores, sums } = self;
        let Task { layer, inputs, .. } = task;
        let heads_per_kv = layer.heads / layer.kv_heads;
        let heads = task.kv_head * heads_per_kv..(task.kv_head + 1) * heads_per_kv;
        let mut queries = (task.rows.clone())
            .flat_map(|row| heads.clone().map(move |head| Query { row, head }))
            .filter(|query| inputs.due(query.row, query.head))
            .enumerate()
            .filter(|(index, _)| index / BLOCK % task.parts == task.part)
            .map(|(_, query)| query)
            .peekable();
        let Some(first) = queries.peek() else { return };
        let positions = task.visible(first.row).start..task.visible(task.rows.end - 1).end;
        let pages = task.pages(simd, positions.clone(), own_pages, prepared);
        prepared.reshape(BLOCK, layer.d_head);
        scores.reshape(BLOCK, positions.end);
        sums.reshape(BLOCK, layer.d_head);

        let mut block = [Query::default(); BLOCK];
        let mut visible = [const { 0..0 }; BLOCK];
        loop {
            let count =
                block.iter_mut().zip(queries.by_ref()).map(|(slot, query)| *slot = query).count();
            if count == 0 {
                return;
            }
            let (block, visible) = (&block[..count], &mut visible[..count]);
            for (index, query) in block.iter().enumerate() {
                visible[index] = task.visible(query.row);
                let stored = read_head(inputs.query(query.row), &layer.columns(query.head));
                let position = visible[index].end - 1;
                let out = prepared.row_mut(index);
                Prepare { layer, which: QUERY, position, stored, out }.run(simd);
            }
            simd.run(Score { visible, queries: prepared, pages, scores });
            for (index, &query) in block.iter().enumerate() {
                task.scores_to_weights(simd, query, &visible[index], scores.lines_mut(index));
            }
            sum_values(simd, visible, scores, pages, sums);
            for (index, query) in block.iter().enumerate() {
                // SAFETY: this head of this row is this query's alone.
                let z = unsafe { task.z.part(query.row, layer.columns(query.head)) };
                z.copy_from_slice(sums.row(index));
            }
        }
    }
}

impl<'a> Task<'a> {
    /// The positions of the keys that a row's queries see. The last is their own.
    #[inline(always)]
    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.inputs.place(row).1 + 1;
        end.saturating_sub(self.layer.window)..end
    }

    /// The pages of some positions, of which it packs those that are not lent.
    #[inline(always)]
    fn pages<S: Simd>(
        &self,
        simd: S,
        positions: Range<usize>,
        own: &'a mut Matrix,
        prepared: &mut Matrix,
    ) -> Pages<'a> {
        let Self { layer, inputs, kv_head, .. } = *self;
        let sequence = inputs.place(self.rows.start).0;
        let packed = inputs.packed(sequence);
        let lent = packed.map_or(&[][..], |(packed, count)| &packed.pages(kv_head)[..count]);
        let first_own = lent.len().max(positions.start / LANES);
        let count = positions.end.div_ceil(LANES).saturating_sub(first_own);
        own.reshape(count, page_lines(layer.d_head) * LANES);
        let unpacked = &|position| inputs.unpacked(sequence, position);
        for (index, positions) in by_page(first_own * LANES..positions.end) {
            let page = own.lines_mut(index - first_own);
            simd.run(Pack { layer, kv_head, positions, unpacked, page, prepared });
        }
        Pages { d_head: layer.d_head, lent, own, first_own }
    }

    /// Turns a query's scores into the weights that are used, and copies those out if they are wanted.
    #[inline(always)]
    fn scores_to_weights<S: Simd>(
        &self,
        simd: S,
        query: Query,
        visible: &Range<usize>,
        scores: &mut [Line],
    ) {
        let Query { row, head } = query;
        let edit_scores = |scores: &mut [f32]| {
            self.inputs.edit_scores(row, head, scores);
            self.score_copies.copy_out(query, visible, scores);
        };
        let is_watched =
            self.inputs.edits_scores(row) || self.score_copies.rows.binary_search(&row).is_ok();
        let edit_scores = is_watched.then_some(&edit_scores as &dyn Fn(&mut [f32]));
        attention_weights(simd, self.layer, head, scores, visible.clone(), edit_scores);
        let weights = &mut scores.as_flattened_mut()[..visible.end];
        weights[..visible.start].fill(0.0);
        self.inputs.edit_pattern(row, head, weights);
        self.weight_copies.copy_out(query, visible, weights);
    }
}

impl Copies<'_> {
    /// Copies a query's values on the visible keys, if its row is wanted. Only the task that has the
    /// query may call this.
    #[inline(always)]
    fn copy_out(&self, query: Query, visible: &Range<usize>, by_key: &[f32]) {
        if let Ok(row) = self.rows.binary_search(&query.row) {
            let columns = query.head * self.keys..(query.head + 1) * self.keys;
            // SAFETY: this head of this row is this query's alone.
            let out = unsafe { self.matrix.part(row, columns) };
            out[visible.clone()].copy_from_slice(&by_key[visible.clone()]);
        }
    }
}
