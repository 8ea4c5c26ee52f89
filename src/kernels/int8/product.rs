//! The whole product: rounds the changes, cuts the work into tasks, and finishes each tile.
//!
//! ```text
//! round every row's change
//! for each task, a range of panels whose weights fit the second-level cache:
//!     for each strip of 16 rows, which stays in the first-level cache:
//!         for each group of panels:
//!             prefetch what finishing needs, and a share of the next task's weights
//!             multiply
//!             add the base, apply the epilogue, and write the result
//! ```

use std::ops::Range;

use rayon::prelude::*;

use super::{
    blocks::{BLOCK, ChangeBlock, STRIP, WeightBlock},
    changes::{ChangedRow, RoundStrip},
    choice::Started,
    tile::{GROUP, Operands, Sums},
    weights::RoundedWeights,
};
use crate::{
    Result,
    error::ensure,
    kernels::{
        Epilogue, Kernels, Matrix,
        matrix::SharedMatrix,
        simd::{Job, LANES, Line, Simd, prefetch},
    },
};

/// The weights of one task. The next task's have to fit in the cache beside them.
const TASK_BYTES: usize = 256 << 10;

impl Kernels {
    /// Sets `out` to `old_output + (input − old_input) · weights`, with that difference rounded to
    /// 8 bits as the weights are. Each slice holds its rows one after another.
    ///
    /// ```
    /// use residuum::kernels::{Dtype, Kernels, Layout, Matrix, Weights};
    ///
    /// let stored: Vec<u8> = [1.0f32, 2.0].iter().flat_map(|w| w.to_le_bytes()).collect();
    /// let kernels = Kernels::default();
    /// let weights = kernels.round_weights(Weights::new(&stored, Dtype::F32, Layout::InOut, 2, 1)?);
    /// let mut out = Matrix::default();
    /// kernels.matmul_change(&[1000.0, 1.5], &[1000.0, 1.0], &[1002.0], &weights, &mut out)?;
    /// assert!(out.get(0).is_some_and(|row| (row[0] - 1003.0).abs() < 0.01));
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the slices are not the same whole number of rows.
    pub fn matmul_change(
        &self,
        input: &[f32],
        old_input: &[f32],
        old_output: &[f32],
        weights: &RoundedWeights,
        out: &mut Matrix,
    ) -> Result<()> {
        let RoundedWeights { inputs, outputs, .. } = *weights;
        ensure!(inputs > 0 && outputs > 0, "the weights are empty");
        let count = old_output.len() / outputs;
        ensure!(
            old_output.len().is_multiple_of(outputs)
                && count.checked_mul(inputs) == Some(input.len())
                && old_input.len() == input.len(),
            "expected as many rows of {inputs} inputs, new and old, as rows of {outputs} outputs"
        );
        let rows =
            input.chunks(inputs).zip(old_input.chunks(inputs)).zip(old_output.chunks(outputs));
        let row = |((input, old_input), old_output)| ChangedRow { input, old_input, old_output };
        self.product_of_changes(
            &rows.map(row).collect::<Vec<_>>(),
            weights,
            Epilogue::default(),
            out,
        );
        Ok(())
    }

    /// Like [`product`](Self::product), from each row's change. The old outputs have the bias in
    /// them, so the epilogue's is not used.
    pub(crate) fn product_of_changes(
        &self,
        rows: &[ChangedRow],
        weights: &RoundedWeights,
        epilogue: Epilogue,
        out: &mut Matrix,
    ) {
        out.reshape(rows.len(), weights.outputs);
        if rows.is_empty() {
            return;
        }
        let blocks = weights.inputs.div_ceil(BLOCK);
        let strips = rows.len().div_ceil(STRIP);
        let mut changes = self.scratch();
        changes.reshape(strips, blocks * size_of::<ChangeBlock>() / size_of::<f32>());
        changes.for_each_row(|strip, out| {
            let rows = &rows[strip * STRIP..];
            self.backend.run(RoundStrip { rows, out: bytemuck::cast_slice_mut(out) });
        });

        let panels = weights.outputs.div_ceil(LANES);
        let by_cache = TASK_BYTES / (blocks * size_of::<WeightBlock>());
        let by_threads = panels / (2 * self.threads());
        let task_panels = (by_cache.min(by_threads) / GROUP).max(1) * GROUP;
        let out = &out.share();
        let kernel = self.int8();
        (0..panels.div_ceil(task_panels)).into_par_iter().with_max_len(1).for_each(|index| {
            let first = index * task_panels;
            self.backend.run(Task {
                kernel: &kernel.start().unwrap_or(Started::Portable),
                rows,
                changes: &changes,
                weights,
                panels: first..panels.min(first + task_panels),
                epilogue,
                out,
            });
        });
    }
}

