//! Views of weight matrices as files store them.

use std::ops::Range;

use half::{bf16, f16};

use super::{
    Update,
    blocks::line_of_blocks,
    simd::{LANES, Line, Simd, Vector},
};
use crate::{Result, error::ensure};

/// How a weight is stored. Arithmetic is always `f32`, and a result has the bits that the same weights
/// would give if they were stored in that. Those that start with Q are GGUF's quantised types.
///
/// ```
/// use residuum::kernels::{Dtype, Layout, Weights};
///
/// let weights = Weights::new(&[0x80, 0x3f], Dtype::Bf16, Layout::InOut, 1, 1)?;
/// assert_eq!(weights.gather_outputs([0])?[0], [1.0]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
    /// Blocks of 32 weights of 8 bits, with a scale.
    Q8_0,
    /// Blocks of 32 weights of 4 bits, with a scale.
    Q4_0,
    /// The same, with an offset too.
    Q4_1,
    /// Blocks of 32 weights of 5 bits, with a scale.
    Q5_0,
    /// The same, with an offset too.
    Q5_1,
    /// Blocks of 256 weights of 2 bits, with a scale and an offset for each 16.
    Q2K,
    /// Blocks of 256 weights of 3 bits, with a scale for each 16.
    Q3K,
    /// Blocks of 256 weights of 4 bits, with a scale and an offset for each 32.
    Q4K,
    /// The same, of 5 bits.
    Q5K,
    /// Blocks of 256 weights of 6 bits, with a scale for each 16.
    Q6K,
    /// Blocks of 32 floats of 4 bits, each with a power of two that lies in a tensor of its own, as
    /// gpt-oss is published. Only a checkpoint can hold it.
    Mxfp4,
    /// The same as a GGUF holds it, with each block's power of two before its floats.
    Mxfp4Inline,
}

/// The name that GGUF gives it, such as `Q4_K`.
impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(&format!("{self:?}").replace("Inline", "").to_uppercase().replace('K', "_K"))
    }
}

impl Dtype {
    /// The weights in a block. A float is a block of its own.
    #[inline(always)]
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 1,
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 => 32,
            Self::Mxfp4 | Self::Mxfp4Inline => 32,
            Self::Q2K | Self::Q3K | Self::Q4K | Self::Q5K | Self::Q6K => 256,
        }
    }

    /// The size of a block.
    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q2K => 84,
            Self::Q3K => 110,
            Self::Q4K => 144,
            Self::Q5K => 176,
            Self::Q6K => 210,
            Self::Mxfp4 => 16,
            Self::Mxfp4Inline => 17,
        }
    }

    /// The size of a tensor, unless its last axis is not whole blocks, no memory could hold it, or the
    /// type needs a second tensor.
    pub fn bytes_for(self, shape: &[usize]) -> Option<usize> {
        let count = shape.iter().try_fold(1, |count: usize, &axis| count.checked_mul(axis))?;
        let is_whole =
            shape.last().unwrap_or(&1).is_multiple_of(self.block_len()) && self != Self::Mxfp4;
        (count / self.block_len()).checked_mul(self.block_bytes()).filter(|_| is_whole)
    }

    #[inline(always)]
    pub(crate) const fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The size of the whole blocks among so many weights.
    #[inline(always)]
    pub(crate) const fn bytes_before(self, weights: usize) -> usize {
        (weights >> self.block_len().trailing_zeros()) * self.block_bytes()
    }

    /// Element `index` of little-endian `bytes`.
    #[inline]
    pub(crate) fn get(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            _ => line_of_blocks(self, [bytes, &[]], index / LANES)[index % LANES],
        }
    }

    /// Some elements of `bytes`. Neighbours in a block are widened together.
    fn get_all(
        self,
        [bytes, scales]: [&[u8]; 2],
        indices: impl Iterator<Item = usize>,
    ) -> impl Iterator<Item = f32> {
        let mut latest = (usize::MAX, [0.0; LANES]);
        indices.map(move |index| {
            if !self.is_quantized() {
                return self.get(bytes, index);
            }
            if latest.0 != index / LANES {
                latest = (index / LANES, line_of_blocks(self, [bytes, scales], index / LANES));
            }
            latest.1[index % LANES]
        })
    }

    /// Sixteen floats, at any alignment.
    ///
    /// # Safety
    /// `16 * self.block_bytes()` bytes at `from` must be readable.
    #[inline(always)]
    pub(super) unsafe fn load<S: Simd>(self, simd: S, from: *const u8) -> Vector<S> {
        // SAFETY: each arm reads the bytes that the caller vouches for, and any bits are valid.
        unsafe {
            match self {
                Self::F32 => simd.load(&from.cast::<Line>().read_unaligned()),
                Self::F16 => {
                    Vector(simd, simd.widen_f16(from.cast::<[u16; LANES]>().read_unaligned()))
                }
                Self::Bf16 => {
                    Vector(simd, simd.widen_bf16(from.cast::<[u16; LANES]>().read_unaligned()))
                }
                _ => unreachable!("{self} is widened a block at a time"),
            }
        }
    }
}

