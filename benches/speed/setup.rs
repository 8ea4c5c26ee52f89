//! What several benchmarks run on: kernels, weights that come from memory, models and prompts.

use std::{cell::LazyCell, env, ops::Deref, ops::Range};

use rayon::prelude::*;
use residuum::{
    Example, Model,
    kernels::{Dtype, Isa, Kernels},
    weights::Tensor,
};

use crate::{
    common::{Random, Spec},
    host,
};

/// The widest back end and the fastest int8 kernel, unless the environment names others.
pub fn kernels() -> Kernels {
    let isa = env::var("RESIDUUM_BENCH_ISA").map_or(Isa::best(), |name| name.parse().unwrap());
    let kernels = Kernels::new(isa).unwrap();
    match env::var("RESIDUUM_BENCH_INT8") {
        Ok(name) => kernels.with_int8(name.parse().unwrap()).unwrap(),
        Err(_) => kernels,
    }
}

/// Under `cargo test` each benchmark runs once, only to show that it works, and on less data.
pub fn timed() -> bool {
    env::args().any(|argument| argument == "--bench")
}

/// Whether the filter names a group, which asks for its benchmarks that the default run leaves out.
pub fn is_named(group: &str) -> bool {
    !timed() || env::args().skip(1).any(|argument| argument.contains(group))
}

/// So many copies of some bytes that a cache has kept none when its turn comes again.
pub fn copies_to_outgrow_caches(bytes: usize) -> usize {
    if timed() { (4 * host::last_caches()).max(256 << 20).div_ceil(bytes) } else { 1 }
}

/// Repeats some values. All the threads write the result, since on a server with several nodes of
/// memory a page lies at the node that first touched it.
pub fn spread<T: Copy + Default + Send + Sync>(values: &[T], times: usize) -> Vec<T> {
    let mut all = vec![T::default(); values.len() * times];
    all.par_chunks_mut(values.len()).for_each(|copy| {
        let parts = copy.par_chunks_mut(1 << 19).zip(values.par_chunks(1 << 19));
        parts.for_each(|(to, from)| to.copy_from_slice(from));
    });
    all
}

/// Enough copies of a model that their weights come from memory. As a model, it is the first.
pub struct Copies(pub Vec<Model>);

impl Deref for Copies {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.0[0]
    }
}

/// Made by the first benchmark that is not filtered out.
pub type Lazy = LazyCell<Copies, Box<dyn FnOnce() -> Copies>>;

/// The shape and the type of SmolLM2-135M.
pub fn llama() -> Spec {
    let sizes = Spec { layers: 30, heads: 9, kv_heads: 3, d_head: 64, ..Spec::tiny("llama") };
    let sizes = Spec { d_model: 576, d_mlp: 1536, vocab: 49152, context: 8192, ..sizes };
    Spec { activation: "silu", dtype: "BF16", variant: false, ..sizes }
}

/// A random model, or the one that the environment names.
pub fn model(spec: Spec) -> Lazy {
    named_by("RESIDUUM_BENCH_MODEL", spec)
}

/// Likewise for a second model, of the same shape.
pub fn other(spec: Spec) -> Lazy {
    named_by("RESIDUUM_BENCH_OTHER", Spec { seed: spec.seed + 1, ..spec })
}

fn named_by(variable: &'static str, spec: Spec) -> Lazy {
    let spec = if timed() { spec } else { Spec { layers: 3, vocab: 2048, ..spec } };
    let random = move || {
        let checkpoint = spec.checkpoint();
        let dtype = if spec.dtype == "F32" { Dtype::F32 } else { Dtype::Bf16 };
        let copy = |_| {
            let tensors = checkpoint.tensors.iter().map(|(name, own)| {
                (name, Tensor::new(dtype, own.shape.clone(), spread(&own.bytes, 1)).unwrap())
            });
            Model::from_tensors(&checkpoint.config.to_string(), tensors).unwrap()
        };
        let bytes = checkpoint.tensors.values().map(|own| own.bytes.len()).sum();
        (0..copies_to_outgrow_caches(bytes)).map(copy).collect()
    };
    LazyCell::new(Box::new(move || {
        let named = env::var_os(variable).map(|name| Model::load(name).unwrap());
        let (models, kernels) = (named.map_or_else(random, |model| vec![model]), kernels());
        let on_kernels = |model: &Model| model.with_isa(kernels.isa())?.with_int8(kernels.int8());
        Copies(models.iter().map(|model| on_kernels(model).unwrap()).collect())
    }))
}

/// Pools of 1, 2, 4 and so on threads, up to the last below all that there are.
pub fn smaller_pools() -> impl Iterator<Item = rayon::ThreadPool> {
    let most = rayon::current_num_threads();
    let counts = (0..).map(|power| 1 << power).take_while(move |&threads| threads < most);
    counts.map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap())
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
