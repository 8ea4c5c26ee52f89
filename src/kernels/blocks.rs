//! GGUF's quantised types. A stored row is a run of blocks, each of 32 or 256 weights.
//!
//! In every type, 16 neighbouring weights are small integers with one scale and perhaps one offset.
//! Only where those lie in the block differs, and [`Sixteen::of`] is the one place that knows. It works
//! on 32-bit words, four weights at a time. A word is a `u32` for one stored row. For a product it is a
//! vector, with a lane for each row of a panel: the blocks are transposed while they are still small.
//!
//! Each weight is rounded to `f32` as llama.cpp's own widening rounds it.

use std::ops::{BitAnd, BitXor, Range, Shl, Shr};

use half::f16;

use super::{
    Dtype, Layout, Weights,
    simd::{Job, LANES, Line, Simd, Square, Vector},
    transpose::transpose_into,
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
                let both = block.word(part);
                let scale = (block.word(80), Some((both & 15, 0)));
                let offset = (negated(block.word(82)), Some((both >> 4 & 15, 0)));
                (block.bits(16 + two_bits, two_shift, 2), 0, scale, Some(offset))
            }
            Dtype::Q3K => {
                let low = block.word(96 + part % 8) >> (part / 8 * 4) & 15;
                let high = block.word(104 + part % 4) >> (part / 4 * 2) & 3;
                let steps = block.bits(32 + two_bits, two_shift, 2);
                let scale = (block.word(108), Some((low ^ (high << 4), 32)));
                (join(steps, block.bits(within, group, 1), 2), 4, scale, None)
            }
            Dtype::Q4K | Dtype::Q5K => {
                // Twelve bytes hold six bits of scale and six of offset for each of eight groups.
                let at = 4 + group % 4;
                let [a, b, c] = [block.word(at), block.word(at + 4), block.word(at + 8)];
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
                let scale = (block.word(208), Some((block.word(192 + part) ^ SIGNS, 128)));
                (join(low, block.bits(128 + two_bits, two_shift, 2), 4), 32, scale, None)
            }
            Dtype::F32 | Dtype::F16 | Dtype::Bf16 => unreachable!("{dtype} has no blocks"),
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

/// Weights `16 · index` onward of a run of blocks.
pub(super) fn line_of_blocks(dtype: Dtype, blocks: &[u8], index: usize) -> Line {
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
    /// The lowest byte less `zero`. As the last bits of 2²³, a byte needs no conversion.
    #[inline(always)]
    fn whole(self, zero: u8) -> Vector<S> {
        const LARGE: f32 = (1 << 23) as f32;
        ((self & 255) ^ LARGE.to_bits()).0 - (LARGE + f32::from(zero))
    }

    #[inline(always)]
    fn value((half, factor): Scaled<Self>) -> Vector<S> {
        let (simd, words): (S, [u32; LANES]) = (half.0.0, bytemuck::cast(half.0.1));
        let mut halves = [0; LANES];
        for (half, word) in halves.iter_mut().zip(words) {
            *half = word as u16;
        }
        let half = Vector(simd, simd.widen_f16(halves));
        if let Some((word, zero)) = factor { half * word.whole(zero) } else { half }
    }
}

/// The most weights of each row that are transposed at a time.
const WINDOW: usize = 256;
/// The words that those can take, in whole squares.
const WINDOW_WORDS: usize = Dtype::Q8_0.bytes_before(WINDOW).div_ceil(size_of::<Line>()) * LANES;

