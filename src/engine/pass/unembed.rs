//! From rows of the final stream to logits.

use rayon::prelude::*;

use super::{footprint::LEAST_LOGIT_ROWS, int8::multiply_changes};
use crate::{
    Model, Result,
    error::ensure,
    kernels::{ChangedRow, Epilogue, Kernels},
};

/// The memory that one block of logits may take.
const BLOCK_BYTES: usize = 32 << 20;
/// However large the vocabulary, a block may have this many rows, or the product would be slow.
const LEAST_ROWS: usize = 96;

/// For each row of the final stream, `each(index, row)` of that row after the final norm.
pub(in crate::engine) fn map_normed<T: Send>(
    model: &Model,
    kernels: &Kernels,
    rows: &[&[f32]],
    each: impl Fn(usize, &[f32]) -> T + Sync,
) -> Vec<T> {
    let mut normed = model.scratch.borrow(rows.len(), model.dims().d_model);
    kernels.normalize_rows(rows.len(), |row| rows[row], model.final_norm(), &mut normed);
    (0..rows.len()).into_par_iter().with_min_len(16).map(|row| each(row, normed.row(row))).collect()
}

/// A row of a trace's final stream, of which another row is a change.
#[derive(Clone, Copy)]
pub(in crate::engine) struct Unembedded<'a> {
    pub normed: &'a [f32],
    /// Before any cap.
    pub logits: &'a [f32],
    /// The few tokens on which a figure hangs, whose logits are therefore not rounded. The final norm
    /// has huge gains in some models, so int8 errs more here than in the layers. The errors of the
    /// many other tokens cancel in the softmax.
    pub decisive: &'a [u32],
}

/// For each row of the final stream, `each(index, logits)`. Only a block of logits is ever in memory.
pub(in crate::engine) fn map_logits<T: Send>(
    model: &Model,
    kernels: &Kernels,
    rows: &[&[f32]],
    each: impl Fn(usize, &[f32]) -> T + Sync,
) -> Vec<T> {
    map_logits_from(model, kernels, rows, None, &each)
}

/// [`map_logits`], in int8 if each row comes with the trace's that it is a change of.
pub(in crate::engine) fn map_logits_from<'u, T: Send>(
    model: &Model,
    kernels: &Kernels,
    rows: &[&[f32]],
    unchanged: Option<&[Unembedded<'u>]>,
    each: &(dyn Fn(usize, &[f32]) -> T + Sync),
) -> Vec<T> {
    let dims = model.dims();
    let unembedding = model.unembedding();
    let epilogue = Epilogue { bias: unembedding.bias(), ..Epilogue::default() };
    let row_bytes = (dims.vocab + dims.d_model) * size_of::<f32>();
    let preferred = (BLOCK_BYTES / size_of::<f32>() / dims.vocab).max(LEAST_ROWS);
    // Each batch that runs beside this one has a block of its own.
    let batches = rayon::current_num_threads().div_ceil(kernels.threads());
    let most_rows = model.how_many_fit(batches * row_bytes, preferred).max(LEAST_LOGIT_ROWS);
    let blocks = rows.len().div_ceil(most_rows).max(1);
    let mut results = Vec::with_capacity(rows.len());
    for block in rows.chunks(rows.len().div_ceil(blocks).max(1)) {
        let mut normed = model.scratch.borrow(block.len(), dims.d_model);
        let mut logits = model.scratch.borrow(block.len(), dims.vocab);
        kernels.normalize_rows(block.len(), |row| block[row], model.final_norm(), &mut normed);
        let first = results.len();
        if let Some(unchanged) = unchanged {
            let change = |(input, old): (_, &Unembedded<'u>)| ChangedRow {
                input,
                old_input: old.normed,
                old_output: old.logits,
            };
            let changes: Vec<_> = normed.iter().zip(&unchanged[first..]).map(change).collect();
            multiply_changes(kernels, &changes, unembedding, epilogue, &mut logits);
            logits.for_each_row(|row, logits| {
                let old = unchanged[first + row];
                let pairs = normed.row(row).iter().zip(old.normed);
                let change: Vec<f32> = pairs.map(|(new, old)| new - old).collect();
                let tokens = old.decisive.iter().map(|&token| token as usize);
                let columns = unembedding.weights().columns(tokens.clone());
                for (token, column) in tokens.zip(columns.iter()) {
                    logits[token] = old.logits[token] + kernels.sum_products(&change, column);
                }
            });
        } else {
            let input = |row| normed.row(row);
            kernels.product(block.len(), input, unembedding.weights(), epilogue, &mut logits);
        }
        if let Some(cap) = model.logit_cap() {
            logits.for_each_row(|_, logits| kernels.soft_cap(cap as f32, logits));
        }
        results.par_extend(
            (0..block.len()).into_par_iter().map(|row| each(first + row, logits.row(row))),
        );
    }
    results
}

impl Model {
    /// Applies the final norm and the unembedding to rows of the stream, from any layer, and returns
    /// `each(index, logits)` for each. The logits of only a few rows are in memory at a time.
    ///
    /// ```
    /// use residuum::{Model, SiteKind, top_tokens};
    ///
    /// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
    /// // The logit lens, after the first layer.
    /// let trace = model.trace(&[5, 17, 42])?;
    /// let rows: Vec<_> = trace.activations(SiteKind::ResidPost.at(0))?.rows().collect();
    /// let best = model.unembed(&rows, |_, logits| top_tokens(logits, 1))?;
    /// assert_eq!(best.len(), 3);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a row is not as wide as the stream.
    pub fn unembed<T: Send>(
        &self,
        rows: &[&[f32]],
        each: impl Fn(usize, &[f32]) -> T + Sync,
    ) -> Result<Vec<T>> {
        let width = self.dims().d_model;
        ensure!(
            rows.iter().all(|row| row.len() == width),
            "a row of the stream has {width} values"
        );
        self.check_cancelled()?;
        self.scratch.keep_within(self.room_for(crate::Purpose::IdleScratch, 0));
        Ok(map_logits(self, &self.kernels, rows, each))
    }
}
