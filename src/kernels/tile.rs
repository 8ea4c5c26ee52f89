//! The inner loop of every product: a block of sums held in registers.

use super::simd::{Line, Simd, Vector, prefetch};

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
    accumulate_fetching(simd, sums, a, w, [])
}

/// [`accumulate`], which also prefetches four bytes a step from each `wanted` address on. Spread
/// out like this, prefetches cost nothing; in a burst they fill the queue and stall the core.
#[inline(always)]
pub(super) fn accumulate_fetching<S: Simd, const R: usize, const C: usize, const N: usize>(
    simd: S,
    mut sums: [[Vector<S>; C]; R],
    a: &[&[f32]; R],
    w: [&[Line]; C],
    wanted: [*const u8; N],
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
    while k + 4 <= depth {
        for address in wanted {
            prefetch(address.wrapping_add(4 * k));
        }
        step!(k);
        step!(k + 1);
        step!(k + 2);
        step!(k + 3);
        k += 4;
    }
    while k < depth {
        step!(k);
        k += 1;
    }
    sums
}
