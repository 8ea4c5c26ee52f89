//! Arguments that do not fit are errors that state the limit, never panics.

use residuum::{
    Activations, At, Example, Experiment, Intervention, Metric, Run, Sampling, Site, SiteKind::*,
    Source, Term,
};

use crate::common::{Spec, all_families, assert_mentions, refusal};

#[test]
fn a_prompt_that_does_not_fit_is_not_cut() {
    let model = Spec::tiny("gpt2").model();
    assert_mentions(&refusal(model.logits(&[])), &["no tokens", "300"]);
    assert_mentions(&refusal(model.trace(&[1; 301])), &["301", "300"]);
    assert_mentions(&refusal(model.logits(&[1, 45])), &["id 45", "vocabulary of 45"]);
    assert_mentions(
        &refusal(model.generate(&[1; 290], 12, &[], Sampling::greedy())),
        &["290", "12", "300"],
    );
    assert_mentions(
        &refusal(model.generate(&[1], 1, &[], Sampling::random(-1.0, 0))),
        &["temperature"],
    );
    assert_eq!(model.generate(&[1; 290], 11, &[], Sampling::greedy()).unwrap().count(), 11);
}

#[test]
fn an_intervention_that_does_not_fit_says_why() {
    let model = Spec::tiny("llama").model();
    let (short, narrow) =
        (Activations::new(vec![0.0; 96], 48).unwrap(), Activations::new(vec![0.0; 96], 8).unwrap());
    for (edit, part) in [
        (Intervention::zero(Z.at(3)), "3 layers"),
        (Intervention::zero(ResidPost.at(usize::MAX)), "3 layers"),
        (Intervention::zero(PosEmbed.at(0)), "rotary"),
        (Intervention::zero(K.at(0)).head(2), "2 heads"),
        (Intervention::zero(MlpOut.at(0)).head(0), "not divided into heads"),
        (Intervention::zero(MlpPost.at(0)).neuron(70), "70 neurons"),
        (Intervention::zero(Z.at(0)).neuron(0), "no neurons"),
        (Intervention::zero(Z.at(0)).at([3]), "position 3 among 3"),
        (Intervention::zero(Z.at(0)).at([isize::MIN]), "among 3"),
        (Intervention::add(Z.at(0), vec![0.0; 5]).head(1), "12 values"),
        (Intervention::replace(Pattern.at(0), vec![0.0; 5]), "3 weights"),
        (Intervention::patch(Z.at(0), &short), "2 positions"),
        (Intervention::patch(Z.at(0), &narrow), "rows of 48"),
    ] {
        assert_mentions(&refusal(model.run(Run::new(&[1, 2, 3]).with(edit))), &[part]);
    }
    assert_mentions(&refusal(Intervention::mean(Pattern.at(0), &model, &[[1]])), &["no mean"]);
    let foreign = Spec::tiny("llama").model().trace(&[1]).unwrap();
    assert_mentions(&refusal(model.run(Run::resume(&foreign))), &["another model"]);
    assert_mentions(&refusal(foreign.term(Term::Head { layer: 0, head: 4 })), &["4 heads"]);
}

#[test]
fn an_example_that_lacks_something_is_named() {
    let model = Spec::tiny("gpt2").model();
    let good = Example::new([1, 2, 3]).corrupt([1, 2, 4]).answer([5]).foil([6]);
    let failure = |bad: Example, metric, at: &str| {
        refusal(
            Experiment::new(&model, &[good.clone(), bad])
                .metric(metric)
                .sweep(Z, &at.parse().unwrap()),
        )
    };
    for (bad, metric, at, parts) in [
        (
            Example::new([1]).answer([5]).foil([6]),
            Metric::LogitDiff,
            "all",
            ["example 1", "`corrupt`"],
        ),
        (good.clone().corrupt([1]), Metric::Kl, "2", ["example 1", "no counterpart"]),
        (good.clone().answer([7, 8]), Metric::LogitDiff, "all", ["[7, 8]", "logprob"]),
        (good.clone().foil([45]), Metric::LogitDiff, "all", ["example 1", "id 45"]),
        (good.clone().answer([1; 299]), Metric::LogProb, "all", ["example 1", "context is 300"]),
        (Example::new([1]).corrupt([2]), Metric::Loss(At::All), "all", ["example 1", "next token"]),
        (good.clone(), Metric::Loss(At::last()), "all", ["example 0", "next token"]),
        (good.clone(), Metric::Kl, "S2", ["example 0", "no mark \"S2\""]),
        (Example::new([1]).corrupt([2]), Metric::Kl, "-2", ["example 1", "position -2"]),
    ] {
        assert_mentions(&failure(bad, metric, at), &parts);
    }
    let mixed = [good.clone(), Example::new([1])];
    assert_mentions(
        &refusal(Experiment::new(&model, &mixed).sweep_each(Z)),
        &["one length", "example 1"],
    );
    assert_mentions(&refusal(Experiment::new(&model, &[]).sweep(Z, &At::All)), &["no prompts"]);
    assert_mentions(
        &refusal(Experiment::new(&model, &[good]).source(Source::Mean).sweep(Pattern, &At::All)),
        &["no mean"],
    );
}

#[test]
fn too_many_cells_or_figures_are_refused_before_any_is_made() {
    let model = Spec { context: 1 << 20, ..Spec::tiny("llama") }.model();
    let long = [Example::new(vec![1; 1 << 19])];
    assert_mentions(&refusal(Experiment::new(&model, &long).sweep_each(Z)), &["cells", "limit"]);
    let many = vec![Example::new([1; 100]); 30_000];
    assert_mentions(
        &refusal(Experiment::new(&model, &many).per_prompt(true).sweep_each(Z)),
        &["figures", "limit"],
    );
    assert_mentions(
        &refusal(model.run(Run::new(&long[0].clean).read(Pattern.at(0)))),
        &["activations", "limit"],
    );
}

#[test]
fn a_sites_name_parses_back_and_nothing_else_does() {
    for site in all_families().flat_map(|family| Spec::tiny(family).model().all_sites()) {
        assert_eq!(site.to_string().parse::<Site>().unwrap(), site);
    }
    for name in [
        "",
        "blocks.1",
        "blocks.-1.attn.hook_z",
        "blocks.1.hook_z",
        "attn.hook_z",
        "blocks.1.hook_embed",
    ] {
        assert_mentions(&refusal(name.parse::<Site>()), &["not a site"]);
    }
}
