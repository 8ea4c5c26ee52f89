//! Tasks that are only prompts, prompts in files, and marks that are text.

use std::fs;

use residuum::{
    Example, Metric,
    text::{Keys, TaskFile, TaskOptions, read_prompt},
};
use serde_json::json;

use crate::{BOS, CHAT, assert_refused, folder_with, load, task};

/// The text of each clean prompt, without the token that the tokenizer adds.
fn prompts(name: &str, text: &str) -> Vec<String> {
    let examples = task(name, text, &TaskOptions::default()).unwrap().examples;
    examples.iter().map(|example| load(CHAT).decode(&example.clean[1..])).collect()
}

/// The text before a mark, and the mark's own.
fn marked(example: &Example, name: &str) -> [String; 2] {
    let span = example.spans[name].clone();
    [0..span.start, span].map(|positions| load(CHAT).decode(&example.clean[positions]))
}

#[test]
fn a_txt_file_has_a_prompt_on_each_line() {
    let expected = ["tidy, clean, and dry", " When Mary went", "clean"];
    for text in [expected.join("\n"), format!("\u{feff}{}\r\n \r\n", expected.join("\r\n\r\n"))] {
        assert_eq!(prompts("lines.TXT", &text), expected);
    }
    let examples = task("a.txt", "\na\n\nb", &TaskOptions::default()).unwrap().examples;
    assert_eq!(examples[1].origin.as_deref(), Some("a.txt, line 4"));
    assert_refused(task("a.txt", "\n \n", &TaskOptions::default()), "holds no prompts");
    let scored = TaskOptions::default().for_metric(&Metric::LogProb);
    assert_refused(task("a.txt", "a", &scored), "the file is only prompts");
}

#[test]
fn a_txt_file_of_records_is_still_read_as_records() {
    for text in ["clean\tanswer\nMary\t to", r#"{"clean": "Mary"}"#, "clean\tnote\nMary\tx"] {
        assert_eq!(prompts("task.txt", text), ["Mary"]);
    }
}

#[test]
fn values_in_memory_are_records_or_bare_prompts() {
    let values = [json!({"clean": "a\nb", "answer": " to"}), json!("a\nb"), json!([BOS, 7, 3, 8])];
    let file = TaskFile::from_values(&values, "list".as_ref(), &Keys::new()).unwrap();
    let examples = file.tokenize(Some(&load(CHAT)), &TaskOptions::default()).unwrap().examples;
    assert!(examples.iter().all(|example| example.clean == [BOS, 7, 3, 8]));
    assert_eq!(examples[0].answers, [[70]]);
    let faulty = TaskFile::from_values(&[json!("a"), json!(1.5)], "list".as_ref(), &Keys::new());
    assert_refused(faulty, "line 2");
}

#[test]
fn a_prompt_file_loses_only_its_last_line_end() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("prompt.txt");
    let read = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        read_prompt(&path)
    };
    let utf16: Vec<u8> = "\u{feff}é\r\nb \r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in ["é\nb ".as_bytes(), "\u{feff}é\r\nb \r\n".as_bytes(), &utf16] {
        assert_eq!(read(bytes).unwrap(), "é\nb");
    }
    assert_eq!(read(b"a\n\n").unwrap(), "a\n");
    assert_refused(read(b"\n"), "is empty");
}

#[test]
fn a_mark_that_is_text_covers_its_tokens() {
    let line =
        r#"{"clean": "When Mary and John went", "marks": {"pair": "Mary and John", "W": 1}}"#;
    let example = &task("task", line, &TaskOptions::default()).unwrap().examples[0];
    assert_eq!(marked(example, "pair"), ["<|begin|>When", " Mary and John"]);
    assert_eq!(example.marks["W"], 1);

    let options = TaskOptions::default().mark("pair", "and John").mark("W", "went");
    let example = &task("task", line, &options).unwrap().examples[0];
    assert_eq!((&example.spans["pair"], &example.spans["W"]), (&(3..5), &(5..6)));
    assert!(example.marks.is_empty());
}

