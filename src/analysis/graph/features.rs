//! What a graph's features stand for: the tokens that they promote, and the text that excites them.

use rayon::prelude::*;

use super::{build::Graph, settings::CONTEXTS};
use crate::{
    Corpus, Result,
    analysis::{Extremes, Triggers, neurons, tokens},
    kernels::Matrix,
};

impl Graph {
    /// The `count` tokens that each of some features promotes and suppresses on the direct path. A
    /// feature is given as its layer and its index.
    ///
    /// # Errors
    /// If there is no such feature, or its weights are not finite.
    pub fn promoted(&self, features: &[(usize, usize)], count: usize) -> Result<Vec<Extremes>> {
        let model = &self.basis.model;
        let dims = model.dims();
        let mut promoted = Vec::new();
        for block in
            features.chunks(model.how_many_fit(dims.vocab * size_of::<f32>(), tokens::BLOCK))
        {
            let mut directions = Matrix::zeros(block.len(), dims.d_model);
            for (row, &(layer, index)) in block.iter().enumerate() {
                directions[row]
                    .copy_from_slice(&self.basis.directions_in_stream(layer, &[index])?[0]);
            }
            let logits = tokens::promoted(model, directions)?;
            let rows =
                (0..block.len()).into_par_iter().map(|row| Extremes::of(&logits[row], count));
            promoted.extend(rows.collect::<Result<Vec<_>>>()?);
            model.check_cancelled()?;
        }
        Ok(promoted)
    }

    /// The few stretches of a corpus that most excite each of some features, given as for
    /// [`promoted`](Self::promoted). [`Settings::with_room_for`](super::Settings::with_room_for) keeps
    /// memory for this.
    ///
    /// # Errors
    /// If there is no such feature, or the corpus cannot be read.
    pub fn triggers(
        &self,
        corpus: &dyn Corpus,
        features: &[(usize, usize)],
    ) -> Result<Vec<Triggers>> {
        match self.transcoders() {
            Some(set) => set.triggers(self.model(), corpus, features, CONTEXTS),
            None => neurons::triggers(self.model(), corpus, features, CONTEXTS),
        }
    }
}
