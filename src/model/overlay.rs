//! Changed weights, laid over those that stay mapped and read-only.

use std::sync::Arc;

use super::{Bytes, Model};
use crate::kernels::{Dtype, Layout, Matrix, Shape};

impl Model {
    /// This model with `keysᵀ · values` added to one MLP's output matrix, which is then held in
    /// memory as `f32`. Traces of the old model do not fit the new.
    pub(crate) fn with_mlp_update(&self, layer: usize, keys: &Matrix, values: &Matrix) -> Self {
        let mut parts = (*self.parts).clone();
        let linear = &mut parts.blocks[layer].mlp_out;
        let Shape { layout, inputs, outputs, .. } = linear.shape;
        let mut stored = match layout {
            Layout::InOut => self.kernels.times(&keys.transposed(), values.weights()),
            Layout::OutIn => self.kernels.times(&values.transposed(), keys.weights()),
        };
        let by_row =
            if layout == Layout::InOut { linear.weights().transposed() } else { linear.weights() };
        stored.add(&by_row.columns(0..stored.rows()));
        let bytes: Vec<u8> = bytemuck::cast_slice(&stored.to_vec()).to_vec();
        linear.bytes = Bytes { range: 0..bytes.len(), owner: Arc::new(bytes) };
        linear.shape = Shape::new(Dtype::F32, layout, inputs, outputs);
        Self { parts: Arc::new(parts), kernels: self.kernels.clone() }
    }
}
