//! Packing: copying one block of stored weights into the form that the tile reads fastest.
//!
//! A file's weights may have 16 bits, either layout and any alignment. The tile wants, for one panel
//! of outputs, an aligned `f32` vector for each input, one after another. When many rows are
//! multiplied, making that copy costs little beside the arithmetic that reads it:
//!
//! ```text
//! for each panel of the task, and each input k of the block:
//!     packed[panel][k] = weights[k][the panel's 16 outputs], widened to f32
//! ```
//!
//! Under `[in, out]` those 16 weights lie side by side, and under `[out, in]` they come from
//! transposing 16 stored rows. Packing has no arithmetic to hide the wait for memory behind, so the
//! tiles of one block prefetch the weights of the next, as [`NextBlock`] directs.

use std::ops::Range;

use super::task::{DEPTH, Task, for_dtype};
use crate::kernels::{
    Dtype, Layout, Matrix, Weights,
    simd::{Job, LANES, Line, Simd, Vector, prefetch},
    tile::PREFETCH_INTERVAL,
    transpose::transpose_into,
};

/// How many stored rows ahead `[in, out]` weights are prefetched while they are packed.
const PREFETCH_ROWS: usize = 8;

/// Packs a task's weights for one block of inputs. The matrix gets a row for each of the task's
/// panels, and in it a line for each input.
pub(super) struct Pack<'a>(pub &'a Task<'a>, pub Range<usize>, pub &'a mut Matrix);

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, block, packed) = self;
        packed.reshape(task.panels.len(), block.len() * LANES);
        for_dtype!(task.weights, |dtype| match task.weights.shape().layout {
            Layout::InOut => pack_in_out(simd, dtype, task, block, packed),
            Layout::OutIn => pack_out_in(simd, dtype, task, block, packed),
        });
    }
}

#[inline(always)]
fn pack_in_out<S: Simd>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    block: Range<usize>,
    packed: &mut Matrix,
) {
    let (lines, stride) = packed.all_lines();
    for (k, input) in block.enumerate() {
        let stored = task.weights.stored(input, task.outputs());
        let ahead = task.weights.address(input + PREFETCH_ROWS, task.outputs().start);
        for panel in 0..task.panels.len() {
            prefetch(ahead.wrapping_add(panel * LANES * dtype.bytes()));
            lines[panel * stride + k] = load_panel(simd, dtype, stored, panel).line();
        }
    }
}

#[inline(always)]
fn pack_out_in<S: Simd>(
    simd: S,
    dtype: Dtype,
    task: &Task,
    block: Range<usize>,
    packed: &mut Matrix,
) {
    for (index, panel) in task.panels.clone().enumerate() {
        let stored = panel_rows(&task.weights, panel, block.clone());
        let out = packed.row_mut(index).as_chunks_mut().0;
        let next_panel = panel_rows(&task.weights, panel + 1, block.clone());
        let mut offset = 0;
        transpose_into(
            simd,
            dtype,
            &stored,
            out,
            #[inline(always)]
            || {
                // Tiles prefetch the later blocks. None may have run before the first, so in that
                // block each panel prefetches the next.
                if block.start == 0 {
                    next_panel.iter().for_each(|row| prefetch(row.as_ptr().wrapping_add(offset)));
                    offset += size_of::<Line>();
                }
            },
        );
    }
}

/// Elements `16 · panel` onward of a stored row, with zeros past its end.
#[inline(always)]
pub(in crate::kernels) fn load_panel<S: Simd>(
    simd: S,
    dtype: Dtype,
    stored: &[u8],
    panel: usize,
) -> Vector<S> {
    let panel_bytes = LANES * dtype.bytes();
    match stored.get(panel * panel_bytes..(panel + 1) * panel_bytes) {
        // SAFETY: the slice holds 16 elements.
        Some(bytes) => unsafe { dtype.load(simd, bytes.as_ptr()) },
        None => simd.load(&short_panel(dtype, &stored[panel * panel_bytes..])),
    }
}

#[cold]
fn short_panel(dtype: Dtype, stored: &[u8]) -> Line {
    std::array::from_fn(
        |i| if i * dtype.bytes() < stored.len() { dtype.get(stored, i) } else { 0.0 },
    )
}

