//! A tokenizer's class and settings. `tests/fixtures/cases/make.py` made the expected ids.

use std::{fs, path::Path};

use residuum::{Repo, Result, text::Tokenizer};
use serde_json::{Value, json};

use crate::{
    altered, case,
    common::{assert_mentions, read_json, refusal},
};

fn load(folder: &Path) -> Result<Tokenizer> {
    Tokenizer::load(&Repo::open(folder)?)
}

fn load_with(settings: &Value) -> Result<Tokenizer> {
    load(altered(&case("eos-appended-neox"), "tokenizer_config.json", settings).path())
}

#[test]
fn a_class_overrules_tokenizer_json_as_in_transformers() {
    let neox = load(&case("eos-appended-neox")).unwrap();
    assert_eq!(neox.encode("the cat sat on the", false).unwrap(), [21, 51, 61, 59, 25]);
    let llama = load(&case("spm-chat-llama")).unwrap();
    let turn = llama.encode("user is the barn red</s>bot", false).unwrap();
    assert_eq!(turn, [1, 56, 53, 23, 34, 33, 2, 4, 46]);

    let expected = read_json(case("tokenizers.json"));
    for row in expected["cases"].as_array().unwrap() {
        let model = json!({"model_type": row["model_type"]});
        let folder = altered(&case(row["base"].as_str().unwrap()), "config.json", &model);
        fs::write(folder.path().join("tokenizer_config.json"), row["settings"].to_string())
            .unwrap();
        let tokenizer = load(folder.path()).unwrap();
        let encode = |text: &Value| tokenizer.encode(text.as_str().unwrap(), false).unwrap();
        let ids: Vec<_> = expected["texts"].as_array().unwrap().iter().map(encode).collect();
        assert_eq!(json!(ids), row["ids"], "{row}");
    }
}

#[test]
fn a_key_is_refused_where_the_class_that_may_read_it_is_not_known() {
    assert!(load_with(&json!({"split_digits": true})).is_ok());
    let other = "BloomTokenizerFast";
    assert!(load_with(&json!({"tokenizer_class": other, "do_lower_case": false})).is_ok());
    for (settings, culprit) in [
        (json!({"tokenizer_class": other, "split_digits": true}), "split_digits"),
        (
            json!({"auto_map": {"AutoTokenizer": ["a.B", null]}, "split_digits": true}),
            "split_digits",
        ),
        (json!({"tokenizer_class": other, "do_lower_case": true}), "do_lower_case"),
        (json!({"tokenizer_class": other, "add_prefix_space": true}), "add_prefix_space"),
        (json!({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}), "fast_tokenizer_files"),
    ] {
        assert_mentions(&refusal(load_with(&settings)), &["tokenizer_config.json", culprit]);
    }
}

#[test]
fn the_older_files_count_without_a_config_and_a_damaged_one_is_refused() {
    let folder = altered(&case("eos-appended-neox"), "config.json", &json!({}));
    let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
    fs::remove_file(folder.path().join("tokenizer_config.json")).unwrap();
    write("added_tokens.json", r#"{"<x>": 67}"#);
    assert_eq!(load(folder.path()).unwrap().encode("<x>", false).unwrap(), [67]);
    for name in ["added_tokens.json", "special_tokens_map.json", "tokenizer_config.json"] {
        write(name, "{");
        assert_mentions(&refusal(load(folder.path())), &[name]);
    }
}

#[test]
fn dropout_does_not_make_the_ids_random() {
    let encode = |folder: &Path| load(folder).unwrap().encode("the barn", false).unwrap();
    let folder =
        altered(&case("eos-appended-neox"), "tokenizer.json", &json!({"model": {"dropout": 1.0}}));
    assert_eq!(encode(folder.path()), encode(&case("eos-appended-neox")));
}
