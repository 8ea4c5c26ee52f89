//! Patches between prompts of different lengths, and changes for each prompt or in a subspace.

use residuum::{
    At, Example, Experiment, Intervention as I, Metric, Model, Run, Sampling,
    SiteKind::*,
    Source, Target,
    analysis::{
        circuit::{Level, rank},
        estimate,
    },
    targets::{Subspace, Verb},
    top_tokens,
};

use crate::{
    assert_near,
    common::{Random, all_families, assert_mentions, distance, refusal},
    logit_diff, logits, model,
};

/// The prompts share two tokens at the start and three at the end, around a subject of one or two.
fn pair() -> Example {
    let corrupt = Example::new([5, 6, 20, 21, 8, 9, 10]).span("subject", 2..4);
    Example::new([5, 6, 7, 8, 9, 10])
        .span("subject", 2..3)
        .marked_corrupt(corrupt)
        .answer([1])
        .foil([2])
}

fn at(text: &str) -> At {
    text.parse().unwrap()
}

/// Some rows of one prompt's stream in layer 1, each put at a position of another.
fn by_hand(model: &Model, from: &[u32], pairs: &[[usize; 2]]) -> Vec<I<'static>> {
    let (trace, site) = (model.trace(from).unwrap(), ResidPre.at(1));
    let row = |other: usize| trace.activations(site).unwrap()[other].to_vec();
    let put = |&[own, other]: &[usize; 2]| {
        let row = row(other);
        I::custom(site, move |_, values| values.copy_from_slice(&row)).at([own as isize])
    };
    pairs.iter().map(put).collect()
}

#[test]
fn each_place_is_found_in_each_prompt_on_every_family() {
    let task = [pair()];
    let (clean, corrupt) = (&task[0].clean, task[0].corrupt.as_ref().unwrap());
    let cases: [(&str, &[[usize; 2]]); 4] = [
        ("subject.last", &[[2, 3]]),
        ("subject.last+1", &[[3, 4]]),
        ("-2..", &[[4, 5], [5, 6]]),
        ("all", &[[0, 0], [1, 1], [3, 4], [4, 5], [5, 6]]),
    ];
    for family in all_families() {
        let model = model(family);
        for (places, pairs) in cases {
            let cell = [vec![Target::new(ResidPre.at(1)).at(at(places))]];
            let measure = |source| {
                Experiment::new(&model, &task).source(source).measure(&cell).unwrap().cells[0].mean
            };
            let noised = logits(&model, clean, by_hand(&model, corrupt, pairs));
            let turned = Vec::from_iter(pairs.iter().map(|&[own, other]| [other, own]));
            let restored = logits(&model, corrupt, by_hand(&model, clean, &turned));
            let expected = [noised, restored].map(|logits| logit_diff(&task[0], &logits));
            assert_near(&[measure(Source::Corrupt), measure(Source::Clean)], &expected, 1e-4);
        }
    }
}

#[test]
fn an_estimate_pairs_the_positions_as_a_patch_does() {
    let (model, task, site) = (model("gpt2"), [pair()], ResidPre.at(1));
    let found = estimate(
        &Experiment::new(&model, &task),
        &[vec![Target::new(site).at(at("subject.last"))]],
        1,
    )
    .unwrap();
    let gradient =
        &model.gradients(&task[0], &Metric::LogitDiff, &[], &[site]).unwrap().tables[0][2];
    let [own, other] =
        [&task[0].clean, task[0].corrupt.as_ref().unwrap()].map(|ids| model.trace(ids).unwrap());
    let (own, other) = (&own.activations(site).unwrap()[2], &other.activations(site).unwrap()[3]);
    let expected: f32 =
        (0..own.len()).map(|index| (other[index] - own[index]) * gradient[index]).sum();
    assert_near(&Vec::from_iter(found.effects()), &[f64::from(expected)], 1e-4);
}

#[test]
fn what_has_no_counterpart_is_refused_with_both_prompts() {
    let (model, task) = (model("gpt2"), [pair()]);
    let experiment = Experiment::new(&model, &task);
    let both = ["[5, 6, 7, 8, 9, 10]", "[5, 6, 20, 21, 8, 9, 10]"];
    for places in ["subject", "2"] {
        assert_mentions(
            &refusal(experiment.measure(&[vec![Target::new(Z.at(1)).at(at(places))]])),
            &both,
        );
    }
    assert_mentions(&refusal(rank(&experiment, Level::Edges, 1)), &both);
    assert_mentions(&refusal(rank(&experiment, Level::Heads, 2)), &both);
}

#[test]
fn a_text_is_generated_under_a_patch_from_a_longer_prompt() {
    let (model, example) = (model("llama"), pair());
    let patched = model
        .under([Target::new(ResidPre.at(1)).at(at("subject.last"))])
        .unwrap()
        .on_example(&example);
    let found = patched
        .generate(&example.clean, 4, &[], Sampling::random(0.0, 0))
        .unwrap()
        .past_stop_tokens();
    let mut text = example.clean.clone();
    for token in found {
        let changes = by_hand(&model, example.corrupt.as_ref().unwrap(), &[[2, 3]]);
        text.push(top_tokens(&logits(&model, &text, changes), 1).unwrap()[0].0);
        assert_eq!(text.last(), Some(&token.unwrap()));
    }
    assert_eq!(text.len(), example.clean.len() + 4);
}

#[test]
fn each_prompt_takes_its_own_vector_and_a_subspace_keeps_the_rest() {
    let (model, site) = (model("gpt2"), ResidPre.at(1));
    let width = model.dims().d_model;
    let vectors = [1, 2].map(|seed| Random::new(seed).floats(width, 1.0));
    let each = Target::new(site).by_prompt(vectors.iter().map(|own| Verb::Add(own[..].into())));
    let changed = model.under([each]).unwrap();
    for (number, vector) in vectors.iter().enumerate() {
        let example = pair().number(number);
        let found = changed.run(Run::of(&example)).unwrap();
        assert_eq!(
            found.logits().as_slice(),
            logits(&model, &example.clean, vec![I::add(site, vector)])
        );
    }

    // The two vectors are not orthogonal, and span the first two dimensions.
    let mut plane = [vec![0.0; width], vec![0.0; width]];
    (plane[0][0], plane[1][0], plane[1][1]) = (2.0, 1.0, 3.0);
    let example = pair();
    let interchange = Target::new(site).at(At::last()).within(Subspace::of(&plane).unwrap());
    let found = model.under([interchange]).unwrap().run(Run::of(&example).read(site)).unwrap();
    let row =
        |ids: &[u32]| model.trace(ids).unwrap().activations(site).unwrap()[ids.len() - 1].to_vec();
    let expected =
        [&row(example.corrupt.as_ref().unwrap())[..2], &row(&example.clean)[2..]].concat();
    assert!(distance(&found.reads()[0][5], &expected) < 1e-6);
}

#[test]
fn a_position_without_a_counterpart_gets_no_figure() {
    let (model, task) = (model("gpt2"), [pair()]);
    let sweep = Experiment::new(&model, &task).sweep_each(ResidPre).unwrap();
    assert_eq!(sweep.axes.last().unwrap().ticks, ["0", "1", "3", "4", "5"]);
    let patch = |places| Target::new(ResidPre.at(1)).at(at(places)).check_generation(&task, 4);
    assert!(patch("-1..").is_ok());
    assert_mentions(&refusal(patch("generated")), &["still to be generated"]);

    let mut chat = pair();
    chat.reply = Some(6..usize::MAX);
    assert_eq!(at("reply.first-1").positions(&chat, 6).unwrap(), [5]);
}
