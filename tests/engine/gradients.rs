//! The backward pass against finite differences of the plain model.

use residuum::{
    At, Example, Intervention, Keep, Metric, Model, Run, Site, SiteKind,
    gradients::{Objective, Rule, Seed},
    reference,
};

use crate::common::{
    Random, Spec, assert_mentions, back_ends, refusal,
    strategies::{for_any_model, for_each_family, pick, seed, tokens},
};

const METRICS: [Metric; 4] =
    [Metric::LogitDiff, Metric::LogProb, Metric::Kl, Metric::Loss(At::All)];

fn log_probs(logits: &[f64]) -> Vec<f64> {
    let sum = logits.iter().map(|x| x.exp()).sum::<f64>().ln();
    logits.iter().map(|x| x - sum).collect()
}

/// Each of [`METRICS`] in `f64`, with the first layer's MLP zeroed at position 0 and `shift` added to
/// a site. Only the log-probability takes both tokens of the answer. The foil is token 0, and
/// `unchanged` holds the last logits of the prompt without those changes.
fn plain(
    model: &Model,
    (prompt, answer): (&[u32], &[u32]),
    unchanged: &[f64],
    (site, shift): (Site, &[f64]),
) -> [f64; 4] {
    let len = prompt.len();
    let tokens = [prompt, &answer[..1]].concat();
    let logits = reference::forward(model, &tokens, |at, rows| {
        if at == SiteKind::MlpOut.at(0) {
            rows[0].fill(0.0);
        }
        for (row, shift) in
            rows.iter_mut().zip(shift.chunks(shift.len() / len)).filter(|_| at == site)
        {
            // A pattern's row has a part for each head, which the answer widens.
            let parts = if site.kind().has_keys() { site.heads(model.dims()).unwrap() } else { 1 };
            for (row, shift) in
                row.chunks_mut(row.len() / parts).zip(shift.chunks(shift.len() / parts))
            {
                row.iter_mut().zip(shift).for_each(|(x, shift)| *x += shift);
            }
        }
    });
    let logits = logits.unwrap();
    let said = |at: usize, token: u32| log_probs(&logits[at])[token as usize];
    let pairs = log_probs(unchanged).into_iter().zip(log_probs(&logits[len - 1]));
    [
        said(len - 1, answer[0]) - said(len - 1, 0),
        said(len - 1, answer[0]) + said(len, answer[1]),
        pairs.map(|(clean, changed)| clean.exp() * (clean - changed)).sum(),
        -(1..len).map(|at| said(at - 1, tokens[at])).sum::<f64>() / (len - 1) as f64,
    ]
}

/// An expert starts to run as soon as its weight leaves zero, so a derivative must not move those.
fn keep_the_choice_of_experts(site: Site, weights: &[f32], direction: &mut [f32]) {
    if site.kind() == SiteKind::Routing {
        let unchosen = direction.iter_mut().zip(weights).filter(|(_, weight)| **weight == 0.0);
        unchosen.for_each(|(step, _)| *step = 0.0);
    }
}

