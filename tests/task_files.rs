//! Task files in every format, with the faults that users bring.
#![cfg(feature = "text")]

use proptest::{prelude::*, test_runner::RngSeed};
use residuum::{
    Error, Example, Repo, Result, limits,
    text::{Task, TaskFile, TaskOptions, Tokenizer},
};

const PAIR: &str = r#"{"clean": "When Mary, John", "corrupt": "When Dan, John", "answer": " Mary", "foil": " John"}"#;

fn tokenizer() -> Tokenizer {
    Tokenizer::load(&Repo::open("tests/fixtures/tokenizer").unwrap()).unwrap()
}

fn ids(text: &str) -> Vec<u32> {
    tokenizer().encode(text, false).unwrap()
}

fn task_with(text: &str, bos: Option<u32>, single_token_answers: bool) -> Result<Task> {
    let mut options = TaskOptions::default();
    (options.bos, options.single_token_answers) = (bos, single_token_answers);
    TaskFile::parse(text, "task".as_ref())?.tokenize(Some(&tokenizer()), &options)
}

fn task(text: &str) -> Task {
    task_with(text, None, false).unwrap()
}

/// The examples, less their origins.
fn examples(text: &str) -> Vec<Example> {
    let mut examples = task(text).examples;
    examples.iter_mut().for_each(|example| example.origin = None);
    examples
}

fn pair() -> Example {
    let example = Example::new(ids("When Mary, John")).corrupt(ids("When Dan, John"));
    example.answer(ids(" Mary")).foil(ids(" John"))
}

#[track_caller]
fn refused(text: &str, expected: &[&str]) {
    let message = task_with(text, None, true).unwrap_err().to_string();
    assert!(expected.iter().all(|part| message.contains(part)), "{text}\n{message}");
}

#[test]
fn every_way_to_save_json_reads_the_same() {
    let extra = PAIR.replace('{', r#"{"id": {"a": [1e999]}, "prompts": 1, "group": null, "#);
    for text in [
        format!("{PAIR}\n{PAIR}"),
        format!("\u{feff}{PAIR}\r\n\r\n \r\n{PAIR}\r\n"),
        format!("{extra}\n{}", PAIR.replace("\", ", "\",\n  ")),
        format!("[\n{PAIR},\n{PAIR}\n]"),
    ] {
        assert_eq!(examples(&text), [pair(), pair()], "{text}");
    }
}

#[test]
fn auto_circuits_json_is_read_with_all_its_answers() {
    let text = r#"{"seq_labels": [], "prompts": [{"clean": "When Mary, John",
        "corrupt": "When Dan, John", "answers": [" Mary", " Dan"], "wrong_answers": [" John"]}]}"#;
    assert_eq!(examples(text), [pair().answer(ids(" Dan"))]);
}

#[test]
fn csv_keeps_leading_spaces_under_every_delimiter() {
    for d in [",", ";", "\t"] {
        let header = ["Clean", "CORRUPT", "note", "answer", "Foil"].join(d);
        let row = ["\"When Mary, John\"", "\"When Dan, John\"", "x", " Mary", " John"].join(d);
        let text = format!("\u{feff}\r\n{header}\r\n{row}\r\n\r\n{d}{d}\r\n{header}\r\n{row}");
        assert_eq!(examples(&text), [pair(), pair()], "{text}");
        assert_eq!(task(&text).examples[1].origin.as_deref(), Some("task, line 7"));
    }
}

#[test]
fn eap_igs_columns_are_token_ids() {
    let text = ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n0,a,b,c,12,13.0\n";
    assert_eq!(examples(text), [Example::new(ids("a")).corrupt(ids("b")).answer([12]).foil([13])]);
}

#[test]
fn csv_gives_lists_and_marks_as_json_and_numbers_as_text() {
    let csv = "clean;answers;foil;marks;group\n\"a\r\nb\";[\" a\", [3]];12;{\"S\": -1};4";
    let json =
        r#"{"clean":"a\nb", "answers":[" a",[3]], "foil":"12", "marks":{"S":-1.0}, "group":4.0}"#;
    assert_eq!(examples(csv), examples(json));
    assert_eq!(examples(csv)[0].group.as_deref(), Some("4"));
}

