//! The methods, through their public interface, on small models. Nothing here needs a network.
#![cfg(feature = "analysis")]

#[path = "../common/mod.rs"]
mod common;
#[path = "../../examples/superposition.rs"]
#[expect(dead_code, reason = "the example's `main`")]
mod superposition;
#[path = "../../examples/tuned_lens.rs"]
#[expect(dead_code, reason = "the example's `main`")]
mod tuned_lens;

mod autoencoders;
mod bigrams;
mod circuits;
mod edges;
mod estimates;
mod families;
mod gemma_scope;
mod heads;
mod hooks;
mod jacobians;
mod memories;
mod memory;
mod plain;
mod probes;
mod reading;
mod shards;
mod toolkit;
mod top;

use common::{FIRST_FAMILIES, Random, Spec, distance};
use residuum::{Example, Model, Repo, text::Tokenizer};

/// A small model of each family, and GPT-NeoX with its layers in sequence too.
fn models() -> impl Iterator<Item = Model> {
    let sequential = Spec { variant: false, ..Spec::tiny("gpt_neox") };
    let specs = FIRST_FAMILIES.map(Spec::tiny).into_iter().chain([sequential]);
    specs.map(|spec| Spec { window: 4, ..spec }.model())
}

/// Pairs of several lengths that share a first token.
fn task(model: &Model, count: usize) -> Vec<Example> {
    let (mut random, vocab) = (Random::new(7), model.dims().vocab);
    let pair = |index: usize| {
        let [clean, mut corrupt] = [(); 2].map(|()| random.tokens(5 + index % 3, vocab));
        corrupt[0] = clean[0];
        Example::new(clean).corrupt(corrupt).answer([index as u32 % 7]).foil([9])
    };
    (0..count).map(pair).collect()
}

/// A model whose vocabulary is that of the test tokenizer, in a folder with it.
fn with_tokenizer(family: &'static str) -> (tempfile::TempDir, Model, Tokenizer) {
    let folder = Spec { vocab: 97, ..Spec::tiny(family) }.checkpoint().write();
    let name = "tokenizer.json";
    std::fs::copy(format!("tests/fixtures/tokenizer/{name}"), folder.path().join(name)).unwrap();
    let repo = Repo::open(folder.path()).unwrap();
    (folder, Model::from_repo(&repo).unwrap(), Tokenizer::load(&repo).unwrap())
}

fn corpus(model: &Model, sequences: usize) -> Vec<Vec<u32>> {
    let mut random = Random::new(3);
    (0..sequences).map(|_| random.tokens(24, model.dims().vocab)).collect()
}

fn quiet(_: u64, _: u64) {}

fn means(found: &residuum::Measurements) -> Vec<f64> {
    found.cells.iter().map(|cell| cell.mean).collect()
}

#[track_caller]
fn assert_near<A: Copy + Into<f64>, B: Copy + Into<f64>>(found: &[A], exact: &[B], tolerance: f64) {
    let error = distance(found, exact);
    assert!(error <= tolerance, "off by {error:e}, past {tolerance:e}");
}
