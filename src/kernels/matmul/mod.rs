//! The matrix product, straight from stored weights.
//!
//! # The order of summation
//! The inputs are cut into blocks of [`DEPTH`](task::DEPTH). Within a block, an output is summed
//! from zero in input order with fused multiply-adds. The blocks' sums are added in order, and then
//! the bias. Nothing else is allowed to matter: not the storage, the number of rows, the tile or the
//! threads. Every path through this module computes exactly this:
//!
//! ```text
//! for each block of inputs:
//!     sum = 0
//!     for k in block: sum = fma(input[row][k], weights[k][output], sum)
//!     out[row][output] = sum for the first block, and out[row][output] + sum after it
//! out[row][output] = activation(out[row][output] + bias[output]) · gate[row][output]
//! ```
//!
//! Weights with a low-rank [update](super::Update) add `(input · A) · B` before the bias.
//!
//! # Words
//! - A *stored row* is a row of the weights as the file has them: one input's weights under
//!   `[in, out]`, and one output's under `[out, in]`.
//! - A *panel* is 16 neighbouring outputs, which fill one vector.
//! - A *task* is the rows and panels that one thread computes at a time (`task.rs`). `cuts.rs`
//!   divides a product into tasks.
//! - A *tile* is the few rows and panels whose sums are in registers together.
//!
//! A product of many rows is limited by arithmetic, and goes through `tall.rs` and `pack.rs`. A
//! product of a few rows is limited by reading the weights, and goes through `few.rs` or
//! `few_quantized.rs`.

mod ahead;
mod cuts;
mod few;
mod few_quantized;
mod pack;
mod tall;
mod task;
mod upcoming;

pub use ahead::{Operand, PackedWeights};
use cuts::{Cuts, Path};
pub(super) use pack::{load_panel, panel_rows};
use rayon::prelude::*;
pub(super) use task::DEPTH;
pub use task::Epilogue;
use task::Task;

use super::{
    Kernels, Layout, Matrix, Shape, Update, Weights,
    matrix::{SharedMatrix, check_len, count_rows},
    simd::LANES,
};
use crate::Result;

