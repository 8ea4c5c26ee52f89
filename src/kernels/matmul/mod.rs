//! The matrix product, straight from stored weights.
//!
//! # The order of summation
//! The inputs are cut into blocks of [`DEPTH`]. Within a block, an output is summed from zero in
//! input order with fused multiply-adds. The blocks' sums are added in order, and then the bias.
//! Nothing else is allowed to matter: not the storage, the number of rows, the tile or the threads.

mod cuts;
mod few;
mod pack;
mod tall;

use std::ops::Range;

use cuts::Cuts;
use rayon::prelude::*;

use super::{
    Activation, Kernels, Matrix, Weights,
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
        self.product_of(&(0..count).map(input).collect::<Vec<_>>(), weights, epilogue, out);
    }

    fn product_of(&self, input: &[&[f32]], weights: Weights, epilogue: Epilogue, out: &mut Matrix) {
        let (rows, shape) = (input.len(), weights.shape());
        out.reshape(rows, shape.outputs);
        if rows == 0 {
            return;
        }
        let cuts =
            Cuts::new(rows, shape, self.backend.run(tall::Width), rayon::current_num_threads());
        let task = Task {
            input,
            weights,
            epilogue,
            out: &out.share(),
            inputs: 0..shape.inputs,
            rows: 0..rows,
            panels: 0..shape.outputs.div_ceil(LANES),
        };
        if cuts.deep == 1 {
            return self.run_parts(&task, &cuts);
        }
        let mut blocks: Vec<_> = task.depths().map(|inputs| (inputs, self.scratch())).collect();
        blocks.par_iter_mut().with_max_len(1).for_each(|(inputs, sums)| {
            sums.reshape(rows, shape.outputs);
            let (inputs, epilogue, out) = (inputs.clone(), Epilogue::default(), &sums.share());
            self.run_parts(&Task { inputs, epilogue, out, ..task.clone() }, &cuts);
        });
        (0..rows).into_par_iter().with_min_len(2).for_each(|row| {
            let task = Task { rows: row..row + 1, ..task.clone() };
            self.backend.run(few::Join(&task, &blocks));
        });
    }

    /// Cuts a task by rows and columns, and runs the parts.
    fn run_parts(&self, whole: &Task, cuts: &Cuts) {
        (0..cuts.down * cuts.across).into_par_iter().with_max_len(1).for_each(|index| {
            let (rows, panels) = cuts.part(whole.rows.end, whole.panels.end, index);
            let task = Task { rows, panels, ..whole.clone() };
            if cuts.few {
                self.backend.run(few::Few(&task, &mut self.scratch()));
            } else {
                self.backend.run(tall::Tall(&task, &mut self.scratch()));
            }
        });
    }
}

/// One block of the output. The blocks of a product's tasks do not overlap.
#[derive(Clone)]
struct Task<'a> {
    /// The rows that the product reads. They may lie anywhere: nothing is gathered.
    input: &'a [&'a [f32]],
    weights: Weights<'a>,
    epilogue: Epilogue<'a>,
    out: &'a Shared<'a>,
    /// All of them, or one block of the sum.
    inputs: Range<usize>,
    rows: Range<usize>,
    panels: Range<usize>,
}

impl Task<'_> {
    /// The blocks of the sum, in order.
    #[inline(always)]
    fn depths(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = self.inputs.end;
        self.inputs.clone().step_by(DEPTH).map(move |start| start..end.min(start + DEPTH))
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
        // SAFETY: `product_of` gives each task a block of its own; the caller vouches for this task.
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
