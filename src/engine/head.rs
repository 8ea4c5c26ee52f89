//! From rows of the final stream to logits.

use rayon::prelude::*;

use crate::{
    Model,
    kernels::{Epilogue, Kernels, Matrix},
};

/// The memory that one block of logits may take.
const BLOCK_BYTES: usize = 32 << 20;

/// The final norm and the unembedding.
pub(crate) struct Head<'m> {
    model: &'m Model,
    pub kernels: Kernels,
    normed: Matrix,
    logits: Matrix,
}

impl<'m> Head<'m> {
    pub fn new(model: &'m Model) -> Self {
        Self {
            model,
            kernels: model.kernels.clone(),
            normed: Matrix::default(),
            logits: Matrix::default(),
        }
    }

    /// Calls `each` with the place that belongs to a row, and that row after the final norm.
    pub fn normed<T: Send>(
        &mut self,
        rows: &[&[f32]],
        places: &mut [T],
        each: impl Fn(&mut T, &[f32]) + Sync,
    ) {
        self.kernels.normalize_rows(
            rows.len(),
            |row| rows[row],
            &self.model.parts.final_norm,
            &mut self.normed,
        );
        places
            .par_iter_mut()
            .with_min_len(16)
            .enumerate()
            .for_each(|(row, place)| each(place, self.normed.row(row)));
    }

    /// Calls `each` with the place that belongs to a row, and that row's logits.
    pub fn logits<T: Send>(
        &mut self,
        rows: &[&[f32]],
        places: &mut [T],
        each: impl Fn(&mut T, &[f32]) + Sync,
    ) {
        let parts = &self.model.parts;
        let most = (BLOCK_BYTES / size_of::<f32>() / parts.dims.vocab).max(96);
        let block = rows.len().div_ceil(rows.len().div_ceil(most).max(1)).max(1);
        for (rows, places) in rows.chunks(block).zip(places.chunks_mut(block)) {
            self.kernels.normalize_rows(
                rows.len(),
                |row| rows[row],
                &parts.final_norm,
                &mut self.normed,
            );
            let (normed, weights) = (&self.normed, parts.unembed.weights());
            self.kernels.product(
                rows.len(),
                |row| normed.row(row),
                weights,
                Epilogue::default(),
                &mut self.logits,
            );
            places
                .par_iter_mut()
                .enumerate()
                .for_each(|(row, place)| each(place, self.logits.row(row)));
        }
    }
}
