//! Changes that hold in every run, and the layouts of sweeps.

use residuum::{
    At, Example, Experiment, Intervention as I, Model, Run, Sampling,
    SiteKind::*,
    Source,
    analysis::{attribute, estimate},
    experiments::GridLayout,
    top_tokens,
};

use crate::{
    assert_figure, assert_near,
    common::{all_families, assert_mentions, refusal},
    logit_diff, logits, model, task, under,
};

fn sweep(model: &Model, task: &[Example], source: Source, layout: &GridLayout) -> residuum::Sweep {
    let experiment = Experiment::new(model, task).source(source);
    experiment.grid(layout).unwrap().fill(|cells| experiment.measure(cells)).unwrap()
}

fn knockout(example: &Example, layer: usize) -> I<'static> {
    I::knockout(layer, example.spans["subject"].clone()).at([-1])
}

#[test]
fn a_change_holds_in_a_sweeps_baseline_donor_and_cells_on_every_family() {
    for family in all_families() {
        let model = model(family);
        let task = task(&model, 3);
        // Only the middle layer of this Qwen3.5 has a pattern.
        let layers = if family == "qwen3_5_text" { &[1][..] } else { &[0, 2] };
        let listed = Vec::from_iter(layers.iter().map(usize::to_string)).join(",");
        let changed = under(&model, &format!("knockout attn {listed} at=-1 keys=subject"));
        let found = sweep(&changed, &task, Source::Corrupt, &GridLayout::sites(Z));

        let standing = |example| Vec::from_iter(layers.iter().map(|&at| knockout(example, at)));
        let baseline = |own| logit_diff(own, &logits(&model, &own.clean, standing(own)));
        assert_figure(&found.measurements.baseline, task.iter().map(baseline));
        let cell = |own| {
            let own: &Example = own;
            let donor =
                Run::new(own.corrupt.as_ref().unwrap()).with_all(standing(own)).read(Z.at(1));
            let donor = model.run(donor).unwrap();
            let mut changes: Vec<I> = standing(own);
            changes.push(I::patch(Z.at(1), &donor.reads()[0]).head(1));
            logit_diff(own, &logits(&model, &own.clean, changes))
        };
        assert_figure(found.get(&[1, 1]).unwrap(), task.iter().map(cell));
    }
}

#[test]
fn a_knockout_zeroes_its_keys_and_shares_their_weight_among_the_others() {
    let model = model("llama");
    let example = task(&model, 2).remove(1);
    let last_row = |model: &Model| {
        let output = model.run(Run::of(&example).read(Pattern.at(1))).unwrap();
        output.reads()[0][6][..7].to_vec()
    };
    let mut expected = last_row(&model);
    expected[1..3].fill(0.0);
    let total: f32 = expected.iter().sum();
    expected.iter_mut().for_each(|weight| *weight /= total);
    assert_near(&last_row(&under(&model, "knockout attn 1 at=-1 keys=subject")), &expected, 1e-6);
}

#[test]
fn a_window_is_centred_and_cut_at_the_ends() {
    let model = model("gpt2");
    let task = task(&model, 3);
    let layout = GridLayout::knockout("subject".parse().unwrap()).at(At::last());
    for (window, layers) in [(3, [0..2, 0..3, 1..3]), (2, [0..1, 0..2, 1..3])] {
        let found = sweep(&model, &task, Source::Zero, &layout.clone().window(window));
        for (cell, layers) in found.measurements.cells.iter().zip(layers) {
            let changes = |own| layers.clone().map(|layer| knockout(own, layer)).collect();
            let figure = |own| logit_diff(own, &logits(&model, &own.clean, changes(own)));
            assert_figure(cell, task.iter().map(figure));
        }
    }
}

