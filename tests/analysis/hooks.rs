//! Hooks that see a whole batch give the bits of the same changes as interventions.

use residuum::{
    Activations, Error, Intervention, Logits, Model, Result, Run, Site, SiteKind, Target,
    analysis::{all_logits, next_token_losses, run_with_hooks},
};

/// Between them, these have every kind of site.
const MODELS: [&str; 6] = [
    "tiny/gpt2-relu",
    "tiny/neox-parallel",
    "families/gemma2",
    "families/olmo2",
    "families/mixtral",
    "families/toy-attn-only",
];

const PROMPTS: [&[u32]; 2] = [&[5, 17, 21, 8], &[9, 3]];
const FACTOR: f32 = 0.75;

fn load(name: &str) -> Model {
    Model::load(format!("tests/reference/{name}")).unwrap()
}

fn shrink(_: Site, tables: &mut [Activations]) -> Result<()> {
    tables.iter_mut().flat_map(Activations::as_mut_slice).for_each(|value| *value *= FACTOR);
    Ok(())
}

fn assert_hooks_match_interventions(model: &Model, runs: &[Run], hooked: &[Site]) {
    // The stream between two layers has two names, and a read of the first precedes a hook on the second.
    let mut reads = model.all_sites();
    reads.retain(|site| site.kind() != SiteKind::ResidPost);
    let found = run_with_hooks(model, runs, hooked, &reads, shrink).unwrap();
    for (run, found) in runs.iter().zip(found) {
        let changes = hooked.iter().map(|&site| Intervention::scale(site, FACTOR));
        let expected = model.run(run.clone().with_all(changes).read_all(reads.clone())).unwrap();
        assert_eq!(&found.logits, expected.logits(), "hooks at {hooked:?}");
        for ((site, found), expected) in reads.iter().zip(&found.reads).zip(expected.reads()) {
            assert_eq!(found, expected, "{site} under hooks at {hooked:?}");
        }
    }
}

#[test]
fn hooks_at_any_sites_have_the_bits_of_interventions() {
    for model in MODELS.map(load) {
        let sites = model.all_sites();
        let traces = PROMPTS.map(|tokens| model.trace(tokens).unwrap());
        let runs = [Run::new(PROMPTS[0]).logits(Logits::All), Run::resume(&traces[1])];
        for stride in [1, 2, 3, 7] {
            let hooked: Vec<_> = sites.iter().copied().step_by(stride).collect();
            assert_hooks_match_interventions(&model, &runs, &hooked);
        }
        for &site in &sites {
            assert_hooks_match_interventions(&model, &runs, &[site]);
        }
    }
}

#[test]
fn a_models_standing_change_is_made_once_under_hooks() {
    let model = load(MODELS[0]);
    let steering = vec![0.5; model.dims().d_model];
    let steered = [SiteKind::ResidPre.at(1), SiteKind::Z.at(1)].map(Target::new);
    let model = model.under(steered.map(|target| target.steer(&steering[..]))).unwrap();
    let hooked = [SiteKind::Z.at(1), SiteKind::MlpOut.at(1)];
    assert_hooks_match_interventions(&model, &PROMPTS.map(Run::new), &hooked);
}

#[test]
fn each_hook_is_called_once_in_the_order_of_the_pass() {
    let model = load(MODELS[0]);
    let hooked = [SiteKind::MlpOut.at(1), SiteKind::Pattern.at(0), SiteKind::Embed.at(0)];
    let mut calls = Vec::new();
    let note = |site, tables: &mut [Activations]| {
        calls.push((site, tables.len()));
        Ok(())
    };
    run_with_hooks(&model, &PROMPTS.map(Run::new), &hooked, &[], note).unwrap();
    assert_eq!(calls, [(hooked[2], 2), (hooked[1], 2), (hooked[0], 2)]);
}

#[test]
fn a_hook_that_leaves_a_table_of_another_shape_is_refused() {
    let model = load(MODELS[0]);
    let cut = |_, tables: &mut [Activations]| {
        tables[0] = Activations::new(vec![0.0; 3], 3)?;
        Ok(())
    };
    let result = run_with_hooks(&model, &[Run::new(PROMPTS[0])], &[SiteKind::Z.at(0)], &[], cut);
    assert!(matches!(result, Err(Error::Input(_))));
}

#[test]
fn a_final_stream_gives_the_logits_of_the_run_and_their_losses() {
    let model = load("families/gemma2");
    let tokens = PROMPTS[0];
    let output =
        model.run(Run::new(tokens).read(SiteKind::Final.at(0)).logits(Logits::All)).unwrap();
    let stream = &output.reads()[0];
    assert_eq!(&all_logits(&model, &stream.rows().collect::<Vec<_>>()).unwrap(), output.logits());

    let losses = next_token_losses(&model, tokens, stream).unwrap();
    assert_eq!(losses.len(), tokens.len() - 1);
    for ((loss, logits), &next) in losses.iter().zip(output.logits().rows()).zip(&tokens[1..]) {
        let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
        assert!((loss - (total.ln() - f64::from(logits[next as usize]))).abs() < 1e-5);
    }
}
