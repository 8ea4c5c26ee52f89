//! The later families against transformers and TransformerLens, and their configs as published.

use std::{fs, path::PathBuf};

use residuum::{
    At, Error, Example, Experiment, Intervention, Logits, Metric, Model, Run, SiteKind::*, Source,
    reference, top_tokens,
};
use serde_json::{Value, json};

use crate::common::{
    Checkpoint, Random, Spec, Tensor, assert_mentions, back_ends, distance, ids, numbers,
    read_json, refusal,
};

const TOKENS: [u32; 12] = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8];

fn folder(name: &str) -> PathBuf {
    PathBuf::from("tests/reference/families").join(name)
}

fn every_folder() -> Vec<PathBuf> {
    let entries = fs::read_dir(folder("")).unwrap();
    let folders: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    assert!(folders.len() >= 20);
    folders
}

/// A family's tiny checkpoint without some settings, and with others replaced.
fn altered(name: &str, without: &[&str], settings: &Value) -> residuum::Result<Model> {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(folder(name)).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    let mut config = read_json(folder(name).join("config.json"));
    let values = config.as_object_mut().unwrap();
    values.retain(|key, _| !without.contains(&key.as_str()));
    values.extend(settings.as_object().unwrap().clone());
    fs::write(copy.path().join("config.json"), config.to_string()).unwrap();
    Model::load(copy.path())
}

#[test]
fn each_family_gives_the_logits_and_the_head_sweep_of_its_own_library() {
    for folder in every_folder() {
        let name = folder.display();
        let model = Model::load(&folder).unwrap();
        let expected = read_json(folder.join("expected.json"));
        let tokens = ids(&expected["tokens"]);
        let logits = numbers(&expected["logits"]);
        let plain =
            distance(&reference::forward(&model, &tokens, |_, _| {}).unwrap().concat(), &logits);
        assert!(plain < 1e-5, "{name}: the plain model is off by {plain:e}");

        let [clean, corrupt, answer, foil] =
            ["clean", "corrupt", "answer", "foil"].map(|key| ids(&expected["task"][key]));
        let task = [Example::new(clean).corrupt(corrupt).answer(answer).foil(foil)];
        for model in back_ends(&model) {
            let output = model.run(Run::new(&tokens).logits(Logits::All)).unwrap();
            let in_logits = distance(output.logits().as_slice(), &logits);
            let sweep =
                Experiment::new(&model, &task).source(Source::Corrupt).sweep(Z, &At::All).unwrap();
            let cells: Vec<f64> = sweep.measurements.cells.iter().map(|cell| cell.mean).collect();
            let in_sweep = distance(&cells, &numbers(&expected["metric"]));
            println!("{name} on {}: {in_logits:.1e} and {in_sweep:.1e}", model.isa());
            assert!(in_logits < 1e-4 && in_sweep < 1e-4, "{name}: {in_logits:e} and {in_sweep:e}");
        }
        let report = reference::verify(&model, &tokens).unwrap();
        assert_eq!(report.first_divergence(), None, "{name}");
    }
}

