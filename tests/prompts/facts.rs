//! Causal tracing over many facts, and the fluency of a model.

use std::{ops::Range, sync::Arc};

use residuum::{
    Example, Fast, Figure, Model, SiteKind,
    analysis::{Share, TokenGroup, Tracing, average_causal_trace, causal_trace, edit, knows},
    text::{Fact, Keys, Labelled},
};
use serde_json::json;

use crate::assert_refused;

fn model() -> Model {
    Model::load("tests/reference/tiny/gpt2-relu").unwrap()
}

fn fact(prompt: &[u32], subject: Range<usize>, answer: &[u32]) -> Example {
    Example::new(prompt).answer(answer).span("subject", subject)
}

fn facts() -> [Example; 3] {
    [
        fact(&[5, 17, 42, 9, 3, 60, 7, 8, 11], 1..5, &[8]),
        fact(&[6, 18, 4], 1..2, &[9, 30]),
        fact(&[7, 19], 0..2, &[10]),
    ]
}

#[test]
fn an_average_trace_is_the_mean_of_each_facts_own() {
    // The positions of each group in each fact.
    let groups: [[&[usize]; 3]; 6] = [
        [&[1], &[1], &[0]],
        [&[2, 3], &[], &[]],
        [&[4], &[1], &[1]],
        [&[5], &[2], &[]],
        [&[6, 7], &[], &[]],
        [&[8], &[2], &[1]],
    ];
    let model = model();
    let facts = facts();
    for kind in [SiteKind::ResidPost, SiteKind::MlpOut] {
        let tracing = Tracing::default().kind(kind).samples(2);
        let average = average_causal_trace(&model, &facts, &tracing.clone().seed(7), &|_, _| ());
        let average = average.unwrap();
        let trace = |(seed, fact): (u64, &Example)| {
            let subject = fact.spans["subject"].clone();
            let tracing = tracing.clone().seed(seed);
            causal_trace(&model, &fact.clean, subject, &fact.answers[0], &tracing, &|_, _| ())
        };
        let own: Vec<_> = (7..).zip(&facts).map(trace).map(Result::unwrap).collect();
        assert!(average.clean.per_prompt.iter().eq(own.iter().map(|trace| &trace.clean)));
        assert!(average.corrupt.per_prompt.iter().eq(own.iter().map(|trace| &trace.corrupt)));
        assert_eq!(average.recovered.len(), model.dims().layers);
        for (layer, figures) in average.recovered.iter().enumerate() {
            assert_eq!(figures.len(), groups.len());
            for (figure, group) in figures.iter().zip(groups) {
                let mut gains = Vec::new();
                for (trace, positions) in own.iter().zip(group).filter(|(_, at)| !at.is_empty()) {
                    let each = positions.iter().map(|&at| trace.recovered(layer, at).unwrap());
                    gains.push(each.sum::<f64>() / positions.len() as f64);
                }
                assert_eq!(figure.per_prompt, gains);
                assert_eq!(figure.mean, gains.iter().sum::<f64>() / gains.len() as f64);
                assert_eq!(figure.error.is_some(), gains.len() > 1);
            }
        }
        assert!(average.recovered[0].iter().all(|figure| figure.mean != 0.0));
    }
}

#[test]
fn a_fast_average_is_near_the_exact_one() {
    let model =
        crate::common::Spec { layers: 12, vocab: 64, ..crate::common::Spec::tiny("gpt2") }.model();
    let trace = |tracing| average_causal_trace(&model, &facts(), &tracing, &|_, _| ()).unwrap();
    let exact = trace(Tracing::default());
    // The search finds that a random model bears no skipping, so the second is made to skip.
    for (fast, skips) in [(Fast::new().on_any_cpu(), false), (Fast::new().at_threshold(1e-6), true)]
    {
        let fast = Arc::new(fast);
        let rough = trace(Tracing::default().fast(fast.clone()));
        let report = fast.report();
        assert_eq!(report.approximated > 0, skips, "{report:?}");
        assert_eq!((&exact.clean, &exact.corrupt), (&rough.clean, &rough.corrupt));
        for (exact, rough) in exact.recovered.concat().iter().zip(rough.recovered.concat()) {
            assert!((exact.mean - rough.mean).abs() <= 0.02 * report.largest_effect);
        }
    }
}

#[test]
fn a_fact_needs_a_subject_and_one_answer() {
    let model = model();
    let trace =
        |facts: &[Example]| average_causal_trace(&model, facts, &Tracing::default(), &|_, _| ());
    let mut bare = Example::new([5, 6, 7]).answer([8]);
    assert_refused(trace(&[]), "no facts");
    assert_refused(trace(&[facts()[0].clone(), bare.clone()]), "example 1: there is no `subject`");
    assert_refused(trace(&[facts()[0].clone().answer([3])]), "exactly one `answer`");

    bare.marks.insert("subject".into(), -1);
    let by_position = trace(&[bare]).unwrap();
    assert_eq!(by_position, trace(&[fact(&[5, 6, 7], 2..3, &[8])]).unwrap());
    let groups = [TokenGroup::FirstSubject, TokenGroup::LastSubject, TokenGroup::Last];
    assert_eq!(by_position.groups, groups);
}

#[test]
fn a_model_knows_a_fact_only_if_it_would_write_all_of_the_answer() {
    let model = model();
    let mut answer = edit::continuation(&model, &[5, 17], 3).unwrap();
    assert_eq!(answer.len(), 3);
    assert!(knows(&model, &Example::new([5, 17]).answer(&*answer)).unwrap());
    answer[2] ^= 1;
    assert!(!knows(&model, &Example::new([5, 17]).answer(answer)).unwrap());
}

#[test]
fn a_continuation_ends_with_the_context() {
    let model = model();
    let prompt = vec![5; model.dims().context];
    assert_eq!(edit::continuation(&model, &prompt, 16).unwrap().len(), 1);
    assert!(edit::fluency(&model, &[prompt], 0).unwrap().mean.is_nan());
}

#[test]
fn facts_and_labels_come_from_values_in_memory() {
    let name = "list".as_ref();
    let values = [json!({"prompt": "{} went to", "subject": "Mary", "target_new": "Dan"})];
    let expected = Fact::new("Mary went to", "Mary", "Dan", None).unwrap();
    assert_eq!(Fact::from_values(&values, name, &Keys::new()).unwrap(), [expected]);
    assert_refused(Fact::from_values(&[json!("Mary")], name, &Keys::new()), "must be an object");

    let values = [json!({"text": "a Mary", "kind": "name"})];
    let sentences = Labelled::from_values(&values, name, "kind", &Keys::new()).unwrap();
    assert_eq!(sentences[0].spans, [(0..6, "name".to_owned())]);
}

#[test]
fn a_shares_error_counts_groups_and_not_trials() {
    let outcomes = [true, false, true, true];
    let of_single_trials = Figure::of(outcomes.map(f64::from).into());
    for repeats in [1, 5] {
        let share = Share::of(&outcomes.map(|outcome| vec![outcome; repeats]));
        assert_eq!((share.mean, share.error), (0.75, of_single_trials.error));
    }
    let one_group = Share::of(&[vec![true, false], Vec::new()]);
    assert_eq!((one_group.mean, one_group.error), (0.5, None));
}
