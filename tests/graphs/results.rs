//! Influence, choosing, ablations, paths, changes, and what is written out.

use std::collections::BTreeSet;

use residuum::{
    Error, Intervention, Model, Run, SiteKind, Target,
    analysis::graph::{self, Feature, Graph, Kind, Node, Settings},
    methods::graph::GraphPage,
    report::View,
};
use serde_json::json;

use crate::{
    TOKENS,
    common::{Spec, assert_mentions, back_ends, distance, refusal},
    dictionary::Dictionary,
    graph_of, weights, whole,
};

const HOOKS: [&str; 2] = ["mlp.hook_in", "mlp.hook_out"];

fn model() -> Model {
    Spec { layers: 3, ..Spec::tiny("gpt2") }.model()
}

fn first_logit(graph: &Graph) -> (usize, u32) {
    let logit = |(at, node): (usize, &Node)| match node.kind {
        Kind::Logit(token) => Some((at, token)),
        _ => None,
    };
    graph.nodes().iter().enumerate().find_map(logit).unwrap()
}

fn above_mean(logits: &[f32], token: u32) -> f64 {
    let mean = logits.iter().copied().map(f64::from).sum::<f64>() / logits.len() as f64;
    f64::from(logits[token as usize]) - mean
}

fn share(graph: &Graph, source: usize, target: usize) -> f64 {
    let size = |source| f64::from(graph.weight(source, target).abs());
    if size(source) == 0.0 { 0.0 } else { size(source) / (0..target).map(size).sum::<f64>() }
}

#[test]
fn influence_and_the_scores_follow_their_definitions() {
    let model = model();
    let (_folder, transcoders) = Dictionary::random(&model, HOOKS, false, true).load(&model);
    let graph = graph_of(&model, Some(&transcoders), &Settings::default());
    let nodes = graph.nodes();
    let weight = |node: &Node| match node.kind {
        Kind::Logit(_) => f64::from(node.activation),
        _ => node.influence,
    };
    let is_error = |&at: &usize| matches!(nodes[at].kind, Kind::Error(_));
    let mut explained = 0.0;
    for (at, node) in nodes.iter().enumerate() {
        let onward =
            (at..nodes.len()).map(|target| share(&graph, at, target) * weight(&nodes[target]));
        assert!((node.influence - onward.sum::<f64>()).abs() < 1e-9);
        let from_errors: f64 = (0..at).filter(is_error).map(|error| share(&graph, error, at)).sum();
        explained += weight(node) * (1.0 - from_errors);
    }
    let completeness = explained / nodes.iter().map(weight).sum::<f64>();
    // All the logits' probability ends at tokens or at errors.
    let probability: f64 = nodes[first_logit(&graph).0..].iter().map(weight).sum();
    let replacement = nodes[..TOKENS.len()].iter().map(weight).sum::<f64>() / probability;
    let scores = graph.scores();
    assert!(
        distance(&[scores.completeness, scores.replacement], &[completeness, replacement]) < 1e-9
    );
    assert!(replacement < 0.99 && scores.coverage == 1.0);
}

#[test]
fn pruning_leaves_no_loose_end_and_keeps_less_at_a_lower_threshold() {
    let model = model();
    let kept = |threshold| {
        let graph = graph_of(&model, None, &Settings::default().node_threshold(threshold));
        let sources: BTreeSet<_> = graph.links().iter().map(|link| link.source).collect();
        let targets: BTreeSet<_> = graph.links().iter().map(|link| link.target).collect();
        for (at, node) in
            graph.nodes().iter().enumerate().filter(|(_, node)| node.feature().is_some())
        {
            assert_eq!([sources.contains(&at), targets.contains(&at)], [node.is_kept; 2]);
        }
        graph.nodes().iter().filter(|node| node.is_kept).count()
    };
    assert!(kept(0.0) < kept(0.5) && kept(0.5) < kept(0.8) && kept(0.8) < kept(1.0));
}

#[test]
fn under_a_limit_the_most_influential_features_are_nodes_with_their_own_links() {
    let model = model();
    let all = graph_of(&model, None, &whole());
    let some = graph_of(&model, None, &whole().max_features(96));
    let in_all: Vec<_> = some.nodes().iter().map(|node| all.find(&node.id).unwrap()).collect();
    let pairs =
        in_all.iter().flat_map(|&target| in_all.iter().map(move |&source| (source, target)));
    assert_eq!(
        weights(&some),
        pairs.map(|(source, target)| all.weight(source, target)).collect::<Vec<_>>()
    );

    let influence = |&at: &usize| all.nodes()[at].feature().map(|_| all.nodes()[at].influence);
    let mut best: Vec<f64> = (0..all.nodes().len()).filter_map(|at| influence(&at)).collect();
    best.sort_by(|a, b| b.total_cmp(a));
    let chosen: Vec<f64> = in_all.iter().filter_map(influence).collect();
    assert!(chosen.len() == 96 && best.len() > 3 * 96);
    assert!(chosen.iter().sum::<f64>() > 0.95 * best[..96].iter().sum::<f64>());

    let logits = first_logit(&all).0..all.nodes().len();
    let probability = |logit: usize| f64::from(all.nodes()[logit].activation);
    let covered =
        |logit| probability(logit) * in_all.iter().map(|&at| share(&all, at, logit)).sum::<f64>();
    let coverage = logits.clone().map(covered).sum::<f64>() / logits.map(probability).sum::<f64>();
    assert!((some.scores().coverage - coverage).abs() < 1e-5);
}