#[test]
fn configs_as_they_are_published_give_the_same_logits() {
    let gemma3 = json!({
        "rope_theta": 1_000_000, "rope_local_base_freq": 10_000, "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
    });
    let su = json!({"type": "su", "short_factor": [1.1, 1.5, 2.5], "long_factor": [2, 5, 9]});
    let yarn = json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 16});
    let mrope = json!({
        "mrope_interleaved": true, "mrope_section": [2, 1, 1], "rope_type": "default",
        "rope_theta": 10_000, "partial_rotary_factor": 0.25,
    });
    for (name, without, settings) in [
        (
            "gemma",
            &["tie_word_embeddings"][..],
            json!({"hidden_act": "gelu", "hidden_activation": null}),
        ),
        (
            "gemma2",
            &["layer_types", "tie_word_embeddings"],
            json!({"hidden_act": "gelu_pytorch_tanh"}),
        ),
        ("gemma3", &["layer_types"], gemma3),
        (
            "gemma4",
            &["per_layer_config"],
            json!({"global_head_dim": 32, "num_global_key_value_heads": null, "expert_intermediate_size": null}),
        ),
        (
            "qwen3.5",
            &["layer_types"],
            json!({
                "full_attention_interval": 2, "attn_output_gate": true, "mlp_only_layers": [],
                "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "rope_parameters": mrope,
            }),
        ),
        ("olmo2", &["rms_norm_eps"], json!({"rope_theta": 10_000, "rope_scaling": null})),
        ("phi", &["num_key_value_heads"], json!({})),
        ("phi3-longrope", &[], json!({"rope_scaling": su, "partial_rotary_factor": 0.75})),
        ("qwen2-yarn", &[], json!({"rope_scaling": yarn})),
        ("qwen3-moe", &["num_local_experts"], json!({"num_experts": 6})),
        ("mixtral", &["rms_norm_eps", "num_experts_per_tok"], json!({})),
        (
            "gpt-neo-bin",
            &["attention_layers"],
            json!({"attention_types": [[["global", "local"], 1]]}),
        ),
        ("gptj-bin", &[], json!({"rotary": true, "scale_attn_weights": true})),
        ("opt-bin", &["enable_bias", "tie_word_embeddings"], json!({})),
        (
            "toy-attn-only",
            &[],
            json!({"act_fn": "solu_ln", "shortformer_pos": false, "ln_eps": 1e-5}),
        ),
        ("toy-gelu", &[], json!({"attn_scale": 12_f64.sqrt(), "attn_scores_soft_cap": -1})),
        ("toy-gelu", &[], json!({"attn_scale": -1, "output_logits_soft_cap": -1.0})),
    ] {
        let without = [without, &["rope_parameters"]].concat();
        let logits = altered(name, &without, &settings).unwrap().logits(&TOKENS).unwrap();
        assert_eq!(logits, Model::load(folder(name)).unwrap().logits(&TOKENS).unwrap(), "{name}");
    }
}

#[test]
fn a_setting_that_a_family_does_not_implement_is_refused_by_name() {
    for (name, settings) in [
        ("gemma", json!({"final_logit_softcapping": 30})),
        ("gemma2", json!({"use_bidirectional_attention": true})),
        ("gemma3", json!({"attn_logit_softcapping": 50})),
        ("gemma4", json!({"use_bidirectional_attention": "all"})),
        ("gemma4", json!({"num_kv_shared_layers": 3})),
        ("gemma4", json!({"per_layer_config": {"1": {"head_dim": 32}}})),
        ("gemma4", json!({"vocab_size_per_layer_input": 96})),
        ("qwen3.5", json!({"attn_output_gate": false})),
        ("qwen3.5", json!({"hidden_act": "relu"})),
        ("olmoe", json!({"clip_qkv": 8})),
        ("olmo3", json!({"rope_theta": 100, "rope_parameters": null})),
        ("olmo2", json!({"num_experts": 4})),
        ("opt-bin", json!({"do_layer_norm_before": false})),
        ("opt-bin", json!({"word_embed_proj_dim": 16})),
        ("gpt-neo-bin", json!({"attention_layers": ["global", "linear"]})),
        ("toy-gelu", json!({"act_fn": "solu_ln"})),
        ("toy-gelu", json!({"attn_scale": 12})),
        ("toy-gelu", json!({"attn_scores_soft_cap": 50})),
        ("toy-gelu", json!({"output_logits_soft_cap": 30})),
        ("toy-gelu", json!({"normalization": null})),
        ("toy-attn-only", json!({"shortformer_pos": true})),
    ] {
        let result = altered(name, &[], &settings);
        let is_named = matches!(&result, Err(Error::Unsupported { setting, .. }) if settings.get(setting).is_some());
        assert!(is_named, "{name}, {settings}: {result:?}");
    }
    for (name, settings, part) in [
        ("qwen3-moe", json!({"num_experts_per_tok": 7}), "num_experts_per_tok"),
        ("gptj-bin", json!({"rotary_dim": 14}), "rotary_dim"),
        ("gpt-neo-bin", json!({"attention_layers": ["global"]}), "2 layers"),
        ("phi3", json!({"rope_scaling": {"type": "longrope", "short_factor": [1]}}), "6 numbers"),
    ] {
        assert_mentions(&refusal(altered(name, &[], &settings)), &[part]);
    }
}

