//! Sums of vectors whose lengths a method has checked, or that follow from the model's sizes.
//!
//! These run deep inside parallel loops, which have no way to return an error. Should a fault here
//! ever let two lengths differ, the result is NaN, which no figure hides.

use crate::kernels::Kernels;

pub(super) trait SameLength {
    /// [`Kernels::dot`].
    fn inner(&self, a: &[f32], b: &[f32]) -> f32;
    /// [`Kernels::add_scaled`].
    fn add_times(&self, sum: &mut [f32], factor: f32, values: &[f32]);
}

impl SameLength for Kernels {
    fn inner(&self, a: &[f32], b: &[f32]) -> f32 {
        self.dot(a, b).unwrap_or(f32::NAN)
    }

    fn add_times(&self, sum: &mut [f32], factor: f32, values: &[f32]) {
        self.add_scaled(sum, factor, values).unwrap_or_else(|_| sum.fill(f32::NAN));
    }
}
