//! MXFP4, as gpt-oss is published. A block is 32 floats of four bits, two to a byte with the earlier
//! one in the lower half. Its scale is a power of two, whose exponent is a byte of a second tensor.

use crate::kernels::simd::{FOUR_BIT_FLOATS, LANES, Line, Simd, Vector};

const BLOCK_LEN: usize = 32;
/// The transposed words that hold the scales, before those of the blocks. They have room for 64.
pub(super) const SCALE_WORDS: usize = LANES;
/// An exponent of 0 stands for 2⁻¹²⁷, which in `f32` has other bits than the larger powers.
const LEAST_SCALE: f32 = f32::MIN_POSITIVE / 2.0;

/// Weights `16 · index` onward of a run of blocks.
pub(super) fn line(blocks: &[u8], scales: &[u8], index: usize) -> Line {
    let scale = f32::from_bits(u32::from(scales[index * LANES / BLOCK_LEN]) << 23).max(LEAST_SCALE);
    std::array::from_fn(|k| {
        let bits = blocks[(index * LANES + k) / 2] >> (k % 2 * 4) & 15;
        FOUR_BIT_FLOATS[usize::from(bits)] * scale
    })
}

/// Weights `start..start + 16` of some transposed scales and blocks.
#[inline(always)]
pub(super) fn sixteen_weights<S: Simd>(simd: S, words: &[Line], start: usize) -> [Line; LANES] {
    let block = start / BLOCK_LEN;
    let exponent = simd.shr(simd.load(&words[block / 4]).1, (block % 4 * 8) as i32);
    let scale = (Vector(simd, exponent).shl(23) & f32::INFINITY).at_least(simd.splat(LEAST_SCALE));
    let mut weights = [[0.0; LANES]; LANES];
    let halves = weights.as_chunks_mut::<8>().0.iter_mut();
    for (weights, word) in halves.zip(&words[SCALE_WORDS + start / 8..][..2]) {
        let mut word = simd.load(word).1;
        for weight in weights {
            *weight = (Vector(simd, simd.widen_four_bits(word)) * scale).line();
            word = simd.shr(word, 4);
        }
    }
    weights
}
