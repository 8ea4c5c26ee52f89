//! The inner loop of every product: a block of sums held in registers.

use super::simd::{Line, Simd, Vector};

/// Steps between two calls of a tile's `pace`.
pub(super) const LEG: usize = 32;

/// Adds `a[r][k] · w[c][k]` to `sums[r][c]` for each `k` in turn, with one rounding a step.
///
/// The depth is the length of `w[0]`; every other slice must be at least as long.
#[inline(always)]
pub(super) fn accumulate<S: Simd, const R: usize, const C: usize>(
    simd: S,
    sums: [[Vector<S>; C]; R],
    a: &[&[f32]; R],
    w: [&[Line]; C],
) -> [[Vector<S>; C]; R] {
    accumulate_paced(simd, sums, a, w, |_| ())
}

/// [`accumulate`], which calls `pace` with the index of each whole [`LEG`] before it runs that leg.
///
/// That is the place for prefetches. In one burst they fill the queue and stall the core, and in
/// the inner loop they take its registers and its slots.
#[inline(always)]
pub(super) fn accumulate_paced<S: Simd, const R: usize, const C: usize>(
    simd: S,
    mut sums: [[Vector<S>; C]; R],
    a: &[&[f32]; R],
    w: [&[Line]; C],
    mut pace: impl FnMut(usize),
) -> [[Vector<S>; C]; R] {
    let depth = w[0].len();
    assert!(a.iter().all(|row| row.len() >= depth) && w.iter().all(|panel| panel.len() >= depth));
    macro_rules! step {
        ($k:expr) => {{
            let mut weights = [simd.splat(0.0); C];
            for c in 0..C {
                // SAFETY: both loops below keep `k < depth`, and the assertion covers the panels.
                weights[c] = simd.load(unsafe { w[c].get_unchecked($k) });
            }
            for r in 0..R {
                // SAFETY: likewise, for the rows.
                let x = simd.splat(unsafe { *a[r].get_unchecked($k) });
                for c in 0..C {
                    sums[r][c] = x.mul_add(weights[c], sums[r][c]);
                }
            }
        }};
    }
    let mut k = 0;
    for leg in 0..depth / LEG {
        pace(leg);
        // Four steps a turn: eight outgrow the cache of decoded instructions.
        loop {
            step!(k);
            step!(k + 1);
            step!(k + 2);
            step!(k + 3);
            k += 4;
            if k.is_multiple_of(LEG) {
                break;
            }
        }
    }
    while k < depth {
        step!(k);
        k += 1;
    }
    sums
}
