//! Loops that show what the machine can do at best, to hold the kernels against.

use std::hint::black_box;

use rayon::prelude::*;

use super::{
    Kernels,
    simd::{Job, LANES, Simd, prefetch_near},
};

impl Kernels {
    /// Has every thread of the pool run `steps` rounds of independent multiply-adds on registers,
    /// and returns the number of floating-point operations. Time it to find the machine's peak.
    #[doc(hidden)]
    pub fn multiply_adds(&self, steps: u32) -> u64 {
        rayon::broadcast(|_| self.backend.run(MultiplyAdds(steps))).iter().sum()
    }

    /// Sums `values` on every thread of the pool, 64 bytes a step. Time it on a slice much larger
    /// than the caches to find the memory bandwidth.
    #[doc(hidden)]
    pub fn stream(&self, values: &[f32]) -> f32 {
        values
            .par_chunks(1 << 20)
            .map(|part| self.backend.run(Stream(part)))
            .collect::<Vec<_>>()
            .iter()
            .sum()
    }
}

struct MultiplyAdds(u32);

impl Job for MultiplyAdds {
    type Output = u64;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> u64 {
        // There must be enough independent sums to keep every multiply-add unit busy while results
        // are awaited, and no more than the registers hold.
        let chains = (S::TILE_ROWS * S::TILE_VECTORS).min(12);
        let mut sums = [simd.splat(0.0); 12];
        for sum in &mut sums[..chains] {
            *sum = simd.splat(black_box(1.0));
        }
        let a = simd.splat(black_box(0.5));
        let b = simd.splat(black_box(1e-9));
        for _ in 0..self.0 {
            for sum in &mut sums[..chains] {
                *sum = a.mul_add(b, *sum);
            }
        }
        for sum in &sums[..chains] {
            black_box(sum.sum());
        }
        u64::from(self.0) * (2 * chains * LANES) as u64
    }
}

struct Stream<'a>(&'a [f32]);

impl Job for Stream<'_> {
    type Output = f32;

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> f32 {
        let (lines, rest) = self.0.as_chunks();
        let mut sum = simd.load_part(rest, 0.0);
        for line in lines {
            prefetch_near(std::ptr::from_ref(line).wrapping_add(64));
            sum = sum + simd.load(line);
        }
        sum.sum()
    }
}
