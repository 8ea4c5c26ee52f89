//! A tensor as it lies in a file of any format.

use std::{collections::BTreeMap, fmt::Display, path::Path, sync::Arc};

use crate::{
    Error, Result,
    kernels::{Dtype, Matrix},
    model::Bytes,
};

/// A file's tensors, by name.
pub(super) type Tensors = BTreeMap<String, Stored>;

/// A tensor that has not been looked at yet.
#[derive(Clone)]
pub(crate) struct Stored {
    pub path: Arc<Path>,
    pub name: String,
    pub shape: Vec<usize>,
    pub dtype: safetensors::Dtype,
    /// The type of a quantised tensor, for which `dtype` has no name and says only that it is bytes.
    pub quantized: Option<Dtype>,
    pub bytes: Bytes,
}

impl Stored {
    /// A tensor of weights, whose bytes are as many as its type and shape call for.
    pub fn of_weights(
        path: Arc<Path>,
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        bytes: Bytes,
    ) -> Self {
        let quantized = dtype.is_quantized().then_some(dtype);
        let dtype = match dtype {
            Dtype::F32 => safetensors::Dtype::F32,
            Dtype::F16 => safetensors::Dtype::F16,
            Dtype::Bf16 => safetensors::Dtype::BF16,
            _ => safetensors::Dtype::U8,
        };
        Self { path, name, shape, dtype, quantized, bytes }
    }

    pub fn float_type(&self) -> Result<Dtype> {
        if let Some(dtype) = self.quantized {
            return Ok(dtype);
        }
        match self.dtype {
            safetensors::Dtype::F32 => Ok(Dtype::F32),
            safetensors::Dtype::F16 => Ok(Dtype::F16),
            safetensors::Dtype::BF16 => Ok(Dtype::Bf16),
            other => Err(Error::Unsupported {
                path: self.path.to_path_buf(),
                setting: self.name.clone(),
                value: format!("stored as {other}"),
                supported: "tensors must be F32, F16 or BF16".into(),
            }),
        }
    }

    /// Every element, widened.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        let (dtype, bytes) = (self.float_type()?, self.bytes.get());
        let len = bytes.len() / dtype.block_bytes() * dtype.block_len();
        Ok((0..len).map(|index| dtype.get(bytes, index)).collect())
    }

    /// The tensor, if it is a matrix of floats with some columns.
    pub fn to_matrix(&self) -> Option<Matrix> {
        let [_, columns @ (1..)] = self.shape[..] else { return None };
        Some(Matrix::from_rows(columns, self.to_vec().ok()?.chunks(columns)))
    }
}

/// The error for a file that lacks something which its format requires.
pub(super) fn cut_off(path: &Path, symptom: impl Display) -> Error {
    let advice = "the download was cut off or the file is damaged; delete it and download it again";
    Error::file(path, format!("{symptom}: {advice}"))
}
