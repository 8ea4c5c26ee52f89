//! Scores, the heads' results and the insides of norms; and edges under a norm after attention.

use residuum::{
    Example, Intervention, Keep, Logits, Metric, Run, Site,
    SiteKind::*,
    Term,
    edges::{EdgeGraph, EdgePatch, Receiver, Sender},
    gradients::{Rule, Seed},
    reference,
};

use crate::common::{
    Random, Spec, all_families, assert_mentions, distance, refusal,
    strategies::{for_any_model, pick, seed},
};

const TOKENS: [u32; 7] = [3, 1, 4, 1, 5, 9, 2];

#[test]
fn transformer_lenss_names_are_sites_and_none_is_a_main_one() {
    let model = Spec::tiny("llama").model();
    for name in [
        "attn.hook_attn_scores",
        "attn.hook_result",
        "ln1.hook_normalized",
        "ln2.hook_normalized",
        "hook_mlp_in",
        "mlp.hook_pre_linear",
    ] {
        let site: Site = format!("blocks.1.{name}").parse().unwrap();
        assert!(model.has_site(site) && !model.sites().contains(&site), "{site}");
    }
}

#[test]
fn a_norms_inner_site_has_unit_variance() {
    let trace = Spec::tiny("gpt2").model().trace(&TOKENS).unwrap();
    for site in [AttnUnit.at(1), MlpUnit.at(2)] {
        for row in trace.activations(site).unwrap().rows() {
            let moments = [1, 2].map(|power| row.iter().map(|x| x.powi(power)).sum::<f32>() / 48.0);
            assert!(distance(&moments, &[0.0, 1.0]) < 1e-3, "{site}: {moments:?}");
        }
    }
}

#[test]
fn neither_reading_a_site_nor_patching_it_with_itself_changes_a_bit_of_a_full_pass() {
    for family in all_families() {
        let model = Spec { window: 3, ..Spec::tiny(family) }.model();
        let trace = model.trace(&TOKENS).unwrap();
        let run = Run::new(&TOKENS).logits(Logits::All);
        let expected = model.run(run.clone()).unwrap();
        for site in model.all_sites() {
            let patch = Intervention::patch(site, trace.activations(site).unwrap());
            for run in [run.clone().read(site), run.clone().with(patch)] {
                assert_eq!(model.run(run).unwrap().logits(), expected.logits(), "{family}, {site}");
            }
        }
    }
}

#[test]
fn a_knockout_hands_its_keys_weight_to_the_others_or_leaves_zeros() {
    let model = Spec::tiny("gpt2").model();
    let trace = model.trace(&TOKENS).unwrap();
    let knockout = Intervention::knockout(1, [0, 2]).head(1);
    let run = Run::resume(&trace).with(knockout).read_all([Scores.at(1), Pattern.at(1)]);
    let output = model.run(run).unwrap();
    let [scores, pattern] = output.reads() else { panic!("two sites were read") };
    let before = trace.activations(Pattern.at(1)).unwrap();
    let head = 7..14;
    assert_eq!(pattern[0][head.clone()], [0.0; 7]);
    assert_eq!(pattern[4][..7], before[4][..7]);

    let mut expected = before[4][head.clone()].to_vec();
    let remaining = 1.0 - expected[0] - expected[2];
    expected.iter_mut().for_each(|weight| *weight /= remaining);
    expected[0] = 0.0;
    expected[2] = 0.0;
    assert!(distance(&pattern[4][head.clone()], &expected) < 1e-6);
    let is_masked = scores[4][head].iter().map(|&score| score == f32::NEG_INFINITY);
    assert!(is_masked.eq(expected.iter().map(|&weight| weight == 0.0)));
    assert!(output.logits().as_slice().iter().all(|logit| logit.is_finite()));
    let too_late = Run::resume(&trace).with(Intervention::knockout(1, [7]));
    assert_mentions(&refusal(model.run(too_late)), &["no key at position 7"]);
}

