//! Gemma Scope's autoencoders. `tests/fixtures/gemma-scope/make.py` made the files.

use std::{fs, path::Path};

use residuum::{Result, SiteKind, analysis::sae::Sae, text::read_vectors};
use serde_json::{Value, json};

use crate::common::{Random, Spec, assert_mentions, distance, numbers, read_json, refusal};

const FIXTURES: &str = "tests/fixtures/gemma-scope";

fn fixture(name: &str) -> Vec<u8> {
    fs::read(Path::new(FIXTURES).join(name)).unwrap()
}

fn load(folder: &str, files: &[(&str, &[u8])]) -> Result<Sae> {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join(folder);
    fs::create_dir_all(&folder).unwrap();
    for (name, bytes) in files {
        fs::write(folder.join(name), bytes).unwrap();
    }
    Sae::load(folder, None)
}

/// The second release's files, with some settings of the config replaced.
fn with_settings(settings: &Value) -> Result<Sae> {
    let mut config = read_json(Path::new(FIXTURES).join("config.json"));
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let config = config.to_string();
    let weights = fixture("params.safetensors");
    load("renamed", &[("params.safetensors", &weights), ("config.json", config.as_bytes())])
}

fn cases() -> Vec<Value> {
    read_json(Path::new(FIXTURES).join("expected.json"))["cases"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_matches(sae: &Sae, case: &Value) {
    assert_eq!(sae.site(), Some(case["site"].as_str().unwrap().parse().unwrap()));
    assert_eq!(sae.prepends_bos(), Some(true));
    let rows = read_vectors(Path::new(FIXTURES).join("input.json")).unwrap();
    let (active, reconstruction) = sae.reconstruct(&rows).unwrap();
    let mut features = vec![0.0; active.len() * sae.features()];
    for (row, active) in features.chunks_mut(sae.features()).zip(active) {
        active.into_iter().for_each(|(feature, value)| row[feature] = value);
    }
    assert!(distance(&features, &numbers(&case["features"])) < 1e-5);
    assert!(distance(reconstruction.as_slice(), &numbers(&case["reconstruction"])) < 1e-5);
}

#[test]
fn published_folders_give_the_site_and_the_features_of_saelens() {
    for case in cases() {
        let folder = case["folder"].as_str().unwrap();
        if folder.starts_with("gemma-scope-2-") {
            let weights = fixture("params.safetensors");
            assert_matches(&load(folder, &[("params.safetensors", &weights)]).unwrap(), &case);
            continue;
        }
        let (repository, inner) = folder.split_once('/').unwrap();
        let in_cache = format!("models--google--{repository}/snapshots/0123abcd/{inner}");
        for (folder, name) in [(folder, "params.npz"), (&in_cache, "compressed.npz")] {
            let sae = load(folder, &[("params.npz", &fixture(name))]).unwrap();
            assert_matches(&sae, &case);
            let saved = tempfile::tempdir().unwrap();
            sae.save(saved.path().join("sae")).unwrap();
            assert_matches(&Sae::load(saved.path().join("sae"), None).unwrap(), &case);
        }
    }
}

#[test]
fn a_config_gives_the_site_wherever_the_folder_is() {
    let hook_points = [
        "model.layers.13.output",
        "model.layers.7.self_attn.o_proj.input",
        "model.layers.2.post_feedforward_layernorm.output",
    ];
    for (hook_point, case) in hook_points.into_iter().zip(&cases()[4..]) {
        let settings = json!({"hf_hook_point_in": hook_point, "hf_hook_point_out": hook_point});
        assert_matches(&with_settings(&settings).unwrap(), case);
    }
}

#[test]
fn a_transcoder_is_refused_and_so_is_what_may_be_one() {
    let weights = fixture("params.npz");
    let folder = "gemma-scope-2b-pt-transcoders/layer_0/width_16k/average_l0_76";
    assert_mentions(&refusal(load(folder, &[("params.npz", &weights)])), &["transcoder"]);
    for (settings, culprit) in [
        (json!({"type": "transcoder"}), "`type`"),
        (json!({"type": "crosscoder"}), "`type`"),
        (json!({"hf_hook_point_out": "model.layers.14.output"}), "`type`"),
        (json!({"input_scale": 2}), "input_scale"),
        (json!({"architecture": "topk"}), "architecture"),
    ] {
        assert_mentions(&refusal(with_settings(&settings)), &["config.json", culprit]);
    }
    // Only the folder that holds the layers' folders says what they are.
    for folder in [
        "mlp/mine",
        "mlp/layer_0",
        "gemma-scope-2b-pt-res/old/layer_0",
        "transcoders-vs-saes/layer_0",
    ] {
        let moved = load(folder, &[("params.npz", &weights)]).unwrap();
        let model = Spec { d_model: moved.width(), ..Spec::tiny("gemma2") }.model();
        assert_mentions(&refusal(moved.clone().for_model(&model)), &["or a transcoder"]);
        let at = |kind: SiteKind| moved.clone().at(kind.at(0)).for_model(&model);
        assert_mentions(&refusal(at(SiteKind::MlpOut)), &["or a transcoder"]);
        assert_eq!(at(SiteKind::ResidPost).unwrap().site(), Some(SiteKind::ResidPost.at(0)));
    }
}

#[test]
fn a_damaged_archive_is_refused_by_name() {
    let load = |bytes: &[u8]| load("sae", &[("params.npz", bytes)]);
    assert_mentions(&refusal(load(&fixture("objects.npz"))), &["W_enc.npy", "floats"]);
    assert_mentions(&refusal(load(&fixture("params.npz")[..900])), &["params.npz", "cut off"]);
    let mut random = Random::new(0);
    let mut refused = 0;
    for name in ["params.npz", "compressed.npz"] {
        let whole = fixture(name);
        for _ in 0..500 {
            let mut bytes = whole.clone();
            bytes[random.below(whole.len())] = random.pick(b"\0\xff9(-'");
            if let Err(error) = load(&bytes) {
                assert_mentions(&error.to_string(), &["params.npz"]);
                refused += 1;
            }
        }
    }
    assert!(refused > 200, "only {refused} were refused");
}
