//! Tensors that the caller holds in memory, in place of a checkpoint's files.

use std::{fmt, path::Path};

use super::formats::{self, Stored};
use crate::{
    Result,
    error::ensure,
    kernels::{Dtype, Element},
    model::Bytes,
};

/// What messages call the source of such tensors.
pub(super) const PLACE: &str = "the tensors in memory";

/// One tensor for [`Model::from_tensors`](crate::Model::from_tensors). It keeps what it is given alive,
/// and copies nothing. To go on using those values yourself, give an `Arc` of them.
///
/// ```
/// use residuum::{kernels::Dtype, weights::Tensor};
///
/// let gain = Tensor::of([3], vec![1.0f32, 1.0, 1.0])?;
/// let the_same = Tensor::new(Dtype::Bf16, [3], [0x80, 0x3f].repeat(3))?;
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor(Stored);

impl Tensor {
    /// Little-endian bytes at any alignment, in row-major order.
    ///
    /// # Errors
    /// If they are not as many as the shape and the type call for.
    pub fn new(
        dtype: Dtype,
        shape: impl Into<Vec<usize>>,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
    ) -> Result<Self> {
        let (shape, len) = (shape.into(), bytes.as_ref().len());
        ensure!(
            dtype.bytes_for(&shape) == Some(len),
            "{len} bytes are not a tensor of {dtype} with shape {shape:?}"
        );
        let place = Path::new(PLACE).into();
        Ok(Self(Stored::of_weights(place, String::new(), dtype, shape, Bytes::owning(bytes))))
    }

    /// Numbers in row-major order.
    ///
    /// # Errors
    /// If they are not as many as the shape calls for.
    pub fn of<T: Element>(
        shape: impl Into<Vec<usize>>,
        values: impl AsRef<[T]> + Send + Sync + 'static,
    ) -> Result<Self> {
        struct AsBytes<T>(Box<dyn AsRef<[T]> + Send + Sync>);
        impl<T: Element> AsRef<[u8]> for AsBytes<T> {
            fn as_ref(&self) -> &[u8] {
                bytemuck::cast_slice((*self.0).as_ref())
            }
        }
        Self::new(T::DTYPE, shape, AsBytes(Box::new(values)))
    }

    /// Every tensor in the bytes of a safetensors file, with its name.
    ///
    /// # Errors
    /// If they are not such a file.
    pub fn all_in(file: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Vec<(String, Self)>> {
        let stored = formats::list(Path::new(PLACE), &Bytes::owning(file))?.into_values();
        Ok(stored.map(|tensor| (tensor.name.clone(), Self(tensor))).collect())
    }

    pub(super) fn named(self, name: String) -> Stored {
        Stored { name, ..self.0 }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Stored { dtype, shape, .. } = &self.0;
        f.debug_struct("Tensor").field("dtype", dtype).field("shape", shape).finish_non_exhaustive()
    }
}
