//! What holds for every family, shape and back end.

use std::collections::HashMap;

use proptest::{collection::vec, strategy::Just};
use residuum::{Intervention, Logits, Model, Run, SiteKind, control::Work, reference};

use crate::common::{
    EVERY_FAMILY, Spec,
    changes::plain_logits,
    distance, refusal,
    strategies::{changes, for_any_model, pick, tokens},
};

#[test]
fn every_family_that_loads_is_tested() {
    let mut checkpoint = Spec::tiny("gpt2").checkpoint();
    checkpoint.config["model_type"] = "unknown".into();
    let message = refusal(checkpoint.load());
    for name in message.split_once("the families are ").unwrap().1.split(", ") {
        // A multimodal checkpoint is tested by its text model, if no other of its kind has more to show.
        let names = [name.to_owned(), format!("{name}_text")];
        let is_listed = EVERY_FAMILY.iter().any(|family| names.iter().any(|it| it == family.name));
        assert!(is_listed, "{name} needs a line in tests/common/families.rs");
    }
}

/// Rounding, relative to the largest value.
#[track_caller]
fn assert_close<T: Copy + Into<f64>>(
    found: &[T],
    exact: &[f64],
    tolerance: f64,
    what: impl std::fmt::Debug,
) {
    let error = distance(found, exact);
    let unmasked = exact.iter().filter(|&&x| x != f64::NEG_INFINITY);
    let size = unmasked.fold(1.0, |most: f64, x| most.max(x.abs()));
    assert!(error <= tolerance * size, "{what:?} is off by {error:e} in {size:e}");
}

fn plain_sites(model: &Model, tokens: &[u32]) -> HashMap<residuum::Site, Vec<f64>> {
    let mut sites = HashMap::new();
    reference::forward(model, tokens, |site, rows| drop(sites.insert(site, rows.concat())))
        .unwrap();
    sites
}

#[test]
fn the_terms_add_up_to_the_unfused_models_stream_at_every_layer() {
    for_any_model(Just(()), |model, trace, _, ()| {
        let (plain, layers) = (plain_sites(model, trace.tokens()), model.dims().layers);
        for depth in 0..=layers {
            let site =
                if depth < layers { SiteKind::ResidPre.at(depth) } else { SiteKind::Final.at(0) };
            let mut sum = vec![0.0; plain[&site].len()];
            for term in model.terms().into_iter().filter(|term| term.layer() < Some(depth)) {
                sum.iter_mut()
                    .zip(trace.term(term).unwrap().as_slice())
                    .for_each(|(sum, &x)| *sum += f64::from(x));
            }
            sum.iter_mut().for_each(|sum| *sum /= model.carried(depth..));
            assert_close(&sum, &plain[&site], 1e-5, site);
        }
    });
}

#[test]
fn every_site_matches_the_plain_model() {
    for_any_model(Just(()), |model, trace, _, ()| {
        let plain = plain_sites(model, trace.tokens());
        assert_eq!(plain.len(), model.all_sites().len());
        for site in model.all_sites() {
            assert_close(trace.activations(site).unwrap().as_slice(), &plain[&site], 2e-5, site);
        }
    });
}

#[test]
fn interventions_do_what_they_do_in_the_plain_model() {
    for_any_model(changes(), |model, trace, donor, changes| {
        let changes = changes.fitted_to(donor);
        let run =
            Run::resume(trace).with_all(changes.iter().map(|change| change.intervention(donor)));
        let output = model.run(run.logits(Logits::All)).unwrap();
        assert_close(
            output.logits().as_slice(),
            &plain_logits(model, trace.tokens(), &changes, donor),
            5e-5,
            &changes,
        );
    });
}

#[test]
fn a_resumed_pass_has_the_bits_of_a_full_pass() {
    let rounds = vec((changes(), pick(), pick()), 1..=8);
    for_any_model(rounds, |model, trace, donor, rounds| {
        for (changes, read, recomputed) in rounds {
            let changes = changes.fitted_to(donor);
            let edits = || changes.iter().map(|change| change.intervention(donor));
            // Reading every site leaves the full pass nothing to skip.
            let full = model
                .run(
                    Run::new(trace.tokens())
                        .with_all(edits())
                        .read_all(model.all_sites())
                        .logits(Logits::All),
                )
                .unwrap();
            let site = read.of(&model.all_sites());
            for start in [Run::resume(trace), Run::new(trace.tokens())] {
                let run = start.with_all(edits());
                let variants = [
                    run.clone().logits(Logits::All),
                    run.clone(),
                    run.read(site).logits(Logits::None),
                ];
                let [all, last, read] = variants.map(|run| model.run(run).unwrap());
                assert_eq!(all.logits(), full.logits(), "{changes:?}");
                assert_eq!(
                    Some(last.logits().as_slice()),
                    full.logits().rows().next_back(),
                    "{changes:?}"
                );
                assert_eq!(
                    read.activations(site).unwrap(),
                    full.activations(site).unwrap(),
                    "{site} under {changes:?}"
                );
            }
            // Later rounds find this site in the trace, even if it is one that is not kept at first.
            trace.activations(recomputed.of(&model.all_sites())).unwrap();
        }
    });
}

#[test]
fn patching_a_site_with_itself_changes_nothing_and_recomputes_nothing() {
    for_any_model(Just(()), |model, trace, _, ()| {
        let unchanged = model.run(Run::new(trace.tokens()).logits(Logits::All)).unwrap();
        for site in model.all_sites() {
            let patch = Intervention::patch(site, trace.activations(site).unwrap());
            let output = model.run(Run::resume(trace).with(patch).logits(Logits::All)).unwrap();
            assert_eq!(
                (output.logits(), output.work()),
                (unchanged.logits(), Work::default()),
                "{site}"
            );
        }
    });
}

#[test]
fn a_later_token_changes_no_earlier_logit() {
    for_any_model(Just(()), |model, trace, other, ()| {
        let shared = trace.tokens().iter().zip(other.tokens()).take_while(|(a, b)| a == b).count();
        let [a, b] = [trace, other]
            .map(|trace| model.run(Run::new(trace.tokens()).logits(Logits::All)).unwrap());
        assert!(a.logits().rows().take(shared).eq(b.logits().rows().take(shared)));
        assert!(shared == trace.tokens().len() || a.logits().get(shared) != b.logits().get(shared));
    });
}

#[test]
fn a_run_has_the_same_bits_alone_and_in_a_batch() {
    let more = ([changes(), changes()], tokens(3..=41), pick());
    for_any_model(more, |model, trace, donor, (changes, third, site)| {
        let changes = changes.map(|changes| changes.fitted_to(donor));
        let edits = |which: usize| changes[which].iter().map(|change| change.intervention(donor));
        let (third, site) = (third.fitted_to(model), site.of(&model.all_sites()));
        let runs = [
            Run::resume(trace).with_all(edits(0)),
            Run::new(&third).read(site),
            Run::new(&third[..3]).logits(Logits::All).read(site),
            Run::resume(donor),
            Run::new(donor.tokens()).with_all(edits(1)).logits(Logits::All),
        ];
        for (together, run) in model.run_all(runs.clone()).unwrap().iter().zip(runs) {
            let alone = model.run(run).unwrap();
            assert_eq!(together.logits(), alone.logits(), "{changes:?}");
            assert_eq!(
                (together.activations(site), together.work()),
                (alone.activations(site), alone.work())
            );
        }
    });
}
