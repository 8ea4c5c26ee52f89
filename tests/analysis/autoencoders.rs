//! Sparse autoencoders.

use std::{collections::BTreeMap, fs, path::Path};

use residuum::{
    Activations, At, Experiment, Intervention, Model, Run, SiteKind, Source,
    analysis::sae::{Change, Sae, Training, train},
    text::read_vectors,
};
use serde_json::{Value, json};

use crate::{
    assert_near,
    common::{Checkpoint, Spec, Tensor, assert_mentions, numbers, read_json, refusal, safetensors},
    corpus, means, quiet, superposition, task,
};

const KINDS: [&str; 5] =
    ["standard", "standard-no-input-bias", "topk", "topk-old-config", "jumprelu"];

fn reference(kind: &str) -> std::path::PathBuf {
    Path::new("tests/reference/sae").join(kind)
}

fn assert_matches(sae: &Sae, kind: &str) {
    let (active, rebuilt) =
        sae.reconstruct(&read_vectors(reference(kind).join("input.json")).unwrap()).unwrap();
    let mut features = vec![0.0; active.len() * sae.features()];
    for (row, active) in features.chunks_mut(sae.features()).zip(active) {
        active.into_iter().for_each(|(feature, value)| row[feature] = value);
    }
    let expected = read_json(reference(kind).join("expected.json"));
    assert_near(&features, &numbers(&expected["features"]), 1e-4);
    assert_near(rebuilt.as_slice(), &numbers(&expected["reconstruction"]), 1e-4);
}

#[test]
fn each_kind_matches_saelens_before_and_after_saving() {
    for kind in KINDS {
        let (sae, folder) = (Sae::load(reference(kind)).unwrap(), tempfile::tempdir().unwrap());
        assert_matches(&sae, kind);
        sae.save(folder.path().join("own")).unwrap();
        assert_matches(&Sae::load(folder.path().join("own")).unwrap(), kind);
    }
}

#[test]
fn sparsifys_layout_gives_the_same_features() {
    let bytes = fs::read(reference("topk").join("sae_weights.safetensors")).unwrap();
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let tensor = |name| {
        let view = file.tensor(name).unwrap();
        Tensor { dtype: "F32".into(), shape: view.shape().into(), bytes: view.data().into() }
    };
    let encoder = tensor("W_enc").values();
    let turned =
        Tensor::new("F32", vec![96, 48], (0..96 * 48).map(|at| encoder[at % 48 * 96 + at / 48]));
    let rest = [("encoder.bias", "b_enc"), ("W_dec", "W_dec"), ("b_dec", "b_dec")]
        .map(|(new, old)| (new, tensor(old)));
    let tensors: BTreeMap<_, _> = rest
        .into_iter()
        .chain([("encoder.weight", turned)])
        .map(|(name, own)| (name.to_owned(), own))
        .collect();
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("sae.safetensors"), safetensors(&tensors, 0)).unwrap();
    fs::write(
        folder.path().join("cfg.json"),
        r#"{"d_in": 48, "k": 4, "num_latents": 0, "expansion_factor": 2}"#,
    )
    .unwrap();
    assert_matches(&Sae::load(folder.path()).unwrap(), "topk");
}

#[test]
fn another_kind_or_setting_is_refused_by_name() {
    let settings: [(&str, Value); 4] = [
        ("architecture", json!("gated")),
        ("normalize_activations", json!("layer_norm")),
        ("transcode", json!(true)),
        ("activation_fn_str", json!("tanh-relu")),
    ];
    for (key, value) in settings {
        let (folder, mut config) =
            (tempfile::tempdir().unwrap(), read_json(reference("topk").join("cfg.json")));
        config[key] = value.clone();
        fs::write(folder.path().join("cfg.json"), config.to_string()).unwrap();
        assert_mentions(&refusal(Sae::load(folder.path())), &[key, &value.to_string()]);
    }
}

#[test]
fn rescaling_counts_a_feature_in_lengths_of_its_direction() {
    let (folder, mut config) =
        (tempfile::tempdir().unwrap(), read_json(reference("topk").join("cfg.json")));
    let name = "sae_weights.safetensors";
    fs::copy(reference("topk").join(name), folder.path().join(name)).unwrap();
    let rows = read_vectors(reference("topk").join("input.json")).unwrap();
    // With every feature allowed, only their units differ.
    config["k"] = 96.into();
    let [(plain, (old, before)), (_, (new, after))] = [false, true].map(|rescales| {
        config["rescale_acts_by_decoder_norm"] = rescales.into();
        fs::write(folder.path().join("cfg.json"), config.to_string()).unwrap();
        let sae = Sae::load(folder.path()).unwrap();
        let found = sae.reconstruct(&rows).unwrap();
        (sae, found)
    });
    assert_near(after.as_slice(), before.as_slice(), 1e-4);
    let length = plain.direction(old[0][0].0).unwrap().iter().map(|x| x * x).sum::<f32>().sqrt();
    assert_near(&[new[0][0].1], &[old[0][0].1 * length], 1e-5);
}