#[test]
fn token_ids_need_no_tokenizer() {
    let parse = |text| TaskFile::parse(text, "task".as_ref()).unwrap();
    let (numbers, text) = (parse(r#"{"clean": [1], "foils": [[3], [4, 5]]}"#), parse(PAIR));
    assert!(!numbers.needs_tokenizer() && text.needs_tokenizer());
    let options = TaskOptions::default();
    assert_eq!(numbers.tokenize(None, &options).unwrap().examples[0].foils, [vec![3], vec![4, 5]]);
    assert!(text.tokenize(None, &options).unwrap_err().to_string().contains("no tokenizer"));
}

#[test]
fn bos_is_added_once_and_marks_follow_their_tokens() {
    for (typed, at) in [("[5, 6]", 1), ("[0, 5, 6]", 2), ("[0, 0, 5, 6]", 3)] {
        let text =
            format!(r#"{{"clean": {typed}, "corrupt": {typed}, "marks": {{"a": {at}, "b": -2}}}}"#);
        let example = task_with(&text, Some(0), false).unwrap().examples.remove(0);
        assert_eq!((example.clean, example.corrupt), (vec![0, 5, 6], Some(vec![0, 5, 6])));
        assert_eq!((example.marks["a"], example.marks["b"]), (2, -2));
    }
}

#[test]
fn unequal_prompts_show_the_line_and_both_tokenizations() {
    let text = format!("[{PAIR},\n\n{}]", r#"{"clean": "When Mary", "corrupt": "When Dana"}"#);
    refused(&text, &["task: line 3", r#"["When", " Mary"]"#, r#"["When", " Dan", "a"]"#]);
}

#[test]
fn an_answer_of_several_tokens_is_refused_only_when_one_is_needed() {
    let text = r#"{"clean": "When", "foil": " Dana"}"#;
    refused(text, &[r#"[" Dan", "a"]"#, "--metric logprob"]);
    assert_eq!(examples(text)[0].foils, [ids(" Dana")]);
}

#[test]
fn slips_with_spaces_run_as_typed_with_one_warning_of_each_kind() {
    let slips = "{\"clean\": \"When\", \"answer\": \"Mary\"}\n{\"clean\": \"When \"}\n";
    let task = task(&slips.repeat(1000));
    assert_eq!(task.examples[0].answers, [ids("Mary")]);
    assert_eq!(task.examples[1].clean, ids("When "));
    let [trailing, missing] = &task.warnings[..] else { panic!("{:?}", task.warnings) };
    assert!(trailing.starts_with("task, line 2 (and 999 more): the prompt ends in a space"));
    assert!(missing.starts_with("task, line 1 (and 999 more)") && missing.contains("\" Mary\""));
}

#[test]
fn an_answer_that_rightly_has_no_space_gets_no_warning() {
    let text = "clean,answer\nto 17,32\nWhen,.\nDan',s\n日,日\nWhen, Mary";
    assert_eq!(task(text).warnings, [""; 0]);
}

#[test]
fn ambiguous_or_malformed_json_is_refused_with_its_line() {
    for (row, expected) in [
        (r#"{"clean": "a", "clean": "b"}"#, "both `clean` and `clean`"),
        (r#"{"clean": "a", "answer": "b", "answers": ["c"]}"#, "both `answer` and `answers`"),
        (r#"{"clean": "a", "answer": 42}"#, "text in quotes"),
        (r#"{"clean": "a", "answer": ["a", "b"]}"#, "`answers`"),
        (r#"{"clean": "a", "answers": [1, 2]}"#, "[[1], [2]]"),
        (r#"{"clean": "a", "answer": ""}"#, "no tokens"),
        (r#"{"clean": []}"#, "no tokens"),
        (r#"{"clean": [-1]}"#, "token ids"),
        (r#"{"clean": [4294967296]}"#, "token ids"),
        (r#"{"clean": "a", "marks": {"S": 0, "S": 0}}"#, "twice"),
        (r#"{"clean": "a", "marks": {"S": 0.5}}"#, "whole numbers"),
        (r#"{"clean": "a", "marks": {"S": 1}}"#, "outside its prompt"),
        (r#"{"clean": "a", "marks": {"S": -2}}"#, "outside its prompt"),
        (r#"{"prompt": "a"}"#, "no `clean`"),
        (r#"{"prompts": [], "prompts": []}"#, "twice"),
        (r#"{"clean": "a""#, "not valid JSON"),
        ("7", "expected an object"),
    ] {
        refused(&format!("{PAIR}\n{row}"), &["task: line 2: ", expected]);
    }
}

#[test]
fn ambiguous_or_malformed_csv_is_refused_with_its_line() {
    for (text, line, expected) in [
        ("prompt,answer\na,b", "line 1", "`clean` column"),
        ("clean,Clean\na,b", "line 1", "twice"),
        ("clean, answer\na, b", "line 1", "padded"),
        ("clean,answer\n\na, b, c", "line 3", "3 cells"),
        ("clean,answer\na,\"b\nc,d\n", "line 2", "double quote"),
        ("clean\tanswer\n\"a\" b\tc", "line 2", "double quote"),
        ("clean;answer\n[1, 2];b", "line 2", "text or token ids"),
        ("clean,answer,correct_idx\na,b,1", "line 2", "keep one"),
        ("clean,correct_idx\na,Mary", "line 2", "a token id"),
    ] {
        refused(text, &[line, expected]);
    }
}

#[test]
fn a_file_without_prompts_is_refused() {
    for text in ["", "\n", "[]", "clean,answer\n", r#"{"prompts": []}"#] {
        refused(text, &["task: holds no prompts"]);
    }
}

#[test]
fn messages_carry_no_terminal_escapes() {
    refused("\x1b[2J", &[r"\u{1b}[2J"]);
}

#[test]
fn each_limit_is_enforced() {
    let answers =
        |count: usize| format!(r#"{{"clean":"a","answers":[{}""]}}"#, "\"\",".repeat(count - 1));
    for (text, expected) in [
        (" ".repeat(limits::TASK_BYTES + 1), limits::TASK_BYTES),
        ("{\"clean\":[1]}\n".repeat(limits::PROMPTS + 1), limits::PROMPTS),
        (format!("[{}1]", "1,".repeat(limits::PROMPTS)), limits::PROMPTS),
        (format!("clean\n{}", "a".repeat(limits::PROMPT_BYTES + 1)), limits::PROMPT_BYTES),
        (answers(limits::EXAMPLE_ENTRIES + 1), limits::EXAMPLE_ENTRIES),
        (answers(50_000).repeat(limits::TASK_ANSWERS / 50_000 + 1), limits::TASK_ANSWERS),
    ] {
        let error = TaskFile::parse(&text, "task".as_ref()).unwrap_err();
        assert!(matches!(error, Error::Limit { limit, .. } if limit == expected as u64), "{error}");
    }
}

#[test]
fn deep_nesting_does_not_overflow_the_stack() {
    let deep = "[".repeat(400_000) + &"]".repeat(400_000);
    assert_eq!(examples(&format!(r#"{{"clean": [1], "extra": {deep}}}"#)), [Example::new([1])]);
    refused(&format!(r#"{{"clean": {deep}}}"#), &["token ids"]);
    refused(&deep, &["expected an object"]);
}

#[test]
fn a_file_that_is_not_utf8_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"clean\ncaf\xe9").unwrap();
    assert!(TaskFile::read(&file).unwrap_err().to_string().contains("save it as UTF-8"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_quoted_csv_cell_reads_as_its_json_string(cell in "a[a日 ,;\t\n\"]{0,12}") {
        let csv = format!("answer,clean\n a,\"{}\"\n", cell.replace('"', "\"\""));
        let json = serde_json::json!({"answer": " a", "clean": cell}).to_string();
        prop_assert_eq!(examples(&csv), examples(&json));
    }
}
