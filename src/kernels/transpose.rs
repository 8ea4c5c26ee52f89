//! Turns 16 stored rows into one vector per element: `[out, in]` weights, and keys.

use super::{
    Dtype,
    simd::{LANES, Line, Simd},
};

/// Sets `out[k][i]` to element `start + k` of `rows[i]`, widened.
#[inline(always)]
pub(super) fn transpose<S: Simd>(
    simd: S,
    dtype: Dtype,
    rows: &[&[u8]; LANES],
    start: usize,
    out: &mut [Line],
) {
    let end = (start + out.len()) * dtype.bytes();
    assert!(rows.iter().all(|row| row.len() >= end));
    let mut done = 0;
    if dtype == Dtype::Bf16 {
        // Two neighbouring elements travel as one 32-bit lane, which halves the shuffles.
        for out in out.as_chunks_mut::<{ 2 * LANES }>().0 {
            let mut pairs = [[0.0; LANES]; LANES];
            // SAFETY: these 32 elements end by `end`, which the assertion found in every row.
            unsafe { square(simd, Dtype::F32, rows, (start + done) * 2, &mut pairs) };
            for (pair, out) in pairs.iter().zip(out.as_chunks_mut().0) {
                let pair = simd.load(pair);
                *out = [pair.shl(16).line(), (pair & f32::from_bits(0xffff_0000)).line()];
            }
            done += 2 * LANES;
        }
    }
    for out in out[done..].as_chunks_mut::<LANES>().0 {
        // SAFETY: these 16 elements end by `end`, which the assertion found in every row.
        unsafe { square(simd, dtype, rows, (start + done) * dtype.bytes(), out) };
        done += LANES;
    }
    if done < out.len() {
        remainder(dtype, rows, start + done, &mut out[done..]);
    }
}

/// # Safety
/// Every row must hold 16 elements from byte `offset` on.
#[inline(always)]
unsafe fn square<S: Simd>(
    simd: S,
    dtype: Dtype,
    rows: &[&[u8]; LANES],
    offset: usize,
    out: &mut [Line; LANES],
) {
    simd.transpose(
        #[inline(always)]
        // SAFETY: the caller vouches for these elements.
        |i| unsafe { dtype.load(simd, rows[i].as_ptr().add(offset)).1 },
        out,
    );
}

#[inline(never)]
fn remainder(dtype: Dtype, rows: &[&[u8]; LANES], start: usize, out: &mut [Line]) {
    for (k, line) in out.iter_mut().enumerate() {
        *line = rows.map(|row| dtype.get(row, start + k));
    }
}
