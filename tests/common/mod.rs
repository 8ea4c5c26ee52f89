//! What the tests, the benchmarks and the fuzz targets share: random models of every family,
//! strategies for property tests, and some assertions.
#![allow(dead_code, unused_imports, reason = "each test and benchmark uses a part of this")]

pub mod changes;
mod checkpoint;
mod draw;
mod families;
pub mod fast;
mod random;
mod spec;
pub mod strategies;

use residuum::{Model, kernels::Isa};
use serde_json::Value;

pub use self::{
    checkpoint::{Checkpoint, Tensor, read_json, safetensors},
    families::{EVERY_FAMILY, FIRST_FAMILIES, Family, Recipe, all_families},
    random::Random,
    spec::Spec,
};

/// Every number in nested lists, in order.
pub fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().map_or_else(
        || vec![value.as_f64().unwrap()],
        |list| list.iter().flat_map(numbers).collect(),
    )
}

pub fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

/// The largest absolute difference, which is NaN if any is. Two masked scores do not differ.
pub fn distance<A: Copy + Into<f64>, B: Copy + Into<f64>>(a: &[A], b: &[B]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter()
        .zip(b)
        .map(|(&a, &b)| (a.into(), b.into()))
        .map(
            |(a, b): (f64, f64)| if a == f64::NEG_INFINITY && a == b { 0.0 } else { (a - b).abs() },
        )
        .max_by(f64::total_cmp)
        .unwrap_or(0.0)
}

/// The model on each back end that this CPU has.
pub fn back_ends(model: &Model) -> impl Iterator<Item = Model> {
    Isa::available().into_iter().map(|isa| model.with_isa(isa).unwrap())
}

/// The message of the error that a result must be.
pub fn refusal<T>(result: residuum::Result<T>) -> String {
    result.err().expect("this should have been refused").to_string()
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    assert!(
        parts.iter().all(|part| message.contains(part)),
        "{message:?} should mention {parts:?}"
    );
}

pub const TINY: [&str; 8] = [
    "gpt2-relu",
    "gpt2-zero-layer",
    "llama3-sharded",
    "mistral-window",
    "neox-parallel",
    "neox-sequential",
    "qwen2",
    "qwen3",
];
