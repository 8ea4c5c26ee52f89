//! Changed weights, laid over those that stay mapped and read-only.

use std::sync::Arc;

use super::{dims::Dims, linear::Linear, transformer::Model};
use crate::{
    Result,
    error::ensure,
    kernels::{Dtype, Layout, Matrix, Shape},
};

/// Stored rows that are updated at a time, so that no second copy of the matrix is ever held.
const ROWS_AT_A_TIME: usize = 64;

impl Model {
    /// This model with `keysᵀ · values` added to one MLP's output matrix, which is then held in
    /// memory as `f32`. Every other weight is shared. Traces of the old model do not fit the new.
    ///
    /// # Errors
    /// If the layer has no MLP, `keys` is not `[rank, d_mlp]` and `values` not `[rank, d_model]`, or
    /// the matrix does not fit the [budget](Self::with_memory).
    pub fn with_mlp_update(&self, layer: usize, keys: &Matrix, values: &Matrix) -> Result<Self> {
        let network = &self.mlp(layer)?.network;
        let Dims { d_mlp, d_model, .. } = self.dims().of_layer(layer);
        ensure!(
            network.branches().is_none(),
            "an MLP with norms among its experts cannot be edited"
        );
        ensure!(
            keys.rows() == values.rows() && keys.columns() == d_mlp && values.columns() == d_model,
            "an update needs as many keys of {d_mlp} values as values of {d_model}"
        );
        let neurons = network.neurons_of(network.parts().len() - 1).end;
        let what = format_args!("the edited MLP of layer {layer}");
        let memory = Arc::new(self.reserve(what, neurons * d_model * size_of::<f32>())?);
        let mut parts = (*self.parts).clone();
        let mlp = parts.blocks[layer].mlp.iter_mut();
        for (index, part) in mlp.flat_map(|mlp| mlp.network.parts_mut()).enumerate() {
            let neurons = network.neurons_of(index);
            let keys =
                Matrix::from_rows(neurons.len(), keys.iter().map(|key| &key[neurons.clone()]));
            part.output = self.updated(&part.output, &keys, values);
            part.output.copied = Some(memory.clone());
        }
        Ok(self.with_parts(parts))
    }

    fn updated(&self, old: &Linear, keys: &Matrix, values: &Matrix) -> Linear {
        let Shape { layout, inputs, outputs, .. } = old.shape;
        // The sum keeps the layout of the file, so that it can be saved in the tensor's place.
        let (by_row, by_column, old_rows) = match layout {
            Layout::InOut => (keys, values, old.weights().transposed()),
            Layout::OutIn => (values, keys, old.weights()),
        };
        let mut bytes = Vec::with_capacity(inputs * outputs * size_of::<f32>());
        for start in (0..by_row.columns()).step_by(ROWS_AT_A_TIME) {
            let rows = start..by_row.columns().min(start + ROWS_AT_A_TIME);
            let factors = by_row.weights().columns(rows.clone());
            let mut stored = self.kernels.times(&factors, by_column.weights());
            stored.add(&old_rows.columns(rows));
            stored.iter().for_each(|row| bytes.extend_from_slice(bytemuck::cast_slice(row)));
        }
        let shape = Shape::new(Dtype::F32, layout, inputs, outputs);
        Linear::new(old.name.clone(), bytes.into(), shape, old.bias.clone())
    }
}
