//! The configs of autoencoders and transcoders.

use std::{fs, path::Path, process::Command};

use residuum::{
    Activations, At, Example, Experiment, Model, Repo, Source,
    analysis::sae::{Change, Sae, Transcoders, model_of},
    text::Tokenizer,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    altered, case,
    common::{Checkpoint, assert_mentions, distance, numbers, read_json, refusal},
};

/// Runs a command among the cases, and gives its result or else its message.
fn run(line: &str) -> Result<Value, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_residuum"));
    command.args(line.split(' ')).arg("--json").current_dir(case(""));
    let output = command.output().unwrap();
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8(output.stderr).unwrap())
}

fn evaluate(model: &str, dictionary: impl AsRef<Path>) -> Result<Value, String> {
    run(&format!(
        "sae eval --model {model} --sae {} --corpus text.txt",
        dictionary.as_ref().display()
    ))
}

#[track_caller]
fn assert_explains(result: &Value, share: f64) {
    let found = result["variance_explained"].as_f64().unwrap();
    assert!((found - share).abs() < 1e-4, "{found} is not {share}");
}

fn standard(settings: &Value) -> TempDir {
    altered("tests/reference/sae/standard".as_ref(), "cfg.json", settings)
}

#[test]
fn each_is_measured_at_the_site_that_its_files_mean() {
    let scope = "transcoders-vs-saes/gemma-scope-2b-pt-res/layer_1/width_16k/average_l0_8";
    for (folder, share) in [
        ("sparsify-gemma2/layers.1.self_attn", 0.9868),
        ("scope2-saved-by-saelens", 0.9690),
        (scope, 0.8976),
    ] {
        assert_explains(&evaluate("gemma2", folder).unwrap(), share);
    }
    assert_eq!(model_of(case(scope)).unwrap(), Some("google/gemma-2-2b".into()));
}

#[test]
fn what_is_trained_runs_on_its_own_model_unless_another_is_named() {
    let root = tempfile::tempdir().unwrap();
    for (name, what) in [("sae", "--site blocks.1.hook_resid_pre"), ("set", "--transcode all")] {
        let out = root.path().join(name);
        let shown = out.display();
        let sizes = "--features 16 -k 2 --steps 2 --batch 8";
        run(&format!("sae train --model qwen3 --corpus text.txt {what} {sizes} --out {shown}"))
            .unwrap();
        let implied = run(&format!("sae eval --sae {shown} --corpus text.txt")).unwrap();
        assert_eq!(implied["loss"], evaluate("qwen3", &out).unwrap()["loss"]);
        assert_eq!(implied["settings"]["model"], json!(case("qwen3").canonicalize().unwrap()));
        assert_ne!(implied["loss"], evaluate("gemma2", &out).unwrap()["loss"]);
    }
    for line in
        ["sae eval --sae topk-set --corpus text.txt", "graph --transcoders topk-set --prompt a"]
    {
        assert_mentions(&run(line).unwrap_err(), &["\"tiny\"", "--model"]);
    }
}

#[test]
fn a_short_name_and_a_checkpoint_give_the_hubs_id() {
    for (name, options, id) in [
        ("gpt2-small", json!({}), "openai-community/gpt2"),
        ("pythia-70m-deduped", json!({}), "EleutherAI/pythia-70m-deduped"),
        ("pythia-125m", json!({"checkpoint_value": 1000}), "EleutherAI/pythia-160m@step1000"),
        ("qwen2.5-0.5b-instruct", json!({}), "Qwen/Qwen2.5-0.5B-Instruct"),
        ("gelu-1l", json!({}), "NeelNanda/GELU_1L512W_C4_Code"),
        ("org/Own", json!({"revision": "v2"}), "org/Own@v2"),
    ] {
        let folder = standard(
            &json!({"metadata": {"model_name": name, "model_from_pretrained_kwargs": options}}),
        );
        assert_eq!(model_of(folder.path()).unwrap(), Some(id.into()));
    }
    assert_eq!(model_of("tests/reference/sae/standard").unwrap(), None);
}

