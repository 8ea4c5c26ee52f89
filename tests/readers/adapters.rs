//! LoRA adapters. `scripts/adapter_fixtures.py` wrote them with peft, and each names its base.

use std::{
    fs,
    path::{Path, PathBuf},
};

use residuum::{
    Example, Experiment, Logits, Metric, Model, Repo, Run, SiteKind,
    analysis::token_losses,
    experiments::{Arithmetic, GridLayout},
    reference,
};
use serde_json::json;

use crate::{
    altered, case,
    common::{
        Checkpoint, Random, assert_mentions, back_ends, distance, ids, numbers, read_json, refusal,
    },
};

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/adapters").join(name)
}

#[test]
fn each_adapter_gives_the_logits_that_peft_gives() {
    let expected = read_json(fixture("logits.json"));
    let tokens = ids(&expected["tokens"]);
    for (name, last) in expected["last"].as_object().unwrap() {
        let model = Model::load(fixture(name)).unwrap();
        let logits = model.logits(&tokens).unwrap();
        assert!(distance(&logits, &numbers(last)) < 1e-4, "{name}");
        for same in
            back_ends(&model).chain([Model::read(fixture(name)).unwrap(), model.ungrouped()])
        {
            assert_eq!(same.logits(&tokens).unwrap(), logits, "{name}");
        }
        assert_eq!(reference::verify(&model, &tokens).unwrap().first_divergence(), None, "{name}");
    }
}

#[test]
fn an_adapter_is_applied_beside_the_weights_or_where_it_is_given() {
    let loss = |model: &Model| {
        token_losses(model, &[Example::new([5, 17, 42, 8, 9])], &|_, _| ()).unwrap().mean.mean
    };
    let both = Repo::open(case("lora-beside-qwen2")).unwrap();
    let adapted = Model::from_repo(&both).unwrap();
    assert!((loss(&adapted) - 3.6069).abs() < 1e-4);

    let folder = altered(&case("lora-beside-qwen2"), "config.json", &json!({}));
    fs::remove_file(folder.path().join("adapter_config.json")).unwrap();
    let base = Repo::open(folder.path()).unwrap();
    let plain = Model::from_repo(&base).unwrap();
    assert!((loss(&plain) - 3.8399).abs() < 1e-4 && plain.fingerprint() != adapted.fingerprint());
    let given = base.clone().with_adapter(both.clone());
    assert_eq!(Model::from_repo(&given).unwrap().fingerprint(), adapted.fingerprint());

    let load = |repo: Repo| refusal(Model::from_repo(&repo));
    assert_mentions(&load(both.clone().with_adapter(both.clone())), &["only one"]);
    assert_mentions(&load(base.clone().with_adapter(base)), &["no adapter_config.json"]);
    assert_mentions(&refusal(both.on_its_base()), &["names no base"]);
    assert_mentions(
        &refusal(adapted.save(&both, folder.path().join("new"))),
        &["merge_and_unload"],
    );
    for (other_base, problem) in [
        ("tests/reference/tiny/qwen2", "lora_A.weight` has shape"),
        ("tests/reference/tiny/gpt2-relu", "lora_A.weight` has no place"),
        ("tests/fixtures/gguf/qwen2.gguf", "GGUF"),
    ] {
        assert_mentions(
            &load(Repo::open(other_base).unwrap().with_adapter(both.clone())),
            &[problem],
        );
    }

    // This adapter has only queries and values.
    let task = [Example::new([5, 17, 42, 8, 9])];
    let experiment = Experiment::new(&plain, &task).other(&adapted).metric(Metric::Kl);
    let found =
        experiment.measure(&experiment.grid(&GridLayout::weights()).unwrap().cells).unwrap();
    let acts = Vec::from_iter(found.effects().take(7).map(|effect| effect != 0.0));
    assert_eq!(acts, [true, false, true, false, false, false, false]);
}

#[test]
fn terms_gradients_and_int8_are_those_of_the_merged_weights() {
    let model = Model::load(fixture("ranks-by-module")).unwrap();
    let mut merged = Checkpoint::tiny("qwen3");
    for (layer, block) in model.blocks().iter().enumerate() {
        let (attention, mlp) = (block.attention(), block.mlp().unwrap());
        let [q, k, v] = residuum::weights::Qkv::ALL.map(|input| attention.projection(input));
        let [gate, up, down] = [mlp.input(), mlp.linear(), mlp.output()].map(Option::unwrap);
        let mut set = |name: String, values: Vec<f32>| {
            let tensor =
                merged.tensors.get_mut(&format!("model.layers.{layer}.{name}.weight")).unwrap();
            *tensor = crate::common::Tensor::new("F32", tensor.shape.clone(), values);
        };
        let names =
            "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down".split(' ');
        for (name, linear) in names.zip([q, k, v, attention.output(), gate, up, down]) {
            let weights = linear.weights();
            set(
                format!("{name}_proj"),
                weights.gather_outputs(0..weights.output_count()).unwrap().to_vec(),
            );
        }
        set("post_attention_layernorm".into(), mlp.norm_before().unwrap().gain().into());
    }
    // The prompt has more rows than an update takes at a time.
    let example = Example::new(Random::new(1).tokens(60, 90)).answer([1]).foil([2]);
    let [found, expected] = [model, merged.load().unwrap()].map(|model| {
        let in_int8 = model.with_arithmetic(Arithmetic::Int8);
        let (trace, embed) = (in_int8.trace(&example.clean).unwrap(), SiteKind::Embed.at(0));
        let terms = model
            .terms()
            .into_iter()
            .flat_map(|term| trace.term(term).unwrap().as_slice().to_vec());
        let gradients = model.gradients(&example, &Metric::LogitDiff, &[], &[embed]).unwrap();
        let nudged =
            Run::resume(&trace).with(residuum::Intervention::scale(embed, 1.1)).logits(Logits::All);
        let logits = in_int8.run(nudged).unwrap().logits().as_slice().to_vec();
        [terms.collect(), gradients.tables[0].as_slice().to_vec(), logits]
    });
    for ((found, expected), tolerance) in found.iter().zip(&expected).zip([1e-4, 1e-4, 1e-2]) {
        assert!(distance(found, expected) < tolerance, "{}", distance(found, expected));
    }
}

#[test]
fn a_variant_of_lora_is_refused_by_name() {
    for settings in [
        json!({"peft_type": "IA3"}),
        json!({"use_dora": true}),
        json!({"init_lora_weights": "pissa"}),
        json!({"alora_invocation_tokens": [1]}),
        json!({"target_parameters": ["experts.down_proj"]}),
        json!({"ensure_weight_tying": true}),
        json!({"alpha_pattern": {"(?!q)": 4}}),
        json!({"use_next_years_lora": true}),
    ] {
        let folder = altered(&fixture("fused-by-head"), "adapter_config.json", &settings);
        let name = settings.as_object().unwrap().keys().next().unwrap();
        assert_mentions(&refusal(Model::load(folder.path())), &["adapter_config.json", name]);
    }
    let other_rank = altered(&fixture("fused-by-head"), "adapter_config.json", &json!({"r": 3}));
    assert_mentions(&refusal(Model::load(other_rank.path())), &["lora_A", "[3, "]);
}
