//! Copies a block of stored weights into aligned `f32` panels of 16 outputs.

use std::ops::Range;

use super::{DEPTH, Task, for_dtype};
use crate::kernels::{
    Dtype, Layout, Matrix, Weights,
    simd::{Job, LANES, Line, Simd, Vector, prefetch},
    tile::LEG,
    transpose::transpose_into,
};

/// Fills a matrix with a row for each of the task's panels, and in it a line for each input.
pub(super) struct Pack<'a>(pub &'a Task<'a>, pub Range<usize>, pub &'a mut Matrix);

impl Job for Pack<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, depth, packed) = self;
        let weights = &task.weights;
        packed.reshape(task.panels.len(), depth.len() * LANES);
        for_dtype!(weights, |dtype| match weights.shape().layout {
            Layout::InOut => {
                let (lines, stride) = packed.all_lines();
                for (k, input) in depth.enumerate() {
                    let stored = weights.stored(input, task.outputs());
                    let ahead = weights.address(input + 8, task.outputs().start);
                    for panel in 0..task.panels.len() {
                        prefetch(ahead.wrapping_add(panel * LANES * dtype.bytes()));
                        lines[panel * stride + k] = load(simd, dtype, stored, panel).line();
                    }
                }
            }
            Layout::OutIn => {
                for (index, panel) in task.panels.clone().enumerate() {
                    let rows = panel_rows(weights, panel, depth.clone());
                    let out = packed.row_mut(index).as_chunks_mut().0;
                    // Perhaps no tile ran ahead of a first block, so each panel fetches the next.
                    let (next, mut line) = (panel_rows(weights, panel + 1, depth.clone()), 0);
                    transpose_into(
                        simd,
                        dtype,
                        &rows,
                        out,
                        #[inline(always)]
                        || {
                            if depth.start == 0 {
                                next.iter()
                                    .for_each(|row| prefetch(row.as_ptr().wrapping_add(line)));
                                line += size_of::<Line>();
                            }
                        },
                    );
                }
            }
        });
    }
}

/// Elements `16 · panel` onward of a stored row, with zeros past its end.
#[inline(always)]
pub(super) fn load<S: Simd>(simd: S, dtype: Dtype, stored: &[u8], panel: usize) -> Vector<S> {
    let size = LANES * dtype.bytes();
    match stored.get(panel * size..(panel + 1) * size) {
        // SAFETY: the slice holds 16 elements.
        Some(bytes) => unsafe { dtype.load(simd, bytes.as_ptr()) },
        None => simd.load(&last_panel(dtype, &stored[panel * size..])),
    }
}

#[cold]
fn last_panel(dtype: Dtype, stored: &[u8]) -> Line {
    std::array::from_fn(
        |i| if i * dtype.bytes() < stored.len() { dtype.get(stored, i) } else { 0.0 },
    )
}

/// The stored rows of one panel of `[out, in]` weights. Past the last output, it repeats that one.
#[inline(always)]
pub(super) fn panel_rows<'a>(
    weights: &Weights<'a>,
    panel: usize,
    depth: Range<usize>,
) -> [&'a [u8]; LANES] {
    let last = weights.shape().outputs - 1;
    let mut rows = [&[][..]; LANES];
    for (i, row) in rows.iter_mut().enumerate() {
        *row = weights.stored(last.min(panel * LANES + i), depth.clone());
    }
    rows
}

/// The block that will be packed next, in pieces for the tiles to prefetch while they run.
pub(super) struct Ahead<'a> {
    weights: &'a Weights<'a>,
    rows: Range<usize>,
    /// The first element of each row, and the bytes from it on.
    start: usize,
    bytes: usize,
    /// The bytes of the first row that were taken.
    taken: usize,
    /// The tiles that are still to run, and the pieces for each.
    tiles: usize,
    each: usize,
    /// The bytes that a tile of this block gets through at its own pace.
    paced: usize,
}

impl<'a> Ahead<'a> {
    /// What a tile of a whole block prefetches.
    const PIECE: usize = DEPTH * size_of::<f32>();

    /// After a task's last block comes the first of the task to its right, which the same thread
    /// is likely to run.
    #[inline(always)]
    pub fn new(task: &'a Task, depth: &Range<usize>, tiles: usize) -> Self {
        let (weights, shape, own) = (&task.weights, task.weights.shape(), task.outputs());
        let (first, outputs) = if depth.end < shape.inputs {
            (depth.end, own)
        } else {
            (0, own.end..shape.outputs.min(own.end + own.len()))
        };
        let inputs = first..shape.inputs.min(first + DEPTH);
        let (rows, elements) = match shape.layout {
            Layout::InOut => (inputs, outputs),
            Layout::OutIn => (outputs, inputs),
        };
        let bytes = elements.len() * shape.dtype.bytes();
        let each = (rows.len() * bytes.div_ceil(Self::PIECE)).div_ceil(tiles);
        let paced = depth.len() / LEG * LEG * size_of::<f32>();
        Self { weights, rows, start: elements.start, bytes, taken: 0, tiles, each, paced }
    }

    /// Prefetches one tile's share, but for the start of the last piece, whose address it returns.
    ///
    /// The early tiles get none: the rows that stream past them would evict it.
    #[inline(always)]
    pub fn take(&mut self) -> Option<*const u8> {
        self.tiles -= 1;
        if self.tiles * self.each > self.rows.len() * self.bytes.div_ceil(Self::PIECE) {
            return None;
        }
        let mut piece = None;
        for later in (0..self.each).rev() {
            let row = self.rows.clone().next()?;
            let start = self.weights.address(row, self.start).wrapping_add(self.taken);
            let len = Self::PIECE.min(self.bytes - self.taken);
            for at in (if later == 0 { self.paced } else { 0 }..len).step_by(size_of::<Line>()) {
                prefetch(start.wrapping_add(at));
            }
            (piece, self.taken) = (Some(start), self.taken + len);
            if self.taken == self.bytes {
                // A row that is not aligned reaches into one more line.
                prefetch(start.wrapping_add(len - 1));
                (self.rows.start, self.taken) = (row + 1, 0);
            }
        }
        piece
    }
}
