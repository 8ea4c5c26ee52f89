//! Blocks of 16 stored rows at a time, with a lane for each row, as a product wants them.

use std::ops::{BitAnd, BitXor, Range, Shl, Shr};

use super::{Block, Scaled, Sixteen, Word, mxfp4};
use crate::kernels::{
    Dtype, Layout, Weights,
    simd::{Aligned, Job, LANES, Line, Simd, Square, Vector},
    transpose::transpose_into,
};

/// Evaluates `$body` with `$dtype` as a constant, so that each quantised type gets a loop of its own.
macro_rules! for_each_type {
    ($dtype:ident, $body:expr) => {
        for_each_type!($dtype, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K Mxfp4 Mxfp4Inline)
    };
    ($dtype:ident, $body:expr, $($name:ident)*) => {
        match $dtype {
            $(Dtype::$name => {
                let $dtype = Dtype::$name;
                $body
            })*
            other => unreachable!("{other} has no blocks"),
        }
    };
}
pub(in crate::kernels) use for_each_type;

/// A word of each of 16 rows.
#[derive(Clone, Copy)]
struct Words<S: Simd>(Vector<S>);

macro_rules! operators {
    ($($operator:ident<$right:ty> $method:ident |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl<S: Simd> $operator<$right> for Words<S> {
            type Output = Self;
            #[inline(always)]
            fn $method(self, $b: $right) -> Self {
                let $a = self.0;
                Self($result)
            }
        }
    )*};
}
operators! {
    Shl<usize> shl |a, bits| a.shl(bits as i32);
    Shr<usize> shr |a, bits| Vector(a.0, a.0.shr(a.1, bits as i32));
    BitAnd<u32> bitand |a, mask| a & f32::from_bits(mask);
    BitXor<u32> bitxor |a, mask| a ^ f32::from_bits(mask);
    BitXor<Self> bitxor |a, b| a ^ b.0;
}
impl<S: Simd> Word for Words<S> {}

impl<S: Simd> Words<S> {
    #[inline(always)]
    fn to_float(self) -> Vector<S> {
        Vector(self.0.0, self.0.0.to_float(self.0.1))
    }

    /// `scale · byte + offset` for each of the four bytes. Masking a byte where it lies saves a shift,
    /// and the scale makes up for that exactly. The last has the sign bit, and is shifted.
    #[inline(always)]
    fn four_weights(self, scale: Vector<S>, offset: Vector<S>) -> [Line; 4] {
        [
            (self & 0xff).to_float().mul_add(scale, offset).line(),
            (self & 0xff00).to_float().mul_add(scale * (1.0 / 256.0), offset).line(),
            (self & 0xff_0000).to_float().mul_add(scale * (1.0 / 65536.0), offset).line(),
            (self >> 24).to_float().mul_add(scale, offset).line(),
        ]
    }

    #[inline(always)]
    fn value((half, factor): Scaled<Self>) -> Vector<S> {
        let (simd, words): (S, [u32; LANES]) = (half.0.0, bytemuck::cast(half.0.1));
        let mut halves = [0; LANES];
        for (half, word) in halves.iter_mut().zip(words) {
            *half = word as u16;
        }
        let half = Vector(simd, simd.widen_f16(halves));
        if let Some((word, zero)) = factor {
            half * less((word & 0xff).to_float(), zero)
        } else {
            half
        }
    }
}

#[inline(always)]
fn less<S: Simd>(values: Vector<S>, zero: u8) -> Vector<S> {
    if zero == 0 { values } else { values - f32::from(zero) }
}

/// The words that so many weights of a row can take in whole squares, and room for any block after.
pub(in crate::kernels) const fn words_for(weights: usize) -> usize {
    Dtype::Q8_0.bytes_before(weights).div_ceil(size_of::<Line>()) * LANES + BLOCK_WORDS
}

/// The most weights of each row that are transposed at a time.
const WINDOW: usize = 256;

/// The most words that one block can reach into.
const BLOCK_WORDS: usize = Dtype::Q6K.block_bytes() / 4 + 2;