#[test]
fn gradients_pass_through_changed_scores_and_results() {
    for_any_model(
        ([pick(), pick(), pick()], seed()),
        |model, trace, _, ([layer, head, key], seed)| {
            let dims = model.dims();
            let layers = Vec::from_iter(model.sites_of(Scores).filter_map(Site::layer));
            if layers.is_empty() {
                return;
            }
            let tokens = trace.tokens();
            let len = tokens.len();
            let layer = layer.of(&layers);
            let head = head.below(dims.of_layer(layer).heads);
            let key = key.below(len);
            let mut random = Random::new(seed);
            let changes = [
                Intervention::scale(Scores.at(layer), 0.5).at([-1]),
                Intervention::knockout(layer, [key]).head(head),
                Intervention::scale(AttnResult.at(layer), 2.0).head(0),
            ];
            let changed =
                model.record(Run::new(tokens).with_all(changes), &Keep::default()).unwrap();
            let vector = random.floats(dims.d_model, 1.0);
            let seed = Seed::new(Final.at(0), len - 1, &vector[..]);
            let gradients =
                model.backward(&changed, [seed], &[Embed.at(0)], Rule::gradient()).unwrap();
            let gradient = gradients.tables()[0].as_slice();

            let direction = random.floats(gradient.len(), 1.0);
            let [above, below] = [1e-7, -1e-7].map(|step| {
                let mut value = 0.0;
                let hook = |site, rows: &mut [&mut [f64]]| {
                    if site == Embed.at(0) {
                        let values = rows.iter_mut().flat_map(|row| row.iter_mut());
                        values.zip(&direction).for_each(|(x, &d)| *x += step * f64::from(d));
                    } else if site == Scores.at(layer) {
                        rows[len - 1].iter_mut().for_each(|score| *score *= 0.5);
                        rows.iter_mut().for_each(|row| row[head * len + key] = f64::NEG_INFINITY);
                    } else if site == AttnResult.at(layer) {
                        rows.iter_mut()
                            .flat_map(|row| &mut row[..dims.d_model])
                            .for_each(|x| *x *= 2.0);
                    } else if site == Final.at(0) {
                        value =
                            rows[len - 1].iter().zip(&vector).map(|(x, &v)| x * f64::from(v)).sum();
                    }
                };
                reference::forward(model, tokens, hook).unwrap();
                value
            });
            let terms = gradient.iter().zip(&direction).map(|(a, b)| f64::from(a * b));
            let error = terms.clone().sum::<f64>() - (above - below) / 2e-7;
            assert!(error.abs() < 1e-4 * terms.map(f64::abs).sum::<f64>() + 1e-5, "off by {error}");
        },
    );
}

#[test]
fn no_gradient_is_given_for_scores_that_a_closure_changed() {
    let model = Spec::tiny("llama").model();
    let example = Example::new(TOKENS).answer([3]).foil([4]);
    let closure = [Intervention::custom(Scores.at(1), |_, scores| scores[0] = 0.0)];
    let gradients = |site| model.gradients(&example, &Metric::LogitDiff, &closure, &[site]);
    assert_mentions(&refusal(gradients(Scores.at(1))), &["closure"]);
    assert!(gradients(Z.at(1)).is_ok());
}

#[test]
fn patched_edges_into_the_logits_swap_the_senders_terms() {
    for family in all_families() {
        let model = Spec::tiny(family).model();
        let graph = EdgeGraph::new(&model).unwrap();
        let clean = model.trace(&TOKENS).unwrap();
        let other = Random::new(1).tokens(TOKENS.len(), 45);
        let donor = model.record(Run::new(&other), &EdgePatch::donor_keeps(&model)).unwrap();
        // With few layers patched the stream starts as this run's, and with most as the donor's.
        for layers in [1..2, 0..3] {
            let mut kept = vec![true; graph.edges()];
            let mut expected = clean.activations(Final.at(0)).unwrap().as_slice().to_vec();
            let in_attention = |term: &Term| {
                !matches!(term, Term::Mlp(_) | Term::Ple(_))
                    && term.layer().is_some_and(|layer| layers.contains(&layer))
            };
            for term in model.terms().into_iter().filter(in_attention) {
                if let Term::Head { layer, head } = term {
                    kept[graph.edge(Sender::Head { layer, head }, Receiver::Logits).unwrap()] =
                        false;
                }
                let [old, new] = [&clean, &donor].map(|trace| trace.term(term).unwrap());
                for ((sum, old), new) in expected.iter_mut().zip(old.as_slice()).zip(new.as_slice())
                {
                    *sum += new - old;
                }
            }
            let rows: Vec<_> = expected.chunks(48).collect();
            let expected = model.unembed(&rows, |_, logits| logits.to_vec()).unwrap().concat();
            let patch = EdgePatch::keeping(&graph, &kept).unwrap();
            let run = Run::resume(&clean).patch_edges(&patch, &donor).logits(Logits::All);
            let error = distance(model.run(run).unwrap().logits().as_slice(), &expected);
            assert!(error < 2e-5, "{family}, layers {layers:?}: off by {error:e}");
        }
    }
}