#[test]
fn a_budget_is_refused_once_or_changes_nothing() {
    let tokens: Vec<u32> = (0..24).map(|position| 1 + position % 9).collect();
    let settings = Settings::default().max_features(900).ablations(2);
    for family in ["llama", "gpt2", "gemma2"] {
        let model = Spec { d_mlp: 1500, ..Spec::tiny(family) }.model();
        let under = |bytes| {
            graph::attribute(&model.with_memory(bytes), &tokens, None, &settings, &|_, _| ())
        };
        let Err(Error::Memory { needed, .. }) = under(1) else {
            panic!("{family} was not refused")
        };
        let needed = needed as usize;
        assert!(
            matches!(under(needed - 64), Err(Error::Memory { needed: again, .. }) if again as usize == needed)
        );
        let expected = under(usize::MAX).unwrap();
        for bytes in [needed, needed * 5 / 4, needed * 2] {
            let graph = under(bytes).unwrap();
            assert_eq!((graph.nodes(), graph.links()), (expected.nodes(), expected.links()));
            assert_eq!(graph.ablations(), expected.ablations());
        }
    }
}

#[test]
fn transcoders_leave_out_the_opening_of_a_chat_with_gemma_3() {
    let model = Spec { vocab: 2400, ..Spec::tiny("gemma2") }.model();
    let (_folder, transcoders) = Dictionary::random(&model, HOOKS, false, true).load(&model);
    let first = |tokens: &[u32], settings: Settings| {
        let graph =
            graph::attribute(&model, tokens, Some(&transcoders), &settings, &|_, _| ()).unwrap();
        graph
            .nodes()
            .iter()
            .filter(|node| matches!(node.kind, Kind::Error(_)))
            .map(|node| node.position)
            .min()
    };
    let chat = [2, 105, 2364, 107, 9, 8];
    assert_eq!(first(&chat, whole()), Some(4));
    assert_eq!(first(&chat, whole().first_position(1)), Some(1));
    assert_eq!(first(&TOKENS, whole()), Some(1));
}

#[test]
fn a_graph_has_the_same_bits_on_every_back_end_and_with_any_threads() {
    let model = Spec::tiny("gemma2").model();
    let settings = Settings::default().max_features(64);
    let expected = graph_of(&model, None, &settings);
    for (model, threads) in back_ends(&model).zip([1, 3].into_iter().cycle()) {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let graph = pool.install(|| graph_of(&model, None, &settings));
        assert_eq!((graph.nodes(), graph.links()), (expected.nodes(), expected.links()));
        assert_eq!(graph.ablations(), expected.ablations());
    }
}

#[test]
fn an_ablation_is_measured_in_the_model_and_predicted_over_all_paths() {
    let model = model();
    let dictionary = Dictionary::random(&model, HOOKS, false, true);
    let (_folder, transcoders) = dictionary.load(&model);
    for transcoders in [None, Some(&transcoders)] {
        let graph = graph_of(&model, transcoders, &whole());
        let nodes = graph.nodes();
        let (logit, token) = first_logit(&graph);
        let clean = above_mean(&model.logits(&TOKENS).unwrap(), token);
        assert!(graph.ablations().is_sorted_by_key(|any| -nodes[any.node].influence));
        assert!(graph.ablations().len() > 20 && graph.correlation().is_some());
        for ablation in graph.ablations() {
            let node = &nodes[ablation.node];
            let feature @ Feature { layer, index, position } = node.feature().unwrap();
            let mut changes = vec![Intervention::zero(SiteKind::MlpPost.at(layer)).neuron(index)];
            if transcoders.is_some() {
                let remove = |(rows, at): (&residuum::kernels::Matrix, usize)| {
                    let step: Vec<_> = rows[index].iter().map(|x| -x * node.activation).collect();
                    Intervention::add(SiteKind::MlpOut.at(at), step)
                };
                changes =
                    dictionary.layers[layer].decoders.iter().zip(layer..).map(remove).collect();
            }
            let changes = changes.into_iter().map(|change| change.at([position as isize]));
            let logits = model.run(Run::new(&TOKENS).with_all(changes)).unwrap().logits().clone();
            assert!(
                (ablation.measured - (above_mean(logits.as_slice(), token) - clean)).abs() < 1e-4
            );
            let scaled = graph::scale(&model, &TOKENS, transcoders, &[(feature, 0.0)]).unwrap();
            assert_eq!(scaled.logits(&TOKENS).unwrap(), logits.as_slice());

            // Forward through the graph: each node loses a share of its value.
            let mut lost = vec![0.0; nodes.len()];
            lost[ablation.node] = 1.0;
            for target in ablation.node + 1..=logit {
                let sum: f64 =
                    (0..target).map(|at| lost[at] * f64::from(graph.weight(at, target))).sum();
                lost[target] = if sum == 0.0 { 0.0 } else { sum / f64::from(nodes[target].value) };
            }
            assert!(
                (ablation.predicted + lost[logit] * f64::from(nodes[logit].value)).abs() < 1e-9
            );
        }
    }
}

