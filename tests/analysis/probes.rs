//! Probes, and the files that they learn from.

use residuum::{
    analysis::probe::{Probe, Probing, train},
    text::{Keys, Labelled},
};

use crate::{
    assert_near,
    common::{Random, assert_mentions, refusal},
    quiet, with_tokenizer,
};

fn read(name: &str, text: &str, label: &str) -> residuum::Result<Vec<(String, String, String)>> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(name), text).unwrap();
    let parts = |own: &Labelled| -> Vec<_> {
        own.spans
            .iter()
            .map(|(span, label)| (own.text.clone(), own.text[span.clone()].into(), label.clone()))
            .collect()
    };
    Ok(Labelled::read(folder.path().join(name), label, &Keys::new())?
        .iter()
        .flat_map(parts)
        .collect())
}

#[test]
fn conllu_gives_syntactic_words_without_multi_word_tokens_and_empty_nodes() {
    let text = "# text = Zoé's\n1-2 Zoé's _ _ _ _ _ _ _ _\n1 Zoé _ PROPN _ Number=Sing 0 root _ _\n1.1 is _ AUX _ _ _ _ _ _\n2 's _ PART _ _ 1 case _ _\n\n";
    let text = text.replace(' ', "\t").replace('\n', "\r\n");
    let labels = |label| {
        read("a.conllu", &text, label)
            .unwrap()
            .into_iter()
            .map(|own| own.1 + "/" + &own.2)
            .collect::<Vec<_>>()
    };
    assert_eq!(labels("upos"), ["Zoé/PROPN", "'s/PART"]);
    assert_eq!(labels("deprel"), ["Zoé/root", "'s/case"]);
    assert_eq!(labels("Number"), ["Zoé/Sing"]);
    assert_mentions(&refusal(read("a.conllu", &text, "Tense")), &["Tense", "upos"]);
    assert_mentions(&refusal(read("a.conllu", "1 word _", "upos")), &["line 1", "tabs"]);
}

