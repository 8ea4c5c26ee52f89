//! Gemma 4's per-layer embeddings: after its MLP, each layer looks the token up again.

use super::linear::Linear;
use crate::kernels::{Activation, Norm};

/// One layer's. With `x` the stream and `e` the token's usual embedding, it adds
///
/// ```text
/// embedding = (norm_of_embedding(e · from_embedding) + √d_ple · table[token]) / √2
/// norm_after((activation(x · gate) ⊙ embedding) · output)
/// ```
#[derive(Clone, Debug)]
pub(crate) struct PerLayerEmbedding {
    /// It has an output for each token, and the inputs of all the layers side by side.
    pub table: Linear,
    pub from_embedding: Linear,
    /// The model divides this norm's input by `√d_model`, which its epsilon stands in for.
    pub norm_of_embedding: Norm,
    pub gate: Linear,
    pub activation: Activation,
    pub output: Linear,
    pub norm_after: Norm,
}

impl PerLayerEmbedding {
    /// A token's row of the table, before it is scaled.
    pub fn look_up(&self, layer: usize, token: u32) -> impl Iterator<Item = f32> {
        let width = self.gate.shape.outputs;
        self.table.rows(layer * width..(layer + 1) * width).column(token as usize)
    }
}