#[test]
fn the_rank_correlation_is_spearmans() {
    let graph = graph_of(&model(), None, &Settings::default());
    let all = graph.ablations();
    let squared_difference = |one: &graph::Ablation| {
        let by_prediction = all.iter().filter(|other| other.predicted < one.predicted).count();
        let by_measurement = all.iter().filter(|other| other.measured < one.measured).count();
        by_prediction.abs_diff(by_measurement).pow(2)
    };
    let sum: usize = all.iter().map(squared_difference).sum();
    let expected = 1.0 - 6.0 * sum as f64 / (all.len().pow(3) - all.len()) as f64;
    assert!((graph.rank_correlation().unwrap() - expected).abs() < 1e-12);
}

#[test]
fn the_strongest_paths_are_the_best_of_all() {
    fn shares(graph: &Graph, node: usize, so_far: f64, steps: usize, all: &mut Vec<f64>) {
        if node < TOKENS.len() && steps > 1 {
            all.push(so_far);
        }
        for link in graph.links().iter().filter(|link| link.target == node) {
            shares(graph, link.source, so_far * share(graph, link.source, node), steps + 1, all);
        }
    }
    let graph = graph_of(&model(), None, &Settings::default().max_features(40));
    let mut all = Vec::new();
    shares(&graph, first_logit(&graph).0, 1.0, 0, &mut all);
    all.sort_by(|a, b| b.total_cmp(a));
    let paths = graph.strongest_paths(30);
    assert!(distance(&paths.iter().map(|path| path.share).collect::<Vec<_>>(), &all[..30]) < 1e-12);
    for path in paths {
        let product: f64 =
            path.nodes.windows(2).map(|ends| share(&graph, ends[0], ends[1])).product();
        assert!((product - path.share).abs() < 1e-12);
    }
}

#[test]
fn a_graph_follows_the_models_changes() {
    let model = model();
    let (_folder, transcoders) = Dictionary::random(&model, HOOKS, false, false).load(&model);
    for transcoders in [None, Some(&transcoders)] {
        let plain = graph_of(&model, transcoders, &whole());
        let is_in_layer_1 = |node: &&Node| node.feature().is_some_and(|any| any.layer == 1);

        // Nothing in a layer that is zeroed has any influence.
        let zeroed = model.under([Target::new(SiteKind::MlpOut.at(1)).zero()]).unwrap();
        let graph = graph_of(&zeroed, transcoders, &whole());
        assert!(graph.nodes().iter().filter(is_in_layer_1).all(|node| node.influence == 0.0));

        // An ablation comes before a change to its MLP's output, which therefore scales its effect.
        let faint = model.under([Target::new(SiteKind::MlpOut.at(2)).scale(1e-3)]).unwrap();
        let graph = graph_of(&faint, transcoders, &whole().ablations(usize::MAX));
        let is_last = |node: usize| graph.nodes()[node].feature().unwrap().layer == 2;
        let last: Vec<_> = graph.ablations().iter().filter(|any| is_last(any.node)).collect();
        assert!(!last.is_empty() && last.iter().all(|any| any.measured.abs() < 0.02));

        // A scaled feature is scaled in the graph, and the next layer reads the changed stream.
        let node = plain.nodes().iter().rfind(is_in_layer_1).unwrap();
        let scaled = vec![(node.feature().unwrap(), 3.0)];
        let graph = graph_of(&model, transcoders, &whole().scaled(scaled.clone()));
        assert_eq!(graph.nodes()[graph.find(&node.id).unwrap()].activation, 3.0 * node.activation);
        let (logit, token) = first_logit(&graph);
        let logits = graph::scale(&model, &TOKENS, transcoders, &scaled).unwrap().logits(&TOKENS);
        let value = f64::from(graph.nodes()[logit].value);
        assert!((value - above_mean(&logits.unwrap(), token)).abs() < 1e-4);

        // Doubling the last MLP doubles its links, against that of a token.
        let doubled = model.under([Target::new(SiteKind::MlpOut.at(2)).scale(2.0)]).unwrap();
        let last = &plain.nodes()[first_logit(&plain).0 - 1].id;
        let ratio = |model: &Model| {
            let graph = graph_of(model, transcoders, &whole().logits(vec![7]));
            let logit = first_logit(&graph).0;
            graph.weight(graph.find(last).unwrap(), logit) / graph.weight(5, logit)
        };
        assert!((ratio(&doubled) / ratio(&model) - 2.0).abs() < 1e-3);
    }
}

