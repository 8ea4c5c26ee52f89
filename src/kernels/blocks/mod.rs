//! GGUF's quantised types, and MXFP4 (`mxfp4.rs`). A stored row is a run of blocks, each of 32 or 256 weights.
//!
//! In each of GGUF's, 16 neighbouring weights are small integers with one scale and perhaps one offset.
//! Only where those lie in the block differs, and [`Sixteen::of`] is the one place that knows. It works
//! on 32-bit words, four weights at a time. A word is a `u32` for one stored row. For a product it is a
//! vector, with a lane for each row of a panel: the blocks are transposed while they are still small.
//!
//! Each weight is rounded to `f32` as llama.cpp's own widening rounds it.

mod mxfp4;
mod panels;

use std::ops::{BitAnd, BitXor, Shl, Shr};

use half::f16;

pub(super) use self::panels::{
    for_each_type, sixteen_weights, transpose_rows, widen_panel, words_for,
};
use super::{
    Dtype,
    simd::{LANES, Line},
};

trait Word:
    Copy
    + Shl<usize, Output = Self>
    + Shr<usize, Output = Self>
    + BitAnd<u32, Output = Self>
    + BitXor<u32, Output = Self>
    + BitXor<Output = Self>
{
}

impl Word for u32 {}

/// One block.
trait Block: Copy {
    type Word: Word;

    /// The four bytes from one on. Those past the block's end may be anything.
    fn word(self, byte: usize) -> Self::Word;

    /// A word whose lowest byte is this one. The others may be anything.
    #[inline(always)]
    fn byte(self, byte: usize) -> Self::Word {
        self.word(byte & !3) >> (byte % 4 * 8)
    }

    /// In each of 16 bytes, `count` bits from bit `shift` up.
    #[inline(always)]
    fn bits(self, byte: usize, shift: usize, count: usize) -> [Self::Word; 4] {
        let mut words = [self.word(byte); 4];
        for (index, word) in words.iter_mut().enumerate() {
            *word = (self.word(byte + 4 * index) >> shift) & (((1 << count) - 1) * EACH_BYTE);
        }
        words
    }

    /// The 16 bits from a byte on, one in each byte.
    #[inline(always)]
    fn flags(self, byte: usize) -> [Self::Word; 4] {
        let mut words = [self.word(byte); 4];
        for (index, word) in words.iter_mut().enumerate() {
            let four = *word >> (4 * index) & 15;
            *word = (four ^ (four << 7) ^ (four << 14) ^ (four << 21)) & EACH_BYTE;
        }
        words
    }
}

const EACH_BYTE: u32 = 0x0101_0101;

#[inline(always)]
fn join<W: Word>(mut low: [W; 4], high: [W; 4], shift: usize) -> [W; 4] {
    for (low, high) in low.iter_mut().zip(high) {
        *low = *low ^ (high << shift);
    }
    low
}

/// The `f16` in a word's lower half, perhaps times the lowest byte of another word less a number. The
/// product is exact in `f32`.
type Scaled<W> = (W, Option<(W, u8)>);

/// The weights `scale · (steps[i] − zero) + offset`, where the steps are the bytes of four words.
struct Sixteen<W> {
    steps: [W; 4],
    zero: u8,
    scale: Scaled<W>,
    offset: Option<Scaled<W>>,
}

