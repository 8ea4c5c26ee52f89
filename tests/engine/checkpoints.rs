//! Checkpoints as users bring them.

use std::fs;

use residuum::{Error, Logits, Model, Run, reference, top_tokens};
use serde_json::{Value, json};

use crate::common::{
    Checkpoint, Spec, TINY, Tensor, assert_mentions, back_ends, distance, ids, numbers, read_json,
    refusal,
};

fn logits(checkpoint: &Checkpoint) -> Vec<f32> {
    checkpoint.load().unwrap().logits(&[3, 1, 4, 1, 5, 9, 2, 6, 53, 58, 9, 79]).unwrap()
}

/// A tiny checkpoint with some settings replaced. Null removes one.
fn with_settings(name: &str, settings: &Value) -> Checkpoint {
    let mut checkpoint = Checkpoint::tiny(name);
    let config = checkpoint.config.as_object_mut().unwrap();
    for (key, value) in settings.as_object().unwrap() {
        if value.is_null() {
            config.remove(key)
        } else {
            config.insert(key.clone(), value.clone())
        };
    }
    checkpoint
}

#[test]
fn the_tiny_checkpoints_give_the_logits_of_transformers() {
    for name in TINY {
        let model = Model::load(format!("tests/reference/tiny/{name}")).unwrap();
        let expected = read_json(format!("tests/reference/tiny/{name}/expected.json"));
        let (tokens, expected) = (ids(&expected["tokens"]), numbers(&expected["logits"]));
        let plain =
            distance(&reference::forward(&model, &tokens, |_, _| {}).unwrap().concat(), &expected);
        assert!(plain < 1e-12, "{name}: the plain model is off by {plain:e}");
        for model in back_ends(&model) {
            let error = distance(
                model.run(Run::new(&tokens).logits(Logits::All)).unwrap().logits().as_slice(),
                &expected,
            );
            println!("{name} on {}: {error:.1e}", model.isa());
            assert!(error < 3e-5, "{name} on {}: off by {error:e}", model.isa());
        }
    }
}

#[test]
fn neither_alignment_nor_stored_type_nor_sharding_changes_a_bit() {
    for name in TINY {
        let mut checkpoint = Checkpoint::tiny(name);
        let stored = Model::load(format!("tests/reference/tiny/{name}")).unwrap();
        let expected = stored.logits(&[3, 1, 4, 1, 5, 9, 2, 6, 53, 58, 9, 79]).unwrap();
        for misalignment in 0..4 {
            checkpoint.misalignment = misalignment;
            assert_eq!(logits(&checkpoint), expected);
        }
        checkpoint
            .tensors
            .values_mut()
            .for_each(|tensor| *tensor = Tensor::new("F32", tensor.shape.clone(), tensor.values()));
        assert_eq!(logits(&checkpoint), expected);
    }
}

#[test]
fn names_load_without_their_prefix_and_beside_stored_buffers() {
    for (name, prefix, buffers) in [
        ("gpt2-relu", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        (
            "neox-parallel",
            "gpt_neox.",
            ["layers.0.attention.bias", "layers.1.attention.rotary_emb.inv_freq"],
        ),
        ("qwen2", "model.", ["layers.0.self_attn.rotary_emb.inv_freq", "rotary_emb.inv_freq"]),
    ] {
        let mut checkpoint = Checkpoint::tiny(name);
        let expected = logits(&checkpoint);
        checkpoint.tensors = checkpoint
            .tensors
            .into_iter()
            .map(|(name, tensor)| (name.replace(prefix, ""), tensor))
            .collect();
        for buffer in buffers {
            checkpoint.tensors.insert(
                buffer.into(),
                Tensor { dtype: "BOOL".into(), shape: vec![1, 1, 2, 2], bytes: vec![1; 4] },
            );
        }
        assert_eq!(logits(&checkpoint), expected);
    }
}

#[test]
fn the_attention_projections_bias_is_no_buffer() {
    let mut checkpoint = Checkpoint::tiny("gpt2-relu");
    let before = logits(&checkpoint);
    checkpoint.edit("transformer.h.0.attn.c_attn.bias", |bias| bias.fill(0.0));
    assert!(distance(&logits(&checkpoint), &before) > 1e-2);
}

#[test]
fn old_spellings_of_rotary_settings_give_the_same_logits() {
    let scaling = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16});
    for (name, old) in [
        (
            "llama3-sharded",
            json!({"rope_parameters": null, "rope_theta": 500_000, "rope_scaling": scaling}),
        ),
        (
            "neox-parallel",
            json!({"rope_parameters": null, "rotary_pct": 0.5, "rotary_emb_base": 10_000}),
        ),
        (
            "qwen2",
            json!({"rope_parameters": null, "rope_theta": 10_000, "layer_types": null, "sliding_window": 4}),
        ),
    ] {
        assert_eq!(logits(&with_settings(name, &old)), logits(&Checkpoint::tiny(name)), "{name}");
    }
    let old = with_settings(
        "neox-parallel",
        &json!({"rope_parameters": null, "rotary_pct": 0.5, "rotary_emb_base": 50}),
    );
    let new = with_settings(
        "neox-parallel",
        &json!({"rope_parameters": {"partial_rotary_factor": 0.5, "rope_theta": 50}}),
    );
    assert_eq!(logits(&old), logits(&new));
    assert_ne!(logits(&old), logits(&Checkpoint::tiny("neox-parallel")));
}

