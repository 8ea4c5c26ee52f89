//! Weights that are packed once, ahead of many products.

use crate::kernels::{Dtype, Kernels, Layout, Matrix, Shape, Weights, simd::LANES};

/// A copy of some weights in the form that products read fastest, with four bytes for each.
///
/// A product otherwise packs each block as it comes to it, which is a large part of its time between
/// about 4 and 100 rows. Fewer rows wait on memory, so there 16-bit weights are faster as they are.
///
/// ```
/// use residuum::kernels::{Epilogue, Kernels, Layout, Weights};
///
/// let kernels = Kernels::default();
/// let packed = kernels.pack(Weights::of(&[1.0f32, 2.0, 3.0, 4.0], Layout::OutIn, 2, 2)?);
/// let mut out = [0.0; 2];
/// kernels.matmul(&[1.0, 10.0], &packed, Epilogue::default(), &mut out)?;
/// assert_eq!(out, [21.0, 43.0]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone)]
pub struct PackedWeights {
    /// A row for each panel, and in it a line for each input.
    panels: Matrix,
    shape: Shape,
}

impl std::fmt::Debug for PackedWeights {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.shape.fmt(f)
    }
}

impl Kernels {
    /// Packs some weights for [`matmul`](Self::matmul). Products keep their bits, unless an
    /// adapter has changed the weights: packing merges it into them.
    pub fn pack(&self, weights: Weights) -> PackedWeights {
        let Shape { inputs, outputs, .. } = *weights.shape();
        let panels = Matrix::from_fn(outputs.div_ceil(LANES), inputs * LANES, |panel, lines| {
            for (lane, output) in (panel * LANES..outputs).take(LANES).enumerate() {
                let lines = lines.as_chunks_mut::<LANES>().0.iter_mut();
                lines.zip(weights.column(output)).for_each(|(line, weight)| line[lane] = weight);
            }
        });
        PackedWeights { panels, shape: Shape::new(Dtype::F32, Layout::InOut, inputs, outputs) }
    }
}

/// The right side of a product: [`Weights`], or a reference to [`PackedWeights`].
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub(super) weights: Weights<'a>,
    pub(super) packed: Option<&'a Matrix>,
}

impl std::fmt::Debug for Operand<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.weights.fmt(f)
    }
}

impl<'a> From<Weights<'a>> for Operand<'a> {
    fn from(weights: Weights<'a>) -> Self {
        Self { weights, packed: None }
    }
}

impl<'a> From<&'a PackedWeights> for Operand<'a> {
    fn from(packed: &'a PackedWeights) -> Self {
        Self { weights: packed.shape.over(&[]), packed: Some(&packed.panels) }
    }
}
