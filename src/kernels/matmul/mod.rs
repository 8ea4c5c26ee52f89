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
//! # Words
//! - A *stored row* is a row of the weights as the file has them: one input's weights under
//!   `[in, out]`, and one output's under `[out, in]`.
//! - A *panel* is 16 neighbouring outputs, which fill one vector.
//! - A *task* is the rows and panels that one thread computes at a time (`task.rs`). `cuts.rs`
//!   divides a product into tasks.
//! - A *tile* is the few rows and panels whose sums are in registers together.
//!
//! A product of many rows is limited by arithmetic, and goes through `tall.rs` and `pack.rs`. A
//! product of a few rows is limited by reading the weights, and goes through `few.rs`.

mod cuts;
mod few;
mod pack;
mod tall;
mod task;

use cuts::{Cuts, Path};
pub(super) use pack::{load_panel, panel_rows};
use rayon::prelude::*;
#[cfg(test)]
pub(super) use task::DEPTH;
pub(crate) use task::Epilogue;
use task::Task;

use super::{Kernels, Layout, Matrix, Weights, simd::LANES};
use crate::{Result, error::ensure};

impl Kernels {
    /// Sets `out` to `input · weights`, where `input` holds its rows one after another.
    ///
    /// # Errors
    /// If `input` is not a whole number of rows, or the result is too large for any memory.
    pub fn matmul(&self, input: &[f32], weights: Weights, out: &mut Matrix) -> Result<()> {
        let width = weights.shape().inputs;
        ensure!(width > 0, "the weights have no inputs, so the number of rows cannot be told");
        ensure!(
            input.len().is_multiple_of(width),
            "{} values are not rows of {width}",
            input.len()
        );
        let rows = input.len() / width;
        let outputs = weights.shape().outputs;
        ensure!(
            Matrix::buffer_len(rows, outputs).is_some(),
            "a result of {rows} by {outputs} values is too large for any memory"
        );
        self.product(rows, |row| &input[row * width..][..width], weights, Epilogue::default(), out);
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
        self.product_of(&input, weights, epilogue, out);
    }

    /// [`product`](Self::product) without its type parameter, so that it is compiled only once.
    fn product_of(&self, input: &[&[f32]], weights: Weights, epilogue: Epilogue, out: &mut Matrix) {
        let rows = input.len();
        let shape = weights.shape();
        out.reshape(rows, shape.outputs);
        if rows == 0 {
            return;
        }
        let tile_vectors = self.backend.run(tall::TileVectors);
        let cuts = Cuts::new(rows, shape, tile_vectors, self.threads());
        let whole = Task {
            input,
            weights,
            epilogue,
            out: &out.share(),
            inputs: 0..shape.inputs,
            rows: 0..rows,
            panels: 0..shape.outputs.div_ceil(LANES),
        };
        if cuts.input_parts == 1 {
            self.run_parts(&whole, &cuts);
        } else {
            self.run_blocks_apart(&whole, &cuts);
        }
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
                (Path::Few, Layout::OutIn) => self.backend.run(few::FewOutIn(&task)),
            }
        });
    }
}
