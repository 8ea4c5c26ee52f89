//! An attribution graph of GPT-2, against circuit-tracer's.

use std::collections::BTreeSet;

use residuum::analysis::{
    graph::{self, Kind, Settings},
    sae::Transcoders,
};

use crate::{
    MODELS,
    common::{ids, read_json},
    open,
};

#[path = "../common/stand_ins.rs"]
mod stand_ins;

#[test]
#[ignore = "downloads GPT-2"]
fn with_stand_in_transcoders_the_graph_is_circuit_tracers() {
    let expected = read_json("tests/reference/gpt2/graph.json");
    let (model, tokenizer) = open(MODELS[0].0);
    let folder = tempfile::tempdir().unwrap();
    stand_ins::write(&model, 1.0, folder.path());
    let transcoders = Transcoders::load(folder.path(), &model, |_, _, _| ()).unwrap();
    let tokens = tokenizer.encode(expected["prompt"].as_str().unwrap(), true).unwrap();
    let graph =
        graph::attribute(&model, &tokens, Some(&transcoders), &Settings::default(), &|_, _| ());
    let graph = graph.unwrap();

    let logits = graph.nodes().iter().filter_map(|node| match node.kind {
        Kind::Logit(token) => Some(token),
        _ => None,
    });
    assert_eq!((tokens, logits.collect()), (ids(&expected["tokens"]), ids(&expected["logits"])));
    assert_eq!(graph.active_features(), expected["active_features"]);

    let link_error = |link: &serde_json::Value| {
        let [source, target] = [0, 1].map(|end| graph.find(link[end].as_str().unwrap()).unwrap());
        (f64::from(graph.weight(source, target)) - link[2].as_f64().unwrap()).abs()
    };
    let link_error =
        expected["some_links"].as_array().unwrap().iter().map(link_error).fold(0.0, f64::max);
    let kept = graph.nodes().iter().filter(|node| node.is_kept && node.feature().is_some());
    let ours: BTreeSet<_> = kept.map(|node| &*node.id).collect();
    let theirs: BTreeSet<_> = expected["kept_features"]
        .as_array()
        .unwrap()
        .iter()
        .map(|id| id.as_str().unwrap())
        .collect();
    let shared = ours.intersection(&theirs).count() as f64 / ours.union(&theirs).count() as f64;
    let scores = graph.scores();
    let score_errors = [("replacement", scores.replacement), ("completeness", scores.completeness)]
        .map(|(name, score)| (score - expected[name].as_f64().unwrap()).abs());
    println!(
        "links within {link_error:.1e}; {shared:.4} of the kept features shared; scores within {score_errors:?}; {} kept links for {}",
        graph.links().len(),
        expected["kept_links"]
    );
    assert!(link_error < 1e-3 && shared >= 0.98 && score_errors.iter().all(|&error| error < 0.002));
}