#[test]
fn a_mark_moves_with_its_tokens_under_bos() {
    let tokenizer = load("tests/fixtures/tokenizer");
    let options = TaskOptions::default().mark("name", "Mary");
    assert_eq!(tokenizer.example("When Mary", &options).unwrap().spans["name"], 1..2);
    assert_eq!(tokenizer.example("When Mary", &options.bos(0)).unwrap().spans["name"], 2..3);
}

#[test]
fn under_a_template_marks_lie_in_the_prompt_and_not_in_the_words_around_it() {
    let line =
        r#"{"clean": "  Mary, a user ", "marks": {"name": "Mary", "job": "user", "comma": 3}}"#;
    let options = TaskOptions::default().chat(true).system("ask Mary now").mark("rule", "now");
    let example = &task("task", line, &options).unwrap().examples[0];
    let start = "<|begin|><|system|>\nask Mary now<|end|>\n<|user|>\n";
    assert_eq!(marked(example, "name"), [start, "Mary"]);
    assert_eq!(marked(example, "job"), [&format!("{start}Mary, a "), "user"]);
    assert_eq!(marked(example, "rule")[1], "now");
    // A number counts the tokens of the plain prompt.
    let comma = example.marks["comma"].cast_unsigned();
    assert_eq!(load(CHAT).decode(&example.clean[..=comma]), format!("{start}Mary,"));
}

#[test]
fn a_mark_that_cannot_be_placed_is_refused() {
    for (marks, expected) in [
        (r#"{"x": "Dan"}"#, "line 1: the mark `x`: \"Dan\" does not appear"),
        (r#"{"x": "Mary"}"#, "appears 2 times"),
        (r#"{"x": " "}"#, "is empty"),
        (r#"{"3": "and"}"#, "would be read as positions"),
        (r#"{"x": "and", "x": 1}"#, "twice"),
    ] {
        let line = format!(r#"{{"clean": "Mary and Mary", "marks": {marks}}}"#);
        for chat in [false, true] {
            assert_refused(task("task", &line, &TaskOptions::default().chat(chat)), expected);
        }
    }
    let options = TaskOptions::default().mark("x", "Mary");
    assert_refused(task("task", r#"{"clean": [5]}"#, &options), "give a position");
    let folder = folder_with(&[("chat_template.jinja", "{{ messages[0].content * 2 }}")]);
    assert_refused(load(folder.path()).example("Mary", &options.chat(true)), "repeats");
}

#[test]
fn a_file_of_facts_is_a_task_with_the_mark_subject() {
    for line in [
        r#"{"clean": "When Mary went", "marks": {"subject": "Mary"}, "answer": " to"}"#,
        r#"{"prompt": "When Mary went", "subject": "Mary", "attribute": "to"}"#,
        r#"{"prompt": "When {} went", "subject": "Mary", "target_true": "to"}"#,
        r#"[{"requested_rewrite": {"prompt": "When {} went", "subject": "Mary",
            "target_true": {"str": "to"}, "target_new": {"str": "and"}}}]"#,
        "prompt,subject,answer\nWhen {} went,Mary, to",
    ] {
        let example = &task("facts", line, &TaskOptions::default()).unwrap().examples[0];
        assert_eq!(marked(example, "subject"), ["<|begin|>When", " Mary"], "{line}");
        assert_eq!(example.answers, [[70]], "{line}");
    }
}

#[test]
fn a_subject_that_is_not_in_its_fact_is_reported() {
    let warnings = |text| task("facts", text, &TaskOptions::default()).unwrap().warnings;
    let fact = warnings("prompt,subject,target_true\nWhen Mary went,mary,to");
    assert!(fact[0].contains("no mark `subject`, as \"mary\" does not appear"), "{fact:?}");
    assert!(warnings("clean,subject\nWhen Mary went,history").is_empty());
}

#[test]
fn a_misspelled_role_is_reported() {
    let line = r#"{"clean": [{"role": "User", "content": "Mary"}]}"#;
    let warnings = task("task", line, &TaskOptions::default()).unwrap().warnings;
    assert!(warnings[0].contains("not \"User\""), "{warnings:?}");
}
