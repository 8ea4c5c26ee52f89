//! `config.json`, and the files beside it.

use std::fs;

use residuum::{Example, Model, Repo, Result, analysis::token_losses};
use serde_json::{Value, json};

use crate::{
    altered, case,
    common::{Checkpoint, Tensor, assert_mentions, refusal},
    lay_over,
};

fn loss(model: &Model) -> f64 {
    token_losses(model, &[Example::new([5, 17, 42, 8, 9])], &|_, _| ()).unwrap().mean.mean
}

fn load_with(name: &str, settings: &Value) -> Result<Model> {
    Model::load(altered(&case(name), "config.json", settings).path())
}

#[test]
fn the_weights_are_those_that_the_config_names_also_in_a_saved_copy() {
    let repo = Repo::open(case("named-weights-file")).unwrap();
    let model = Model::from_repo(&repo).unwrap();
    assert!((loss(&model) - 4.99295).abs() < 1e-5);
    let copy = tempfile::tempdir().unwrap();
    model.save(&repo, copy.path().join("saved")).unwrap();
    assert_eq!(loss(&Model::load(copy.path().join("saved")).unwrap()), loss(&model));

    let naming = |file| {
        altered(&case("named-weights-file"), "config.json", &json!({"transformers_weights": file}))
    };
    let folder = naming("tuned.safetensors.index.json");
    assert_mentions(
        &refusal(Model::load(folder.path())),
        &["transformers_weights", "no such file"],
    );
    let index = json!({"weight_map": {"lm_head.weight": "tuned.safetensors"}});
    fs::write(folder.path().join("tuned.safetensors.index.json"), index.to_string()).unwrap();
    assert_eq!(loss(&Model::load(folder.path()).unwrap()), loss(&model));
    assert_mentions(&refusal(Model::load(naming("../model.safetensors").path())), &["inside"]);
}

/// The configs are from public repositories, and each has a key that those before it lack for its family.
#[test]
fn published_configs_are_read_as_far_as_their_weights() {
    let folder = tempfile::tempdir().unwrap();
    for config in include_str!("../fixtures/published-configs.jsonl").lines() {
        fs::write(folder.path().join("config.json"), config).unwrap();
        let message = refusal(Model::load(folder.path()));
        assert!(message.contains("there are no weights"), "{message}: {config}");
    }
}

#[test]
fn a_key_that_transformers_never_reads_matters_only_beside_remote_code() {
    let expected = loss(&Model::load(case("qwen3")).unwrap());
    let mut settings = json!({
        "unsloth_fixed": true, "_name_or_path": "a/b", "task_specific_params": {"x": 1}, "unset": null,
        "auto_map": {"AutoModelForCausalLM": "modeling.Qwen3ForCausalLM"},
    });
    assert_eq!(loss(&load_with("qwen3", &settings).unwrap()), expected);
    settings["scale_depth"] = 1.4.into();
    assert_mentions(&refusal(load_with("qwen3", &settings)), &["`scale_depth` is 1.4", "auto_map"]);
    settings["auto_map"] = json!({"AutoTokenizer": "a/b"});
    assert_eq!(loss(&load_with("qwen3", &settings).unwrap()), expected);
}

#[test]
fn remote_code_may_read_a_multimodal_models_inner_keys_too() {
    let mut checkpoint = Checkpoint::read("tests/reference/families/gemma3".as_ref());
    checkpoint.config = json!({"model_type": "gemma3", "text_config": checkpoint.config});
    lay_over(&mut checkpoint.config, &json!({"text_config": {"scale_depth": 2}}));
    checkpoint.load().unwrap();
    checkpoint.config["auto_map"] = json!({"AutoModel": "modeling.Model"});
    assert_mentions(&refusal(checkpoint.load()), &["text_config.scale_depth"]);
}

#[test]
fn a_key_that_transformers_reads_and_we_do_not_is_refused() {
    for (key, value) in [
        ("per_layer_config", json!({"1": {"rms_norm_eps": 1}})),
        ("configuration_files", json!(["config.4.0.0.json"])),
        ("final_logit_softcapping", json!(30)),
    ] {
        assert_mentions(&refusal(load_with("qwen3", &json!({key: value}))), &[key]);
    }
    let mut neox = Checkpoint::tiny("neox-parallel");
    neox.config["head_dim"] = 8.into();
    assert_mentions(&refusal(neox.load()), &["head_dim"]);
}

#[test]
fn only_a_layers_tensors_are_cut_off_with_it() {
    let mut checkpoint = Checkpoint::tiny("qwen3");
    checkpoint.tensors.insert("medusa_head.7.weight".into(), Tensor::new("F32", vec![1], [0.0]));
    assert_mentions(&refusal(checkpoint.load()), &["medusa_head.7.weight", "no place"]);
}

#[test]
fn pythons_infinity_passes_only_under_a_key_that_cannot_matter() {
    let folder = altered(&case("qwen3"), "config.json", &json!({"rms_norm_eps": null}));
    let path = folder.path().join("config.json");
    let config = fs::read_to_string(&path).unwrap();
    let limits = r#"{"note": "\" NaN", "limits": [-Infinity, NaN], "#;
    fs::write(&path, config.replacen('{', limits, 1)).unwrap();
    assert_eq!(Model::load(folder.path()).unwrap().dims().layers, 2);
    fs::write(&path, config.replace(r#""rms_norm_eps":null"#, r#""rms_norm_eps":NaN"#)).unwrap();
    assert_mentions(&refusal(Model::load(folder.path())), &["rms_norm_eps", "NaN"]);
}
