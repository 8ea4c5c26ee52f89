//! A low-rank update of some weights, such as a LoRA adapter's, which stays factored.
//!
//! It is part of a [`Weights`] view, and is sliced and transposed with it. So whatever multiplies by
//! the weights or reads them sees their sum with the update, and has no code for adapters.

use std::ops::Range;

use super::{Dtype, Layout, Shape, Weights};

/// The weight from input `i` to output `o` grows by the dot product of row `i` of `of_inputs` and
/// row `o` of `of_outputs`. Each row has `rank` values, and the rank is at least 1.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    pub rank: usize,
    pub of_inputs: &'a [f32],
    pub of_outputs: &'a [f32],
}

impl<'a> Update<'a> {
    pub fn transposed(self) -> Self {
        Self { of_inputs: self.of_outputs, of_outputs: self.of_inputs, ..self }
    }

    pub fn outputs(self, range: Range<usize>) -> Self {
        Self {
            of_outputs: &self.of_outputs[range.start * self.rank..range.end * self.rank],
            ..self
        }
    }

    /// What it adds to one weight.
    #[inline]
    pub fn at(&self, input: usize, output: usize) -> f32 {
        let row = |rows: &'a [f32], index: usize| &rows[index * self.rank..][..self.rank];
        row(self.of_inputs, input)
            .iter()
            .zip(row(self.of_outputs, output))
            .map(|(a, b)| a * b)
            .sum()
    }

    /// The matrices from the inputs to the rank, and from there to the outputs.
    pub(super) fn factors(self) -> [Weights<'a>; 2] {
        let to_rank = |rows: &'a [f32]| {
            let shape = Shape::new(Dtype::F32, Layout::InOut, rows.len() / self.rank, self.rank);
            shape.over(bytemuck::cast_slice(rows))
        };
        [to_rank(self.of_inputs), to_rank(self.of_outputs).transposed()]
    }
}