#[test]
fn a_toy_model_without_a_bias_on_its_unembedding_has_one_of_zero() {
    let mut checkpoint = Spec::tiny("toy").checkpoint();
    checkpoint.edit("unembed.b_U", |bias| bias.fill(0.0));
    let expected = checkpoint.load().unwrap().logits(&TOKENS).unwrap();
    checkpoint.tensors.remove("unembed.b_U");
    assert_eq!(checkpoint.load().unwrap().logits(&TOKENS).unwrap(), expected);
}

#[test]
fn weights_that_were_saved_from_a_wrapped_model_give_the_same_logits() {
    for family in ["gpt2", "llama", "toy"] {
        let plain = Spec::tiny(family).checkpoint();
        let expected = plain.load().unwrap().logits(&TOKENS).unwrap();
        for wrapper in ["module.", "_orig_mod.", "_orig_mod.module."] {
            let renamed = plain.tensors.clone().into_iter();
            let tensors = renamed.map(|(name, tensor)| (format!("{wrapper}{name}"), tensor));
            let wrapped = Checkpoint { tensors: tensors.collect(), ..plain.clone() };
            assert_eq!(wrapped.load().unwrap().logits(&TOKENS).unwrap(), expected, "{family}");
        }
    }
}

#[test]
fn long_rope_ends_the_context_where_transformers_would_change_its_frequencies() {
    let model = Model::load(folder("phi3-longrope")).unwrap();
    assert!(model.logits(&[1; 24]).is_ok());
    assert_mentions(&refusal(model.logits(&[1; 25])), &["context is 24"]);
}

#[test]
fn neox_loads_with_its_unembedding_named_lm_head() {
    let mut checkpoint = Checkpoint::tiny("neox-parallel");
    let expected = checkpoint.load().unwrap().logits(&TOKENS).unwrap();
    let unembedding = checkpoint.tensors.remove("embed_out.weight").unwrap();
    checkpoint.tensors.insert("lm_head.weight".into(), unembedding);
    assert_eq!(checkpoint.load().unwrap().logits(&TOKENS).unwrap(), expected);
}

#[cfg(feature = "analysis")]
#[test]
fn each_later_setting_changes_the_fingerprint() {
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16, "attention_factor": 2});
    for (name, settings) in [
        ("gemma2", json!({"attn_logit_softcapping": 5})),
        ("gemma2", json!({"final_logit_softcapping": null})),
        (
            "gemma3",
            json!({"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 2}}}),
        ),
        ("gemma4", json!({"sliding_window": 4})),
        ("gpt-oss", json!({"swiglu_limit": 3})),
        ("qwen2-yarn", json!({"rope_parameters": yarn})),
        ("qwen3-moe", json!({"num_experts_per_tok": 3})),
        ("qwen3-moe", json!({"norm_topk_prob": false})),
    ] {
        let [before, after] = [&json!({}), &settings]
            .map(|settings| altered(name, &[], settings).unwrap().fingerprint());
        assert_ne!(before, after, "{name}, {settings}");
    }
}

#[test]
fn a_patch_can_change_the_routing_and_only_chosen_experts_have_neurons() {
    let model = Model::load(folder("qwen3-moe")).unwrap();
    let width = model.dims().d_mlp / model.dims().experts;
    let trace = model.trace(&TOKENS).unwrap();
    let steer = Intervention::add(MlpIn.at(0), Random::new(1).floats(48, 3.0));
    let choices = [Run::resume(&trace), Run::resume(&trace).with(steer)].map(|run| {
        let output = model.run(run.read_all([Routing.at(0), MlpPost.at(0)])).unwrap();
        let weights = output.reads()[0].as_slice();
        let chosen: Vec<bool> = weights.iter().map(|&weight| weight != 0.0).collect();
        let blocks = output.reads()[1].as_slice().chunks(width);
        assert!(blocks.map(|block| block.iter().any(|&x| x != 0.0)).eq(chosen.iter().copied()));
        assert_eq!(chosen.iter().filter(|&&is_chosen| is_chosen).count(), 2 * TOKENS.len());
        chosen
    });
    assert_ne!(choices[0], choices[1]);
}

#[test]
fn nan_or_infinity_is_hidden_by_neither_a_cap_nor_a_router() {
    for (name, tensor) in [
        ("gemma2", "model.layers.0.self_attn.k_proj.weight"),
        ("gemma2", "model.embed_tokens.weight"),
        ("qwen3-moe", "model.layers.1.mlp.gate.weight"),
    ] {
        for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
            let mut checkpoint = Checkpoint::read(&folder(name));
            checkpoint.edit(tensor, |values| values[0] = bad);
            let logits = checkpoint.load().unwrap().logits(&TOKENS).unwrap();
            assert!(
                matches!(top_tokens(&logits, 3), Err(Error::NotFinite(_))),
                "{bad} in {tensor}"
            );
        }
    }
}