/// A type that weights can be held in: `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The same type, as a value.
    const DTYPE: Dtype;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($element:ty: $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}
elements!(f32: F32, f16: F16, bf16: Bf16);

/// Which index of a weight matrix runs along a stored row. A product has the same bits in both.
///
/// ```
/// use residuum::kernels::{Dtype, Layout, Weights};
///
/// let bytes = [1.0f32, 2.0, 3.0, 4.0].map(f32::to_le_bytes).concat();
/// let first_output = |layout| Weights::new(&bytes, Dtype::F32, layout, 2, 2)?.gather_outputs([0]);
/// assert_eq!(first_output(Layout::InOut)?[0], [1.0, 3.0]);
/// assert_eq!(first_output(Layout::OutIn)?[0], [1.0, 2.0]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// `[inputs, outputs]`, as GPT-2 stores its layers.
    InOut,
    /// `[outputs, inputs]`, as PyTorch's `Linear` does.
    OutIn,
}

/// A matrix from `inputs` to `outputs`, borrowed from bytes at any alignment.
///
/// ```
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// // The rows of `W_O` that belong to head 1.2.
/// let w_o = model.block(1)?.attention().output().weights();
/// let of_head = w_o.slice_inputs(model.dims().columns(2))?;
/// assert_eq!(of_head.input_count(), model.dims().d_head);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    bytes: &'a [u8],
    /// For [`Dtype::Mxfp4`], a byte for each block.
    pub(super) scales: &'a [u8],
    shape: Shape,
    /// What is added to the stored weights. The loops that read those do not look at it.
    pub(crate) update: Option<Update<'a>>,
}

/// Where a matrix's elements lie in its bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub dtype: Dtype,
    pub layout: Layout,
    pub inputs: usize,
    pub outputs: usize,
    /// Elements before the first.
    start: usize,
    /// Elements from one stored row to the next.
    stride: usize,
    /// The matrix's stored rows come in runs of this many. There is one endless run, unless they
    /// alternate with another matrix's, as GPT-NeoX's queries, keys and values do head by head.
    run_len: usize,
    /// Stored rows from the start of one run to the start of the next.
    run_step: usize,
}

impl Shape {
    pub fn new(dtype: Dtype, layout: Layout, inputs: usize, outputs: usize) -> Self {
        let stride = if layout == Layout::InOut { outputs } else { inputs };
        Self { dtype, layout, inputs, outputs, start: 0, stride, run_len: usize::MAX, run_step: 0 }
    }

    /// The columns of the matrix for some of its outputs, which must not straddle a run.
    pub fn outputs(self, range: Range<usize>) -> Self {
        let start = match self.layout {
            Layout::InOut => self.start + range.start,
            Layout::OutIn => self.row_start(range.start),
        };
        Self { start, outputs: range.len(), ..self }
    }

    /// Whether some outputs can be a matrix of their own: they start a run, or stay within one.
    pub fn can_slice(&self, outputs: &Range<usize>) -> bool {
        let offset = outputs.start % self.run_len;
        self.layout == Layout::InOut || offset == 0 || offset + outputs.len() <= self.run_len
    }

    /// Whether the stored rows of an [`Layout::OutIn`] matrix start and end with their type's blocks.
    pub fn has_whole_blocks(&self) -> bool {
        [self.start, self.inputs].iter().all(|count| count.is_multiple_of(self.dtype.block_len()))
    }

    /// Every `of`-th run of `len` outputs, from run `which`, of an [`Layout::OutIn`] matrix.
    pub fn interleaved(self, len: usize, which: usize, of: usize) -> Self {
        let start = self.row_start(which * len);
        Self { start, outputs: self.outputs / of, run_len: len, run_step: len * of, ..self }
    }

    /// The same bytes as a matrix from outputs to inputs.
    pub fn transposed(self) -> Self {
        let layout = if self.layout == Layout::InOut { Layout::OutIn } else { Layout::InOut };
        Self { layout, inputs: self.outputs, outputs: self.inputs, ..self }
    }

    /// The elements before one of the matrix's stored rows.
    #[inline(always)]
    fn row_start(&self, row: usize) -> usize {
        let Self { run_len, run_step, .. } = *self;
        // The test spares the usual matrix, which is a single run, a division.
        let row = if row < run_len { row } else { row / run_len * run_step + row % run_len };
        self.start + row * self.stride
    }