/// A block of each of 16 rows, from some byte of a transposed window on.
#[derive(Clone, Copy)]
struct Transposed<'a, S>(S, &'a [Line; WINDOW_WORDS], usize);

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
pub(super) fn widen_panel<S: Simd>(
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
        let mut words = [[0.0; LANES]; WINDOW_WORDS];
        while !out.is_empty() {
            // A head's part of a matrix need not start with a block, but all its rows start alike.
            let skipped = weights.in_bytes(rows.start, first).1 & (dtype.block_len() - 1);
            let (now, later) = out.split_at_mut(out.len().min(WINDOW - skipped));
            let mut windows = [&[][..]; LANES];
            for (lane, window) in windows.iter_mut().enumerate() {
                let (bytes, start) = weights.in_bytes((rows.start + lane).min(rows.end - 1), first);
                *window = &bytes[dtype.bytes_before(start)..];
            }
            let size = dtype.bytes_before(skipped + now.len() + dtype.block_len() - 1);
            transpose_bytes(simd, &windows, size, &mut words);
            // Each arm has its type as a constant, and so gets a loop of its own.
            macro_rules! by_type {
                ($($name:ident)*) => {
                    match dtype {
                        $(Dtype::$name => widen_window(simd, Dtype::$name, &words, skipped, now),)*
                        _ => unreachable!("{dtype} has no blocks"),
                    }
                };
            }
            by_type!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K);
            (first, out) = (first + now.len(), later);
        }
    }
}

/// Sets `words[k][i]` to word `k` of `rows[i]`, for at least `size` bytes.
#[inline(always)]
fn transpose_bytes<S: Simd>(simd: S, rows: &[&[u8]; LANES], size: usize, words: &mut [Line]) {
    const STEP: usize = size_of::<Line>();
    for (start, words) in (0..size).step_by(STEP).zip(words.as_chunks_mut::<LANES>().0) {
        let (padded, mut square): (_, Square) = (std::cell::OnceCell::new(), [&[0; STEP]; LANES]);
        for (lane, line) in square.iter_mut().enumerate() {
            *line = match rows[lane][start..].first_chunk() {
                Some(line) => line,
                None => &padded.get_or_init(|| padded_lines(rows, start))[lane],
            };
        }
        simd.transpose(
            &square,
            #[inline(always)]
            |index, word| words[index] = bytemuck::cast(word),
        );
    }
}

/// A cache line of each row, with zeros past the end of the tensor.
#[cold]
fn padded_lines(rows: &[&[u8]; LANES], start: usize) -> [[u8; size_of::<Line>()]; LANES] {
    rows.map(|row| std::array::from_fn(|byte| row.get(start + byte).copied().unwrap_or(0)))
}

/// Widens a transposed window from weight `skipped` on.
#[inline(always)]
fn widen_window<S: Simd>(
    simd: S,
    dtype: Dtype,
    words: &[Line; WINDOW_WORDS],
    skipped: usize,
    out: &mut [Line],
) {
    let end = skipped + out.len();
    for index in skipped / LANES..end.div_ceil(LANES) {
        let start = index * LANES;
        let block = Transposed(simd, words, dtype.bytes_before(start));
        let found = Sixteen::of(dtype, block, index % (dtype.block_len() / LANES));
        if start >= skipped
            && let Some(lines) = out[start - skipped..].first_chunk_mut()
        {
            write_sixteen(&found, lines);
        } else {
            let (mut lines, wanted) =
                ([[0.0; LANES]; LANES], start.max(skipped)..end.min(start + LANES));
            write_sixteen(&found, &mut lines);
            out[wanted.start - skipped..wanted.end - skipped]
                .copy_from_slice(&lines[wanted.start - start..wanted.end - start]);
        }
    }
}

/// A type with an offset has exact products, so fusing the sum changes no bit.
#[inline(always)]
fn write_sixteen<S: Simd>(found: &Sixteen<Words<S>>, lines: &mut [Line; LANES]) {
    let scale = Words::value(found.scale);
    let offset =
        if let Some(offset) = found.offset { Words::value(offset) } else { scale.0.splat(-0.0) };
    for (index, line) in lines.iter_mut().enumerate() {
        let step = (found.steps[index / 4] >> (index % 4 * 8)).whole(found.zero);
        *line = scale.mul_add(step, offset).line();
    }
}