#[test]
fn every_sites_gradient_is_the_plain_models_derivative_on_every_back_end() {
    // Each case runs the plain model twice for every site, so there are few.
    for_each_family(4, (tokens(2..=19), tokens(2..=2), seed()), |model, (prompt, answer, seed)| {
        let [prompt, answer] = [prompt, answer].map(|tokens| tokens.fitted_to(model));
        let sites = model.all_sites();
        let zero = Intervention::zero(SiteKind::MlpOut.at(0)).at([0]);
        let changes = &[zero][..usize::from(model.has_site(SiteKind::MlpOut.at(0)))];
        let found = METRICS.map(|metric| {
            let answer = if metric == Metric::LogProb { &answer[..] } else { &answer[..1] };
            let example = Example::new(prompt.clone()).answer(answer.to_vec()).foil([0]);
            let on = |model: &Model| model.gradients(&example, &metric, changes, &sites).unwrap();
            let found = on(model);
            assert!(back_ends(model).all(|own| on(&own).tables == found.tables), "{metric:?}");
            found
        });

        let run = Run::new(&prompt).with_all(changes.iter().cloned());
        let trace = model.record(run, &Keep::only(sites.clone())).unwrap();
        let unchanged = reference::forward(model, &prompt, |_, _| ()).unwrap().pop().unwrap();
        let mut random = Random::new(seed);
        for (index, &site) in sites.iter().enumerate() {
            let values = trace.activations(site).unwrap();
            let mut direction = random.floats(values.as_slice().len(), 1.0);
            keep_the_choice_of_experts(site, values.as_slice(), &mut direction);
            let [above, below] = [1e-7, -1e-7].map(|step| {
                let shift: Vec<_> = direction.iter().map(|&x| step * f64::from(x)).collect();
                plain(model, (&prompt, &answer), &unchanged, (site, &shift))
            });
            for (which, metric) in METRICS.iter().enumerate() {
                let table = found[which].tables[index].as_slice();
                let terms = || table.iter().zip(&direction).map(|(&a, &b)| f64::from(a * b));
                let (derivative, size) = (terms().sum::<f64>(), terms().map(f64::abs).sum::<f64>());
                let exact = (above[which] - below[which]) / 2e-7;
                assert!(
                    (derivative - exact).abs() < 1e-4 * size + 1e-5,
                    "{metric:?} by {site} is {derivative}, not {exact}"
                );
                let value = above[which].midpoint(below[which]);
                assert!((found[which].value - value).abs() < 1e-4, "{metric:?} is not {value}");
            }
        }
    });
}

