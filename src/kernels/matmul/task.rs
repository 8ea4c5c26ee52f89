//! One thread's part of a product, and what the paths for few and for many rows have in common.

use std::ops::Range;

use crate::kernels::{
    Activation, Matrix, Weights,
    matrix::SharedMatrix,
    simd::{Job, LANES, Line, Simd},
};

/// Inputs in one block of the sum. Changing it changes every result's bits.
pub(in crate::kernels) const DEPTH: usize = 256;

/// What a product does to each output while that is still in the cache, in the order of the fields.
///
/// ```
/// use residuum::kernels::{Activation, Epilogue};
///
/// let gelu = Epilogue { activation: Some(Activation::Gelu), ..Epilogue::default() };
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Epilogue<'a> {
    /// What is added to each row.
    pub bias: Option<&'a [f32]>,
    /// The function that is then applied.
    pub activation: Option<Activation>,
    /// Values in the output's shape, which it is then multiplied by, as in a gated MLP.
    pub gate: Option<&'a [f32]>,
}

impl Epilogue<'_> {
    /// One of the gate's `rows`. Inside the kernels those are padded to whole lines.
    #[inline(always)]
    pub(in crate::kernels) fn gate_of(&self, row: usize, rows: usize) -> Option<&[Line]> {
        self.gate.map(|gate| gate[gate.len() / rows * row..].as_chunks().0)
    }
}

/// A rectangle of the output to compute. Tasks that share an output never overlap.
#[derive(Clone)]
pub(super) struct Task<'a> {
    /// Every row of the product's input. They may lie anywhere: nothing is gathered.
    pub input: &'a [&'a [f32]],
    pub weights: Weights<'a>,
    /// If the weights were packed ahead, those. `weights` then has only their shape.
    pub packed: Option<&'a Matrix>,
    pub epilogue: Epilogue<'a>,
    /// The whole output, to be written through [`out_row`](Self::out_row) alone.
    pub out: &'a SharedMatrix<'a>,
    /// The inputs to sum over: all of them, or one block.
    pub inputs: Range<usize>,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
}

impl Task<'_> {
    /// The blocks of the sum, in order, each as its range of inputs.
    #[inline(always)]
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = self.inputs.end;
        self.inputs.clone().step_by(DEPTH).map(move |start| start..end.min(start + DEPTH))
    }

    /// The outputs of this task, without the padding of the last panel.
    #[inline(always)]
    pub fn outputs(&self) -> Range<usize> {
        self.panels.start * LANES..self.weights.shape().outputs.min(self.panels.end * LANES)
    }

    /// This task's panels of one row of the output.
    ///
    /// # Panics
    /// If the row is not one of this task's, since another thread may be writing it.
    ///
    /// # Safety
    /// No earlier result for the same row may still be in use.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller guarantees exclusive access")]
    pub unsafe fn out_row(&self, row: usize) -> &mut [Line] {
        assert!(self.rows.contains(&row), "a task reached for another task's row");
        let columns = self.panels.start * LANES..self.panels.end * LANES;
        // SAFETY: the assertion keeps the part inside this task's rectangle, which overlaps no
        // other task's. Within this task, the caller vouches that the part is not in use.
        let part = unsafe { self.out.part(row, columns) };
        part.as_chunks_mut().0
    }
}

/// Part `index` of `total` things that are cut into `parts` nearly equal ranges.
#[inline(always)]
pub(super) fn even_part(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}

/// Applies a task's epilogue to some of its rows, whose sums are complete.
pub(super) struct Finish<'a>(pub &'a Task<'a>, pub Range<usize>);

impl Job for Finish<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, rows) = self;
        for row in rows {
            // SAFETY: the task's loops hold no row of the output while they run this job.
            let out = unsafe { task.out_row(row) };
            if let Some(bias) = task.epilogue.bias {
                let (bias_lines, bias_rest) = bias[task.outputs()].as_chunks();
                for (out, bias) in out.iter_mut().zip(bias_lines) {
                    *out = (simd.load(out) + simd.load(bias)).line();
                }
                if let Some(out) = out.get_mut(bias_lines.len()) {
                    *out = (simd.load(out) + simd.load_part(bias_rest, 0.0)).line();
                }
            }
            if let Some(activation) = task.epilogue.activation {
                simd.run(activation.on(out.as_flattened_mut()));
            }
            if let Some(gate) = task.epilogue.gate_of(row, task.input.len()) {
                for (out, gate) in out.iter_mut().zip(&gate[task.panels.clone()]) {
                    *out = (simd.load(out) * simd.load(gate)).line();
                }
            }
        }
    }
}

/// Adds a matrix that has a row for each of a task's to that task's sums, and finishes it.
pub(super) struct AddAndFinish<'a>(pub &'a Task<'a>, pub &'a Matrix);

impl Job for AddAndFinish<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self(task, terms) = self;
        for (index, row) in task.rows.clone().enumerate() {
            // SAFETY: this is the only row of the output that the task holds, and only in this loop.
            let out = unsafe { task.out_row(row) };
            for (out, term) in out.iter_mut().zip(terms.lines(index)) {
                *out = (simd.load(out) + simd.load(term)).line();
            }
        }
        simd.run(Finish(task, task.rows.clone()));
    }
}

/// Evaluates `$body` with `$dtype` as a constant, so that each type of float gets a loop of its own.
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
            other => unreachable!("{other} is widened a block at a time"),
        }
    };
}
pub(super) use for_dtype;

#[cfg(test)]
#[test]
#[should_panic = "another task's row"]
fn a_task_cannot_reach_a_row_of_another() {
    let weights = Matrix::zeros(1, 1);
    let mut out = Matrix::zeros(2, 1);
    let task = Task {
        input: &[&[0.0], &[0.0]],
        weights: weights.weights(),
        packed: None,
        epilogue: Epilogue::default(),
        out: &out.share(),
        inputs: 0..1,
        rows: 0..1,
        panels: 0..1,
    };
    // SAFETY: no part of the output is in use.
    unsafe { task.out_row(1) };
}