impl Kernels {
    /// Sets `out` to `input · weights`, after the epilogue. Both hold their rows one after another.
    ///
    /// # Errors
    /// If `input` is not a whole number of rows, or `out`, the bias or the gate has another length
    /// than follows from that.
    pub fn matmul<'a>(
        &self,
        input: &[f32],
        weights: impl Into<Operand<'a>>,
        epilogue: Epilogue,
        out: &mut [f32],
    ) -> Result<()> {
        self.product_of_slices(input, weights.into(), epilogue, out)
    }

    fn product_of_slices(
        &self,
        input: &[f32],
        operand: Operand,
        epilogue: Epilogue,
        out: &mut [f32],
    ) -> Result<()> {
        let Shape { inputs, outputs, .. } = *operand.weights.shape();
        let rows = count_rows("the input", input, inputs)?;
        check_len("the output", out, rows.saturating_mul(outputs))?;
        epilogue.bias.map_or(Ok(()), |bias| check_len("the bias", bias, outputs))?;
        epilogue.gate.map_or(Ok(()), |gate| check_len("the gate", gate, out.len()))?;
        if out.is_empty() {
            return Ok(());
        }
        let input: Vec<&[f32]> = input.chunks(inputs).collect();
        if outputs.is_multiple_of(LANES) {
            self.product_of(&input, operand, epilogue, &SharedMatrix::over(out, outputs));
            return Ok(());
        }
        // A task writes whole panels, and the last would run into the next row.
        let mut padded = self.scratch();
        padded.reshape(rows, outputs);
        self.product_of(&input, operand, Epilogue { gate: None, ..epilogue }, &padded.share());
        out.chunks_mut(outputs).zip(padded.iter()).for_each(|(out, row)| out.copy_from_slice(row));
        out.iter_mut().zip(epilogue.gate.unwrap_or_default()).for_each(|(out, gate)| *out *= gate);
        Ok(())
    }

    /// Sets `out` to `count` rows of `input · weights`.
    pub(crate) fn product<'a>(
        &self,
        count: usize,
        input: impl Fn(usize) -> &'a [f32] + Sync,
        weights: Weights,
        epilogue: Epilogue,
        out: &mut Matrix,
    ) {
        let input: Vec<&[f32]> = (0..count).map(input).collect();
        out.reshape(count, weights.shape().outputs);
        self.product_of(&input, weights.into(), epilogue, &out.share());
    }

    /// Every product comes here. `out` has its shape already.
    fn product_of(
        &self,
        input: &[&[f32]],
        Operand { weights, packed }: Operand,
        epilogue: Epilogue,
        out: &SharedMatrix,
    ) {
        let rows = input.len();
        let shape = weights.shape();
        if rows == 0 {
            return;
        }
        let tile_vectors = self.backend.run(tall::TileVectors);
        let path = if packed.is_some() { Path::Tall } else { Path::suiting(rows, shape) };
        let cuts = Cuts::new(path, rows, shape, tile_vectors, self.threads());
        let whole = Task {
            input,
            weights,
            packed,
            epilogue,
            out,
            inputs: 0..shape.inputs,
            rows: 0..rows,
            panels: 0..shape.outputs.div_ceil(LANES),
        };
        // An update comes between the stored weights and the epilogue.
        let epilogue = if weights.update.is_some() { Epilogue::default() } else { epilogue };
        let stored = Task { epilogue, ..whole.clone() };
        if cuts.input_parts == 1 {
            self.run_parts(&stored, &cuts);
        } else {
            self.run_blocks_apart(&stored, &cuts);
        }
        if let Some(update) = weights.update {
            self.add_update(&whole, update);
        }
    }

    /// Adds an update's product to that of the stored weights, and finishes the task. It takes a few
    /// rows at a time, so that it needs no second matrix of the output's size.
    fn add_update(&self, whole: &Task, update: Update) {
        const ROWS: usize = 48;
        let [down, up] = update.factors();
        whole.input.par_chunks(ROWS).enumerate().for_each(|(index, input)| {
            let (mut narrow, mut wide) = (self.scratch(), self.scratch());
            self.product(input.len(), |row| input[row], down, Epilogue::default(), &mut narrow);
            self.product(input.len(), |row| narrow.row(row), up, Epilogue::default(), &mut wide);
            let task = Task { rows: index * ROWS..index * ROWS + input.len(), ..whole.clone() };
            self.backend.run(task::AddAndFinish(&task, &wide));
        });
    }

    /// Sums each block of inputs into a scratch matrix of its own, in parallel, and then adds those
    /// matrices up in the order of the blocks.
    fn run_blocks_apart(&self, whole: &Task, cuts: &Cuts) {
        let mut blocks: Vec<_> = whole.blocks().map(|block| (block, self.scratch())).collect();
        blocks.par_iter_mut().with_max_len(1).for_each(|(block, sums)| {
            sums.reshape(whole.rows.len(), whole.weights.shape().outputs);
            let task = Task {
                inputs: block.clone(),
                epilogue: Epilogue::default(),
                out: &sums.share(),
                ..whole.clone()
            };
            self.run_parts(&task, cuts);
        });
        whole.rows.clone().into_par_iter().with_min_len(2).for_each(|row| {
            let task = Task { rows: row..row + 1, ..whole.clone() };
            self.backend.run(few::JoinBlocks(&task, &blocks));
        });
    }

    /// Cuts a task by rows and columns, and runs the parts in parallel.
    fn run_parts(&self, whole: &Task, cuts: &Cuts) {
        let parts = cuts.row_parts * cuts.column_parts;
        (0..parts).into_par_iter().with_max_len(1).for_each(|index| {
            let (rows, panels) = cuts.part(whole.rows.end, whole.panels.end, index);
            let task = Task { rows, panels, ..whole.clone() };
            match (cuts.path, whole.weights.shape().layout) {
                (Path::Tall, _) => self.backend.run(tall::Tall(&task, &mut self.scratch())),
                (Path::Few, Layout::InOut) => {
                    self.backend.run(few::FewInOut(&task, &mut self.scratch()));
                }
                (Path::Few, _) if whole.weights.shape().dtype.is_quantized() => {
                    self.backend.run(few_quantized::FewQuantized(&task));
                }
                (Path::Few, Layout::OutIn) => self.backend.run(few::FewOutIn(&task)),
            }
        });
    }
}
