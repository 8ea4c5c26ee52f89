//! A tensor as a view of a buffer, and how it becomes contiguous.

use std::path::Path;

use safetensors::Dtype;

use super::copies::CopyBudget;
use crate::{Error, Result, model::Bytes};

/// The most dimensions in a tensor.
pub(super) const RANK: usize = 16;

/// Element `[i, j, …]` is element `offset + i·strides[0] + j·strides[1] + …` of the buffer.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct View {
    pub dtype: Dtype,
    pub offset: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
}

impl View {
    /// The elements in row-major order: a part of `buffer` if they lie so there, or else a copy.
    pub fn contiguous(
        &self,
        path: &Path,
        name: &str,
        buffer: &Bytes,
        budget: &mut CopyBudget,
    ) -> Result<Bytes> {
        if self.shape.contains(&0) {
            return Ok(Bytes::owning(Vec::new()));
        }
        let (Some(span), Some(size)) = (self.span(buffer), self.size_in_bytes()) else {
            let problem = format!(
                "tensor {name:?}, with shape {:?}, strides {:?} and offset {}, does not fit in \
                 its {} bytes of data; the file is damaged",
                self.shape,
                self.strides,
                self.offset,
                buffer.range.len()
            );
            return Err(Error::file(path, problem));
        };
        if self.is_row_major() {
            return Ok(span);
        }
        let mut copy = budget.allocate(path, size)?;
        // An axis of one element moves nothing, and its stride may be anything.
        let axes = self.shape.iter().zip(&self.strides).filter(|(length, _)| **length > 1);
        let axes: Vec<_> = axes.map(|(length, stride)| (*length, stride * self.width())).collect();
        gather(span.get(), &axes, &mut copy);
        Ok(Bytes::owning(copy))
    }

    /// Bytes in one element.
    fn width(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    fn size_in_bytes(&self) -> Option<usize> {
        self.shape.iter().try_fold(self.width(), |size, &length| size.checked_mul(length))
    }

    /// The part of `buffer` from the first element to the last, if both are inside it.
    fn span(&self, buffer: &Bytes) -> Option<Bytes> {
        let mut elements = 1_usize;
        for (length, stride) in self.shape.iter().zip(&self.strides) {
            elements = elements.checked_add(stride.checked_mul(length - 1)?)?;
        }
        buffer.part(self.offset.checked_mul(self.width())?, elements.checked_mul(self.width())?)
    }

    fn is_row_major(&self) -> bool {
        let mut expected = 1;
        self.shape.iter().zip(&self.strides).rev().all(|(&length, &stride)| {
            let is_dense = length == 1 || stride == expected;
            expected *= length;
            is_dense
        })
    }
}

/// Fills `target` along `axes`, each of which is a length and a stride in bytes.
fn gather(source: &[u8], axes: &[(usize, usize)], target: &mut [u8]) {
    let [(length, stride), inner_axes @ ..] = axes else {
        return target.copy_from_slice(&source[..target.len()]);
    };
    for (index, part) in target.chunks_exact_mut(target.len() / length).enumerate() {
        gather(&source[index * stride..], inner_axes, part);
    }
}
