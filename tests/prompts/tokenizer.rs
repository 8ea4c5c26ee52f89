//! The tokenizer, on a tiny byte-level vocabulary and a tiny SentencePiece-style one.

use residuum::{
    Corpus, Repo, Result,
    text::{Keys, TaskFile, TaskOptions, TextCorpus, Tokenizer},
};
use serde_json::{Value, json};

fn load(files: &[(&str, &Value)]) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    for (name, json) in files {
        std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    }
    Tokenizer::load(&Repo::open(folder.path())?)
}

fn tiny_json() -> Value {
    serde_json::from_str(include_str!("../fixtures/tokenizer/tokenizer.json")).unwrap()
}

fn tiny() -> Tokenizer {
    Tokenizer::load(&Repo::open("tests/fixtures/tokenizer").unwrap()).unwrap()
}

/// Llama 2's spelling of the added space, and the newer one. Both add `<s>` themselves, and
/// their config names another token.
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
        load(&[("tokenizer.json", &file), ("config.json", &json!({"bos_token_id": 3}))]).unwrap()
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
fn bos_is_the_tokenizers_and_only_failing_that_the_configs() {
    let file = tiny_json();
    for (token, bos) in [(json!({"content": "<unk>"}), 1), (json!(null), 7)] {
        let files = [
            ("tokenizer.json", &file),
            ("tokenizer_config.json", &json!({"bos_token": token})),
            ("config.json", &json!({"bos_token_id": 7})),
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

#[test]
fn the_files_beside_tokenizer_json_give_transformers_ids() {
    let fixture: Value =
        serde_json::from_str(include_str!("../fixtures/tokenizer-configs.json")).unwrap();
    let byte_level = tiny_json();
    for case in fixture["cases"].as_array().unwrap() {
        let base =
            if case["base"] == "byte-level" { &byte_level } else { &fixture["sentencepiece"] };
        let beside = case["files"].as_object().unwrap().iter().map(|(name, json)| (&**name, json));
        let tokenizer =
            load(&beside.chain([("tokenizer.json", base)]).collect::<Vec<_>>()).unwrap();
        assert_eq!(json!(tokenizer.bos()), case["bos"], "{case}");
        for (text, ids) in case["ids"].as_object().unwrap() {
            assert_eq!(&json!(tokenizer.encode(text, false).unwrap()), ids, "{text}: {case}");
        }
    }
}

#[test]
fn an_answer_gains_no_space_from_add_prefix_space() {
    let config = json!({"add_prefix_space": true, "tokenizer_class": "GPT2Tokenizer"});
    let spaced =
        load(&[("tokenizer.json", &tiny_json()), ("tokenizer_config.json", &config)]).unwrap();
    assert_eq!(pieces(&spaced, "Mary", false), [" Mary"]);
    for answer in ["Mary", " Mary", ".", "12"] {
        assert_eq!(
            spaced.encode_continuation(answer).unwrap(),
            tiny().encode(answer, false).unwrap()
        );
    }
}

#[test]
fn a_corpus_starts_each_sequence_as_the_tokenizer_starts_a_prompt_unless_told() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, " a a a").unwrap();
    let sequences = |corpus: TextCorpus| {
        assert_eq!(corpus.count_tokens().unwrap(), 3);
        corpus.sequences().collect::<Result<Vec<_>>>().unwrap()
    };
    for tokenizer in sentencepieces() {
        let corpus = TextCorpus::open(&file, &tokenizer, 3, None).unwrap();
        assert_eq!(sequences(corpus.clone()), [vec![1, 4, 4], vec![1, 4]]);
        assert_eq!(sequences(corpus.prepend_bos(false).unwrap()), [[4, 4, 4]]);
    }
    let tokenizer = tiny();
    let corpus = TextCorpus::open(&file, &tokenizer, 3, None).unwrap();
    assert_eq!(sequences(corpus.clone()), [[64, 64, 64]]);
    assert_eq!(sequences(corpus.prepend_bos(true).unwrap()), [vec![0, 64, 64], vec![0, 64]]);
}

#[test]
fn auto_circuits_marks_skip_the_token_that_a_tokenizer_adds() {
    let text = r#"{"word_idxs": {"second": 1}, "prompts": [{"clean": "a a a"}]}"#;
    let file = TaskFile::parse(text, "task".as_ref(), &Keys::new()).unwrap();
    let task = file.tokenize(Some(&sentencepieces()[0]), &TaskOptions::default()).unwrap();
    assert_eq!(task.examples[0].clean, [1, 4, 4, 4]);
    assert_eq!(task.examples[0].marks["second"], 2);
}

const VOCAB: &str = include_str!("../fixtures/vocab-and-merges/vocab.json");
const MERGES: &str = include_str!("../fixtures/vocab-and-merges/merges.txt");

/// A folder with no `tokenizer.json`. `beside` maps the names of further files to their JSON.
fn load_vocab(vocab: &str, merges: &str, beside: &Value) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("vocab.json", vocab);
    write("merges.txt", merges);
    beside.as_object().unwrap().iter().for_each(|(name, json)| write(name, &json.to_string()));
    Tokenizer::load(&Repo::open(folder.path())?)
}

