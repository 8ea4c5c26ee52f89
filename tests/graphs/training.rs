//! Training transcoders, and measuring them.

use std::{fs, path::Path};

use residuum::{
    Error, Intervention, Logits, Model, Run, SiteKind,
    analysis::sae::{Training, Transcoders},
    control::Cancel,
};

use crate::{
    common::{Random, Spec},
    graph_of, weights, whole,
};

fn model() -> Model {
    Spec { layers: 2, d_mlp: 12, activation: "relu", ..Spec::tiny("gpt2") }.model()
}

fn corpus(model: &Model, seed: u64, sequences: usize) -> Vec<Vec<u32>> {
    let mut random = Random::new(seed);
    (0..sequences).map(|_| random.tokens(24, model.dims().vocab)).collect()
}

fn train(
    model: &Model,
    steps: usize,
    state: Option<&Path>,
    progress: &(dyn Fn(u64, u64) + Sync),
) -> residuum::Result<Transcoders> {
    let settings = Training::default()
        .features(64)
        .active(12)
        .steps(steps)
        .batch(128)
        .rate(0.01)
        .save_every(7);
    Transcoders::train(model, &corpus(model, 1, 100), &[0, 1], &settings, state, progress)
}

#[test]
fn transcoders_learn_their_mlps_and_are_the_same_once_saved() {
    let model = model();
    let unseen = corpus(&model, 2, 10);
    let trained = train(&model, 600, None, &|_, _| ()).unwrap();
    let evaluation = trained.evaluate(&model, &unseen).unwrap();
    assert!(evaluation.each.iter().all(|each| each.sae.variance_explained > 0.9), "{evaluation:?}");

    let untrained = train(&model, 1, None, &|_, _| ()).unwrap();
    let graph = graph_of(&model, Some(&trained), &whole());
    let completeness = graph_of(&model, Some(&untrained), &whole()).scores().completeness;
    assert!(graph.scores().completeness > completeness);

    let folder = tempfile::tempdir().unwrap();
    trained.save(folder.path().join("set")).unwrap();
    let loaded = Transcoders::load(folder.path().join("set"), &model, |_, _, _| ()).unwrap();
    assert_eq!(weights(&graph_of(&model, Some(&loaded), &whole())), weights(&graph));
}

#[test]
fn the_loss_with_all_replaced_is_that_of_one_pass_with_the_transcoders_in_place() {
    let model = model();
    let transcoders = train(&model, 20, None, &|_, _| ()).unwrap();
    let corpus = corpus(&model, 2, 1);
    let tokens = &corpus[0];
    let mut tables = Vec::new();
    let run = |tables: &[residuum::Activations], site| {
        let patch = |(layer, table)| Intervention::patch(SiteKind::MlpOut.at(layer), table).at(1..);
        let run = Run::new(tokens).with_all(tables.iter().enumerate().map(patch));
        model.run(run.read(site).logits(Logits::All)).unwrap()
    };
    for (layer, transcoder) in transcoders.iter() {
        let input = run(&tables, transcoder.input()).reads()[0].clone();
        let features = vec![transcoder.encode(&input).unwrap(); 2];
        tables.push(transcoders.reconstruct(layer, &input, &features).unwrap());
    }
    let loss = |tables: &[residuum::Activations]| {
        let logits = run(tables, SiteKind::Embed.at(0)).logits().clone();
        let at = |at: usize| {
            model.kernels().log_sum_exp(&logits[at])
                - f64::from(logits[at][tokens[at + 1] as usize])
        };
        (1..23).map(at).sum::<f64>() / 22.0
    };
    let evaluation = transcoders.evaluate(&model, &corpus).unwrap();
    assert!((evaluation.together.sae.loss - loss(&tables)).abs() < 1e-6);
    assert!((evaluation.each[0].sae.loss - loss(&tables[..1])).abs() < 1e-6);
    assert!((evaluation.together.clean_loss - loss(&[])).abs() < 1e-6);
}

#[test]
fn training_that_was_stopped_in_the_second_layer_goes_on_to_the_same_bits() {
    let model = model();
    let folder = tempfile::tempdir().unwrap();
    let state = folder.path().join("state");
    let cancel = Cancel::new();
    let stop = |done, _| {
        if done == 30 {
            cancel.cancel()
        }
    };
    assert!(matches!(
        train(&model.with_cancel(&cancel), 20, Some(&state), &stop),
        Err(Error::Cancelled)
    ));
    let resumed = train(&model, 20, Some(&state), &|done, _| assert!(done > 27)).unwrap();
    let bytes = |set: Transcoders, name: &str| {
        set.save(folder.path().join(name)).unwrap();
        [0, 1].map(|layer| {
            fs::read(folder.path().join(format!("{name}/layer_{layer}/sae_weights.safetensors")))
                .unwrap()
        })
    };
    assert_eq!(
        bytes(resumed, "resumed"),
        bytes(train(&model, 20, None, &|_, _| ()).unwrap(), "whole")
    );
}