fn spliced() -> (Model, Sae) {
    (
        Checkpoint::tiny("gpt2-relu").load().unwrap(),
        Sae::load(reference("standard")).unwrap().at(SiteKind::ResidPre.at(1)),
    )
}

#[test]
fn with_its_error_term_a_splice_changes_nothing_and_without_it_gives_the_reconstruction() {
    let ((model, sae), tokens) = (spliced(), [5, 6, 7]);
    let (splice, site, trace) =
        (sae.splice(&model).unwrap(), sae.site().unwrap(), model.trace(&tokens).unwrap());
    let logits =
        |change| model.run(Run::new(&tokens).with(change)).unwrap().logits().as_slice().to_vec();
    assert_eq!(logits(splice.intervention(|_, _| ())), model.logits(&tokens).unwrap());
    let rebuilt: Activations = sae.reconstruct(trace.activations(site).unwrap()).unwrap().1;
    assert_near(
        &logits(splice.keep_error(false).intervention(|_, _| ())),
        &logits(Intervention::patch(site, &rebuilt)),
        1e-5,
    );
}

#[test]
fn changing_a_feature_moves_the_site_along_its_direction() {
    let (model, sae) = spliced();
    let (task, splice, site) = (task(&model, 1), sae.splice(&model).unwrap(), sae.site().unwrap());
    let [own, donor] = [&task[0].clean, task[0].corrupt.as_ref().unwrap()].map(|tokens| {
        sae.encode(model.trace(tokens).unwrap().activations(site).unwrap()).unwrap().pop().unwrap()
    });
    let (feature, value) = own[3];
    let theirs = donor.iter().find(|other| other.0 == feature).map_or(0.0, |other| other.1);
    for (source, change, new) in [
        (Source::Zero, Change::Source, 0.0),
        (Source::Corrupt, Change::Source, theirs),
        (Source::Zero, Change::Scale(3.0), 3.0 * value),
    ] {
        let experiment = Experiment::new(&model, &task).source(source);
        let shift: Vec<_> =
            sae.direction(feature).unwrap().iter().map(|x| x * (new - value)).collect();
        let cells = [vec![residuum::Target::new(site).at(At::last()).steer(shift)]];
        let found = splice.measure(&experiment, &[vec![(feature, change)]], &At::last()).unwrap();
        assert_near(&means(&found), &means(&experiment.measure(&cells).unwrap()), 1e-5);
        if change == Change::Source {
            let slope = means(&residuum::analysis::estimate(&experiment, &cells, 1).unwrap());
            assert_near(
                &[splice.estimate(&experiment, &At::last(), 1).unwrap().cells[feature].mean],
                &slope,
                1e-5,
            );
        }
    }
}

#[test]
fn training_that_is_stopped_goes_on_to_the_same_bits_and_beats_pca() {
    let (model, folder) = (Spec::tiny("llama").model(), tempfile::tempdir().unwrap());
    let (corpus, site, state) =
        (corpus(&model, 60), SiteKind::ResidPre.at(1), folder.path().join("state"));
    let mut settings = Training::default();
    (settings.features, settings.active, settings.steps, settings.batch) = (Some(96), 4, 300, 64);
    // Several buffers make a round of the corpus.
    (settings.rate, settings.save_every, settings.buffer) = (0.01, 70, 500 * 48 * 4);
    let whole = train(&model, &corpus, site, &settings, None, &quiet).unwrap();

    let kill = |done, _| assert!(done < 160, "stopped");
    let first = std::panic::AssertUnwindSafe(|| {
        train(&model, &corpus, site, &settings, Some(&state), &kill)
    });
    assert!(std::panic::catch_unwind(first).is_err());
    let resumed =
        train(&model, &corpus, site, &settings, Some(&state), &|done, _| assert!(done >= 140))
            .unwrap();
    assert!((0..96).all(|feature| resumed.direction(feature).unwrap() == whole.direction(feature).unwrap()));
    settings.seed = 1;
    assert_mentions(
        &refusal(train(&model, &corpus, site, &settings, Some(&state), &quiet)),
        &["state"],
    );

    let found = whole.evaluate(&model, &corpus, Some(&corpus)).unwrap();
    assert_eq!((found.positions, found.l0), (60 * 23, 4.0));
    assert!(
        found.sae.variance_explained > found.pca.unwrap().variance_explained + 0.2,
        "{found:?}"
    );
}

#[test]
fn an_autoencoder_recovers_features_that_single_neurons_mix() {
    let found = superposition::study(24, 48, 1500).unwrap();
    assert!(
        found.by_autoencoder >= 0.9 && found.by_neurons == 0.0,
        "{} {}",
        found.by_autoencoder,
        found.by_neurons
    );
}
