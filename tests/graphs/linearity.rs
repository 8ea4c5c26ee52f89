//! The links into a node, with the constants, add up to its value. So does each link, on its own,
//! agree with the frozen model run forward.

use residuum::{
    Model,
    SiteKind::*,
    analysis::graph::{self, Feature, Graph, Kind, Node},
};

use crate::{
    TOKENS,
    common::{
        Random, Spec, assert_mentions, refusal,
        strategies::{for_each_family, seed},
    },
    dictionary::Dictionary,
    dot,
    frozen::{Frozen, Rows, Write},
    whole,
};

/// What a node reads: which of the frozen model's tables, and the direction and bias that it has.
struct Reading {
    table: usize,
    direction: Vec<f32>,
    bias: f64,
}

impl Reading {
    fn of(frozen: &Frozen, node: &Node) -> Option<Self> {
        let model = frozen.model;
        match node.kind {
            Kind::Logit(token) => {
                let vocab = model.dims().vocab;
                let mut centred = vec![-1.0 / vocab as f32; vocab];
                centred[token as usize] += 1.0;
                let unembedding = model.unembedding();
                let by_dimension =
                    unembedding.weights().transposed().gather_outputs(0..model.dims().d_model);
                let direction =
                    by_dimension.unwrap().iter().map(|row| dot(row, &centred) as f32).collect();
                let table = model.blocks().iter().filter_map(|block| block.mlp()).count();
                let bias = unembedding.bias().map_or(0.0, |bias| dot(bias, &centred));
                Some(Self { table, direction, bias })
            }
            Kind::Feature(feature) => Some(match frozen.dictionary {
                Some(dictionary) => {
                    let own = &dictionary.layers[feature.layer];
                    let direction = own.encoder[feature.index].to_vec();
                    Self {
                        table: feature.layer,
                        direction,
                        bias: own.encoder_bias[feature.index].into(),
                    }
                }
                None => Self::of_neuron(frozen, feature),
            }),
            _ => None,
        }
    }

    fn of_neuron(frozen: &Frozen, Feature { layer, index, position }: Feature) -> Self {
        let mlp = frozen.model.mlp(layer).unwrap();
        let at = |kind: residuum::SiteKind| {
            frozen.trace.activations(kind.at(layer)).unwrap()[position].to_vec()
        };
        let mut parts = vec![(mlp.keys([index]).unwrap().to_vec(), at(MlpPre)[index])];
        parts.extend(
            mlp.linear_keys([index])
                .unwrap()
                .map(|key| (key.to_vec(), at(MlpLinear)[index] + mlp.linear_offset())),
        );
        let mut reading = Self { table: layer, direction: vec![0.0; parts[0].0.len()], bias: 0.0 };
        for (key, projection) in &parts {
            let share = if parts.len() == 1 { 1.0 } else { at(MlpPost)[index] / projection / 2.0 };
            reading.direction.iter_mut().zip(key).for_each(|(sum, x)| *sum += share * x);
            reading.bias += f64::from(share) * (f64::from(*projection) - dot(key, &at(MlpNormed)));
        }
        reading
    }

    fn on(&self, tables: &[Rows], position: usize) -> f64 {
        dot(&self.direction, &tables[self.table][position]) + self.bias
    }
}

/// What a token or a feature writes.
fn writes(frozen: &Frozen, node: &Node) -> Vec<Write> {
    let position = node.position;
    let Some(Feature { layer, index, .. }) = node.feature() else {
        let sites = [Embed.at(0)].into_iter().chain(frozen.model.sites_of(PleOut));
        let write =
            |site| Write { site, position, vector: frozen.recorded(site)[position].clone() };
        return sites.map(write).collect();
    };
    let directions = match frozen.dictionary {
        Some(dictionary) => {
            dictionary.layers[layer].decoders.iter().map(|rows| rows[index].to_vec()).collect()
        }
        None => vec![frozen.model.mlp(layer).unwrap().values([index]).unwrap().to_vec()],
    };
    let write = |(direction, layer): (Vec<f32>, usize)| {
        let vector = direction.iter().map(|x| x * node.activation).collect();
        Write { site: MlpOut.at(layer), position, vector }
    };
    directions.into_iter().zip(layer..).map(write).collect()
}

