//! A weight matrix that keeps its file mapped.

use std::{ops::Range, sync::Arc};

use crate::kernels::{Shape, Weights};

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

    /// Splits a fused projection whose outputs are all the queries, then the keys, then the values.
    pub fn thirds(&self) -> [Self; 3] {
        let len = self.shape.outputs / 3;
        [0, len, 2 * len].map(|start| Self {
            bytes: self.bytes.clone(),
            shape: self.shape.outputs(start..start + len),
            bias: self.bias.as_ref().map(|bias| bias[start..start + len].to_vec()),
        })
    }

    /// Splits a fused projection whose outputs are a query, a key and a value for each head in turn.
    pub fn thirds_by_head(&self, d_head: usize) -> [Self; 3] {
        [0, 1, 2].map(|which| Self {
            bytes: self.bytes.clone(),
            shape: self.shape.interleaved(d_head, which, 3),
            bias: (self.bias.as_ref()).map(|bias| {
                bias.chunks(d_head).skip(which).step_by(3).flatten().copied().collect()
            }),
        })
    }
}
