//! The backward pass against finite differences of the plain model.

use residuum::{At, Example, Intervention, Metric, Model, Site, SiteKind, reference};

use crate::{
    common::{FAMILIES, Random, Spec, assert_mentions, back_ends, refusal},
    properties::cases,
};

fn log_probs(logits: &[f64]) -> Vec<f64> {
    let sum = logits.iter().map(|x| x.exp()).sum::<f64>().ln();
    logits.iter().map(|x| x - sum).collect()
}

/// The metric in `f64`, with the first layer's MLP zeroed at position 0 and `shift` added to a site.
fn plain(model: &Model, example: &Example, metric: &Metric, (site, shift): (Site, &[f64])) -> f64 {
    let (len, answer) = (example.clean.len(), &example.answers[0]);
    let tokens = [&example.clean, &answer[..answer.len() - 1]].concat();
    let logits = reference::forward(model, &tokens, |at, rows| {
        if at == SiteKind::MlpOut.at(0) {
            rows[0].fill(0.0);
        }
        for (row, shift) in
            rows.iter_mut().zip(shift.chunks(shift.len() / len)).filter(|_| at == site)
        {
            // A pattern's row has a part for each head, which a longer answer widens.
            let parts = if site.kind() == SiteKind::Pattern { model.dims().heads } else { 1 };
            for (row, shift) in
                row.chunks_mut(row.len() / parts).zip(shift.chunks(shift.len() / parts))
            {
                row.iter_mut().zip(shift).for_each(|(x, shift)| *x += shift);
            }
        }
    });
    let logits = logits.unwrap();
    let said = |at: usize, token: u32| log_probs(&logits[at])[token as usize];
    match metric {
        Metric::LogitDiff => said(len - 1, answer[0]) - said(len - 1, example.foils[0][0]),
        Metric::LogProb => {
            answer.iter().enumerate().map(|(at, &token)| said(len - 1 + at, token)).sum()
        }
        Metric::Kl => {
            let clean = reference::forward(model, &example.clean, |_, _| ()).unwrap();
            let pairs = log_probs(&clean[len - 1]).into_iter().zip(log_probs(&logits[len - 1]));
            pairs.map(|(clean, changed)| clean.exp() * (clean - changed)).sum()
        }
        _ => -(1..len).map(|at| said(at - 1, tokens[at])).sum::<f64>() / (len - 1) as f64,
    }
}

#[test]
fn every_sites_gradient_is_the_plain_models_slope_on_every_back_end() {
    let metrics = [Metric::LogitDiff, Metric::LogProb, Metric::Kl, Metric::Loss(At::All)];
    let mut random = Random::new(5);
    for (family, case) in FAMILIES
        .iter()
        .flat_map(|family| (0..cases().min(8) as usize).map(move |case| (family, case)))
    {
        let (model, metric) = (Spec::random(family, &mut random).model(), &metrics[case % 4]);
        let (len, vocab, sites) = (random.pick(&[2, 5, 19]), model.dims().vocab, model.sites());
        let answer = random.tokens(if *metric == Metric::LogProb { 2 } else { 1 }, vocab);
        let example = Example::new(random.tokens(len, vocab)).answer(answer).foil([0]);
        let zero = Intervention::zero(SiteKind::MlpOut.at(0)).at([0]);
        let changes = &[zero][..model.dims().layers.min(1)];
        let found = model.gradients(&example, metric, changes, &sites).unwrap();
        for own in back_ends(&model) {
            assert_eq!(
                own.gradients(&example, metric, changes, &sites).unwrap().tables,
                found.tables
            );
        }
        for (&site, table) in sites.iter().zip(&found.tables) {
            let direction = random.floats(table.as_slice().len(), 1.0);
            let [above, below] = [1e-7, -1e-7].map(|step| {
                let shift: Vec<_> = direction.iter().map(|&x| step * f64::from(x)).collect();
                plain(&model, &example, metric, (site, &shift))
            });
            let terms = || table.as_slice().iter().zip(&direction).map(|(&a, &b)| f64::from(a * b));
            let (slope, size) = (terms().sum::<f64>(), terms().map(f64::abs).sum::<f64>());
            let exact = (above - below) / 2e-7;
            assert!(
                (slope - exact).abs() < 1e-4 * size + 1e-5,
                "{family} {metric:?} {site}: {slope}, not {exact}"
            );
            assert!((found.value - above).abs() < 1e-4);
        }
    }
}

#[test]
fn a_gradient_through_a_closure_is_refused() {
    let (model, example) =
        (Spec::tiny("llama").model(), Example::new([1, 2]).answer([3]).foil([4]));
    let closure = Intervention::custom(SiteKind::Z.at(1), |_, values| values[0] *= 2.0);
    let found = model.gradients(&example, &Metric::LogitDiff, &[closure], &[SiteKind::Z.at(0)]);
    assert_mentions(&refusal(found), &["closure"]);
}
