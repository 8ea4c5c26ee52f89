//! Typed changes and the everyday methods, each against runs that are put together by hand.
#![cfg(feature = "analysis")]

#[path = "../common/mod.rs"]
mod common;

mod instructions;
mod methods;
mod metrics;
mod pairs;
mod paths;
mod standing;

use common::{Random, Spec, distance};
use residuum::{Example, Intervention, Logits, Model, Run, analysis::changes::Instruction};

/// Three layers, so that a change has layers both before and after it.
fn model(family: &'static str) -> Model {
    Spec { layers: 3, ..Spec::tiny(family) }.model()
}

/// Pairs of several lengths, each with a `subject` of two tokens in a place of its own.
fn task(model: &Model, count: usize) -> Vec<Example> {
    let (mut random, vocab) = (Random::new(11), model.dims().vocab);
    let pair = |index: usize| {
        let [clean, corrupt] = [(); 2].map(|()| random.tokens(6 + index % 3, vocab));
        let example = Example::new(clean).corrupt(corrupt).answer([index as u32 % 7]).foil([9]);
        let mut example = example.span("subject", index % 3..index % 3 + 2);
        example.group = Some(["even", "odd"][index % 2].into());
        example
    };
    (0..count).map(pair).collect()
}

fn under(model: &Model, text: &str) -> Model {
    model.under(text.parse::<Instruction>().unwrap().targets(model).unwrap()).unwrap()
}

/// The last token's logits under some interventions.
fn logits(model: &Model, tokens: &[u32], changes: Vec<Intervention>) -> Vec<f32> {
    let output = model.run(Run::new(tokens).with_all(changes).logits(Logits::Last)).unwrap();
    output.logits().as_slice().into()
}

fn logit_diff(example: &Example, logits: &[f32]) -> f64 {
    let of = |group: &[Vec<u32>]| f64::from(logits[group[0][0] as usize]);
    of(&example.answers) - of(&example.foils)
}

fn softmax(logits: &[f32]) -> Vec<f64> {
    let weights: Vec<f64> = logits.iter().map(|&logit| f64::from(logit).exp()).collect();
    let total: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / total).collect()
}

/// A mean and its standard error, by the textbook's formula.
fn mean_and_error(values: impl IntoIterator<Item = f64>) -> [f64; 2] {
    let values: Vec<f64> = values.into_iter().collect();
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
    [mean, (variance / count).sqrt()]
}

fn quiet(_: u64, _: u64) {}

#[track_caller]
fn assert_near<A: Copy + Into<f64>, B: Copy + Into<f64>>(found: &[A], exact: &[B], tolerance: f64) {
    let error = distance(found, exact);
    assert!(error <= tolerance, "off by {error:e}, past {tolerance:e}");
}

#[track_caller]
fn assert_figure(found: &residuum::Figure, values: impl IntoIterator<Item = f64>) {
    assert_near(&[found.mean, found.error.unwrap()], &mean_and_error(values), 1e-4);
}
