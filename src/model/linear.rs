//! A weight matrix that keeps its file mapped.

use std::{ops::Range, sync::Arc};

use crate::kernels::{Kernels, Matrix, Shape, Weights};

/// Part of a shared buffer, usually a mapped file.
#[derive(Clone)]
pub(crate) struct Bytes {
    pub owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    pub range: Range<usize>,
}

impl Bytes {
    pub fn get(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

/// `x · W + b`, with `W` left as the file stores it.
#[derive(Clone)]
pub(crate) struct Linear {
    /// The tensor that holds the weights, as its file names it.
    pub name: Arc<str>,
    pub bytes: Bytes,
    pub shape: Shape,
    pub bias: Option<Vec<f32>>,
}

impl Linear {
    pub fn weights(&self) -> Weights<'_> {
        self.shape.over(self.bytes.get())
    }

    /// The weights from some of the inputs, such as one head's rows of `W_O`.
    pub fn rows(&self, inputs: Range<usize>) -> Weights<'_> {
        self.shape.inputs(inputs).over(self.bytes.get())
    }

    /// The projection to some of the outputs, such as one head's queries.
    pub fn outputs(&self, outputs: Range<usize>) -> Self {
        Self {
            name: self.name.clone(),
            bytes: self.bytes.clone(),
            shape: self.shape.outputs(outputs.clone()),
            bias: self.bias.as_ref().map(|bias| bias[outputs].to_vec()),
        }
    }

    pub fn apply(&self, kernels: &Kernels, input: &Matrix) -> Matrix {
        kernels.affine(input.rows(), |row| input.row(row), self.weights(), self.bias.as_deref())
    }

    /// Splits a fused projection whose outputs are all the queries, then the keys, then the values.
    pub fn thirds(&self) -> [Self; 3] {
        let len = self.shape.outputs / 3;
        [0, len, 2 * len].map(|start| self.outputs(start..start + len))
    }

    /// Splits a fused projection whose outputs are a query, a key and a value for each head in turn.
    pub fn thirds_by_head(&self, d_head: usize) -> [Self; 3] {
        [0, 1, 2].map(|which| Self {
            name: self.name.clone(),
            bytes: self.bytes.clone(),
            shape: self.shape.interleaved(d_head, which, 3),
            bias: (self.bias.as_ref()).map(|bias| {
                bias.chunks(d_head).skip(which).step_by(3).flatten().copied().collect()
            }),
        })
    }
}
