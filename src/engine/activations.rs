//! The values of one site, or of one term of the residual sum.

/// A row of values for each position of a prompt.
///
/// [`SiteKind`](crate::SiteKind) gives the shape of a row. Where it has heads, they lie one after
/// another. A pattern is therefore `[query, head, key]`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Activations {
    pub(crate) width: usize,
    pub(crate) values: Vec<f32>,
}

impl Activations {
    /// Rows of `width` values, one after another: for patching in values from elsewhere.
    ///
    /// # Errors
    /// If `values` is not a whole number of rows.
    pub fn new(values: Vec<f32>, width: usize) -> crate::Result<Self> {
        let count = values.len();
        crate::error::ensure!(
            width > 0 && count.is_multiple_of(width),
            "{count} values are not rows of {width}"
        );
        Ok(Self { width, values })
    }

    pub(crate) fn zeros(positions: usize, width: usize) -> Self {
        Self { width, values: vec![0.0; positions * width] }
    }

    /// Some rows of a matrix.
    pub(crate) fn of(matrix: &crate::kernels::Matrix, rows: std::ops::Range<usize>) -> Self {
        let values = rows.map(|row| matrix.row(row)).collect::<Vec<_>>().concat();
        Self { width: matrix.columns(), values }
    }

    /// The number of rows.
    pub fn positions(&self) -> usize {
        self.values.len() / self.width.max(1)
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// Every row, one after another.
    pub fn as_slice(&self) -> &[f32] {
        &self.values
    }

    /// The row of one position, if there is such a position.
    pub fn get(&self, position: usize) -> Option<&[f32]> {
        self.values.get(position.checked_mul(self.width)?..)?.get(..self.width)
    }

    /// The rows, in order.
    pub fn rows(&self) -> impl ExactSizeIterator<Item = &[f32]> + DoubleEndedIterator {
        self.values.chunks_exact(self.width.max(1))
    }

    pub(crate) fn row(&self, position: usize) -> &[f32] {
        &self.values[position * self.width..][..self.width]
    }
}

impl From<&Activations> for Vec<f32> {
    fn from(table: &Activations) -> Self {
        table.values.clone()
    }
}

/// Equality of bit patterns, under which an untouched NaN is still untouched.
pub(super) fn same_bits(a: &[f32], b: &[f32]) -> bool {
    bytemuck::cast_slice::<_, u32>(a) == bytemuck::cast_slice::<_, u32>(b)
}