/// A block of each of 16 rows, from the first or the third byte of some transposed words on.
#[derive(Clone, Copy)]
struct Transposed<'a, S>(S, &'a [Line; BLOCK_WORDS], usize);

impl<S: Simd> Block for Transposed<'_, S> {
    type Word = Words<S>;

    #[inline(always)]
    fn word(self, byte: usize) -> Words<S> {
        let Self(simd, words, start) = self;
        let (index, shift) = ((start + byte) / 4, (start + byte) % 4 * 8);
        let first = Words(simd.load(&words[index]));
        if shift == 0 {
            return first;
        }
        (first >> shift) ^ (Words(simd.load(&words[index + 1])) << (32 - shift))
    }
}

/// Fills a line for each of some inputs with its weights to one panel, as packing does for floats.
#[inline(always)]
pub(in crate::kernels) fn widen_panel<S: Simd>(
    simd: S,
    weights: &Weights,
    panel: usize,
    inputs: Range<usize>,
    lines: &mut [Line],
) {
    let (shape, lines) = (weights.shape(), &mut lines[..inputs.len()]);
    let outputs = panel * LANES..shape.outputs.min((panel + 1) * LANES);
    if shape.layout == Layout::OutIn {
        return simd.run(Widen { weights, rows: outputs, first: inputs.start, out: lines });
    }
    for (lines, start) in lines.chunks_mut(LANES).zip(inputs.step_by(LANES)) {
        let (rows, mut square) = (start..start + lines.len(), [[0.0; LANES]; LANES]);
        simd.run(Widen { weights, rows, first: outputs.start, out: &mut square[..outputs.len()] });
        let by_output = square.each_ref().map(|line| bytemuck::cast_slice(line));
        transpose_into(simd, Dtype::F32, &by_output, lines);
    }
}

/// Sets `out[k][i]` to element `first + k` of the `i`th of some stored rows. Spare lanes repeat the last.
struct Widen<'a> {
    weights: &'a Weights<'a>,
    rows: Range<usize>,
    first: usize,
    out: &'a mut [Line],
}

impl Job for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { weights, rows, mut first, mut out } = self;
        let dtype = weights.shape().dtype;
        let words = &mut Aligned([[0.0; LANES]; words_for(WINDOW)]).0;
        while !out.is_empty() {
            // A head's part of a matrix need not start with a block, but all its rows start alike.
            let skipped = weights.in_bytes(rows.start, first).1 & (dtype.block_len() - 1);
            let (now, later) = out.split_at_mut(out.len().min(WINDOW - skipped));
            let size = dtype.bytes_before(skipped + now.len() + dtype.block_len() - 1);
            transpose_rows(simd, weights, rows.clone(), first, size, words);
            for_each_type!(dtype, widen_window(simd, dtype, words, skipped, now));
            (first, out) = (first + now.len(), later);
        }
    }
}

/// Sets `words[k][i]` to word `k` of the `i`th of some stored rows, for at least `size` bytes from the
/// block that holds element `first`. Spare lanes repeat the last row. Any scales that lie apart come first.
#[inline(always)]
pub(in crate::kernels) fn transpose_rows<S: Simd>(
    simd: S,
    weights: &Weights,
    stored_rows: Range<usize>,
    first: usize,
    size: usize,
    words: &mut [Line],
) {
    let (dtype, [mut rows, mut scales]) = (weights.shape().dtype, [[&[][..]; LANES]; 2]);
    let has_scales = dtype == Dtype::Mxfp4;
    for (lane, (row, scales)) in rows.iter_mut().zip(&mut scales).enumerate() {
        let stored_row = (stored_rows.start + lane).min(stored_rows.end - 1);
        let (bytes, start) = weights.in_bytes(stored_row, first);
        *row = &bytes[dtype.bytes_before(start)..];
        if has_scales {
            *scales = &weights.scales[start / Dtype::Mxfp4.block_len()..];
        }
    }
    let (of_scales, words) = words.split_at_mut(if has_scales { mxfp4::SCALE_WORDS } else { 0 });
    transpose_bytes(simd, rows, size, words);
    if has_scales {
        transpose_bytes(simd, scales, size / dtype.block_bytes(), of_scales);
    }
}

