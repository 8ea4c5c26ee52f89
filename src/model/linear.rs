//! A weight matrix that keeps its file mapped.

use std::{
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::ledger::Reservation;
use crate::kernels::{Kernels, Layout, Matrix, RoundedWeights, Shape, Update, Weights};

/// Part of a shared buffer, usually a mapped file.
#[derive(Clone)]
pub(crate) struct Bytes {
    pub owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    pub range: Range<usize>,
}

impl Bytes {
    /// The whole of a buffer.
    pub fn owning(buffer: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..buffer.as_ref().len(), owner: Arc::new(buffer) }
    }

    /// `size` of these bytes from `offset`, if there are as many.
    pub fn part(&self, offset: usize, size: usize) -> Option<Self> {
        let start = self.range.start.checked_add(offset)?;
        let end = start.checked_add(size).filter(|&end| end <= self.range.end)?;
        Some(Self { owner: self.owner.clone(), range: start..end })
    }

    pub fn get(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(bytes) }
    }
}

/// What an adapter adds to a matrix. See [`Update`].
#[derive(Clone)]
pub(crate) struct LowRank {
    pub rank: usize,
    pub of_inputs: Arc<[f32]>,
    pub of_outputs: Arc<[f32]>,
}

/// `x · W + b`, with `W` left as the file stores it. Any adapter's update counts as part of `W`.
///
/// ```
/// use residuum::{Model, kernels::Epilogue};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// // The logits that a row would give, if it were the final norm's output.
/// let row = vec![1.0; model.dims().d_model];
/// let mut logits = vec![0.0; model.dims().vocab];
/// model.kernels().matmul(&row, model.unembedding().weights(), Epilogue::default(), &mut logits)?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Linear {
    /// The tensor that holds the weights, as its file names it.
    pub(crate) name: Arc<str>,
    pub(crate) bytes: Bytes,
    /// The scales of a type that keeps them in a tensor of their own.
    pub(crate) scales: Option<Bytes>,
    pub(crate) shape: Shape,
    pub(crate) bias: Option<Vec<f32>>,
    pub(crate) update: Option<LowRank>,
    /// The weights in int8, once a run has needed them.
    pub(crate) rounded: Arc<OnceLock<(RoundedWeights, Reservation)>>,
    /// The hash of `bytes`, once a fingerprint has needed it.
    #[cfg(feature = "analysis")]
    pub(crate) hash: Arc<OnceLock<u128>>,
    /// The memory of weights that were changed, and so are no longer those of a file.
    pub(crate) copied: Option<Arc<Reservation>>,
}

impl Linear {
    pub(crate) fn new(name: Arc<str>, bytes: Bytes, shape: Shape, bias: Option<Vec<f32>>) -> Self {
        Self {
            name,
            bytes,
            scales: None,
            shape,
            bias,
            update: None,
            rounded: Arc::default(),
            #[cfg(feature = "analysis")]
            hash: Arc::default(),
            copied: None,
        }
    }

    /// `W`, from inputs to outputs.
    pub fn weights(&self) -> Weights<'_> {
        let update = self.update.as_ref().map(|LowRank { rank, of_inputs, of_outputs }| Update {
            rank: *rank,
            of_inputs,
            of_outputs,
        });
        let scales = self.scales.as_ref().map_or(&[][..], Bytes::get);
        self.shape.over(self.bytes.get()).with_scales(scales).with_update(update)
    }

    /// `b`, if there is one.
    pub fn bias(&self) -> Option<&[f32]> {
        self.bias.as_deref()
    }

    /// The weights from some of the inputs, such as one head's rows of `W_O`.
    pub(crate) fn rows(&self, inputs: Range<usize>) -> Weights<'_> {
        self.weights().inputs(inputs)
    }

    /// The projection to some of the outputs, such as one head's queries.
    pub(crate) fn outputs(&self, outputs: Range<usize>) -> Self {
        self.gathered(self.bytes.clone(), self.shape.outputs(outputs.clone()), outputs)
    }

    /// A projection whose stored weights are some of this one's outputs, with their bias and update.
    pub(crate) fn gathered(
        &self,
        bytes: Bytes,
        shape: Shape,
        outputs: impl Iterator<Item = usize> + Clone,
    ) -> Self {
        let bias = self.bias().map(|bias| outputs.clone().map(|output| bias[output]).collect());
        let update = self.update.as_ref().map(|whole| {
            let rows =
                outputs.flat_map(|output| &whole.of_outputs[output * whole.rank..][..whole.rank]);
            LowRank { of_outputs: rows.copied().collect(), ..whole.clone() }
        });
        Self {
            update,
            scales: self.scales.clone(),
            ..Self::new(self.name.clone(), bytes, shape, bias)
        }
    }

    pub(crate) fn apply(&self, kernels: &Kernels, input: &Matrix) -> Matrix {
        kernels.affine(input.rows(), |row| input.row(row), self.weights(), self.bias())
    }

    /// Splits a fused projection whose outputs are all the queries, then the keys, then the values.
    pub(crate) fn thirds(&self) -> [Self; 3] {
        let len = self.shape.outputs / 3;
        [0, len, 2 * len].map(|start| self.outputs(start..start + len))
    }

    /// Splits a fused projection into its even outputs and its odd ones. If it is stored by input, a
    /// product cannot take every other value of a stored row, so the two are copied.
    pub(crate) fn alternate_outputs(&self) -> [Self; 2] {
        let Shape { dtype, layout, inputs, outputs, .. } = self.shape;
        [0, 1].map(|which| {
            let (bytes, shape) = if layout == Layout::OutIn {
                (self.bytes.clone(), self.shape.interleaved(1, which, 2))
            } else {
                let own = self.bytes.get().chunks(dtype.block_bytes()).skip(which).step_by(2);
                let bytes = Vec::from_iter(own.flatten().copied());
                (bytes.into(), Shape::new(dtype, layout, inputs, outputs / 2))
            };
            self.gathered(bytes, shape, (which..outputs).step_by(2))
        })
    }

    /// Splits a fused projection that has some parts for each head in turn, such as its query, key and value.
    pub(crate) fn split_by_head<const PARTS: usize>(&self, d_head: usize) -> [Self; PARTS] {
        std::array::from_fn(|part| {
            let shape = self.shape.interleaved(d_head, part, PARTS);
            let outputs = (0..self.shape.outputs).filter(|output| output / d_head % PARTS == part);
            self.gathered(self.bytes.clone(), shape, outputs)
        })
    }
}

impl fmt::Debug for Linear {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Linear")
            .field("name", &self.name)
            .field("inputs", &self.shape.inputs)
            .field("outputs", &self.shape.outputs)
            .finish_non_exhaustive()
    }
}