/// The fixture holds the last position's logits from transformers 5.23, for each changed config.
#[test]
fn a_rotary_setting_counts_only_where_transformers_reads_it() {
    let fixture = read_json("tests/fixtures/rotary-spellings.json");
    for case in fixture["cases"].as_array().unwrap() {
        let checkpoint = with_settings(case["checkpoint"].as_str().unwrap(), &case["settings"]);
        let logits = checkpoint.load().unwrap().logits(&ids(&fixture["tokens"])).unwrap();
        let error = distance(&logits, &numbers(&case["logits"]));
        assert!(error < 3e-5, "{}: off by {error:e}", case["settings"]);
    }
}

#[test]
fn qwens_window_applies_to_the_layers_that_the_config_names() {
    let listed = json!({"use_sliding_window": true, "sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"]});
    let counted = json!({"use_sliding_window": true, "sliding_window": 4, "layer_types": null, "max_window_layers": 1});
    assert_eq!(logits(&with_settings("qwen2", &listed)), logits(&with_settings("qwen2", &counted)));
    let trace = with_settings("qwen2", &listed).load().unwrap().trace(&[7; 9]).unwrap();
    let seen = |layer| {
        let pattern = trace.activations(residuum::SiteKind::Pattern.at(layer)).unwrap();
        pattern.get(8).unwrap()[..9].iter().filter(|&&weight| weight > 0.0).count()
    };
    assert_eq!((seen(0), seen(1)), (9, 4));
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    for (name, settings, culprit) in [
        ("qwen2", json!({"model_type": "mamba"}), "model_type"),
        ("qwen2", json!({"hidden_act": "relu2"}), "hidden_act"),
        ("gpt2-relu", json!({"activation_function": "quick_gelu"}), "activation_function"),
        (
            "gpt2-relu",
            json!({"scale_attn_by_inverse_layer_idx": true}),
            "scale_attn_by_inverse_layer_idx",
        ),
        ("gpt2-relu", json!({"scale_attn_weights": false}), "scale_attn_weights"),
        ("gpt2-relu", json!({"add_cross_attention": true}), "add_cross_attention"),
        ("qwen3", json!({"quantization_config": {"quant_method": "fp8"}}), "quantization_config"),
        (
            "qwen3",
            json!({"rope_parameters": {"rope_type": "proportional", "factor": 4}}),
            "rope_parameters.rope_type",
        ),
        (
            "qwen3",
            json!({"rope_parameters": null, "rope_scaling": {"type": "proportional", "factor": 2}}),
            "rope_scaling.type",
        ),
        (
            "qwen3",
            json!({"rope_parameters": null, "rope_scaling": {"factor": 2}}),
            "rope_scaling.factor",
        ),
        ("llama3-sharded", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("qwen3", json!({"layer_types": ["full_attention", "linear_attention"]}), "layer_types"),
        ("llama3-sharded", json!({"rope_interleaved": true}), "rope_interleaved"),
    ] {
        let result = with_settings(name, &settings).load();
        assert!(
            matches!(&result, Err(Error::Unsupported { setting, .. }) if setting == culprit),
            "{settings}: {result:?}"
        );
    }
}