#[test]
fn positions_that_training_left_out_are_neither_counted_nor_changed() {
    let model = Checkpoint::tiny("gpt2-relu").load().unwrap();
    let tokenizer = Tokenizer::load(&Repo::open("tests/fixtures/tokenizer").unwrap()).unwrap();
    let load = |metadata: &Value| {
        Sae::load(standard(&json!({"metadata": metadata})).path(), None).unwrap()
    };
    // The tokenizer's special token is 0. A later token changes no earlier row, so leaving out the
    // last three positions is to give the figures of the first four alone.
    let tokens = vec![5, 17, 42, 8, 0, 0, 0];
    let expected = load(&json!({})).evaluate(&model, &vec![tokens[..4].to_vec()], None).unwrap();
    let corpus = vec![tokens.clone()];
    let task = [Example::new(tokens).answer([3]).foil([4])];
    for metadata in [
        json!({"exclude_special_tokens": [0]}),
        json!({"exclude_special_tokens": true}),
        json!({"seqpos_slice": [4]}),
        json!({"seqpos_slice": [1, -4], "context_size": 8}),
    ] {
        let copy = tempfile::tempdir().unwrap();
        load(&metadata).save(copy.path().join("sae")).unwrap();
        let sae = Sae::load(copy.path().join("sae"), None).unwrap().for_tokenizer(&tokenizer);
        let found = sae.evaluate(&model, &corpus, None).unwrap();
        assert_eq!((found.positions, found.l0), (3, expected.l0), "{metadata}");
        assert_eq!(found.sae.variance_explained, expected.sae.variance_explained);
        assert_eq!(sae.triggers(&model, &corpus, &[0], 1).unwrap()[0].positions, 3);
        let everything =
            vec![(0..sae.features()).map(|feature| (feature, Change::Source)).collect()];
        let experiment = Experiment::new(&model, &task).source(Source::Zero);
        let measured =
            sae.splice(&model).unwrap().measure(&experiment, &everything, &At::last()).unwrap();
        assert_eq!(measured.cells[0], measured.baseline);
    }
    let unresolved = load(&json!({"exclude_special_tokens": true}));
    assert_mentions(&refusal(unresolved.evaluate(&model, &corpus, None)), &["for_tokenizer"]);
}

#[test]
fn a_transcoders_positions_and_first_token_are_those_of_its_training() {
    let with = |metadata| {
        altered(&case("scope2-saved-by-saelens"), "cfg.json", &json!({"metadata": metadata}))
    };
    let positions =
        |model: &str, folder: TempDir| evaluate(model, folder.path()).unwrap()["positions"].clone();
    assert_eq!(positions("gemma2", with(json!({"seqpos_slice": [11, null]}))), 50);
    let named =
        altered(&case("gemma2"), "tokenizer_config.json", &json!({"bos_token": "<|endoftext|>"}));
    let named = named.path().to_str().unwrap();
    assert_eq!(positions(named, with(json!({"prepend_bos": true}))), 61);
    assert_eq!(positions(named, with(json!({"prepend_bos": false}))), 60);
}

#[test]
fn sparsifys_run_names_the_model_and_the_tokens_that_it_left_out() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("layers.1.self_attn");
    let source = case("sparsify-gemma2/layers.1.self_attn");
    fs::rename(altered(&source, "cfg.json", &json!({})).keep(), &folder).unwrap();
    let run = json!({"sae": {}, "model": "org/own", "exclude_tokens": [7], "lr": 0.1});
    fs::write(root.path().join("config.json"), run.to_string()).unwrap();
    assert_eq!(model_of(&folder).unwrap(), Some("org/own".into()));
    let model = Model::load(case("gemma2")).unwrap();
    let found =
        Sae::load(&folder, None).unwrap().evaluate(&model, &vec![vec![1, 2, 7, 3, 4]], None);
    assert_eq!(found.unwrap().positions, 3);
}

