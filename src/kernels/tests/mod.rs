//! Each kernel on every back end that this CPU has: the same bits, and a bound on the error.
//!
//! The bounds use `u = 2⁻²⁴`, and `γ(n) = n·u / (1 − n·u)` for a value that is rounded `n` times.

mod functions;
mod int8;
#[path = "../../../tests/common/precise.rs"]
mod precise;
mod product;
mod reductions;
mod slices;
mod vectors;

use rand_pcg::{
    Pcg64,
    rand_core::{RngCore, SeedableRng},
};

use super::{Isa, Kernels};

const UNIT: f64 = 1.0 / 16_777_216.0;
/// The most that one rounding into the subnormals loses.
const UNDERFLOW: f64 = f32::from_bits(1) as f64 / 2.0;

fn gamma(roundings: usize) -> f64 {
    roundings as f64 * UNIT / (1.0 - roundings as f64 * UNIT)
}

fn back_ends() -> impl Iterator<Item = Kernels> {
    Isa::available().into_iter().map(|isa| Kernels::new(isa).unwrap())
}

/// Bit patterns, with every NaN the same.
fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|x| if x.is_nan() { u32::MAX } else { x.to_bits() }).collect()
}

/// What every back end computes, which must be the same.
#[track_caller]
fn everywhere(compute: impl Fn(&Kernels) -> Vec<f32>) -> Vec<f32> {
    let mut results: Vec<_> = back_ends().map(|kernels| compute(&kernels)).collect();
    assert!(results.iter().all(|result| bits(result) == bits(&results[0])), "back ends differ");
    results.swap_remove(0)
}

struct Random(Pcg64);

impl Random {
    fn new(seed: u64) -> Self {
        Self(Pcg64::seed_from_u64(seed))
    }

    fn floats(&mut self, count: usize, scale: f32) -> Vec<f32> {
        let one = |_| self.0.next_u32().cast_signed() as f32 / 2_147_483_648.0 * scale;
        (0..count).map(one).collect()
    }

    /// Any bit pattern at all.
    fn wild(&mut self) -> f32 {
        f32::from_bits(self.0.next_u32())
    }
}
