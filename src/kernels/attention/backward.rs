//! Attention's backward pass.

use std::ops::Range;

use super::layer::{CausalAttention, KEY, QUERY};
use crate::kernels::{
    Activation, Epilogue, Kernels, Matrix, Weights,
    matmul::DEPTH,
    rotary::Rotate,
    simd::{Job, Line, Simd},
    softmax::{EditScores, attention_weights},
};

impl Kernels {
    /// Goes back through one key-value head of one sequence.
    ///
    /// `k` and `v` have a row for every position. `queries` has, for each head that shares them, its
    /// queries and the gradient of its `z`, both at the last positions only. The forward pass keeps
    /// no pattern, so it is computed again. With `d_x` for the gradient of `x`, each head does:
    ///
    /// ```text
    /// pattern   = softmax(scale · queries · keysᵀ)
    /// d_pattern = d_z · vᵀ
    /// d_v      += patternᵀ · d_z
    /// d_scores  = scale · pattern ∘ (d_pattern − Σ over the row of pattern ∘ d_pattern)
    /// d_keys   += d_scoresᵀ · queries
    /// d_queries = d_scores · keys
    /// ```
    ///
    /// A cap or a change to the scores lies between the product and the softmax, in both directions.
    /// The layer has the sinks of these heads alone. A sink has no value, so it changes only the pattern.
    ///
    /// The queries go a block at a time, with only the keys that the block's last one sees, which spares
    /// most of the masked half. The blocks are those of a product's sum, so they change no bit.
    pub(crate) fn attend_back(
        &self,
        layer: &CausalAttention,
        [k, v]: [&Matrix; 2],
        queries: impl Iterator<Item = [Matrix; 2]>,
        changes: &dyn ScoreChanges,
    ) -> AttentionGradients {
        let len = k.rows();
        let keys = self.prepare_rows(layer, KEY, k, 0);
        // These two are summed as their transposes. That way only matrices as narrow as a head are
        // ever transposed, and never the pattern.
        let transposed_sums = || [(); 2].map(|()| Matrix::zeros(layer.d_head, len));
        let mut of_all_heads = transposed_sums();
        let [mut pattern, mut d_pattern, mut term] = [(); 3].map(|()| self.scratch());
        let mut heads = Vec::new();
        for (head, [q, d_z]) in queries.enumerate() {
            let first_position = len - q.rows();
            let queries = self.prepare_rows(layer, QUERY, &q, first_position);
            let [mut d_keys_t, mut d_values_t] = transposed_sums();
            let mut d_q = Matrix::zeros(q.rows(), layer.d_head);
            let mut reported = changes.wants_gradient().then(|| Matrix::zeros(q.rows(), len));
            for first in (0..q.rows()).step_by(DEPTH) {
                let rows = first..q.rows().min(first + DEPTH);
                let visible = |row: usize| {
                    let end = first_position + first + row + 1;
                    end.saturating_sub(layer.window)..end
                };
                let seen = 0..first_position + rows.end;
                let [keys, values] = [&keys, v].map(|all| all.weights().inputs(seen.clone()));
                self.multiply_block(&queries, rows.clone(), keys.transposed(), &mut pattern);
                self.multiply_block(&d_z, rows.clone(), values.transposed(), &mut d_pattern);
                let capped_products = layer.cap.map(|cap| (cap, Matrix::clone(&pattern)));
                for row in 0..rows.len() {
                    let edit = |scores: &mut [f32]| changes.forward(head, scores);
                    let edit = changes.any().then_some(&edit as &dyn Fn(&mut [f32]));
                    self.backend.run(Softmax(
                        layer,
                        head,
                        pattern.lines_mut(row),
                        visible(row),
                        edit,
                    ));
                    pattern.row_mut(row)[..visible(row).start].fill(0.0);
                    pattern.row_mut(row)[visible(row).end..].fill(0.0);
                }
                // Adds the transpose of the block's rows of `left`, times `right`.
                let mut add_to = |sum: &mut Matrix, left: &Matrix, right: &Matrix| {
                    let left =
                        Matrix::from_rows(layer.d_head, rows.clone().map(|row| left.row(row)))
                            .transposed();
                    self.multiply_block(&left, 0..layer.d_head, right.weights(), &mut term);
                    sum.add(&term);
                };
                add_to(&mut d_values_t, &d_z, &pattern);

                let d_scores = &mut *pattern;
                d_scores.for_each_row(|row, weights| {
                    let weights = &mut weights[visible(row)];
                    let d_weights = &d_pattern.row(row)[visible(row)];
                    let mean = self.sum_products(weights, d_weights);
                    for (weight, d_weight) in weights.iter_mut().zip(d_weights) {
                        *weight *= (d_weight - mean) * layer.scale;
                    }
                });
                if let Some(reported) = &mut reported {
                    for (row, gradient) in rows.clone().zip(d_scores.iter()) {
                        reported.row_mut(row)[seen.clone()].copy_from_slice(gradient);
                    }
                }
                if changes.any() || capped_products.is_some() {
                    d_scores.for_each_row(|row, gradient| {
                        changes.backward(head, &mut gradient[..visible(row).end]);
                        if let Some((cap, products)) = &capped_products {
                            let products = products.row(row)[visible(row)].iter();
                            let inputs: Vec<_> =
                                products.map(|x| x * (layer.scale / cap)).collect();
                            let gradient = &mut gradient[visible(row)];
                            self.activate_back(Activation::Tanh, &inputs, gradient);
                        }
                    });
                }
                add_to(&mut d_keys_t, &queries, d_scores);
                self.multiply_block(d_scores, 0..rows.len(), keys, &mut term);
                rows.zip(term.iter()).for_each(|(row, own)| d_q.row_mut(row).copy_from_slice(own));
            }
            of_all_heads[0].add(&d_keys_t);
            of_all_heads[1].add(&d_values_t);
            self.prepare_rows_back(layer, QUERY, &q, first_position, &mut d_q);
            heads.push(HeadGradients { q: d_q, scaled_scores: reported });
        }
        let [mut d_k, d_v] = of_all_heads.map(|sum| sum.transposed());
        self.prepare_rows_back(layer, KEY, k, 0, &mut d_k);
        AttentionGradients { k: d_k, v: d_v, heads }
    }

