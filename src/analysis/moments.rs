//! The mean and the second moment of rows that stream past.

use crate::kernels::{Kernels, Matrix};

/// Rows in one product.
const ROWS: usize = 1024;
/// The result is symmetric, so of blocks this wide only those on one side are computed.
const BAND: usize = 384;

pub(super) struct Moments {
    kernels: Kernels,
    waiting: Matrix,
    count: usize,
    sums: Vec<f64>,
    products: Matrix,
}

impl Moments {
    pub fn new(kernels: &Kernels, width: usize) -> crate::Result<Self> {
        crate::limits::check(
            "the square of the site's width",
            width.saturating_mul(width),
            crate::limits::LEARNED,
        )?;
        let (waiting, products) = (Matrix::zeros(ROWS, width), Matrix::zeros(width, width));
        Ok(Self { kernels: kernels.clone(), waiting, count: 0, sums: vec![0.0; width], products })
    }

    pub fn add(&mut self, row: &[f32]) {
        self.waiting.row_mut(self.count % ROWS).copy_from_slice(row);
        self.sums.iter_mut().zip(row).for_each(|(sum, &x)| *sum += f64::from(x));
        self.count += 1;
        if self.count.is_multiple_of(ROWS) {
            self.flush(ROWS);
        }
    }

    fn flush(&mut self, rows: usize) {
        let (across, width) = (self.waiting.transposed(), self.sums.len());
        for start in (0..width).step_by(BAND) {
            let band = start..width.min(start + BAND);
            let weights = self.waiting.weights().inputs(0..rows).outputs(band.clone());
            let part = self.kernels.affine(band.end, |row| &across.row(row)[..rows], weights, None);
            self.products.for_each_row(|row, sums| {
                part.get(row)
                    .inspect(|part| self.kernels.add_scaled(&mut sums[band.clone()], 1.0, part));
            });
        }
    }

    /// The means of `x` and of `xᵀ · x`. They are NaN if there was no row.
    pub fn finish(mut self) -> (Vec<f32>, Matrix) {
        self.flush(self.count % ROWS);
        let (count, mirror) = (self.count as f64, self.products.transposed());
        self.products.for_each_row(|row, sums| {
            sums[..row].copy_from_slice(&mirror.row(row)[..row]);
            sums.iter_mut().for_each(|sum| *sum /= count as f32);
        });
        (self.sums.iter().map(|sum| (sum / count) as f32).collect(), self.products)
    }
}