/// Every row of some panels. No two tasks of a product have a panel in common.
struct Task<'a> {
    kernel: &'a Started,
    rows: &'a [ChangedRow<'a>],
    /// A row of [`ChangeBlock`]s for each strip.
    changes: &'a Matrix,
    weights: &'a RoundedWeights,
    panels: Range<usize>,
    epilogue: Epilogue<'a>,
    out: &'a SharedMatrix<'a>,
}

impl Job for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let strips = self.changes.rows();
        let groups = self.panels.len().div_ceil(GROUP);
        let next_task = self.weights.panels(self.panels.end..self.panels.end + self.panels.len());
        let next_lines = size_of_val(next_task) / size_of::<Line>();
        let lines_per_group = next_lines.div_ceil(strips * groups);
        let mut lines_ahead =
            (0..next_lines).map(|line| next_task.as_ptr().cast::<Line>().wrapping_add(line));

        for strip in 0..strips {
            let rows = strip * STRIP..self.rows.len().min((strip + 1) * STRIP);
            for first in self.panels.clone().step_by(GROUP) {
                let panels = first..self.panels.end.min(first + GROUP);
                lines_ahead.by_ref().take(lines_per_group).for_each(prefetch);
                self.prefetch_for_finish(rows.clone(), panels.clone());
                let operands = Operands {
                    changes: bytemuck::cast_slice(self.changes.row(strip)),
                    rows: rows.len(),
                    weights: self.weights.panels(panels.clone()),
                };
                let mut sums = Sums([[[0.0; LANES]; STRIP]; GROUP]);
                self.kernel.multiply(&operands, &mut sums);
                self.finish(simd, &mut sums, rows.clone(), panels);
            }
        }
    }
}

impl Task<'_> {
    /// Each row's piece is too short for the CPU to prefetch by itself.
    #[inline(always)]
    fn prefetch_for_finish(&self, rows: Range<usize>, panels: Range<usize>) {
        for row in rows {
            let old = self.rows[row].old_output.as_ptr();
            // SAFETY: the part lies in this task's panels, and no other part of them is in use.
            let out =
                unsafe { self.out.part(row, panels.start * LANES..panels.end * LANES) }.as_ptr();
            for (index, panel) in panels.clone().enumerate() {
                prefetch(old.wrapping_add(panel * LANES + LANES - 1));
                prefetch(out.wrapping_add(index * LANES));
            }
        }
    }

    /// Adds the old outputs to the sums, applies the epilogue, and writes the result.
    #[inline(always)]
    fn finish<S: Simd>(&self, simd: S, sums: &mut Sums, rows: Range<usize>, panels: Range<usize>) {
        let sums = &mut sums.0[..panels.len()];
        for (index, row) in self.rows[rows.clone()].iter().enumerate() {
            let (lines, rest) = row.old_output[panels.start * LANES..].as_chunks();
            for (panel, sums) in sums.iter_mut().enumerate() {
                let old = match lines.get(panel) {
                    Some(line) => simd.load(line),
                    None => simd.load_part(rest, 0.0),
                };
                sums[index] = (simd.load(&sums[index]) + old).line();
            }
        }
        if let Some(activation) = self.epilogue.activation {
            simd.run(activation.on(sums.as_flattened_mut().as_flattened_mut()));
        }
        for (index, row) in rows.enumerate() {
            // SAFETY: the part lies in this task's panels, and no other part of them is in use.
            let out = unsafe { self.out.part(row, panels.start * LANES..panels.end * LANES) };
            let gate = self.epilogue.gate_of(row, self.rows.len());
            for ((out, sums), panel) in
                out.as_chunks_mut().0.iter_mut().zip(&*sums).zip(panels.clone())
            {
                *out = match gate {
                    Some(gate) => (simd.load(&sums[index]) * simd.load(&gate[panel])).line(),
                    None => sums[index],
                };
            }
        }
    }
}