#[test]
fn a_known_family_loads_beside_remote_code_and_an_unknown_one_does_not() {
    let mut settings = json!({"auto_map": {"AutoModelForCausalLM": "modeling.Custom"}});
    assert_eq!(logits(&with_settings("qwen2", &settings)), logits(&Checkpoint::tiny("qwen2")));
    settings["model_type"] = "custom".into();
    assert_mentions(&refusal(with_settings("qwen2", &settings).load()), &["model_type", "custom"]);
}

#[test]
fn a_config_at_odds_with_itself_or_the_weights_says_how() {
    for (name, settings, parts) in [
        ("gpt2-relu", json!({"n_layer": 1_000_000_000}), ["n_layer", "limit is 1024"]),
        ("gpt2-relu", json!({"n_layer": 3}), ["h.2.ln_1.weight", "missing"]),
        ("gpt2-relu", json!({"n_inner": 80}), ["mlp.c_fc.weight` has shape [48, 88]", "[48, 80]"]),
        ("gpt2-relu", json!({"n_head": 0}), ["n_head", "at least 1"]),
        ("gpt2-relu", json!({"n_head": 5}), ["n_embd", "multiple"]),
        ("gpt2-relu", json!({"n_embd": "48"}), ["n_embd", "whole number"]),
        ("gpt2-relu", json!({"vocab_size": null}), ["vocab_size", "missing"]),
        ("gpt2-relu", json!({"tie_word_embeddings": false}), ["lm_head.weight", "missing"]),
        ("qwen2", json!({"rope_theta": 5}), ["`rope_theta` is 5", "rope_parameters.rope_theta"]),
        ("qwen2", json!({"num_key_value_heads": 3}), ["num_key_value_heads", "multiple"]),
        ("qwen2", json!({"model_type": "llama"}), ["k_proj.bias", "no place"]),
        (
            "qwen3",
            json!({"max_position_embeddings": 1_u64 << 40}),
            ["max_position_embeddings", "limit"],
        ),
        (
            "neox-parallel",
            json!({"rope_parameters": {"partial_rotary_factor": 0.25}}),
            ["3 dimensions", "even"],
        ),
    ] {
        assert_mentions(&refusal(with_settings(name, &settings).load()), &parts);
    }
}

#[test]
fn a_quantised_tensor_is_refused_by_name() {
    let mut checkpoint = Checkpoint::tiny("qwen3");
    let tensor = Tensor { dtype: "I8".into(), shape: vec![88, 48], bytes: vec![0; 88 * 48] };
    checkpoint.tensors.insert("model.layers.1.mlp.up_proj.weight".into(), tensor);
    assert_mentions(
        &refusal(checkpoint.load()),
        &["layers.1.mlp.up_proj.weight", "I8", "F32, F16 or BF16"],
    );
}

#[test]
fn damaged_and_missing_files_say_which_and_what_to_do() {
    let folder = Checkpoint::tiny("gpt2-relu").write();
    let (weights, failure) =
        (folder.path().join("model.safetensors"), || refusal(Model::load(folder.path())));
    let whole = fs::read(&weights).unwrap();
    for length in [0, 5, 100, whole.len() - 1] {
        fs::write(&weights, &whole[..length]).unwrap();
        assert_mentions(&failure(), &["model.safetensors", "cut off", "download it again"]);
    }
    fs::write(
        &weights,
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n",
    )
    .unwrap();
    assert_mentions(&failure(), &["model.safetensors", "git lfs pull"]);
    fs::write(&weights, [&(1_u64 << 30).to_le_bytes()[..], b"{}"].concat()).unwrap();
    assert_mentions(&failure(), &["header", "limit"]);
    fs::remove_file(&weights).unwrap();
    assert_mentions(&failure(), &["no weights", "model.safetensors", "pytorch_model.bin"]);

    let index = |shard: &str| {
        let index = json!({"weight_map": {"wte.weight": shard}});
        fs::write(folder.path().join("model.safetensors.index.json"), index.to_string()).unwrap();
        failure()
    };
    assert_mentions(&index("model-00002.safetensors"), &["model-00002.safetensors", "missing"]);
    let outside = Checkpoint::tiny("gpt2-relu").write();
    let name = outside.path().file_name().unwrap().to_str().unwrap();
    for shard in [
        format!("../{name}/model.safetensors"),
        outside.path().join("model.safetensors").display().to_string(),
    ] {
        assert_mentions(&index(&shard), &[&shard]);
    }

    fs::write(folder.path().join("config.json"), "[".repeat(100_000)).unwrap();
    assert_mentions(&failure(), &["config.json", "JSON"]);
    fs::write(folder.path().join("config.json"), format!("{{\"a\": {}", "[".repeat(100_000)))
        .unwrap();
    assert_mentions(&failure(), &["config.json", "recursion limit"]);
    fs::File::create(folder.path().join("config.json")).unwrap().set_len(1 << 33).unwrap();
    assert_mentions(&failure(), &["config.json", "limit"]);
    fs::remove_file(folder.path().join("config.json")).unwrap();
    assert_mentions(&failure(), &["no config.json"]);
}