fn check(frozen: &Frozen, graph: &Graph, random: &mut Random, what: &str) {
    let nodes = graph.nodes();
    let constants = frozen.run(&[]);
    let is_source = |&at: &usize| matches!(nodes[at].kind, Kind::Token(_) | Kind::Feature(_));
    let sources: Vec<usize> = (0..nodes.len()).filter(is_source).collect();
    let some_sources: Vec<_> = (0..4).map(|_| random.pick(&sources)).collect();
    let with_each: Vec<_> =
        some_sources.iter().map(|&at| frozen.run(&writes(frozen, &nodes[at]))).collect();
    for (target, node) in nodes.iter().enumerate() {
        let links = (0..nodes.len()).map(|source| f64::from(graph.weight(source, target)));
        let Some(reading) = Reading::of(frozen, node) else {
            assert!(links.clone().all(|weight| weight == 0.0));
            continue;
        };
        let constant = reading.on(&constants, node.position);
        let size = links.clone().map(f64::abs).sum::<f64>()
            + dot(&reading.direction, &reading.direction).sqrt()
            + constant.abs();
        let sum = links.sum::<f64>() + constant;
        let value = f64::from(node.value);
        assert!((sum - value).abs() <= 1e-4 * size, "{what}: {} is {value}, not {sum}", node.id);
        for (&source, tables) in some_sources.iter().zip(&with_each) {
            let expected = reading.on(tables, node.position) - constant;
            let error = (f64::from(graph.weight(source, target)) - expected).abs();
            assert!(
                error <= 1e-4 * size,
                "{what}: {} to {} is off by {error}",
                nodes[source].id,
                node.id
            );
        }
    }
}

fn check_model(model: &Model, dictionary: Option<&Dictionary>, random: &mut Random, what: &str) {
    let len = random.pick(&[2, 3, 6]);
    let tokens = random.tokens(len, model.dims().vocab);
    let loaded = dictionary.map(|dictionary| dictionary.load(model));
    let transcoders = loaded.as_ref().map(|(_, transcoders)| transcoders);
    let graph = graph::attribute(model, &tokens, transcoders, &whole(), &|_, _| ());
    if dictionary.is_none() && model.has_site(MlpParts.at(0)) {
        return assert_mentions(&refusal(graph), &["give transcoders"]);
    }
    let graph = graph.unwrap();
    assert_eq!(graph.nodes().iter().filter_map(Node::feature).count(), graph.active_features());
    check(
        &Frozen { model, trace: &model.trace(&tokens).unwrap(), dictionary },
        &graph,
        random,
        what,
    );
}

#[test]
fn the_links_into_a_node_add_up_to_its_value_in_random_models_of_every_family() {
    for_each_family(3, seed(), |model, seed| {
        let random = &mut Random::new(seed);
        check_model(model, None, random, "neurons");
        if !model.has_site(MlpOut.at(0)) {
            return;
        }
        for (skips, crosses) in [(false, false), (true, false), (false, true)] {
            let unit =
                if model.has_site(MlpUnit.at(0)) { "ln2.hook_normalized" } else { "hook_mlp_in" };
            let raw =
                if model.blocks()[0].is_parallel() { "hook_mlp_in" } else { "hook_resid_mid" };
            let hooks = [
                random.pick(&["mlp.hook_in", unit, raw]),
                random.pick(&["mlp.hook_out", "hook_mlp_out"]),
            ];
            let dictionary = Dictionary::random(model, hooks, skips, crosses);
            check_model(model, Some(&dictionary), random, &format!("{hooks:?} {skips} {crosses}"));
        }
    });
}

#[test]
fn they_add_up_in_every_reference_checkpoint() {
    let folders =
        ["tiny", "families"].map(|kind| std::fs::read_dir(format!("tests/reference/{kind}")));
    for folder in folders.into_iter().flat_map(Result::unwrap) {
        let path = folder.unwrap().path();
        check_model(
            &Model::load(&path).unwrap(),
            None,
            &mut Random::new(1),
            &path.to_string_lossy(),
        );
    }
}

#[test]
fn a_nodes_value_is_what_the_model_computed() {
    for (family, site) in [("gpt2", MlpPre), ("llama", MlpPost)] {
        let model = Spec::tiny(family).model();
        let trace = model.trace(&TOKENS).unwrap();
        let logits = model.logits(&TOKENS).unwrap();
        let mean = logits.iter().sum::<f32>() / logits.len() as f32;
        for node in crate::graph_of(&model, None, &whole()).nodes() {
            if let Some(Feature { layer, index, position }) = node.feature() {
                assert_eq!(node.value, trace.activations(site.at(layer)).unwrap()[position][index]);
            } else if let Kind::Logit(token) = node.kind {
                assert!((node.value - (logits[token as usize] - mean)).abs() < 1e-4);
            }
        }
    }
}
