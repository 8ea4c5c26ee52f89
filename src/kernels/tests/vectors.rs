//! The operations of the vector trait, against Rust's own on one lane.

use std::array::from_fn;

use half::{bf16, f16};

use super::{Random, back_ends, bits};
use crate::kernels::simd::{Job, LANES, Line, Simd, Vector};

struct Operations([Line; 3]);

impl Job for Operations {
    type Output = [Line; 8];

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> [Line; 8] {
        let [a, b, c] = self.0.map(|line| simd.load(&line));
        [a + b, a - b, a * b, a / b, a.mul_add(b, c), a.at_least(b), -a.abs(), a.shl(23)]
            .map(Vector::line)
    }
}

#[test]
fn every_operation_is_that_of_ieee_754() {
    let mut random = Random::new(0);
    let special = [0.0, -0.0, 1.0, 1e-45, 1e-38, f32::MAX, f32::NEG_INFINITY, f32::NAN];
    let mut cases: Vec<[f32; 3]> =
        (0..512).map(|i| [special[i % 8], special[i / 8 % 8], special[i / 64]]).collect();
    for _ in 0..4096 {
        let (a, b) = (random.wild(), random.wild());
        // The product's own rounding error, and a tie that only a far smaller term breaks.
        cases.extend([[a, b, random.wild()], [a, b, -a * b], [4097.0, 4097.0, a * 1e-38]]);
    }
    for (kernels, cases) in back_ends().map(|kernels| (kernels, cases.as_chunks::<LANES>().0)) {
        for case in cases {
            let found = kernels.backend.run(Operations(from_fn(|i| case.map(|lane| lane[i]))));
            for (lane, &[a, b, c]) in case.iter().enumerate() {
                let (larger, shifted) =
                    (if a < b { b } else { a }, f32::from_bits(a.to_bits() << 23));
                let expected =
                    [a + b, a - b, a * b, a / b, a.mul_add(b, c), larger, -a.abs(), shifted];
                assert_eq!(
                    bits(&found.map(|line| line[lane])),
                    bits(&expected),
                    "{a:e} {b:e} {c:e}"
                );
            }
        }
    }
}

struct Widen([u16; LANES]);

impl Job for Widen {
    type Output = [Line; 2];

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> [Line; 2] {
        bytemuck::cast([simd.widen_f16(self.0), simd.widen_bf16(self.0)])
    }
}

#[test]
fn every_half_width_float_widens_exactly() {
    for kernels in back_ends() {
        for first in (0..=u16::MAX).step_by(LANES) {
            let halves = from_fn(|i| first + i as u16);
            let [ieee, brain] = kernels.backend.run(Widen(halves));
            assert_eq!(bits(&ieee), bits(&halves.map(|x| f16::from_bits(x).to_f32())));
            assert_eq!(bits(&brain), bits(&halves.map(|x| bf16::from_bits(x).to_f32())));
        }
    }
}

struct Transpose([Line; LANES]);

impl Job for Transpose {
    type Output = [Line; LANES];

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) -> [Line; LANES] {
        let mut out = [[f32::NAN; LANES]; LANES];
        let rows = self.0.each_ref().map(bytemuck::cast_ref);
        simd.transpose(&rows, |lane, column| out[lane] = bytemuck::cast(column));
        out
    }
}

#[test]
fn a_transposition_moves_every_bit_pattern_unchanged() {
    // Signalling NaNs, which any arithmetic would change.
    let value = |row: usize, lane: usize| 0x7f80_0001 + (LANES * row + lane) as u32;
    for kernels in back_ends() {
        let rows = from_fn(|row| from_fn(|lane| f32::from_bits(value(row, lane))));
        let found = kernels.backend.run(Transpose(rows)).map(|line| line.map(f32::to_bits));
        assert_eq!(found, from_fn(|row| from_fn(|lane| value(lane, row))));
    }
}