#[test]
fn an_unknown_key_is_refused_by_name_and_those_of_training_pass() {
    let of_training = json!({
        "l1_coefficient": 8e-5, "lr": 4e-4, "b_dec_init_method": "mean", "use_ghost_grads": false,
        "wandb_project": "a", "tokens_per_buffer": 64, "hook_point_layer": 1, "metadata": {"my_note": "b"},
    });
    assert_eq!(Sae::load(standard(&of_training).path(), None).unwrap().features(), 96);
    let options = "model_from_pretrained_kwargs";
    for (settings, culprit) in [
        (json!({"input_scale": 2}), "input_scale"),
        (json!({"k": 3}), "`k`"),
        (json!({"model_kwargs": {"stop_at_layer": 1}}), "model_kwargs"),
        (
            json!({"activation_fn": "topk", "activation_fn_kwargs": {"k": 3, "signed": true}}),
            "signed",
        ),
        (json!({"metadata": {"hook_head_index": 1}}), "hook_head_index"),
        (json!({"metadata": {"hook_name_out": "blocks.1.hook_resid_post"}}), "hook_name_out"),
        (json!({"metadata": {options: {"refactor_factored_attn_matrices": true}}}), "refactor"),
        (json!({"metadata": {options: {"quantize": 4}}}), "quantize"),
    ] {
        assert_mentions(
            &refusal(Sae::load(standard(&settings).path(), None)),
            &["cfg.json", culprit],
        );
    }
    let model = Model::load(case("gemma2")).unwrap();
    let elsewhere =
        Sae::load(standard(&json!({"metadata": {"hf_hook_name": "layers.1.lora"}})).path(), None);
    assert_mentions(&refusal(elsewhere.unwrap().for_model(&model)), &["hf_hook_name", "lora"]);
    let fork =
        altered(&case("sparsify-gemma2/layers.1.self_attn"), "cfg.json", &json!({"n_targets": 2}));
    assert_mentions(&refusal(Sae::load(fork.path(), None)), &["n_targets"]);
    for (settings, culprit) in [
        (json!({"input_scale": 2}), "input_scale"),
        (json!({"architecture": "transcoder"}), "`threshold` has no place"),
        (json!({"architecture": "jumprelu_skip_transcoder"}), "`W_skip` is missing"),
        (json!({"d_sae": 47}), "other sizes"),
    ] {
        let folder = altered(&case("scope2-saved-by-saelens"), "cfg.json", &settings);
        assert_mentions(
            &refusal(Transcoders::load(folder.path(), &model, |_, _, _| ())),
            &[culprit],
        );
    }
}

#[test]
fn circuit_tracers_top_k_keeps_negative_values() {
    assert_eq!(evaluate("qwen3", "topk-set").unwrap()["each"][0]["l0"], 4.0);
    let model = Model::load(case("qwen3")).unwrap();
    let folder = tempfile::tempdir().unwrap();
    for name in ["layer_0.safetensors", "layer_1.safetensors"] {
        fs::copy(case("topk-set").join(name), folder.path().join(name)).unwrap();
    }
    let config = fs::read_to_string(case("topk-set/config.yaml")).unwrap();
    let load = |old: &str, new: &str| {
        fs::write(folder.path().join("config.yaml"), config.replace(old, new)).unwrap();
        Transcoders::load(folder.path(), &model, |_, _, _| ())
    };
    let row = Activations::new(vec![0.5; 16], 16).unwrap();
    let encode =
        |k: &str| load("k: 4", k).unwrap().require(0).unwrap().encode(&row).unwrap().remove(0);
    let mut all = encode("k: 1000");
    all.sort_by(|a, b| b.1.total_cmp(&a.1));
    all.pop();
    assert!(all.last().unwrap().1 < 0.0);
    all.sort_by_key(|&(feature, _)| feature);
    assert_eq!(encode(&format!("k: {}", all.len())), all);

    for (old, new, culprit) in [
        ("k: 4", "", "`k` is missing"),
        ("k: 4", "k: 4\ninput_scale: 2", "input_scale"),
        ("topk", "groupmax", "groupmax"),
        ("\"topk\"\nk: 4", "jump_relu", "threshold` is missing"),
    ] {
        assert_mentions(&refusal(load(old, new)), &[culprit]);
    }
}

/// The folder is as release 0.1.0 wrote it, and SAELens computed the outputs from it.
#[test]
fn a_trained_transcoder_is_written_as_saelens_opens_it() {
    let model = Model::load(case("qwen3")).unwrap();
    let set = Transcoders::load(case("trained-transcoder"), &model, |_, _, _| ()).unwrap();
    let expected = read_json(case("trained-transcoder/expected.json"));
    let input = numbers(&expected["input"]).into_iter().map(|value| value as f32).collect();
    let input = Activations::new(input, 16).unwrap();
    let features = [Vec::new(), set.require(1).unwrap().encode(&input).unwrap()];
    let output = set.reconstruct(1, &input, &features).unwrap();
    assert!(distance(output.as_slice(), &numbers(&expected["output"])) < 1e-5);

    let copy = tempfile::tempdir().unwrap();
    set.save(copy.path().join("set")).unwrap();
    for name in ["layer_1/cfg.json", "layer_1/sae_weights.safetensors"] {
        let [new, old] = [copy.path().join("set"), case("trained-transcoder")]
            .map(|root| fs::read(root.join(name)));
        assert!(new.unwrap() == old.unwrap(), "{name}");
    }
}