impl<W: Word> Sixteen<W> {
    /// Weights `16 · part` onward of a block.
    #[inline(always)]
    fn of(dtype: Dtype, block: impl Block<Word = W>, part: usize) -> Self {
        /// Flipping these bits turns a signed byte into itself plus 128.
        const SIGNS: u32 = 128 * EACH_BYTE;
        // In a block of 256, weights share bytes 32 at a time: a *group* of two parts.
        let (group, within) = (part / 2, part % 2 * LANES);
        let (two_bits, two_shift) = (group / 4 * 32 + within, group % 4 * 2);
        let (four_bits, four_shift) = (group / 2 * 32 + within, group % 2 * 4);
        let plain = (block.word(0), None);
        let (steps, zero, scale, offset) = match dtype {
            Dtype::Q8_0 => {
                let [a, b, c, d] = block.bits(2 + part * LANES, 0, 8);
                ([a ^ SIGNS, b ^ SIGNS, c ^ SIGNS, d ^ SIGNS], 128, plain, None)
            }
            Dtype::Q4_0 => (block.bits(2, 4 * part, 4), 8, plain, None),
            Dtype::Q4_1 => (block.bits(4, 4 * part, 4), 0, plain, Some((block.word(2), None))),
            Dtype::Q5_0 => {
                (join(block.bits(6, 4 * part, 4), block.flags(2 + 2 * part), 4), 16, plain, None)
            }
            Dtype::Q5_1 => {
                let steps = join(block.bits(8, 4 * part, 4), block.flags(4 + 2 * part), 4);
                (steps, 0, plain, Some((block.word(2), None)))
            }
            Dtype::Q2K => {
                let both = block.byte(part);
                let scale = (block.word(80), Some((both & 15, 0)));
                let offset = (negated(block.word(82)), Some((both >> 4 & 15, 0)));
                (block.bits(16 + two_bits, two_shift, 2), 0, scale, Some(offset))
            }
            Dtype::Q3K => {
                let low = block.byte(96 + part % 8) >> (part / 8 * 4) & 15;
                let high = block.byte(104 + part % 4) >> (part / 4 * 2) & 3;
                let steps = block.bits(32 + two_bits, two_shift, 2);
                let scale = (block.word(108), Some((low ^ (high << 4), 32)));
                (join(steps, block.bits(within, group, 1), 2), 4, scale, None)
            }
            Dtype::Q4K | Dtype::Q5K => {
                // Twelve bytes hold six bits of scale and six of offset for each of eight groups.
                let at = 4 + group % 4;
                let [a, b, c] = [block.byte(at), block.byte(at + 4), block.byte(at + 8)];
                let [scale, offset] = match group {
                    ..4 => [a & 63, b & 63],
                    _ => [(c & 15) ^ (a >> 2 & 48), (c >> 4 & 15) ^ (b >> 2 & 48)],
                };
                let steps = if dtype == Dtype::Q4K {
                    block.bits(16 + four_bits, four_shift, 4)
                } else {
                    let low = block.bits(48 + four_bits, four_shift, 4);
                    join(low, block.bits(16 + within, group, 1), 4)
                };
                let offset = (negated(block.word(2)), Some((offset, 0)));
                (steps, 0, (block.word(0), Some((scale, 0))), Some(offset))
            }
            Dtype::Q6K => {
                let low = block.bits(group / 4 * 64 + part % 4 * LANES, group % 4 / 2 * 4, 4);
                let scale = (block.word(208), Some((block.byte(192 + part) ^ SIGNS, 128)));
                (join(low, block.bits(128 + two_bits, two_shift, 2), 4), 32, scale, None)
            }
            _ => unreachable!("{dtype} has no blocks of integers"),
        };
        Self { steps, zero, scale, offset }
    }
}

#[inline(always)]
fn negated<W: Word>(half: W) -> W {
    half ^ 0x8000
}

impl Block for &[u8] {
    type Word = u32;

    #[inline(always)]
    fn word(self, byte: usize) -> u32 {
        let last = || self[byte..].iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
        self[byte..].first_chunk().map_or_else(last, |&bytes| u32::from_le_bytes(bytes))
    }
}

/// Weights `16 · index` onward of a run of blocks, which may have their scales apart.
pub(super) fn line_of_blocks(dtype: Dtype, [blocks, scales]: [&[u8]; 2], index: usize) -> Line {
    match dtype {
        Dtype::Mxfp4 => return mxfp4::line(blocks, scales, index),
        Dtype::Mxfp4Inline => return mxfp4::inline_line(blocks, index),
        _ => {}
    }
    let block = &blocks[dtype.bytes_before(index * LANES)..];
    let found = Sixteen::of(dtype, block, index % (dtype.block_len() / LANES));
    let whole = |byte: u8, zero: u8| f32::from(byte) - f32::from(zero);
    let value = |(half, factor): Scaled<u32>| {
        let factor = factor.map_or(1.0, |(word, zero)| whole(word as u8, zero));
        f16::from_bits(half as u16).to_f32() * factor
    };
    let (scale, offset) = (value(found.scale), found.offset.map_or(-0.0, value));
    let steps: [u8; LANES] = bytemuck::cast(found.steps.map(u32::to_le_bytes));
    steps.map(|step| scale * whole(step, found.zero) + offset)
}