#[test]
fn vocab_and_merges_give_transformers_ids_also_when_saved_on_windows() {
    let fixture: Value =
        serde_json::from_str(include_str!("../fixtures/vocab-and-merges/expected.json")).unwrap();
    let on_windows = |text: &str| format!("\u{feff}{text}\n").replace('\n', "\r\n");
    for case in fixture["cases"].as_array().unwrap() {
        let files = &case["files"];
        for [vocab, merges] in [[VOCAB, MERGES].map(String::from), [VOCAB, MERGES].map(on_windows)]
        {
            let tokenizer = load_vocab(&vocab, &merges, files).unwrap();
            assert_eq!(json!(tokenizer.bos()), case["bos"], "{files}");
            for (text, ids) in case["ids"].as_object().unwrap() {
                assert_eq!(&json!(tokenizer.encode(text, false).unwrap()), ids, "{text}: {files}");
            }
            assert_eq!(tokenizer.encode_continuation("Mary").unwrap(), [84], "{files}");
            assert_eq!(tokenizer.decode(&[81, 55]), "When Mary");
        }
    }
}

#[test]
fn vocab_and_merges_are_refused_where_their_ids_are_in_doubt() {
    let gpt2 = json!({"config.json": {"model_type": "gpt2"}});
    let roberta = json!({"tokenizer_config.json": {"tokenizer_class": "RobertaTokenizer"}});
    for (vocab, merges, beside, expected) in [
        (VOCAB, MERGES, &roberta, "RobertaTokenizer"),
        (VOCAB, MERGES, &json!({}), "`tokenizer_class` is not given"),
        (VOCAB, "M a\nz z\n", &gpt2, "merges.txt: line 2"),
        (VOCAB, "version https://git-lfs.github.com/spec/v1\n", &gpt2, "git lfs pull"),
        ("[]", MERGES, &gpt2, "vocab.json: not a JSON object"),
        (r#"{"a": -1}"#, "", &gpt2, "vocab.json: not a valid tokenizer"),
    ] {
        let message = load_vocab(vocab, merges, beside).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let message = load(&[("vocab.json", &json!({})), ("config.json", &gpt2["config.json"])]);
    assert!(message.unwrap_err().to_string().contains("merges.txt"));
}

#[test]
fn tokenizer_json_wins_over_vocab_and_merges() {
    let tokenizer = load_vocab("{}", "", &json!({"tokenizer.json": tiny_json()})).unwrap();
    assert_eq!(tokenizer.encode("When Mary", false).unwrap(), [81, 55]);
}

#[test]
fn a_models_type_chooses_how_its_words_are_split() {
    // The merge of "q" with the first byte of a combining acute applies only if the two are in one word.
    let vocab = json!({"<|endoftext|>": 0, "q": 1, "Ì": 2, "ģ": 3, "qÌ": 4});
    let file = json!({
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["q Ì"]},
    });
    for (model_type, class, expected) in [
        ("qwen3", "Qwen2Tokenizer", &[1, 2, 3][..]),
        ("qwen3_5", "Qwen2Tokenizer", &[4, 3]),
        ("gpt2", "GPT2Tokenizer", &[1, 2, 3]),
        ("olmo3", "GPT2Tokenizer", &[4, 3]),
    ] {
        let [config, own] = [json!({"model_type": model_type}), json!({"tokenizer_class": class})];
        let files =
            [("tokenizer.json", &file), ("config.json", &config), ("tokenizer_config.json", &own)];
        assert_eq!(
            load(&files).unwrap().encode("q\u{301}", false).unwrap(),
            expected,
            "{model_type}"
        );
    }
}
