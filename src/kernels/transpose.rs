//! Turns 16 rows into one vector for each of their elements.
//!
//! A tile wants a vector to hold one input's weights for 16 outputs. `[out, in]` weights and the keys
//! of attention are stored the other way round, so they come through here, a cache line of each row
//! at a time.

use std::ops::Range;

use super::{
    Dtype,
    simd::{LANES, Simd, Square, Vector},
};

/// Calls `each(k, vector)` for each element `k` in turn, where lane `i` of the vector is that
/// element of `rows[i]`, widened. It calls `prefetch_ahead` once for each cache line that it reads.
/// Those calls are spread out, since a burst of prefetches stalls the core.
#[inline(always)]
pub(super) fn transpose<S: Simd>(
    simd: S,
    dtype: Dtype,
    rows: &[&[u8]; LANES],
    elements: Range<usize>,
    mut prefetch_ahead: impl FnMut(),
    mut each: impl FnMut(usize, Vector<S>),
) {
    assert!(rows.iter().all(|row| row.len() >= elements.end * dtype.block_bytes()));
    // A step takes a cache line of each row, except that `F16` is widened first and takes half.
    let step = if dtype == Dtype::Bf16 { 2 * LANES } else { LANES };
    let mut k = elements.start;
    while k + step <= elements.end {
        let mut widened = [[0; 64]; LANES];
        let mut square: Square = [&[0; 64]; LANES];
        for ((line, widened), row) in square.iter_mut().zip(&mut widened).zip(rows) {
            // SAFETY: `step` elements from `k` on are in every row, by the assertion above. They
            // are 64 bytes, or for `F16` the 16 elements that are loaded.
            unsafe {
                let from = row.as_ptr().add(k * dtype.block_bytes());
                if dtype == Dtype::F16 {
                    *widened = bytemuck::cast(dtype.load(simd, from).line());
                    *line = widened;
                } else {
                    *line = &*from.cast();
                }
            }
        }
        simd.transpose(
            &square,
            #[inline(always)]
            |lane, column| {
                if dtype != Dtype::F16 || k.is_multiple_of(2 * LANES) {
                    prefetch_ahead();
                }
                let column = Vector(simd, column);
                if dtype == Dtype::Bf16 {
                    // Each lane holds two neighbouring elements, which halves the shuffles. A `bf16`
                    // is the upper half of an `f32`, so a shift or a mask widens it.
                    each(k + 2 * lane, column.shl(16));
                    each(k + 2 * lane + 1, column & f32::from_bits(0xffff_0000));
                } else {
                    each(k + lane, column);
                }
            },
        );
        k += step;
    }
    for k in k..elements.end {
        each(k, simd.load(&column(dtype, rows, k)));
    }
}

/// Element `k` of each row, for the last elements, which do not fill a step.
#[inline(never)]
fn column(dtype: Dtype, rows: &[&[u8]; LANES], k: usize) -> [f32; LANES] {
    rows.map(|row| dtype.get(row, k))
}

/// Sets `out[k][i]` to element `k` of `rows[i]`, widened.
#[inline(always)]
pub(super) fn transpose_into<S: Simd>(
    simd: S,
    dtype: Dtype,
    rows: &[&[u8]; LANES],
    out: &mut [[f32; LANES]],
) {
    transpose(
        simd,
        dtype,
        rows,
        0..out.len(),
        || (),
        #[inline(always)]
        // SAFETY: `k` comes from the range of `out`'s indices.
        |k, column| *unsafe { out.get_unchecked_mut(k) } = column.line(),
    );
}
