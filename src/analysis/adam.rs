//! The Adam optimiser (Kingma and Ba 2015).

use rayon::prelude::*;

use crate::kernels::Matrix;

const DECAYS: [f32; 2] = [0.9, 0.999];

/// A matrix that is being learned.
#[derive(Clone, Debug)]
pub(super) struct Learned {
    pub values: Matrix,
    /// The running means of the gradient and of its square.
    pub moments: [Matrix; 2],
}

impl Learned {
    pub fn new(values: Matrix) -> Self {
        Self { moments: [(); 2].map(|()| Matrix::zeros(values.rows(), values.columns())), values }
    }

    /// Takes step number `step`, counted from 0, down a gradient.
    pub fn descend(&mut self, step: usize, rate: f32, grad: &Matrix) {
        self.descend_rows(step, rate, |row, _, out| out.copy_from_slice(grad.row(row)), |_| ());
    }

    /// [`descend`](Self::descend), where `grad(row, values, out)` adds a row's gradient to zeros,
    /// and `after` sees each row's new values.
    pub fn descend_rows(
        &mut self,
        step: usize,
        rate: f32,
        grad: impl Fn(usize, &[f32], &mut [f32]) + Sync,
        after: impl Fn(&mut [f32]) + Sync,
    ) {
        let [first, second] = DECAYS.map(|decay| 1.0 - libm::powf(decay, (step + 1) as f32));
        let (rate, width) = (rate * second.sqrt() / first, self.values.columns());
        let [means, squares] = self.moments.each_mut().map(Matrix::rows_mut);
        (self.values.rows_mut(), means, squares).into_par_iter().enumerate().for_each_init(
            || vec![0.0; width],
            |slope, (row, (values, means, squares))| {
                slope.fill(0.0);
                grad(row, values, slope);
                for (((value, mean), square), &g) in
                    values.iter_mut().zip(means).zip(squares).zip(&*slope)
                {
                    let new = DECAYS[0] * *mean + (1.0 - DECAYS[0]) * g;
                    // Moments that only decay would become subnormal, and slow.
                    *mean = if new.abs() < 1e-30 { 0.0 } else { new };
                    *square = DECAYS[1] * *square + (1.0 - DECAYS[1]) * g * g + 1e-24;
                    *value -= rate * *mean / square.sqrt();
                }
                after(values);
            },
        );
    }
}
