//! GGUF's quantised types. A stored row is a run of blocks, each of 32 or 256 weights.
//!
//! In every type, 16 neighbouring weights are small integers with one scale and perhaps one offset.
//! Only where those lie in the block differs, and [`Sixteen::of`] is the one place that knows. Each
//! weight is rounded to `f32` as llama.cpp's own widening rounds it.

use std::{array::from_fn, ops::Range};

use half::f16;

use super::{
    Dtype, Layout, Weights,
    simd::{LANES, Line, Simd, Vector},
    transpose::transpose_into,
};

/// The bits of an `f16`, times a small integer. The product is exact in `f32`.
type Scaled = (u16, i8);

/// The weights `scale · steps[i] + offset`.
pub(super) struct Sixteen {
    steps: [i8; LANES],
    scale: Scaled,
    offset: Option<Scaled>,
}

impl Sixteen {
    /// Weights `16 · part` onward of a block.
    #[inline(always)]
    fn of(dtype: Dtype, block: &[u8], part: usize) -> Self {
        let block = &block[..dtype.block_bytes()];
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        // Each of 16 bytes gives `count` bits, from bit `shift` up.
        let bits = |at: usize, shift: usize, count: usize| -> [u8; LANES] {
            let bytes = &block[at..at + LANES];
            from_fn(|i| bytes[i] >> (shift % 8) & u8::MAX >> (8 - count))
        };
        let join = |low: [u8; LANES], high: [u8; LANES], shift: usize| -> [u8; LANES] {
            from_fn(|i| low[i] | high[i] << shift)
        };
        let fifth_bits = |at: usize| -> [u8; LANES] {
            let flags = half(at + 2 * part);
            from_fn(|i| u8::from(flags & 1 << i != 0))
        };
        // In a block of 256, weights share bytes 32 at a time: a *group* of two parts.
        let (group, within) = (part / 2, part % 2 * LANES);
        let two_bits = |at: usize| bits(at + group / 4 * 32 + within, group % 4 * 2, 2);
        let four_bits = |at: usize| bits(at + group / 2 * 32 + within, group % 2 * 4, 4);
        // Twelve bytes hold six bits of scale and six of offset for each of eight groups.
        let six_bit_pair = || {
            let byte = |index: usize| block[4 + index + group % 4];
            let [scale, offset] = match group {
                ..4 => [byte(0) & 63, byte(4) & 63],
                _ => [byte(8) & 15 | byte(0) >> 6 << 4, byte(8) >> 4 | byte(4) >> 6 << 4],
            };
            ((half(0), scale.cast_signed()), Some((half(2), -offset.cast_signed())))
        };

        let (steps, zero, (scale, offset)) = match dtype {
            Dtype::Q8_0 => (bits(2 + part * LANES, 0, 8), 0, ((half(0), 1), None)),
            Dtype::Q4_0 => (bits(2, 4 * part, 4), 8, ((half(0), 1), None)),
            Dtype::Q4_1 => (bits(4, 4 * part, 4), 0, ((half(0), 1), Some((half(2), 1)))),
            Dtype::Q5_0 => (join(bits(6, 4 * part, 4), fifth_bits(2), 4), 16, ((half(0), 1), None)),
            Dtype::Q5_1 => {
                let steps = join(bits(8, 4 * part, 4), fifth_bits(4), 4);
                (steps, 0, ((half(0), 1), Some((half(2), 1))))
            }
            Dtype::Q2K => {
                let [scale, offset] = [block[part] & 15, block[part] >> 4].map(u8::cast_signed);
                (two_bits(16), 0, ((half(80), scale), Some((half(82), -offset))))
            }
            Dtype::Q3K => {
                let low = block[96 + part % 8] >> (part / 8 * 4) & 15;
                let high = block[104 + part % 4] >> (part / 4 * 2) & 3;
                let scale = (half(108), (low | high << 4).cast_signed() - 32);
                (join(two_bits(32), bits(within, group, 1), 2), 4, (scale, None))
            }
            Dtype::Q4K => (four_bits(16), 0, six_bit_pair()),
            Dtype::Q5K => (join(four_bits(48), bits(16 + within, group, 1), 4), 0, six_bit_pair()),
            Dtype::Q6K => {
                let low = bits(group / 4 * 64 + part % 4 * LANES, group % 4 / 2 * 4, 4);
                let scale = (half(208), block[192 + part].cast_signed());
                (join(low, two_bits(128), 4), 32, (scale, None))
            }
            Dtype::F32 | Dtype::F16 | Dtype::Bf16 => unreachable!("{dtype} has no blocks"),
        };
        Self { steps: from_fn(|i| steps[i].wrapping_sub(zero).cast_signed()), scale, offset }
    }

