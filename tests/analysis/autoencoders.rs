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

const KINDS: [&str; 11] = [
    "standard",
    "standard-no-input-bias",
    "topk",
    "topk-old-config",
    "jumprelu",
    "gated",
    "gated-constant-norm",
    "topk-layer-norm",
    "layer-norm",
    "constant-norm",
    "hook-z",
];

/// A folder that SAELens saved, with some input and what SAELens makes of it.
fn reference(kind: &str) -> std::path::PathBuf {
    let folders =
        ["tests/reference/sae", "tests/fixtures/sae"].map(|root| Path::new(root).join(kind));
    folders.into_iter().find(|folder| folder.exists()).unwrap()
}

/// The standard autoencoder's weights, under a config with only its sizes and some `settings`.
fn with_config(mut settings: Value) -> Sae {
    let folder = tempfile::tempdir().unwrap();
    let name = "sae_weights.safetensors";
    fs::copy(reference("standard").join(name), folder.path().join(name)).unwrap();
    settings["d_in"] = 48.into();
    settings["d_sae"] = 96.into();
    fs::write(folder.path().join("cfg.json"), settings.to_string()).unwrap();
    Sae::load(folder.path(), None).unwrap()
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
        let (sae, folder) =
            (Sae::load(reference(kind), None).unwrap(), tempfile::tempdir().unwrap());
        assert_matches(&sae, kind);
        sae.save(folder.path().join("own")).unwrap();
        assert_matches(&Sae::load(folder.path().join("own"), None).unwrap(), kind);
    }
}

/// Writes the TopK autoencoder as sparsify would, with some more `settings`.
fn write_as_sparsify(folder: &Path, mut settings: Value) {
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
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("sae.safetensors"), safetensors(&tensors, 0)).unwrap();
    for (key, value) in [("d_in", 48), ("k", 4), ("num_latents", 0), ("expansion_factor", 2)] {
        settings[key] = value.into();
    }
    fs::write(folder.join("cfg.json"), settings.to_string()).unwrap();
}

#[test]
fn sparsifys_layout_gives_the_same_features_at_the_site_that_its_folder_names() {
    let run = tempfile::tempdir().unwrap();
    for (name, site) in [
        ("embed_in", Some(SiteKind::Embed.at(0))),
        ("embed_tokens", Some(SiteKind::Embed.at(0))),
        ("gpt_neox.layers.2", Some(SiteKind::ResidPost.at(2))),
        ("h.1.mlp", Some(SiteKind::MlpRaw.at(1))),
        ("layers.1.mlp.down_proj", None),
    ] {
        write_as_sparsify(&run.path().join(name), json!({}));
        let sae = Sae::load(run.path().join(name), None).unwrap();
        assert_matches(&sae, "topk");
        assert_eq!((sae.site(), sae.prepends_bos()), (site, None));
    }
    let of_mlp = Sae::load(run.path().join("h.1.mlp"), None).unwrap();
    for (family, kind) in [("gpt2", SiteKind::MlpOut), ("gemma2", SiteKind::MlpRaw)] {
        let fitted = of_mlp.clone().for_model(&Spec::tiny(family).model()).unwrap();
        assert_eq!(fitted.site(), Some(kind.at(1)));
    }
}