#[test]
fn a_config_saved_on_windows_loads() {
    let checkpoint = Checkpoint::tiny("qwen3");
    let folder = checkpoint.write();
    fs::write(
        folder.path().join("config.json"),
        format!("\u{feff}{:#}\n", checkpoint.config).replace('\n', "\r\n"),
    )
    .unwrap();
    assert_eq!(
        Model::load(folder.path()).unwrap().logits(&[1]).unwrap(),
        checkpoint.load().unwrap().logits(&[1]).unwrap()
    );
}

#[test]
fn scores_far_below_any_finite_mask_still_hide_later_tokens() {
    let mut checkpoint = Checkpoint::tiny("gpt2-relu");
    checkpoint.edit("transformer.h.0.attn.c_attn.bias", |bias| {
        bias[..48].fill(3e4);
        bias[48..96].fill(-3e4);
    });
    for model in back_ends(&checkpoint.load().unwrap()) {
        let [a, b] = [[1, 2, 3, 4], [1, 2, 3, 5]]
            .map(|tokens| model.run(Run::new(&tokens).logits(Logits::All)).unwrap());
        assert!(a.logits().rows().take(3).eq(b.logits().rows().take(3)));
    }
}

#[test]
fn nan_or_infinity_in_any_tensor_is_never_ranked() {
    for name in ["gpt2-relu", "neox-parallel", "qwen3"] {
        let sound = Checkpoint::tiny(name);
        for (tensor, bad) in sound.tensors.keys().flat_map(|tensor| {
            [f32::NAN, f32::INFINITY, f32::NEG_INFINITY].map(|bad| (tensor, bad))
        }) {
            let mut checkpoint = sound.clone();
            checkpoint.edit(tensor, |values| values[0] = bad);
            let logits = checkpoint.load().unwrap().logits(&[0, 1, 2]).unwrap();
            assert!(
                matches!(top_tokens(&logits, 3), Err(Error::NotFinite(_))),
                "{bad} in {tensor} of {name}"
            );
        }
    }
}

#[test]
fn tensors_in_memory_and_a_copied_folder_give_the_mapped_model() {
    use residuum::{kernels::Dtype, weights::Tensor};

    for family in ["gpt2", "llama", "qwen3_moe"] {
        let checkpoint = Spec { dtype: "BF16", ..Spec::tiny(family) }.checkpoint();
        let expected = checkpoint.load().unwrap().logits(&[5, 17, 3]).unwrap();
        let mut tensors = Vec::from_iter(checkpoint.tensors.iter().map(|(name, own)| {
            (name, Tensor::new(Dtype::Bf16, own.shape.clone(), own.bytes.clone()).unwrap())
        }));
        let config = checkpoint.config.to_string();
        let model = Model::from_tensors(&config, tensors.clone()).unwrap();
        assert_eq!(model.logits(&[5, 17, 3]).unwrap(), expected);
        let (missing, _) = tensors.remove(0);
        assert_mentions(&refusal(Model::from_tensors(&config, tensors)), &[missing]);

        let folder = checkpoint.write();
        let copied = Model::read(folder.path()).unwrap();
        std::fs::write(folder.path().join("model.safetensors"), "cut short").unwrap();
        assert_eq!(copied.logits(&[5, 17, 3]).unwrap(), expected);
    }
    assert_mentions(&refusal(Tensor::of([2, 3], vec![0.0f32; 5])), &["20 bytes", "[2, 3]"]);
}
