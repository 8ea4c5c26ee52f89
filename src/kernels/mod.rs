//! The arithmetic, for tools that want only that.
//!
//! Every kernel sums in one fixed order, so its result has the same bits on every back end, with
//! any number of threads and whatever else is in the batch. Work runs in the current rayon pool.
//!
//! ```
//! use residuum::kernels::{Epilogue, Kernels, Layout, Weights};
//!
//! let weights = Weights::of(&[1.0f32, 2.0, 3.0, 4.0], Layout::InOut, 2, 2)?;
//! let mut out = [0.0; 2];
//! Kernels::default().matmul(&[1.0, 10.0], weights, Epilogue::default(), &mut out)?;
//! assert_eq!(out, [31.0, 42.0]);
//! # Ok::<(), residuum::Error>(())
//! ```
//!
//! These work on your own slices, which hold their rows one after another. A wrong length is an error.
//!
//! | for | use |
//! |---|---|
//! | a projection | [`Kernels::matmul`], with [`Weights`], an [`Epilogue`] and perhaps [`Kernels::pack`] |
//! | attention | [`Kernels::attend`], with [`CausalAttention`] and perhaps [`KeyValues`] |
//! | the steps along a row | [`Kernels::normalize`], [`Kernels::activate`], [`Kernels::softmax`], [`Kernels::rotate`] |
//!
//! `examples/layer.rs` makes a transformer's layer of them.
#![allow(unsafe_code)]

// A kernel is a `Job`, written once over the 16-lane vectors of `simd/` and compiled for each back
// end. A `Line` is such a vector in memory. The files depend one way, each only on those above it:
//
//   simd/, buffer                      vectors, and memory
//   isa, matrix, weights, exp, tile    the choice of back end, the operands, and two inner loops
//   scratch, transpose, blocks         what the kernels share
//   handle                             `Kernels` itself
//   activation, norm, rotary, softmax  kernels on one row
//   gradients                          their backward passes
//   matmul/, machine                   kernels on many rows
//   int8/                              products of changes, in 8-bit integers
//   dense                              whole matrices
//   attention/                         attention, forward and backward
//   delta/                             the recurrence of a Gated DeltaNet, likewise
//   checked                            the public calls on whole matrices
mod activation;
mod attention;
mod blocks;
mod buffer;
mod checked;
mod delta;
mod dense;
mod exp;
mod gradients;
mod handle;
mod int8;
mod isa;
mod machine;
mod matmul;
mod matrix;
mod norm;
mod rotary;
mod scratch;
mod simd;
mod softmax;
#[cfg(test)]
mod tests;
mod tile;
mod transpose;
mod update;
mod weights;

pub use activation::Activation;
pub use attention::{CausalAttention, KeyValues};
pub(crate) use attention::{ScoreChanges, Sequences};
pub use checked::Exponentials;
pub(crate) use delta::{DeltaRow, DeltaRule, DeltaState};
pub use half::{bf16, f16};
pub use handle::Kernels;
pub(crate) use int8::ChangedRow;
pub use int8::{Int8Kernel, RoundedWeights};
pub use isa::Isa;
pub use matmul::{Epilogue, Operand, PackedWeights};
pub use matrix::Matrix;
pub use norm::Norm;
pub use rotary::Rotary;
pub(crate) use update::Update;
pub(crate) use weights::Shape;
pub use weights::{Dtype, Element, Layout, Weights};