    /// Weights `16 · index` onward of a run of blocks.
    #[inline(always)]
    pub fn at(dtype: Dtype, blocks: &[u8], index: usize) -> Self {
        let parts = dtype.block_len() / LANES;
        Self::of(dtype, &blocks[index / parts * dtype.block_bytes()..], index % parts)
    }

    pub fn line(&self) -> Line {
        let value = |(half, factor): Scaled| f16::from_bits(half).to_f32() * f32::from(factor);
        let (scale, offset) = (value(self.scale), self.offset.map(value));
        let products = self.steps.map(|step| scale * f32::from(step));
        offset.map_or(products, |offset| products.map(|product| product + offset))
    }

    /// The same as [`line`](Self::line). A type with an offset has exact products, so fusing the sum
    /// changes no bit.
    #[inline(always)]
    fn vector<S: Simd>(&self, simd: S) -> Vector<S> {
        let steps = Vector(simd, simd.widen_i8(self.steps));
        match self.offset {
            Some(offset) => splat(simd, self.scale).mul_add(steps, splat(simd, offset)),
            None => splat(simd, self.scale) * steps,
        }
    }
}

#[inline(always)]
fn splat<S: Simd>(simd: S, (half, factor): Scaled) -> Vector<S> {
    Vector(simd, simd.widen_f16([half; LANES])) * f32::from(factor)
}

/// The most inputs that [`widen_panel`] takes.
const MOST_INPUTS: usize = 256;

/// Fills a line for each of some inputs with its weights to one panel, as packing does for floats.
#[inline(always)]
pub(super) fn widen_panel<S: Simd>(
    simd: S,
    weights: &Weights,
    panel: usize,
    inputs: Range<usize>,
    lines: &mut [Line],
) {
    let (shape, first) = (weights.shape(), panel * LANES);
    if shape.layout == Layout::InOut {
        for (line, input) in lines.iter_mut().zip(inputs) {
            let outputs = first..shape.outputs.min(first + LANES);
            simd.run(Widen(weights, input, outputs, std::slice::from_mut(line)));
        }
        return;
    }
    let mut rows = [[[0.0; LANES]; MOST_INPUTS / LANES]; LANES];
    for (lane, row) in rows.iter_mut().enumerate().take(shape.outputs - first) {
        simd.run(Widen(weights, first + lane, inputs.clone(), row));
    }
    let rows = rows.each_ref().map(|row| bytemuck::cast_slice(row));
    transpose_into(simd, Dtype::F32, &rows, &mut lines[..inputs.len()]);
}

/// Widens some elements of a stored row into lines.
struct Widen<'a>(&'a Weights<'a>, usize, Range<usize>, &'a mut [Line]);

impl super::simd::Job for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(weights, row, elements, out) = self;
        let (blocks, start) = weights.in_bytes(row, elements.start);
        let out = &mut out[..elements.len().div_ceil(LANES)];
        if !start.is_multiple_of(LANES) {
            let values = weights.along_stored_row(row, elements);
            return out.as_flattened_mut().iter_mut().zip(values).for_each(|(out, x)| *out = x);
        }
        // Each arm has its type as a constant, and so gets a loop of its own.
        macro_rules! by_type {
            ($($name:ident)*) => {
                match weights.shape().dtype {
                    $(Dtype::$name => widen_run(simd, Dtype::$name, blocks, start / LANES, out),)*
                    other => unreachable!("{other} has no blocks"),
                }
            };
        }
        by_type!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K);
    }
}

/// Widens weights `16 · first` onward of a run of blocks.
#[inline(always)]
fn widen_run<S: Simd>(simd: S, dtype: Dtype, blocks: &[u8], first: usize, out: &mut [Line]) {
    let parts = dtype.block_len() / LANES;
    if !first.is_multiple_of(parts) || !out.len().is_multiple_of(parts) {
        for (index, out) in (first..).zip(out) {
            *out = Sixteen::at(dtype, blocks, index).vector(simd).line();
        }
        return;
    }
    // In whole blocks each part is a constant, and with it every address and shift.
    let blocks = blocks[first / parts * dtype.block_bytes()..].chunks_exact(dtype.block_bytes());
    for (block, out) in blocks.zip(out.chunks_exact_mut(parts)) {
        macro_rules! each_part {
            ($($part:literal)*) => {$(
                if $part < parts {
                    out[$part] = Sixteen::of(dtype, block, $part).vector(simd).line();
                }
            )*};
        }
        each_part!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    }
}
