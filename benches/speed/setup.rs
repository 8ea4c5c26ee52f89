//! What several benchmarks run on: back ends, the model and prompts.

use std::{cell::LazyCell, ops::Range};

use residuum::{
    Example, Model,
    kernels::{Isa, Kernels},
};

use crate::common::{Random, Spec};

/// The SIMD back ends that this CPU has, or else the portable one.
pub fn back_ends() -> Vec<Kernels> {
    let wanted = |&isa: &Isa| isa != Isa::Scalar || Isa::best() == Isa::Scalar;
    Isa::available().into_iter().filter(wanted).map(|isa| Kernels::new(isa).unwrap()).collect()
}

/// Under `cargo test` each benchmark runs once, only to show that it works, and on less data.
pub fn timed() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

/// Loaded by the first benchmark that is not filtered out.
pub type Lazy = LazyCell<Model>;

pub fn model() -> Lazy {
    LazyCell::new(|| match std::env::var_os("RESIDUUM_BENCH_MODEL") {
        Some(name) => Model::load(name).unwrap(),
        None if timed() => Spec::gpt2_small().model(),
        None => Spec { layers: 3, vocab: 2048, ..Spec::gpt2_small() }.model(),
    })
}

pub fn prompt(model: &Model, len: usize, seed: u64) -> Vec<u32> {
    Random::new(seed).tokens(len, model.dims().vocab)
}

/// Pairs of 14 tokens that differ at some positions.
pub fn pairs(model: &Model, count: u64, differs: Range<usize>) -> Vec<Example> {
    let example = |seed| {
        let (clean, mut corrupt) = (prompt(model, 14, seed), prompt(model, 14, seed));
        corrupt[differs.clone()].copy_from_slice(&prompt(model, differs.len(), !seed));
        Example::new(clean).corrupt(corrupt).answer([0]).foil([1])
    };
    (0..count).map(example).collect()
}
