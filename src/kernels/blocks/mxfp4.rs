//! MXFP4, as gpt-oss is published. A block is 32 floats of four bits, two to a byte with the earlier
//! one in the lower half. Its scale is a power of two, whose exponent is a byte of a second tensor.
//!
//! In a GGUF that byte begins the block, and the lower halves of the other 16 hold the first 16 floats.

use crate::kernels::simd::{FOUR_BIT_FLOATS, LANES, Line, Simd, Vector};

const BLOCK_LEN: usize = 32;
const INLINE_BYTES: usize = 17;
/// The transposed words that hold the scales, before those of the blocks. They have room for 64.
pub(super) const SCALE_WORDS: usize = LANES;
/// An exponent of 0 stands for 2⁻¹²⁷, which in `f32` has other bits than the larger powers.
const LEAST_SCALE: f32 = f32::MIN_POSITIVE / 2.0;

fn scale_of(exponent: u8) -> f32 {
    f32::from_bits(u32::from(exponent) << 23).max(LEAST_SCALE)
}

/// The same, of one byte of some transposed words.
#[inline(always)]
fn scales_at<S: Simd>(simd: S, words: &[Line], byte: usize) -> Vector<S> {
    let exponent = simd.shr(simd.load(&words[byte / 4]).1, (byte % 4 * 8) as i32);
    (Vector(simd, exponent).shl(23) & f32::INFINITY).at_least(simd.splat(LEAST_SCALE))
}

/// Weights `16 · index` onward of a run of blocks.
pub(super) fn line(blocks: &[u8], scales: &[u8], index: usize) -> Line {
    let scale = scale_of(scales[index * LANES / BLOCK_LEN]);
    std::array::from_fn(|k| {
        let bits = blocks[(index * LANES + k) / 2] >> (k % 2 * 4) & 15;
        FOUR_BIT_FLOATS[usize::from(bits)] * scale
    })
}

/// Weights `start..start + 16` of some transposed scales and blocks.
#[inline(always)]
pub(super) fn sixteen_weights<S: Simd>(simd: S, words: &[Line], start: usize) -> [Line; LANES] {
    let scale = scales_at(simd, words, start / BLOCK_LEN);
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

/// [`line`], for a GGUF's blocks.
pub(super) fn inline_line(blocks: &[u8], index: usize) -> Line {
    let block = &blocks[index / 2 * INLINE_BYTES..];
    let bits = |k: usize| usize::from(block[1 + k] >> (index % 2 * 4) & 15);
    std::array::from_fn(|k| FOUR_BIT_FLOATS[bits(k)] * scale_of(block[0]))
}

/// [`sixteen_weights`], for a GGUF's blocks. Their size is odd, so one may begin anywhere in a word.
#[inline(always)]
pub(super) fn sixteen_inline_weights<S: Simd>(
    simd: S,
    words: &[Line],
    start: usize,
) -> [Line; LANES] {
    let (first, half) = (start / BLOCK_LEN * INLINE_BYTES, (start / LANES % 2 * 4) as i32);
    let (scale, skipped) = (scales_at(simd, words, first), ((first + 1) % 4 * 8) as i32);
    let words = &words[(first + 1) / 4..][..5];
    let mut weights = [[0.0; LANES]; LANES];
    for (index, weights) in weights.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        // Two shifts take the place of one that may be by all 32 bits.
        let next = simd.load(&words[index + 1]).shl(1).shl(31 - skipped);
        let joined = Vector(simd, simd.shr(simd.load(&words[index]).1, skipped)) ^ next;
        let mut word = simd.shr(joined.1, half);
        for weight in weights {
            *weight = (Vector(simd, simd.widen_four_bits(word)) * scale).line();
            word = simd.shr(word, 8);
        }
    }
    weights
}