#[test]
fn copying_shared_keys_keeps_the_logits_under_a_norm_across_heads() {
    let model = Spec::tiny("olmo2").model();
    let [shared, copied] = [&model, &model.ungrouped()].map(|model| model.logits(&TOKENS).unwrap());
    assert!(distance(&shared, &copied) < 1e-5);
}

#[test]
fn an_attention_only_model_says_that_it_has_no_mlps() {
    let model = Model::load(folder("toy-attn-only")).unwrap();
    assert_mentions(&refusal(model.mlp(0)), &["no MLPs"]);
    assert_mentions(&refusal(model.run(Run::new(&TOKENS).read(MlpPost.at(0)))), &["no MLPs"]);
    let task = [Example::new(TOKENS).answer([1]).foil([2])];
    let sweep = Experiment::new(&model, &task).source(Source::Zero).sweep(MlpOut, &At::All);
    assert_mentions(&refusal(sweep), &["no MLPs"]);
}

#[test]
fn dynamic_rotary_scaling_changes_nothing_within_the_context() {
    let scaled =
        |scaling| altered("olmo2", &["rope_parameters"], &json!({"rope_scaling": scaling}));
    let [plain, dynamic] = [json!(null), json!({"type": "dynamic", "factor": 4})]
        .map(|scaling| scaled(scaling).unwrap());
    assert_eq!(dynamic.dims().context, plain.dims().context);
    assert_eq!(dynamic.logits(&TOKENS).unwrap(), plain.logits(&TOKENS).unwrap());
}