    /// The matrix of this shape in `bytes`.
    pub fn over(self, bytes: &[u8]) -> Weights<'_> {
        Weights { bytes, scales: &[], shape: self, update: None }
    }
}

impl<'a> Weights<'a> {
    /// Views some numbers as a matrix. Nothing is copied.
    ///
    /// # Errors
    /// If a dimension is zero, or there are not exactly `inputs · outputs` of them.
    pub fn of<T: Element>(
        values: &'a [T],
        layout: Layout,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        Self::new(bytemuck::cast_slice(values), T::DTYPE, layout, inputs, outputs)
    }

    /// Views little-endian `bytes` as a matrix.
    ///
    /// # Errors
    /// If a dimension is zero, `bytes` does not hold exactly `inputs · outputs` elements, or a stored
    /// row is not whole blocks.
    pub fn new(
        bytes: &'a [u8],
        dtype: Dtype,
        layout: Layout,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let stored = if layout == Layout::InOut { [inputs, outputs] } else { [outputs, inputs] };
        let size = dtype.bytes_for(&stored);
        ensure!(
            size == Some(bytes.len()) && !bytes.is_empty(),
            "{} bytes are not a {inputs} by {outputs} matrix of {dtype}",
            bytes.len()
        );
        Ok(Shape::new(dtype, layout, inputs, outputs).over(bytes))
    }

    #[inline(always)]
    pub(crate) fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Another view of the same bytes, and the same view of any update.
    pub(super) fn viewed(self, shape: Shape, view: impl FnOnce(Update<'a>) -> Update<'a>) -> Self {
        Self { shape, update: self.update.map(view), ..self }
    }

    pub(crate) fn with_scales(self, scales: &'a [u8]) -> Self {
        Self { scales, ..self }
    }

    /// These weights with another update, or with none.
    pub(crate) fn with_update(self, update: Option<Update<'a>>) -> Self {
        Self { update, ..self }
    }

    /// The bytes of some elements of a stored row, which are floats.
    #[inline(always)]
    pub(super) fn stored(&self, row: usize, elements: Range<usize>) -> &'a [u8] {
        let start = self.shape.row_start(row);
        let size = self.shape.dtype.block_bytes();
        &self.bytes[(start + elements.start) * size..(start + elements.end) * size]
    }

    /// All the bytes, and the index in them of an element of a stored row.
    #[inline(always)]
    pub(super) fn in_bytes(&self, row: usize, element: usize) -> (&'a [u8], usize) {
        (self.bytes, self.shape.row_start(row) + element)
    }

    /// Where an element of a stored row would be, for prefetching. It may lie outside the matrix.
    #[inline(always)]
    pub(super) fn address(&self, row: usize, element: usize) -> *const u8 {
        let (bytes, index) = self.in_bytes(row, element);
        bytes.as_ptr().wrapping_add(self.shape.dtype.bytes_before(index))
    }

    /// The weights from every input to one output.
    pub(crate) fn column(&self, output: usize) -> impl Iterator<Item = f32> + use<'a> {
        let Self { bytes, scales, shape, update } = *self;
        let index = move |input| match shape.layout {
            Layout::InOut => shape.row_start(input) + output,
            Layout::OutIn => shape.row_start(output) + input,
        };
        let stored = shape.dtype.get_all([bytes, scales], (0..shape.inputs).map(index)).enumerate();
        stored.map(move |(input, weight)| update.map_or(weight, |it| weight + it.at(input, output)))
    }

    /// Writes [`column`](Self::column) into `out`, with a plain loop where its floats lie side by side.
    pub(super) fn copy_column(&self, output: usize, out: &mut [f32]) {
        let row = |len| self.stored(output, 0..len);
        match (self.shape.layout, self.shape.dtype) {
            _ if self.update.is_some() => self.fill_from_column(output, out),
            (Layout::OutIn, Dtype::F32) => widen(row(out.len()), out, f32::from_le_bytes),
            (Layout::OutIn, Dtype::F16) => {
                widen(row(out.len()), out, |bytes| f16::from_le_bytes(bytes).to_f32());
            }
            (Layout::OutIn, Dtype::Bf16) => {
                widen(row(out.len()), out, |bytes| bf16::from_le_bytes(bytes).to_f32());
            }
            _ => self.fill_from_column(output, out),
        }
    }

    fn fill_from_column(&self, output: usize, out: &mut [f32]) {
        out.iter_mut().zip(self.column(output)).for_each(|(out, weight)| *out = weight);
    }
}

fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], to_f32: impl Fn([u8; N]) -> f32) {
    out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, &bytes)| *out = to_f32(bytes));
}

impl std::fmt::Debug for Weights<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.shape.fmt(f)
    }
}
