//! A model with grouped-query attention, rewritten so that each head has a key and a value of its own.

use std::sync::Arc;

use half::{bf16, f16};

use super::{linear::Linear, transformer::Model};
use crate::kernels::{Dtype, Layout, Shape};

impl Model {
    /// This model with as many key-value heads as heads: each head gets a copy of the key and value
    /// weights that it shared. Logits keep their bits, and a head's key or value can then be changed
    /// without its group's. A model that shares none is returned as it is, and a DeltaNet's heads
    /// go on sharing their queries and keys.
    ///
    /// Under a norm across heads, logits stay the same only up to rounding.
    ///
    /// The copies are held in memory. The result counts as another model, so traces and stored edits
    /// of this one do not fit it: apply edits first.
    ///
    /// ```
    /// use residuum::Model;
    ///
    /// let model = Model::load("tests/reference/tiny/qwen3")?;
    /// let ungrouped = model.ungrouped();
    /// assert!(model.dims().kv_heads < model.dims().heads);
    /// assert_eq!(ungrouped.dims().kv_heads, model.dims().heads);
    /// assert_eq!(ungrouped.logits(&[5, 17, 42])?, model.logits(&[5, 17, 42])?);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    #[must_use]
    pub fn ungrouped(&self) -> Self {
        let dims = self.dims();
        if dims.ungrouped() == *dims {
            return self.clone();
        }
        let mut parts = (*self.parts).clone();
        parts.dims = dims.ungrouped();
        for (block, dims) in parts.blocks.iter_mut().zip(dims.each_layer()) {
            if dims.kv_heads == dims.heads {
                continue;
            }
            let outputs: Vec<usize> =
                (0..dims.heads).flat_map(|head| dims.columns(dims.kv_head(head))).collect();
            let [_, key, value] = &mut block.attention.qkv;
            for linear in [key, value] {
                *linear = gather_outputs(linear, &outputs);
                linear.copied = Some(Arc::new(self.make_room(linear.bytes.range.len())));
            }
            if let Some([_, norm]) = &mut block.attention.norms_across_heads {
                // Every key is copied equally often, so the mean square stays what it was.
                norm.gain = outputs.iter().map(|&output| norm.gain[output]).collect();
                norm.bias = outputs.iter().map(|&output| norm.bias[output]).collect();
            }
        }
        self.with_parts(parts)
    }
}

/// A projection whose outputs are the listed outputs of `linear`. Floats keep their stored type.
fn gather_outputs(linear: &Linear, outputs: &[usize]) -> Linear {
    let Shape { dtype, inputs, .. } = linear.shape;
    let dtype = if dtype.is_quantized() { Dtype::F32 } else { dtype };
    let weights = linear.weights().with_update(None);
    let mut bytes = Vec::with_capacity(outputs.len() * inputs * dtype.block_bytes());
    for weight in outputs.iter().flat_map(|&output| weights.column(output)) {
        // Each weight was widened from this type, so narrowing it again is exact.
        match dtype {
            Dtype::F16 => bytes.extend(f16::from_f32(weight).to_le_bytes()),
            Dtype::Bf16 => bytes.extend(bf16::from_f32(weight).to_le_bytes()),
            _ => bytes.extend(weight.to_le_bytes()),
        }
    }
    let shape = Shape::new(dtype, Layout::OutIn, inputs, outputs.len());
    linear.gathered(bytes.into(), shape, outputs.iter().copied())
}