#[cfg(feature = "analysis")]
#[test]
fn experts_that_share_two_tensors_load_and_are_saved_after_an_update() {
    use residuum::kernels::Matrix;

    use crate::common::Tensor;

    for (name, module, names) in [
        ("qwen3-moe", "mlp", ["gate_proj", "up_proj", "down_proj"]),
        ("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]),
    ] {
        let separate = Model::load(folder(name)).unwrap();
        let dims = *separate.dims();
        let (d_model, width) = (dims.d_model, dims.d_mlp / dims.experts);
        let mut checkpoint = Checkpoint::read(&folder(name));
        for layer in (0..dims.layers).map(|layer| format!("model.layers.{layer}")) {
            let tensors = &mut checkpoint.tensors;
            for (fused, parts, shape) in [
                ("gate_up_proj", &names[..2], vec![dims.experts, 2 * width, d_model]),
                ("down_proj", &names[2..], vec![dims.experts, d_model, width]),
            ] {
                let mut values = Vec::new();
                for expert in 0..dims.experts {
                    for part in parts {
                        let name = format!("{layer}.{module}.experts.{expert}.{part}.weight");
                        values.extend(tensors.remove(&name).unwrap().values());
                    }
                }
                let tensor = Tensor::new("F32", shape, values);
                tensors.insert(format!("{layer}.mlp.experts.{fused}"), tensor);
            }
            let router = tensors.remove(&format!("{layer}.{module}.gate.weight")).unwrap();
            tensors.insert(format!("{layer}.mlp.gate.weight"), router);
        }
        let source = checkpoint.write();
        let repo = residuum::Repo::open(source.path()).unwrap();
        let fused = Model::from_repo(&repo).unwrap();
        assert_eq!(fused.logits(&TOKENS).unwrap(), separate.logits(&TOKENS).unwrap(), "{name}");

        let [keys, values] = [dims.d_mlp, d_model]
            .map(|width| Matrix::stack(width, [&Random::new(2).floats(width, 1.0)[..]]).unwrap());
        let saved = source.path().join("saved");
        fused.with_mlp_update(1, &keys, &values).unwrap().save(&repo, &saved).unwrap();
        let expected =
            separate.with_mlp_update(1, &keys, &values).unwrap().logits(&TOKENS).unwrap();
        assert_ne!(expected, separate.logits(&TOKENS).unwrap());
        assert_eq!(Model::load(&saved).unwrap().logits(&TOKENS).unwrap(), expected, "{name}");
    }
}

#[cfg(feature = "text")]
#[test]
fn a_toy_model_takes_the_tokenizer_that_its_config_names_unless_it_has_its_own() {
    use residuum::text::Tokenizer;

    let named = "tests/fixtures/tokenizer";
    let encode = |repo: residuum::Repo| Tokenizer::load(&repo)?.encode("When Mary went", false);
    let mut checkpoint = Spec::tiny("toy").checkpoint();
    checkpoint.config["tokenizer_name"] = named.into();
    let expected = encode(residuum::Repo::open(named).unwrap()).unwrap();
    assert_eq!(encode(residuum::Repo::open(checkpoint.write().path()).unwrap()).unwrap(), expected);

    checkpoint.config["tokenizer_name"] = "./no-such-folder".into();
    let toy = checkpoint.write();
    assert_mentions(
        &refusal(encode(residuum::Repo::open(toy.path()).unwrap())),
        &["no-such-folder"],
    );
    fs::copy(format!("{named}/tokenizer.json"), toy.path().join("tokenizer.json")).unwrap();
    assert_eq!(encode(residuum::Repo::open(toy.path()).unwrap()).unwrap(), expected);
}

#[test]
fn gpt_oss_in_mxfp4_has_the_bits_of_the_same_weights_in_floats() {
    const VALUES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    // The rows that go into the stream are longer than a few rows' product takes at a time.
    let (experts, d_model, width) = (4, 96, 1088);
    let spec = Spec { layers: 2, d_model, d_mlp: experts * width, ..Spec::tiny("gpt_oss") };
    let (mut floats, mut packed, mut random) =
        (spec.checkpoint(), spec.checkpoint(), Random::new(2));
    packed.config["quantization_config"] =
        json!({"quant_method": "mxfp4", "modules_to_not_convert": []});
    for layer in 0..2 {
        for (part, inputs, outputs) in [("gate_up", d_model, 2 * width), ("down", width, d_model)] {
            let (name, count) =
                (format!("layers.{layer}.mlp.experts.{part}_proj"), experts * outputs * inputs);
            let blocks = Vec::from_iter((0..count / 2).map(|_| random.below(256) as u8));
            let scales =
                Vec::from_iter((0..count / 32).map(|_| random.pick(&[0, 119, 120, 121, 122u8])));
            let value = |index: usize| {
                let (expert, input, output) =
                    (index / outputs / inputs, index / outputs % inputs, index % outputs);
                let stored = (expert * outputs + output) * inputs + input;
                let bits = usize::from(blocks[stored / 2] >> (stored % 2 * 4) & 15);
                let size =
                    f64::from(VALUES[bits % 8]) * 2f64.powi(i32::from(scales[stored / 32]) - 127);
                (if bits < 8 { size } else { -size }) as f32
            };
            let widened = Tensor::new("F32", vec![experts, inputs, outputs], (0..count).map(value));
            floats.tensors.insert(name.clone(), widened);
            packed.tensors.remove(&name);
            for (end, last, bytes) in [("blocks", &[16][..], blocks), ("scales", &[], scales)] {
                let shape = [&[experts, outputs, inputs / 32], last].concat();
                packed
                    .tensors
                    .insert(format!("{name}_{end}"), Tensor { dtype: "U8".into(), shape, bytes });
            }
        }
    }
    let example = Example::new(random.tokens(40, 45)).answer([1]).foil([2]);
    let results = |model: &Model| {
        let gradients = model.gradients(&example, &Metric::LogitDiff, &[], &[Embed.at(0)]).unwrap();
        let mlp = model.mlp(1).unwrap();
        let read =
            [mlp.keys([3, 2000]), mlp.linear_keys([3]).map(Option::unwrap), mlp.values([70])];
        let logits = [1, 40].map(|len| model.logits(&example.clean[..len]).unwrap());
        (logits, gradients.tables[0].as_slice().to_vec(), read.map(|rows| rows.unwrap().to_vec()))
    };
    let expected = results(&floats.load().unwrap());
    assert!(back_ends(&packed.load().unwrap()).all(|model| results(&model) == expected));
}
