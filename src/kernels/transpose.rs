//! Turns 16 stored rows into one vector per element: `[out, in]` weights, and keys.

use std::ops::Range;

use super::{
    Dtype,
    simd::{LANES, Simd, Square, Vector},
};

/// Calls `each(k, vector)` for each element `k` in turn, where lane `i` of the vector is that
/// element of `rows[i]`, widened. Before it reads 16 cache lines, it calls `pace`.
#[inline(always)]
pub(super) fn transpose<S: Simd>(
    simd: S,
    dtype: Dtype,
    rows: &[&[u8]; LANES],
    elements: Range<usize>,
    mut pace: impl FnMut(),
    mut each: impl FnMut(usize, Vector<S>),
) {
    assert!(rows.iter().all(|row| row.len() >= elements.end * dtype.bytes()));
    let (mut k, step) = (elements.start, if dtype == Dtype::Bf16 { 2 * LANES } else { LANES });
    while k + step <= elements.end {
        if dtype != Dtype::F16 || k.is_multiple_of(2 * LANES) {
            pace();
        }
        let mut widened = [[0; 64]; LANES];
        let mut square: Square = [&[0; 64]; LANES];
        for ((line, widened), row) in square.iter_mut().zip(&mut widened).zip(rows) {
            // SAFETY: `step` elements from `k` on are in every row, by the assertion above. They
            // are 64 bytes, or for `F16` the 16 elements that are loaded.
            unsafe {
                let from = row.as_ptr().add(k * dtype.bytes());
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
                let column = Vector(simd, column);
                if dtype == Dtype::Bf16 {
                    // Two neighbouring elements travel as one lane, which halves the shuffles.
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

#[inline(never)]
fn column(dtype: Dtype, rows: &[&[u8]; LANES], k: usize) -> [f32; LANES] {
    rows.map(|row| dtype.get(row, k))
}

/// Sets `out[k][i]` to element `k` of `rows[i]`, widened. `pace` is as for [`transpose`].
#[inline(always)]
pub(super) fn transpose_into<S: Simd>(
    simd: S,
    dtype: Dtype,
    rows: &[&[u8]; LANES],
    out: &mut [[f32; LANES]],
    pace: impl FnMut(),
) {
    transpose(
        simd,
        dtype,
        rows,
        0..out.len(),
        pace,
        #[inline(always)]
        // SAFETY: `k` comes from the range of `out`'s indices.
        |k, column| *unsafe { out.get_unchecked_mut(k) } = column.line(),
    );
}
