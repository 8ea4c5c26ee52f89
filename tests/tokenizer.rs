//! The tokenizer, on a tiny byte-level vocabulary and a tiny SentencePiece-style one.
#![cfg(feature = "text")]

use residuum::{Repo, Result, text::Tokenizer};
use serde_json::{Value, json};

fn load(files: &[(&str, &Value)]) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    for (name, json) in files {
        std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    }
    Tokenizer::load(&Repo::open(folder.path())?)
}

fn tiny_json() -> Value {
    serde_json::from_str(include_str!("fixtures/tokenizer/tokenizer.json")).unwrap()
}

fn tiny() -> Tokenizer {
    Tokenizer::load(&Repo::open("tests/fixtures/tokenizer").unwrap()).unwrap()
}

/// Llama 2's spelling of the added space, and the newer one. Both add `<s>` themselves.
fn sentencepieces() -> [Tokenizer; 2] {
    let old = json!({"type": "Sequence", "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]});
    let new =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    [("normalizer", old), ("pre_tokenizer", new)].map(|(key, step)| {
        let template = json!([
            {"SpecialToken": {"id": "<s>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]);
        let vocab =
            json!({"<unk>": 0, "<s>": 1, "▁": 2, "a": 3, "▁a": 4, "<0xE6>": 5, "<0x0A>": 6});
        let file = json!({
            key: step,
            "post_processor": {
                "type": "TemplateProcessing", "single": template, "pair": template,
                "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
            },
            "model": {
                "type": "BPE", "unk_token": "<unk>", "fuse_unk": true, "byte_fallback": true,
                "vocab": vocab, "merges": ["▁ a"],
            },
        });
        load(&[("tokenizer.json", &file), ("config.json", &json!({"bos_token_id": 1}))]).unwrap()
    })
}

fn pieces(tokenizer: &Tokenizer, text: &str, bos: bool) -> Vec<String> {
    tokenizer.encode(text, bos).unwrap().into_iter().map(|id| tokenizer.token(id)).collect()
}

#[test]
fn stored_truncation_and_padding_are_ignored() {
    let expected = ["When", " Mary", " and", " John", " went", "\n"];
    assert_eq!(pieces(&tiny(), &expected.concat(), false), expected);
}

#[test]
fn bos_gives_exactly_one_beginning_of_text_token() {
    for typed in 0..3 {
        let text = "<|endoftext|>".repeat(typed) + "When";
        assert_eq!(pieces(&tiny(), &text, true), ["<|endoftext|>", "When"]);
    }
    for tokenizer in sentencepieces() {
        assert_eq!(tokenizer.encode("a", false).unwrap(), [1, 4]);
        assert_eq!(tokenizer.encode("a", true).unwrap(), [1, 4]);
    }
}

#[test]
fn bos_comes_from_the_config_or_else_the_tokenizers_config() {
    let (file, named) = (tiny_json(), json!({"bos_token": {"content": "<unk>"}}));
    for (id, bos) in [(json!(7), 7), (json!(null), 1)] {
        let config = json!({"bos_token_id": id});
        let files = [
            ("tokenizer.json", &file),
            ("tokenizer_config.json", &named),
            ("config.json", &config),
        ];
        assert_eq!(load(&files).unwrap().bos(), Some(bos));
    }
    let bare = load(&[("tokenizer.json", &file)]).unwrap();
    assert_eq!(bare.bos(), None);
    assert!(bare.encode("a", true).unwrap_err().to_string().contains("--bos"));
}

#[test]
fn a_continuation_gains_no_space_and_no_special_token() {
    for tokenizer in sentencepieces() {
        for (text, ids) in [(" a", &[4][..]), ("a", &[3]), ("\n", &[6]), ("z", &[0]), ("", &[])] {
            assert_eq!(tokenizer.encode_continuation(text).unwrap(), ids, "{text:?}");
        }
    }
}

#[test]
fn part_of_a_character_is_shown_as_bytes() {
    assert_eq!(pieces(&tiny(), "日", false), [r"\xE6", r"\x97", r"\xA5"]);
    assert_eq!([4, 5, 6].map(|id| sentencepieces()[0].token(id)), [" a", r"\xE6", "\n"]);
}

#[test]
fn decoding_joins_bytes_and_keeps_ids_past_the_vocabulary() {
    let mut ids = tiny().encode("日 Mary", true).unwrap();
    ids.insert(4, 96);
    assert_eq!(tiny().decode(&ids), "<|endoftext|>日<id 96> Mary");
}

#[test]
fn a_model_other_than_bpe_loads() {
    let model = json!({"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"});
    let tokenizer = load(&[("tokenizer.json", &json!({"model": model}))]).unwrap();
    assert_eq!(tokenizer.encode("a", false).unwrap(), [1]);
}

#[test]
fn an_absent_or_broken_tokenizer_is_an_error() {
    assert!(load(&[]).unwrap_err().to_string().contains("--tokens"));
    let mut contradictory = tiny_json();
    contradictory["model"]["continuing_subword_prefix"] = "longer than any token".into();
    for file in [json!([]), json!({}), contradictory] {
        let message = load(&[("tokenizer.json", &file)]).unwrap_err().to_string();
        assert!(message.contains("tokenizer.json: not a valid tokenizer"), "{message}");
    }
}