#[test]
fn columns_follow_their_marks_through_prompts_of_different_lengths() {
    let model = model("gpt2");
    let task = task(&model, 3);
    let columns: residuum::experiments::Columns = "each:subject.last,-1".parse().unwrap();
    let layout = GridLayout::neurons().layers("0..2".parse().unwrap()).at(columns);
    let found = sweep(&model, &task, Source::Zero, &layout);
    assert_eq!(found.shape, [2, model.dims().d_mlp, 2]);
    assert_eq!(found.axes[2].ticks, ["subject.last", "-1"]);
    let cell = |own: &Example| {
        let at = own.spans["subject"].end.cast_signed() - 1;
        logit_diff(
            own,
            &logits(&model, &own.clean, vec![I::zero(MlpPost.at(1)).neuron(5).at([at])]),
        )
    };
    assert_figure(found.get(&[1, 5, 0]).unwrap(), task.iter().map(cell));
}

#[test]
fn a_change_at_the_generated_tokens_spares_the_prompt() {
    let model = model("qwen2");
    let changed = under(&model, "scale mlp 0 by=-40 at=generated");
    let generate = |model: &Model| {
        let tokens = model.generate(&[5, 6, 7], 5, &[], Sampling::greedy()).unwrap();
        tokens.map(Result::unwrap).collect::<Vec<_>>()
    };
    let mut tokens = vec![5, 6, 7];
    for _ in 0..5 {
        let change = I::scale(MlpOut.at(0), -40.0).at(3..tokens.len().cast_signed());
        tokens.push(top_tokens(&logits(&model, &tokens, vec![change]), 1).unwrap()[0].0);
    }
    assert_eq!(generate(&changed), tokens[3..]);
    assert_ne!(generate(&model), tokens[3..]);

    let task = task(&model, 2);
    let nothing_generated = Experiment::new(&changed, &task).measure(&[]);
    assert_mentions(&refusal(nothing_generated), &["nothing is generated"]);
}

#[test]
fn gradients_pass_through_the_changes() {
    let model = model("gpt2");
    let task = task(&model, 2);
    let changed = under(&under(&model, "knockout attn 2 at=-1 keys=subject"), "scale mlp 1 by=3");
    let experiment = Experiment::new(&changed, &task).source(Source::Zero);
    // A small enough change is as good as linear.
    let nudge = crate::common::Random::new(2).floats(model.dims().d_model, 1e-3);
    let cells = [vec![residuum::Target::new(ResidPre.at(0)).steer(nudge)]];
    let effect = |found: residuum::Measurements| found.effects().next().unwrap();
    let measured = effect(experiment.measure(&cells).unwrap());
    let estimated = effect(estimate(&experiment, &cells, 1).unwrap());
    let without = effect(estimate(&experiment.on_model(&model), &cells, 1).unwrap());
    assert!((estimated / measured - 1.0).abs() < 0.03, "{estimated} and {measured}");
    assert!((without / measured - 1.0).abs() > 0.1, "{without} and {measured}");
}

#[test]
fn attribution_sets_apart_what_a_change_adds_outside_the_terms() {
    let model = model("gpt2");
    let task = task(&model, 4);
    assert_eq!(attribute(&model, &task, &[]).unwrap().changes, 0.0);
    let in_a_term = attribute(&under(&model, "zero head 1.1"), &task, &[]).unwrap();
    assert_eq!(in_a_term.heads[1][1], 0.0);
    assert!(in_a_term.changes.abs() < 1e-4);

    // The heads still have their z, so the change takes away just what they and their bias add.
    let outside = attribute(&under(&model, "zero attn 2"), &task, &[]).unwrap();
    let without_heads = attribute(&under(&under(&model, "zero head 2"), "zero attn 2"), &task, &[]);
    let of_heads: f64 = outside.heads[2].iter().sum();
    assert_near(&[outside.changes + of_heads], &[without_heads.unwrap().changes], 1e-4);
    assert!(of_heads.abs() > 1e-2);
}

#[test]
fn a_range_of_layers_passes_over_those_without_the_site() {
    let model = model("qwen3_5_text");
    let sites =
        |text| Vec::from_iter(under(&model, text).changes().iter().map(|target| target.site()));
    assert_eq!(sites("zero pattern all"), [Pattern.at(1)]);
}