/// Some inputs of the 16 stored rows of one panel of `[out, in]` weights. A short panel repeats its
/// last output, and the sums of those copies land in the result's padding.
#[inline(always)]
pub(in crate::kernels) fn panel_rows<'a>(
    weights: &Weights<'a>,
    panel: usize,
    inputs: Range<usize>,
) -> [&'a [u8]; LANES] {
    let last = weights.shape().outputs - 1;
    let mut rows = [&[][..]; LANES];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = weights.stored(last.min(panel * LANES + i), inputs.clone());
    }
    rows
}

/// The stored weights of the block that will be packed next, which the current block's tiles share
/// out and prefetch. Each stored row is cut into pieces of [`PIECE_BYTES`](Self::PIECE_BYTES).
pub(super) struct NextBlock<'a> {
    weights: &'a Weights<'a>,
    /// The stored rows that are not yet wholly prefetched.
    rows: Range<usize>,
    /// Where the block starts in each stored row.
    first_element: usize,
    /// The block's bytes in each stored row.
    row_bytes: usize,
    /// The bytes of the first of `rows` that are already prefetched.
    bytes_done: usize,
    tiles_to_run: usize,
    pieces_per_tile: usize,
    /// How much of a piece a tile prefetches from within its loop: all, unless its block is short.
    bytes_in_loop: usize,
}

impl<'a> NextBlock<'a> {
    /// What a tile prefetches from one address while it runs through a whole block.
    const PIECE_BYTES: usize = DEPTH * size_of::<f32>();

    /// The block that follows `block`, which takes `tiles` tiles. After a task's last block comes
    /// the first of the task to its right, which the same thread is likely to run.
    #[inline(always)]
    pub fn after(task: &'a Task, block: &Range<usize>, tiles: usize) -> Self {
        let shape = task.weights.shape();
        let current = task.outputs();
        let (first_input, outputs) = if block.end < shape.inputs {
            (block.end, current)
        } else {
            (0, current.end..shape.outputs.min(current.end + current.len()))
        };
        let inputs = first_input..shape.inputs.min(first_input + DEPTH);
        let (rows, elements) = match shape.layout {
            // Weights that were packed ahead lie in long runs, which the CPU prefetches by itself.
            _ if task.packed.is_some() => (0..0, 0..0),
            Layout::InOut => (inputs, outputs),
            Layout::OutIn => (outputs, inputs),
        };
        let row_bytes = elements.len() * shape.dtype.bytes();
        let pieces = rows.len() * row_bytes.div_ceil(Self::PIECE_BYTES);
        Self {
            weights: &task.weights,
            rows,
            first_element: elements.start,
            row_bytes,
            bytes_done: 0,
            tiles_to_run: tiles,
            pieces_per_tile: pieces.div_ceil(tiles),
            bytes_in_loop: block.len() / PREFETCH_INTERVAL * PREFETCH_INTERVAL * size_of::<f32>(),
        }
    }

    /// Takes the pieces of the tile that is about to run. It returns the address of the last one,
    /// for the tile to prefetch from within its loop, and prefetches everything else at once.
    ///
    /// If there are more tiles than the pieces need, the early tiles get none, because the rows of
    /// input that stream through the cache after them would evict what they fetched.
    #[inline(always)]
    pub fn take_for_tile(&mut self) -> Option<*const u8> {
        self.tiles_to_run -= 1;
        let pieces = self.rows.len() * self.row_bytes.div_ceil(Self::PIECE_BYTES);
        if self.tiles_to_run * self.pieces_per_tile > pieces {
            return None;
        }
        let mut last_piece = None;
        for pieces_after in (0..self.pieces_per_tile).rev() {
            let row = self.rows.clone().next()?;
            let piece = self.weights.address(row, self.first_element).wrapping_add(self.bytes_done);
            let len = Self::PIECE_BYTES.min(self.row_bytes - self.bytes_done);
            let skipped = if pieces_after == 0 { self.bytes_in_loop } else { 0 };
            for offset in (skipped..len).step_by(size_of::<Line>()) {
                prefetch(piece.wrapping_add(offset));
            }
            last_piece = Some(piece);
            self.bytes_done += len;
            if self.bytes_done == self.row_bytes {
                // A row that is not aligned reaches into one more cache line.
                prefetch(piece.wrapping_add(len - 1));
                self.rows.start = row + 1;
                self.bytes_done = 0;
            }
        }
        last_piece
    }
}