#[test]
fn a_gradient_through_a_closure_is_refused() {
    let (model, example) =
        (Spec::tiny("llama").model(), Example::new([1, 2]).answer([3]).foil([4]));
    let closure = Intervention::custom(SiteKind::Z.at(1), |_, values| values[0] *= 2.0);
    let found = model.gradients(&example, &Metric::LogitDiff, &[closure], &[SiteKind::Z.at(0)]);
    assert_mentions(&refusal(found), &["closure"]);
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[test]
fn projections_at_one_site_are_undone_in_reverse_order() {
    let model = Spec::tiny("gpt2").model();
    let example = Example::new([5, 17, 42]).answer([1]).foil([2]);
    let mut random = Random::new(1);
    let width = model.dims().d_model;
    let first = random.floats(width, 1.0);
    // The two directions are far from orthogonal, so the order matters.
    let second: Vec<f32> =
        first.iter().zip(random.floats(width, 1.0)).map(|(a, b)| a + b).collect();
    let projections = [&first, &second]
        .map(|direction| Intervention::project_out(SiteKind::ResidPre.at(1), direction));
    let before = SiteKind::MlpOut.at(0);
    let gradients = model.gradients(&example, &Metric::LogitDiff, &projections, &[before]).unwrap();
    // Whatever lies along the first direction is removed at once, and so has no effect.
    for row in gradients.tables[0].rows() {
        let size = (dot(row, row) * dot(&first, &first)).sqrt();
        assert!(size > 0.0 && dot(row, &first).abs() < 1e-5 * size);
    }
}

#[test]
fn a_seed_at_any_site_has_the_plain_models_derivative() {
    for_any_model(
        ([pick(), pick(), pick()], seed()),
        |model, trace, _, ([start, end, position], seed)| {
            let mut random = Random::new(seed);
            let mut sites = model.all_sites();
            sites.retain(|site| !site.kind().has_keys());
            let end = end.below(sites.len());
            let [moved, seeded] = [sites[start.below(end + 1)], sites[end]];
            let position = position.below(trace.tokens().len());
            let vector = random.floats(trace.activations(seeded).unwrap().width(), 1.0);
            let seed = Seed::new(seeded, position, &vector[..]);
            let gradients = model.backward(trace, [seed], &[moved], Rule::gradient()).unwrap();
            let gradient = gradients.tables()[0].as_slice();

            let mut direction = random.floats(gradient.len(), 1.0);
            keep_the_choice_of_experts(
                moved,
                trace.activations(moved).unwrap().as_slice(),
                &mut direction,
            );
            let [above, below] = [1e-7, -1e-7].map(|step| {
                let mut value = 0.0;
                let hook = |site, rows: &mut [&mut [f64]]| {
                    if site == moved {
                        let values = rows.iter_mut().flat_map(|row| row.iter_mut());
                        values.zip(&direction).for_each(|(x, &d)| *x += step * f64::from(d));
                    }
                    if site == seeded {
                        value = rows[position]
                            .iter()
                            .zip(&vector)
                            .map(|(x, &v)| x * f64::from(v))
                            .sum();
                    }
                };
                reference::forward(model, trace.tokens(), hook).unwrap();
                value
            });
            let size: f64 =
                gradient.iter().zip(&direction).map(|(a, b)| f64::from(a * b).abs()).sum();
            let error = dot(gradient, &direction) - (above - below) / 2e-7;
            assert!(error.abs() < 1e-4 * size + 1e-5, "{seeded} by {moved} is off by {error}");
        },
    );
}

#[test]
fn an_objective_has_the_same_gradients_alone_in_a_batch_and_at_fewer_positions() {
    let place = || [pick(), pick(), pick()];
    for_any_model(([place(), place(), place()], seed()), |model, trace, other, (places, seed)| {
        let mut random = Random::new(seed);
        let len = trace.tokens().len();
        let sites = [model.stream(0), model.stream(model.dims().layers / 2)];
        let mut objectives = Vec::new();
        for (trace, [depth, position, first]) in [trace, other, trace].into_iter().zip(places) {
            let site = model.stream(depth.below(model.dims().layers + 1));
            let position = position.below(len);
            let seed = Seed::new(site, position, random.floats(model.dims().d_model, 1.0));
            objectives.push((trace, seed, first.below(position + 1)..position + 1));
        }
        for rule in [Rule::gradient(), Rule::frozen()] {
            let batch = objectives
                .iter()
                .cloned()
                .map(|(trace, seed, positions)| Objective::new(trace, [seed]).positions(positions));
            let compare = |index: usize, together: residuum::gradients::SiteGradients| {
                let (trace, seed, positions) = objectives[index].clone();
                let alone = model.backward(trace, [seed], &sites, rule)?;
                for (site, position) in
                    sites.into_iter().flat_map(|site| positions.clone().map(move |p| (site, p)))
                {
                    assert_eq!(
                        together.row(site, position).unwrap(),
                        alone.row(site, position).unwrap()
                    );
                }
                Ok(())
            };
            model.backward_each(batch, &sites, rule, compare).unwrap();
        }
    });
}

#[test]
fn under_the_frozen_rule_the_terms_of_a_model_without_biases_add_up_to_the_seed() {
    let model = Spec { variant: false, ..Spec::tiny("mistral") }.model();
    let mut random = Random::new(2);
    let trace = model.trace(&random.tokens(9, model.dims().vocab)).unwrap();
    let last = model.dims().layers - 1;
    let seed = Seed::new(SiteKind::MlpPre.at(last), 7, random.floats(model.dims().d_mlp, 1.0));
    let expected = dot(&seed.vector, &trace.activations(seed.site).unwrap()[7]);

    let terms: Vec<_> =
        (0..last).map(|layer| SiteKind::MlpOut.at(layer)).chain([SiteKind::Embed.at(0)]).collect();
    let sum_of_terms = |rule| {
        let gradients = model.backward(&trace, [seed.clone()], &terms, rule).unwrap();
        let pairs = terms.iter().zip(gradients.tables());
        pairs
            .map(|(&site, gradient)| {
                dot(gradient.as_slice(), trace.activations(site).unwrap().as_slice())
            })
            .sum::<f64>()
    };
    assert!((sum_of_terms(Rule::frozen()) - expected).abs() < 1e-4 * expected.abs());
    assert!((sum_of_terms(Rule::gradient()) - expected).abs() > 1e-2 * expected.abs());
}