    /// Sets `out` to some rows of `input · weights`.
    fn multiply_block(
        &self,
        input: &Matrix,
        rows: Range<usize>,
        weights: Weights,
        out: &mut Matrix,
    ) {
        let of_block = |row| input.row(rows.start + row);
        self.product(rows.len(), of_block, weights, Epilogue::default(), out);
    }

    /// [`prepare`](Self::prepare) for one head's queries or keys from `first_position` on.
    fn prepare_rows(
        &self,
        layer: &CausalAttention,
        which: usize,
        stored: &Matrix,
        first_position: usize,
    ) -> Matrix {
        Matrix::from_fn(stored.rows(), layer.d_head, |row, out| {
            self.prepare(layer, which, first_position + row, stored.row(row), out);
        })
    }

    /// Turns the gradient of what [`prepare_rows`](Self::prepare_rows) gave into that of `stored`.
    fn prepare_rows_back(
        &self,
        layer: &CausalAttention,
        which: usize,
        stored: &Matrix,
        first_position: usize,
        grad: &mut Matrix,
    ) {
        grad.for_each_row(|row, grad| {
            if let Some(rotary) = layer.rotary {
                // The gradient is rotated by the opposite angle. Negating the first dimension of
                // each pair, before and after the forward rotation, does just that.
                rotary.reflect(grad);
                self.backend.run(Rotate(rotary, first_position + row, grad));
                rotary.reflect(grad);
            }
            if let Some(norms) = layer.norms {
                self.normalize_back(&norms[which], stored.row(row), grad);
            }
        });
    }
}

/// The gradients of one key-value head's inputs, each in the shape of that input.
pub(crate) struct AttentionGradients {
    pub k: Matrix,
    pub v: Matrix,
    /// For each head that shares them.
    pub heads: Vec<HeadGradients>,
}

pub(crate) struct HeadGradients {
    pub q: Matrix,
    /// The gradient of the scores times the layer's scale, if it was wanted.
    pub scaled_scores: Option<Matrix>,
}

/// What happened to the scores on the way forward. A head is counted within its group, and a slice
/// has a value for each key from 0 to the query's own.
pub(crate) trait ScoreChanges: Sync {
    /// Whether anything did.
    fn any(&self) -> bool;
    fn forward(&self, head: usize, scores: &mut [f32]);
    /// Turns the gradient of the changed scores into that of the scores before the change.
    fn backward(&self, head: usize, gradient: &mut [f32]);
    fn wants_gradient(&self) -> bool;
}

struct Softmax<'a>(&'a CausalAttention<'a>, usize, &'a mut [Line], Range<usize>, EditScores<'a>);

impl Job for Softmax<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(layer, head, products, visible, edit) = self;
        attention_weights(simd, layer, head, products, visible, edit);
    }
}