#[test]
fn an_early_sparsify_transcoder_is_refused_by_its_runs_config_or_by_its_decoder() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("run/layers.1.mlp");
    write_as_sparsify(&folder, json!({"normalize_decoder": true}));
    assert_mentions(&refusal(Sae::load(&folder, None)), &["may be", "config.json"]);

    let run_config = root.path().join("run/config.json");
    fs::write(&run_config, r#"{"sae": {"k": 4}, "transcode": false}"#).unwrap();
    assert_matches(&Sae::load(&folder, None).unwrap(), "topk");
    fs::write(&run_config, r#"{"sae": {"k": 4}, "transcode": true}"#).unwrap();
    assert_mentions(&refusal(Sae::load(&folder, None)), &["this is a transcoder"]);
    let within = format!("{}:run/layers.1.mlp", root.path().display());
    assert_mentions(&refusal(Sae::load(within, None)), &["this is a transcoder"]);
}

#[test]
fn an_autoencoder_of_z_takes_a_row_for_each_head() {
    let rows = read_vectors(reference("hook-z").join("input.json")).unwrap();
    let by_head = Activations::new(rows.as_slice().to_vec(), 12).unwrap();
    let widths = ["hook-z", "gated"]
        .map(|kind| Sae::load(reference(kind), None).unwrap().join_heads(by_head.clone()).width());
    assert_eq!(widths, [48, 12]);
}

#[test]
fn a_config_from_before_version_6_prepends_the_token_unless_it_says_otherwise() {
    let configs = [json!({}), json!({"prepend_bos": false}), json!({"metadata": {}})];
    assert_eq!(
        configs.map(|config| with_config(config).prepends_bos()),
        [Some(true), Some(false), None]
    );
}

#[test]
fn a_scaling_factor_that_no_file_holds_is_asked_for_and_then_used_as_saelens_does() {
    let folder = reference("expected-average");
    assert_mentions(&refusal(Sae::load(&folder, None)), &["expected_average_only_in", "factor"]);
    assert_matches(&Sae::load(&folder, Some(0.25)).unwrap(), "expected-average");
    assert_mentions(&refusal(Sae::load(&folder, Some(0.0))), &["above 0"]);
    assert_mentions(&refusal(Sae::load(reference("topk"), Some(2.0))), &["takes no"]);
}

#[test]
fn the_stream_is_centred_where_saelens_had_it_centred_in_training() {
    let [layer_norm, rms_norm] = ["gpt2", "llama"].map(|family| Spec::tiny(family).model());
    let options = "model_from_pretrained_kwargs";
    let version = "sae_lens_training_version";
    for (config, is_centred) in [
        (json!({}), true),
        (json!({version: "3.9.0"}), true),
        (json!({version: "3.19.1", options: {}}), true),
        (json!({version: "3.0.0", options: {"center_writing_weights": false}}), false),
        (json!({version: "3.19.2"}), false),
        (json!({version: null, options: {}}), false),
        (json!({version: "5.1.0", options: {"center_writing_weights": true}}), true),
        (json!({"metadata": {"sae_lens_version": "6.0.0"}}), false),
        (json!({"metadata": {"sae_lens_version": "6.1.0", version: "2.1.3"}}), true),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let sae = with_config(config.clone());
        sae.save(folder.path().join("copy")).unwrap();
        for sae in [sae, Sae::load(folder.path().join("copy"), None).unwrap()] {
            let centres = |model: &Model, kind: SiteKind| {
                sae.clone().at(kind.at(1)).for_model(model).unwrap().is_centred()
            };
            assert_eq!(centres(&layer_norm, SiteKind::MlpOut), is_centred, "{config}");
            assert!(!centres(&rms_norm, SiteKind::MlpOut) && !centres(&layer_norm, SiteKind::Q));
        }
    }

    let corpus = corpus(&layer_norm, 2);
    let early = with_config(json!({})).at(SiteKind::ResidPre.at(1));
    let evaluate = |sae: Sae| sae.evaluate(&layer_norm, &corpus, None).unwrap();
    assert_eq!(evaluate(early.clone()), evaluate(early.clone().centred(true)));
    assert_ne!(evaluate(early.clone()), evaluate(early.centred(false)));
}

#[test]
fn an_early_autoencoder_of_z_sees_it_as_with_the_values_bias_folded_away() {
    // The first layer's norm and values without their biases are what TransformerLens would run.
    // Queries and keys must not notice, so the check is at the first position, which sees only itself.
    let mut checkpoint = Spec::tiny("gpt2").checkpoint();
    let model = checkpoint.load().unwrap();
    for end in ["h.0.ln_1.bias", "h.0.attn.c_attn.bias"] {
        let name = checkpoint.tensors.keys().find(|name| name.ends_with(end)).unwrap().clone();
        checkpoint.edit(&name, |bias| bias.fill(0.0));
    }
    let site = SiteKind::Z.at(0);
    let z = |model: &Model| model.trace(&[5]).unwrap().activations(site).unwrap().clone();
    let folded = z(&checkpoint.load().unwrap());

    let early = with_config(json!({"hook_point": "blocks.0.attn.hook_z"}));
    let expected = early.reconstruct(&folded).unwrap().1;
    assert_mentions(&refusal(early.splice(&model)), &["for_model"]);
    let rebuilt = early.for_model(&model).unwrap().reconstruct(&z(&model)).unwrap().1;
    let error = |rebuilt: &Activations, rows: &Activations| -> Vec<f32> {
        rebuilt.as_slice().iter().zip(rows.as_slice()).map(|(new, old)| new - old).collect()
    };
    assert_near(&error(&rebuilt, &z(&model)), &error(&expected, &folded), 1e-4);
}

#[test]
fn under_normalisation_a_feature_is_changed_at_the_size_of_its_row() {
    let model = Checkpoint::tiny("gpt2-relu").load().unwrap();
    let task = task(&model, 1);
    let experiment = Experiment::new(&model, &task).source(Source::Zero);
    for kind in ["gated-constant-norm", "topk-layer-norm"] {
        let sae = Sae::load(reference(kind), None).unwrap();
        let splice = sae.splice(&model).unwrap();
        let site = sae.site().unwrap();
        let trace = model.trace(&task[0].clean).unwrap();
        let (feature, _) = sae.encode(trace.activations(site).unwrap()).unwrap().pop().unwrap()[0];

        // The row moves by as much as its reconstruction does when the feature is left out.
        let last_row = |keeps_error: bool, dropped: Option<usize>| {
            let change = splice.keep_error(keeps_error).intervention(move |_, active| {
                active.retain(|&(feature, _)| Some(feature) != dropped)
            });
            let output = model.run(Run::new(&task[0].clean).with(change).read(site)).unwrap();
            output.activations(site).unwrap().rows().last().unwrap().to_vec()
        };
        let shift = |keeps_error: bool| -> Vec<f32> {
            let without = last_row(keeps_error, Some(feature));
            without.iter().zip(last_row(keeps_error, None)).map(|(new, old)| new - old).collect()
        };
        assert_near(&shift(true), &shift(false), 1e-5);

        let cells = [vec![residuum::Target::new(site).at(At::last()).steer(shift(false))]];
        let measured = splice.measure(&experiment, &[vec![(feature, Change::Source)]], &At::last());
        assert_near(&means(&measured.unwrap()), &means(&experiment.measure(&cells).unwrap()), 1e-5);
        let estimated = splice.estimate(&experiment, &At::last(), 1).unwrap().cells[feature].mean;
        let steered = residuum::analysis::estimate(&experiment, &cells, 1).unwrap();
        assert_near(&[estimated], &means(&steered), 1e-5);
    }
}

#[test]
fn another_kind_or_setting_is_refused_by_name() {
    let settings: [(&str, Value); 6] = [
        ("architecture", json!("matching_pursuit")),
        ("normalize_activations", json!("covariance_whitening")),
        ("normalize_activations", json!(true)),
        ("hook_point_head_index", json!(3)),
        ("transcode", json!(true)),
        ("activation_fn_str", json!("tanh-relu")),
    ];
    for (key, value) in settings {
        let (folder, mut config) =
            (tempfile::tempdir().unwrap(), read_json(reference("topk").join("cfg.json")));
        config[key] = value.clone();
        fs::write(folder.path().join("cfg.json"), config.to_string()).unwrap();
        assert_mentions(&refusal(Sae::load(folder.path(), None)), &[key, &value.to_string()]);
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
        let sae = Sae::load(folder.path(), None).unwrap();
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
        Sae::load(reference("standard"), None).unwrap().at(SiteKind::ResidPre.at(1)),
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
