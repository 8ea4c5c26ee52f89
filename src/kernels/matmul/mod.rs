//! The matrix product, straight from stored weights.
//!
//! # The order of summation
//! The inputs are cut into blocks of [`DEPTH`]. Within a block, an output is summed from zero in
//! input order with fused multiply-adds. The blocks' sums are added in order, and then the bias.
//! Nothing else is allowed to matter: not the storage, the number of rows, the tile or the threads.

mod few;
mod pack;
mod tall;

use std::ops::Range;

use rayon::prelude::*;

use super::{
    Activation, Kernels, Matrix, Shape, Weights,
    matrix::Shared,
    simd::{Job, LANES, Line, Simd},
};

/// Inputs in one block of the sum. Changing it changes every result's bits.
pub(super) const DEPTH: usize = 256;

/// What is done to each output while it is still in the cache, in the order of the fields.
#[derive(Clone, Copy, Default)]
pub(crate) struct Epilogue<'a> {
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    /// A matrix of the output's shape to multiply by, element by element.
    pub gate: Option<&'a Matrix>,
}

impl Kernels {
    /// Sets `out` to `count` rows of `input · weights`.
    pub(crate) fn product<'a>(
        &self,
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
        weights: Weights,
        epilogue: Epilogue,
        out: &mut Matrix,
    ) {
        let shape = *weights.shape();
        out.reshape(count, shape.outputs);
        if count == 0 {
            return;
        }
        let panels = shape.outputs.div_ceil(LANES);
        let (few, width) = (few::suits(count, &shape), self.backend.run(tall::Width));
        let (down, across) = split(count, &shape, width, rayon::current_num_threads());
        // Where there are enough, panels go in whole tiles, or in pairs: a line of 16-bit weights.
        let group = if few { 2 } else { width.max(2) };
        let group = if panels >= group * across { group } else { 1 };
        let input: Vec<_> = (0..count).map(input).collect();
        let out = out.share();
        (0..down * across).into_par_iter().with_max_len(1).for_each(|index| {
            let columns = share(panels.div_ceil(group), across, index % across);
            let task = Task {
                input: &input,
                weights,
                epilogue,
                out: &out,
                rows: share(count, down, index / across),
                panels: columns.start * group..panels.min(columns.end * group),
            };
            if few {
                self.backend.run(few::Few(&task));
            } else {
                self.backend.run(tall::Tall(&task, &mut self.scratch()));
            }
        });
    }
}

/// Part `index` of `total` things cut into `parts` nearly equal ranges.
#[inline(always)]
pub(super) fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Into how many blocks of rows and of 16-column panels a product is cut, one task for each pair.
///
/// Columns are cut first, because tasks that share columns each pack the same weights.
fn split(rows: usize, shape: &Shape, width: usize, threads: usize) -> (usize, usize) {
    /// Multiply-adds below which waking a thread costs more than it saves.
    const TASK_WORK: usize = 1 << 16;
    let panels = shape.outputs.div_ceil(LANES);
    let most = (rows * shape.inputs * panels * LANES / TASK_WORK).max(1);
    if few::suits(rows, shape) {
        // Bound by memory, which likes long runs of each stored row: as few tasks as will do.
        let least = panels.div_ceil(few::most_panels(rows));
        return (1, least.next_multiple_of(threads).min(most).clamp(least, panels));
    }
    let least = panels.div_ceil(tall::most_panels(rows, width));
    // Two tasks a thread even out the load. A tall input is better read fewer times.
    let each = if threads == 1 || rows >= 512 { 1 } else { 2 };
    let wanted = least.max(each * threads).next_multiple_of(threads).min(most);
    let across = wanted.min(panels / 4).max(least);
    let down = wanted.div_ceil(across).min(rows / 48).max(1);
    (down, wanted.div_ceil(down).clamp(least, panels))
}

/// One block of the output. The blocks of a product's tasks do not overlap.
struct Task<'a> {
    /// The rows that the product reads. They may lie anywhere: nothing is gathered.
    input: &'a [&'a [f32]],
    weights: Weights<'a>,
    epilogue: Epilogue<'a>,
    out: &'a Shared<'a>,
    rows: Range<usize>,
    panels: Range<usize>,
}

impl Task<'_> {
    /// The blocks of the sum, in order.
    #[inline(always)]
    fn depths(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let inputs = self.weights.shape().inputs;
        (0..inputs).step_by(DEPTH).map(move |start| start..inputs.min(start + DEPTH))
    }

    /// The outputs of this task, without the padding of the last panel.
    #[inline(always)]
    fn outputs(&self) -> Range<usize> {
        self.panels.start * LANES..self.weights.shape().outputs.min(self.panels.end * LANES)
    }

    /// This task's part of one of its rows.
    ///
    /// # Safety
    /// No earlier result for the same row may still be in use.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees exclusive access")]
    unsafe fn out(&self, row: usize) -> &mut [Line] {
        debug_assert!(self.rows.contains(&row));
        // SAFETY: `product` gives each task a block of its own; the caller vouches for this task.
        let part =
            unsafe { self.out.part(row, self.panels.start * LANES..self.panels.end * LANES) };
        part.as_chunks_mut().0
    }
}

/// Applies a task's epilogue to rows whose sums are complete.
struct Finish<'a>(&'a Task<'a>, Range<usize>);

impl Job for Finish<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, rows) = self;
        for row in rows {
            // SAFETY: the task's loops hold no part while they run this job.
            let out = unsafe { task.out(row) };
            if let Some(bias) = task.epilogue.bias {
                let (whole, rest) = bias[task.outputs()].as_chunks();
                for (out, bias) in out.iter_mut().zip(whole) {
                    *out = (simd.load(out) + simd.load(bias)).line();
                }
                if let Some(out) = out.get_mut(whole.len()) {
                    *out = (simd.load(out) + simd.load_part(rest, 0.0)).line();
                }
            }
            if let Some(activation) = task.epilogue.activation {
                simd.run(activation.on(out.as_flattened_mut()));
            }
            if let Some(gate) = task.epilogue.gate {
                for (out, gate) in out.iter_mut().zip(&gate.lines(row)[task.panels.clone()]) {
                    *out = (simd.load(out) * simd.load(gate)).line();
                }
            }
        }
    }
}

/// Evaluates `$body` with `$dtype` as a constant, so that each type gets a loop of its own.
macro_rules! for_dtype {
    ($weights:expr, |$dtype:ident| $body:expr) => {
        for_dtype!($weights, $dtype, $body, F32 F16 Bf16)
    };
    ($weights:expr, $dtype:ident, $body:expr, $($name:ident)*) => {
        match $weights.shape().dtype {
            $($crate::kernels::Dtype::$name => {
                let $dtype = $crate::kernels::Dtype::$name;
                $body
            })*
        }
    };
}
use for_dtype;

#[cfg(test)]
#[test]
fn even_a_short_prompt_has_work_for_64_threads() {
    use super::{Dtype, Layout};
    let tasks = |rows, inputs, outputs| {
        let (down, across) =
            split(rows, &Shape::new(Dtype::F32, Layout::InOut, inputs, outputs), 3, 64);
        down * across
    };
    // The table in docs/performance.md.
    let found = [1, 14, 128, 1344]
        .map(|rows| [(768, 768), (768, 3072), (3072, 768)].map(|(i, o)| tasks(rows, i, o)));
    assert_eq!(found, [[9, 36, 36], [48, 64, 48], [96, 128, 96], [66, 64, 66]]);
}