#[test]
fn words_spans_and_sentences_are_read_from_json_lines_and_csv() {
    let expected = [("Zoé ran".to_owned(), "ran".to_owned(), "verb".to_owned())];
    for text in [
        r#"{"words": ["Zoé", "ran"], "kind": [null, "verb"]}"#,
        r#"{"text": "Zoé ran", "start": 4, "end": 7, "kind": "verb"}"#,
        "\u{feff}Text;Span;Kind\r\nZoé ran;ran;verb\r\n",
        r#"{"words": ["Zoé", "ran"], "kind": [null, " verb "]}"#,
        "sentence,word,kind\n1,Zoé,\n1,ran,verb\n",
    ] {
        assert_eq!(read("a", text, "kind").unwrap(), expected, "{text}");
    }
    assert_eq!(read("a", "text,kind\nZoé ran,past\n", "kind").unwrap()[0].1, "Zoé ran");
    assert_mentions(
        &refusal(read("a", r#"{"words": ["a", "b"], "kind": [1]}"#, "kind")),
        &["line 1", "2 words"],
    );
}

#[test]
fn a_probe_learns_what_a_words_last_token_shows_and_survives_saving() {
    let ((folder, model, tokenizer), mut random) = (with_tokenizer("llama"), Random::new(0));
    let mut sentences = |count: usize| -> Vec<Labelled> {
        let sentence = |_| {
            let mut own = Labelled::default();
            for _ in 0..5 {
                let (word, last) = (random.tokens(3, 10), random.pick(&['x', 'y', 'y', 'z']));
                own.push(&format!("{}{}{}{last}", word[0], word[1], word[2]), Some(last.into()));
            }
            own
        };
        (0..count).map(sentence).collect()
    };
    let (training, test) = (sentences(40), sentences(20));
    let found = train(&model, &tokenizer, [&training, &test], &Probing::default(), &quiet).unwrap();
    assert_eq!((found.accuracy.len(), found.accuracy[0]), (4, 1.0));
    assert!(found.control.iter().all(|&share| share < 0.65), "{:?}", found.control);
    let commonest = test.iter().flat_map(|own| &own.spans).filter(|span| span.1 == "y").count();
    assert_near(&[found.majority], &[commonest as f64 / 100.0], 1e-9);

    found.probes[0].save(folder.path().join("probe.json")).unwrap();
    let probe = Probe::load(folder.path().join("probe.json")).unwrap();
    let trace = model.trace(&tokenizer.encode("z", false).unwrap()).unwrap();
    let row = trace.activations(probe.site()).unwrap().as_slice();
    let steered: Vec<_> =
        row.iter().zip(probe.direction("x").unwrap()).map(|(x, d)| x + 50.0 * d).collect();
    assert_eq!([probe.predict(row).unwrap(), probe.predict(&steered).unwrap()], ["z", "x"]);
    assert_mentions(&refusal(probe.direction("w")), &["w", "x"]);
}

#[test]
fn a_span_ends_at_its_last_word_and_an_ambiguous_label_is_refused() {
    assert_eq!(read("a", "text,start,end,kind\nZoé ran,0,4,noun\n", "kind").unwrap()[0].1, "Zoé");
    for (text, cause) in [
        ("text,span,kind\na b,a,x\nc d,,y\n", "no span"),
        ("text,from,kind\na b,0,x\na b,2,y\n", "two labels"),
        ("sentence,word,kind\nZoé ran,ran,verb\n", "call it `text`"),
        (r#"{"words": ["a"], "kind": [["x"]]}"#, "one value"),
    ] {
        assert_mentions(&refusal(read("a", text, "kind")), &["line", cause]);
    }
}

#[test]
fn labels_are_read_as_datasets_and_spreadsheets_save_them() {
    let expected = [("Zoé ran".to_owned(), "Zoé ran".to_owned(), "1".to_owned())];
    for text in [
        "statement,label\nZoé ran,1\n",
        "sentence\tlabel\nZoé ran\t1\n",
        "1-day batch\nText,as typed\n\nlabel, text\n1, Zoé ran\n",
        "sep=;\ntext;label;tokens\nZoé ran;1;['Zoé', 'ran']\n",
    ] {
        assert_eq!(read("a.csv", text, "label").unwrap(), expected, "{text}");
    }
    let lists = "tokens,tags\n\"['Zoé', \"\"isn't\"\"]\",\"[3, 4]\"\n";
    assert_eq!(
        read("a.csv", lists, "tags").unwrap()[1],
        ("Zoé isn't".into(), "isn't".into(), "4".into())
    );
}

#[test]
fn other_names_are_listed_in_a_refusal_and_read_under_keys() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for text in ["claim,truth\nIce is hot,no\n", r#"{"claim": "Ice is hot", "truth": "no"}"#] {
        std::fs::write(&file, text).unwrap();
        let keys = Keys::new().rename("text", "claim");
        assert_mentions(
            &refusal(Labelled::read(&file, "truth", &Keys::new())),
            &["`claim`, `truth`", "--key text="],
        );
        assert_mentions(
            &refusal(Labelled::read(&file, "kind", &keys)),
            &["`kind`", "`claim`, `truth`"],
        );
        let sentences = Labelled::read(&file, "label", &keys.rename("label", "truth")).unwrap();
        assert_eq!(sentences[0].spans, [(0..10, "no".to_owned())]);
    }
}

#[test]
fn labels_that_differ_only_in_case_or_form_are_one_class() {
    let sentence = |label: &str| {
        let mut sentence = Labelled::default();
        sentence.push("word", Some(label.into()));
        [sentence]
    };
    let is_one = |[a, b]: [&str; 2]| {
        residuum::analysis::probe::unseen_labels(&sentence(a), &sentence(b)).is_empty()
    };
    for labels in [["pos", "POS "], ["é", "e\u{301}"], ["Ａ", "A"], ["1", "1.0"], ["a", "a."]] {
        assert!(is_one(labels), "{labels:?}");
    }
    assert!(![["noun", "verb"], [".", ".."], ["1", "1.5"]].into_iter().any(is_one));
}
