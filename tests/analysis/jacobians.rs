//! The Jacobian lens, against one backward pass for each seed.

use std::{fs, time::Duration};

use residuum::{
    Model, SiteKind,
    analysis::{
        jacobian::{Fitting, JacobianLens},
        lens,
    },
    control::Cancel,
    gradients::{Rule, Seed},
    top_tokens,
};

use crate::common::{Random, Spec, all_families, assert_mentions, distance, refusal};

fn corpus(model: &Model) -> Vec<Vec<u32>> {
    let mut random = Random::new(3);
    // The second sequence has no position to fit on.
    [6, 3, 5, 7].map(|len| random.tokens(len, model.dims().vocab)).into()
}

#[test]
fn a_lens_is_the_mean_jacobian_on_every_family() {
    let folder = tempfile::tempdir().unwrap();
    for family in all_families() {
        let model = Spec { layers: 3, ..Spec::tiny(family) }.model();
        let (corpus, width, site) =
            (corpus(&model), model.dims().d_model, SiteKind::ResidPost.at(1));
        let fitted = JacobianLens::fit(
            &model,
            &corpus,
            &Fitting::default().skip(2),
            folder.path().join(family),
            &|_, _| (),
        )
        .unwrap();
        assert_eq!(fitted.sequences(), Some(3));

        let (mut unit, mut expected) = (vec![0.0; width], vec![0.0; width]);
        unit[3] = 1.0;
        for tokens in corpus.iter().filter(|tokens| tokens.len() > 3) {
            let (trace, valid) = (model.trace(tokens).unwrap(), 2..tokens.len() - 1);
            for target in valid.clone() {
                let seed = Seed::new(SiteKind::ResidPost.at(2), target, &unit[..]);
                let gradients = model.backward(&trace, [seed], &[site], Rule::gradient()).unwrap();
                for row in valid.clone().map(|source| gradients.row(site, source).unwrap()) {
                    expected
                        .iter_mut()
                        .zip(row)
                        .for_each(|(sum, x)| *sum += x / (3 * valid.len()) as f32);
                }
            }
        }
        let matrix = fitted.matrix(1).unwrap().gather_rows(0..width).unwrap();
        assert!(distance(&matrix[3], &expected) < 1e-4, "{family}");

        let (tokens, trace) = (&corpus[0], model.trace(&corpus[0]).unwrap());
        let stream = &trace.activations(site).unwrap()[4];
        let carried = Vec::from_iter(
            matrix.iter().map(|row| row.iter().zip(stream).map(|(a, b)| a * b).sum::<f32>()),
        );
        let best =
            model.unembed(&[&carried], |_, logits| top_tokens(logits, 1).unwrap()[0]).unwrap()[0];
        let read = fitted.read(&model, tokens, 1).unwrap();
        assert!(
            read[1][4].top[0].0 == best.0 && (read[1][4].top[0].1 - best.1).abs() < 1e-3,
            "{family}"
        );
        assert_eq!(read[2], lens(&model, tokens, 1).unwrap()[2]);
    }
}

#[test]
fn a_fit_that_was_stopped_goes_on_to_the_same_bits() {
    let (folder, model) = (tempfile::tempdir().unwrap(), Spec::tiny("gpt2").model());
    let [whole, resumed, partial] =
        ["whole", "resumed", "resumed.partial"].map(|name| folder.path().join(name));
    let (corpus, fitting) = (corpus(&model), Fitting::default().skip(2).save_every(Duration::ZERO));
    JacobianLens::fit(&model, &corpus, &fitting, &whole, &|_, _| ()).unwrap();

    let cancel = Cancel::default();
    let stop = |done, total| {
        if 3 * done >= 2 * total {
            cancel.cancel()
        }
    };
    assert!(
        JacobianLens::fit(&model.with_cancel(&cancel), &corpus, &fitting, &resumed, &stop).is_err()
    );
    assert!(partial.exists() && !resumed.exists());
    let other = JacobianLens::fit(&model, &corpus, &fitting.clone().skip(1), &resumed, &|_, _| ());
    assert_mentions(&refusal(other), &["resumed.partial", "delete it"]);

    JacobianLens::fit(&model, &corpus, &fitting, &resumed, &|done, total| {
        assert!(3 * done > total)
    })
    .unwrap();
    assert_eq!(fs::read(resumed).unwrap(), fs::read(whole).unwrap());
    assert!(!partial.exists());
}