/// Sets `words[k][i]` to word `k` of `rows[i]`, for at least `size` bytes.
#[inline(always)]
fn transpose_bytes<S: Simd>(simd: S, rows: [&[u8]; LANES], size: usize, words: &mut [Line]) {
    let (squares, mut rows) = (size.div_ceil(size_of::<Line>()), rows);
    let padded;
    if rows.iter().any(|row| row.len() < squares * size_of::<Line>()) {
        padded = padded_rows(&rows, squares * size_of::<Line>());
        rows = padded.each_ref().map(Vec::as_slice);
    }
    for (index, words) in words.as_chunks_mut::<LANES>().0[..squares].iter_mut().enumerate() {
        let mut square: Square = [&[0; size_of::<Line>()]; LANES];
        for (line, row) in square.iter_mut().zip(&rows) {
            // SAFETY: every row has `squares` lines, as was checked or brought about above.
            *line = unsafe { row.as_chunks().0.get_unchecked(index) };
        }
        simd.transpose(
            &square,
            #[inline(always)]
            |index, word| words[index] = bytemuck::cast(word),
        );
    }
}

/// So many bytes of each row, with zeros past the end of the tensor.
#[cold]
fn padded_rows(rows: &[&[u8]; LANES], len: usize) -> [Vec<u8>; LANES] {
    rows.map(|row| row.iter().copied().chain(std::iter::repeat(0)).take(len).collect())
}

/// Widens a transposed window from weight `skipped` on.
#[inline(always)]
fn widen_window<S: Simd>(
    simd: S,
    dtype: Dtype,
    words: &[Line; words_for(WINDOW)],
    skipped: usize,
    out: &mut [Line],
) {
    let end = skipped + out.len();
    for index in skipped / LANES..end.div_ceil(LANES) {
        let start = index * LANES;
        let lines = sixteen_weights(simd, dtype, words, start);
        if start >= skipped
            && let Some(out) = out[start - skipped..].first_chunk_mut()
        {
            *out = lines;
        } else {
            let wanted = start.max(skipped)..end.min(start + LANES);
            out[wanted.start - skipped..wanted.end - skipped]
                .copy_from_slice(&lines[wanted.start - start..wanted.end - start]);
        }
    }
}

/// Weights `start..start + 16` of some transposed blocks.
///
/// `scale · step` is exact in a type with an offset, and `scale · zero` in any, so the one fused
/// multiply-add rounds as llama.cpp's operations do. Only a weight of zero may have the other sign.
#[inline(always)]
pub(in crate::kernels) fn sixteen_weights<S: Simd>(
    simd: S,
    dtype: Dtype,
    words: &[Line],
    start: usize,
) -> [Line; LANES] {
    match dtype {
        Dtype::Mxfp4 => return mxfp4::sixteen_weights(simd, words, start),
        Dtype::Mxfp4Inline => return mxfp4::sixteen_inline_weights(simd, words, start),
        _ => {}
    }
    let (byte, part) = (dtype.bytes_before(start), start % dtype.block_len() / LANES);
    let words = words[byte / 4..].first_chunk().expect("there is room for a block");
    // Every block has an even size. With the start as a constant, no word has to ask where it lies.
    let found = match byte % 4 {
        0 => Sixteen::of(dtype, Transposed(simd, words, 0), part),
        _ => Sixteen::of(dtype, Transposed(simd, words, 2), part),
    };
    let scale = Words::value(found.scale);
    let offset = match found.offset {
        Some(offset) => Words::value(offset),
        None => scale * -f32::from(found.zero),
    };
    let mut weights = [[0.0; LANES]; LANES];
    for (weights, steps) in weights.as_chunks_mut::<4>().0.iter_mut().zip(found.steps) {
        *weights = steps.four_weights(scale, offset);
    }
    weights
}