#[test]
fn the_file_has_the_fields_and_the_names_of_circuit_tracer() {
    let model = model();
    let (_folder, transcoders) = Dictionary::random(&model, HOOKS, false, false).load(&model);
    let graph = graph_of(&model, Some(&transcoders), &whole().logits(vec![7]));
    let file = json!(graph.file("mine", None));
    let nodes = file["nodes"].as_array().unwrap();
    let fields = |id: &str| {
        let node = nodes.iter().find(|node| node["node_id"] == id).unwrap();
        json!(
            ["jsNodeId", "layer", "feature", "ctx_idx", "feature_type", "is_target_logit"]
                .map(|key| &node[key])
        )
    };
    assert_eq!(fields("E_9_2"), json!(["E_9-2", "E", 2, 2, "embedding", false]));
    assert_eq!(
        fields("error_1_4"),
        json!(["1_4-0", "1", -1, 4, "mlp reconstruction error", false])
    );
    assert_eq!(fields("4_7_5"), json!(["L_7-5", "4", 7, 5, "logit", true]));
    let feature = graph.nodes().iter().filter_map(Node::feature).next_back().unwrap();
    let index = feature.index;
    let paired = (2 + index) * (3 + index) / 2 + index;
    let expected = json!([format!("2_{index}-0"), "2", paired, 5, "cross layer transcoder", false]);
    assert_eq!(fields(&format!("2_{index}_5")), expected);

    let ids: BTreeSet<_> = nodes.iter().map(|node| node["node_id"].as_str().unwrap()).collect();
    assert_eq!(ids.len(), nodes.len());
    let links = file["links"].as_array().unwrap();
    assert!(links.iter().all(|link| {
        ["source", "target"].iter().all(|end| ids.contains(link[end].as_str().unwrap()))
    }));
    assert_eq!((&file["metadata"]["slug"], links.len()), (&json!("mine"), graph.links().len()));
}

#[test]
fn a_page_keeps_text_as_text_and_has_contexts_only_from_a_corpus() {
    let graph = graph_of(&model(), None, &Settings::default().max_features(20));
    let corpus = vec![TOKENS.to_vec()];
    let (graph, mut view) = (std::sync::Arc::new(graph), View::default());
    view.about("command", "</script><b>");
    view.warnings(&["</script><b>".into()]);
    let page = |corpus| {
        let mut page = Vec::new();
        GraphPage::new(graph.clone(), None, corpus).unwrap().write(&view, &mut page).unwrap();
        String::from_utf8(page).unwrap()
    };
    let (bare, page) = (page(None), page(Some(&corpus)));
    assert!(!page.contains("<b>") && page.matches("</script>").count() == 2);
    assert!(page.contains("\"peak\":") && !bare.contains("\"peak\":"));
}

#[test]
fn what_does_not_fit_is_refused() {
    let model = model();
    let attribute = |tokens: &[u32], settings: Settings| {
        graph::attribute(&model, tokens, None, &settings, &|_, _| ())
    };
    let scaled = |id: &str| Settings::default().scaled(vec![(id.parse().unwrap(), 2.0)]);
    assert_mentions(&refusal(attribute(&[1], Settings::default())), &["position 1", "1 token"]);
    assert_mentions(
        &refusal(attribute(&TOKENS, whole().node_threshold(f64::NAN))),
        &["node threshold"],
    );
    assert_mentions(&refusal(attribute(&TOKENS, whole().logits(vec![9999]))), &["9999"]);
    assert_mentions(&refusal(attribute(&TOKENS, scaled("0_1_6"))), &["position 6"]);
    assert_mentions(&refusal(attribute(&TOKENS, scaled("0_9999_1"))), &["9999"]);
    assert_mentions(&refusal("error_1_2".parse::<Feature>()), &["8_430_10"]);
    assert!(matches!(
        attribute(&TOKENS, whole().max_features(usize::MAX)),
        Err(Error::Limit { .. })
    ));
}
