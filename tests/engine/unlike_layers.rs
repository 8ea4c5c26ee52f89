//! Models whose layers differ in their sizes and sites: Gemma 4 and Qwen3.5.

use residuum::{
    At, Example, Experiment, Intervention, Keep, Logits, Model, Run, SiteKind::*, Source,
    experiments::GridLayout,
};

use crate::common::{Random, Spec, assert_mentions, refusal};

const TOKENS: [u32; 6] = [3, 1, 4, 1, 5, 9];

#[test]
fn a_head_that_a_layer_lacks_has_no_effect_and_cannot_be_named() {
    let model = Spec::tiny("qwen3_5_text").model();
    assert_eq!(Vec::from_iter(model.dims().each_layer().map(|own| own.heads)), [8, 4, 8]);
    let task = [Example::new(TOKENS).answer([1]).foil([2])];
    let sweep = Experiment::new(&model, &task).source(Source::Zero).sweep(Z, &At::All).unwrap();
    let is_idle = sweep.measurements.effects().map(|effect| effect == 0.0);
    assert!(is_idle.eq((0..24).map(|cell| (12..16).contains(&cell))));

    let run = Run::new(&TOKENS).with(Intervention::zero(Z.at(1)).head(4));
    assert_mentions(&refusal(model.run(run)), &["head 4"]);
}

#[test]
fn a_layer_that_lacks_a_site_says_why_and_has_no_row_in_a_sweep() {
    let task = [Example::new(TOKENS).answer([1]).foil([2])];
    for (folder, site, reason) in
        [("qwen3.5", Pattern.at(2), "DeltaNet"), ("gemma4", V.at(3), "keys and values")]
    {
        let model = Model::load(format!("tests/reference/families/{folder}")).unwrap();
        assert_mentions(&refusal(model.run(Run::new(&TOKENS).read(site))), &[reason]);
        let grid = Experiment::new(&model, &task).grid(&GridLayout::sites(site.kind())).unwrap();
        assert_eq!(grid.cells.len(), 2 * site.kind().heads(model.dims()).unwrap());
    }
}

#[test]
fn a_change_to_shared_values_reaches_the_layers_that_borrow_them() {
    let model = Model::load("tests/reference/families/gemma4").unwrap();
    let run = Run::new(&TOKENS).with(Intervention::zero(V.at(0))).read_all([Z.at(2), Z.at(3)]);
    let output = model.run(run).unwrap();
    let is_zero = output.reads().iter().map(|z| z.as_slice().iter().all(|&x| x == 0.0));
    assert!(is_zero.eq([true, false]));
}

#[test]
fn a_deltanets_trace_has_no_state_and_resumes_with_the_bits_of_a_full_pass() {
    let model = Spec { layers: 1, d_head: 64, ..Spec::tiny("qwen3_5_text") }.model();
    // Eight heads have states of 67 by 127.
    assert!(Keep::for_resuming().bytes_per_token(&model) < 8 * 67 * 127 * size_of::<f32>() / 10);

    // The positions lie on both sides of the 32 that the kernel prepares at a time.
    let tokens = Random::new(1).tokens(70, 45);
    let trace = model.trace(&tokens).unwrap();
    let clean = model.run(Run::new(&tokens).logits(Logits::All)).unwrap();
    for (kind, at) in [(K, 2), (V, 31), (Decay, 32), (Strength, 33), (Q, 66), (AttnGate, 69)] {
        let change = Intervention::scale(kind.at(0), -2.0).at([at as isize]);
        let [resumed, full] = [Run::resume(&trace), Run::new(&tokens)]
            .map(|run| model.run(run.with(change.clone()).logits(Logits::All)).unwrap());
        assert_eq!(resumed.logits(), full.logits());
        let is_changed = |&row: &usize| full.logits()[row] != clean.logits()[row];
        assert_eq!((0..70).find(is_changed), Some(at));
    }
}
