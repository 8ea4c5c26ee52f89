//! Task files in every format, with the faults that users bring.

use proptest::{prelude::*, test_runner::RngSeed};
use residuum::{
    Error, Example, Metric, Repo, Result, Source, limits,
    text::{Keys, Task, TaskFile, TaskOptions, Tokenizer, read_pairs, read_vector, read_vectors},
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
    TaskFile::parse(text, "task".as_ref(), &Keys::new())?.tokenize(Some(&tokenizer()), &options)
}

fn task(text: &str) -> Task {
    task_with(text, None, false).unwrap()
}

/// The examples, less their origins and numbers.
fn examples(text: &str) -> Vec<Example> {
    let mut examples = task(text).examples;
    examples.iter_mut().for_each(|example| (example.origin, example.number) = (None, None));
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
    let text = ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n0,a,b,c,1.2E+01,13.0\n";
    assert_eq!(examples(text), [Example::new(ids("a")).corrupt(ids("b")).answer([12]).foil([13])]);
}

#[test]
fn csv_gives_lists_and_marks_as_json_and_numbers_as_text() {
    let csv = "clean;answers;foil;marks;group\n\"a\r\nb\";[\" a\", [3]];12;{\"S\": -1};4";
    let json =
        r#"{"clean":"a\nb", "answers":[" a",[3]], "foil":" 12", "marks":{"S":-1.0}, "group":4.0}"#;
    assert_eq!(examples(csv), examples(json));
    assert_eq!(examples(csv)[0].group.as_deref(), Some("4"));
}

#[test]
fn token_ids_need_no_tokenizer() {
    let parse = |text| TaskFile::parse(text, "task".as_ref(), &Keys::new()).unwrap();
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
    let patch = residuum::Target::new(residuum::SiteKind::Z.at(0)).at(residuum::At::index(1));
    let refusal = patch.check_reaches(&task(&text).examples, |_| 0).unwrap_err().to_string();
    mentions(&refusal, &["task, line 3", r#"["When", " Mary"]"#, r#"["When", " Dan", "a"]"#]);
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
fn a_leading_space_is_a_slip_unless_every_prompt_has_one() {
    assert!(task("clean,answer\n When,Mary\n When,John\n").warnings.is_empty());
    let warnings = task("clean,answer\nWhen,Mary\n When,John\n").warnings;
    assert!(
        warnings[0].starts_with("task, line 3: the prompt starts with a space"),
        "{warnings:?}"
    );
}

#[test]
fn a_tables_answer_has_a_space_just_where_writing_has_one() {
    let cell = |text: &str| format!("\"{}\"", text.replace('"', "\"\""));
    for (prompt, answer, has_space) in [
        ("went to", "Mary", true),
        ("went to  ", "Mary", true),
        ("said \"to\"", "and", true),
        ("went (", "Mary", false),
        ("went [", "Mary", false),
        ("said \"", "Mary", false),
        ("said “", "Mary", false),
        ("said («", "Mary", false),
        ("well-", "to", false),
        ("Dan'", "s", false),
        ("Dan’", "s", false),
        ("the keys' ", "to", true),
        ("Dan gave", "12", true),
        ("Dan gave", "-12", true),
        ("Answer:", "12", true),
        ("gave 1", "2", false),
        ("at 1:", "20", false),
        ("gave $", "12", false),
        ("1 + 1 = ", "2", true),
        ("Dan 是", "12", false),
        ("went to ", ".", false),
    ] {
        let table = format!("clean,corrupt,answer\n{0},{0},{answer}\n", cell(prompt));
        let (clean, answer) = (prompt.trim_end(), " ".repeat(has_space.into()) + answer);
        let json = serde_json::json!({"clean": clean, "corrupt": clean, "answer": answer});
        assert_eq!(examples(&table), examples(&json.to_string()), "{table}");
        assert_eq!(task(&table).warnings, [""; 0], "{table}");
    }
}

#[test]
fn a_facts_prompt_loses_its_last_spaces_in_any_kind_of_file() {
    let fact = r#"{"prompt": "{} went to_", "subject": "Mary_", "target_true": "Dan", "target_new": "John",
                   "paraphrase_prompts": ["Mary gave_"], "neighborhood_prompts": ["Mark gave_"]}"#;
    let [spaced, plain] = [" ", ""].map(|end| fact.replace("_\"", &format!("{end}\"")));
    assert_eq!(examples(&spaced), examples(&plain));
    assert_eq!(task(&spaced).warnings, [""; 0]);
    let to_edit = |text: &str| {
        let values = [serde_json::from_str(text).unwrap()];
        residuum::text::Fact::from_values(&values, "facts".as_ref(), &Keys::new()).unwrap()
    };
    assert_eq!(to_edit(&spaced), to_edit(&plain));
}

#[test]
fn a_column_that_is_not_read_is_named_if_it_could_be_the_answers_or_foils() {
    let evaluated = |text: &str| {
        let file = TaskFile::parse(text, "task".as_ref(), &Keys::new()).unwrap();
        file.tokenize(Some(&tokenizer()), &TaskOptions::default().for_evaluation(None))
    };
    let long = "to the park and then to the store and then to the keys";
    for (text, key) in [
        ("clean,answer,wrong\nDan,to,\nMary,to,and", "foil=wrong"),
        ("clean,answer,wrong\nDan,to,12\nMary,to,and", "foil=wrong"),
        (&format!("clean,answer,wrong\nDan,to,{long}\nMary,to,and"), "foil=wrong"),
        ("id,clean,answer,wrong\n7,Dan gave,12,21", "foil=wrong"),
        ("clean,correct_idx,wrong_id\nDan,5,6", "foil=wrong_id"),
        ("clean,sum\nDan gave,12", "answer=sum"),
        (&format!("clean,reply\nDan,{long}"), "answer=reply"),
        (r#"{"clean": "Dan"} {"clean": "Mary", "right": " to"}"#, "answer=right"),
    ] {
        mentions(&evaluated(text).unwrap_err().to_string(), &[&format!("--key {key}`")]);
    }
    for text in [
        "id,clean,answer\nq1,Dan,to",
        "ID,clean,answer\n70,Dan gave,12",
        "case_id,Unnamed: 0,clean\na7,40,Dan",
        "n,clean\n1,Dan\n2,Mary",
        "clean,answer,score,empty\nDan,to,0.5,",
        &format!("clean,answer,note\nDan,to,{long}"),
    ] {
        assert_eq!(evaluated(text).unwrap().warnings, [""; 0], "{text}");
    }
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
        ("clean,correct_idx\na,1.42E+04", "line 2", "a token id"),
        ("clean,correct_idx\na,1.5", "line 2", "a token id"),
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
        let error = TaskFile::parse(&text, "task".as_ref(), &Keys::new()).unwrap_err();
        assert!(matches!(error, Error::Limit { limit, .. } if limit == expected as u64), "{error}");
    }
}

#[test]
fn deep_nesting_does_not_overflow_the_stack() {
    let deep = "[".repeat(400_000) + &"]".repeat(400_000);
    assert_eq!(examples(&format!(r#"{{"clean": [1], "extra": {deep}}}"#)), [Example::new([1])]);
    refused(&format!(r#"{{"clean": {deep}}}"#), &["token ids"]);
    refused(&deep, &["token ids"]);
}

#[test]
fn a_file_that_is_not_utf8_is_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"clean\ncaf\xe9").unwrap();
    assert!(TaskFile::read(&file).unwrap_err().to_string().contains("save it as UTF-8"));
}

/// A task under some renamings, as a metric needs it.
fn task_for(text: &str, keys: &[(&str, &str)], metric: Metric) -> Result<Task> {
    let keys: Keys = keys.iter().copied().collect();
    let options = TaskOptions::default().for_metric(&metric);
    let file = TaskFile::parse(text, "task.csv".as_ref(), &keys)?;
    let mut task = file.tokenize(Some(&tokenizer()), &options)?;
    task.examples.iter_mut().for_each(|example| (example.origin, example.number) = (None, None));
    Ok(task)
}

#[track_caller]
fn mentions(message: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn the_header_is_found_below_any_title_or_notes() {
    let table = "clean;corrupt;answer;foil\nWhen Mary, John;When Dan, John; Mary; John\n";
    for above in [
        "Names, second batch\n",
        "[Draft] names;;;\n;;;\n",
        "Clean;;;\n",
        "Exported;2024\nclean;the prompt as it is\n\n",
        "\"Two lines\nof title\"\nprompts;;tokens;\n",
        "sep=;\r\n",
        "\u{feff}\"sep=;\"\nTitle\n",
    ] {
        let task = task_for(&format!("{above}{table}"), &[], Metric::LogitDiff).unwrap();
        assert_eq!(task.examples, [pair()], "{above}");
    }
    assert_eq!(examples(&format!("sep=|\n{}", table.replace(';', "|"))), [pair()]);
    assert_eq!(examples(&table.replace('\n', "\r")), [pair()]);
    assert_eq!(
        task(&format!("A\n\nB\n{table}")).examples[0].origin.as_deref(),
        Some("task, line 5")
    );
}

#[test]
fn published_formats_need_no_renaming() {
    let plain = Example::new(ids("When")).answer(ids(" Mary"));
    let with_foil = plain.clone().foil(ids(" John"));
    let with_both = with_foil.clone().corrupt(ids(" Dan"));
    for (text, expected) in [
        (
            "clean,corrupted,clean_answer_idx,corrupted_answer_idx,label\nWhen, Dan,55,59,0",
            &with_both,
        ),
        ("clean,country,country_idx,corrupted_country_idx\nWhen,Mary,55,59", &with_foil),
        ("clean,answers,answers_idx,corrupted_answers_idx\nWhen,['Mary'],[55],[ 59]", &with_foil),
        ("clean,answers,foils\nWhen,[' Mary'],['\\x20John']", &with_foil),
        (
            r#"{"clean_prefix": "When", "patch_prefix": " Dan", "clean_answer": " Mary", "patch_answer": " John"}"#,
            &with_both,
        ),
        (
            r#"{"one_prefix_prefix": "When", "one_prefix_word_good": "Mary", "one_prefix_word_bad": "John"}"#,
            &with_foil,
        ),
        (
            r#"{"two_prefix_prefix_good": "When", "two_prefix_prefix_bad": " Dan", "two_prefix_word": " Mary"}"#,
            &plain.clone().corrupt(ids(" Dan")),
        ),
        (
            r#"[{"prompt": "When", "subject": "W", "attribute": "Mary"}]"#,
            &plain.clone().span("subject", 0..1),
        ),
        // Our own keys win over a published format's.
        (r#"{"clean": "When", "answer": " Mary", "clean_answer_idx": 3, "year": 1990}"#, &plain),
    ] {
        assert_eq!(examples(text), std::slice::from_ref(expected), "{text}");
        assert_eq!(task(text).warnings, [""; 0], "{text}");
    }
}

#[test]
fn auto_circuits_word_idxs_are_marks_where_a_prompt_has_those_positions() {
    let text = r#"{"word_idxs": {"S": 1, "end": 2}, "prompts": [
        {"clean": [5, 6, 7]}, {"clean": [5, 6], "marks": {"S": 0}}]}"#;
    let examples = task_with(text, Some(0), false).unwrap().examples;
    assert_eq!(examples[0].marks, [("S".into(), 2), ("end".into(), 3)].into());
    assert_eq!(examples[1].marks, [("S".into(), 1)].into());
}

#[test]
fn keys_rename_columns_and_reach_into_values() {
    let keys =
        [("clean", "Text"), ("corrupt", "other.text"), ("answer_word", "names.1"), ("foil", "no")];
    for text in [
        r#"{"text": "When Mary, John", "other": {"text": "When Dan, John"}, "names": ["a", "Mary"], "no": " John", "answer": "x"}"#,
        "Title\ntext;other.text;names;no\nWhen Mary, John;When Dan, John;['a', \"Mary\"]; John",
    ] {
        assert_eq!(task_for(text, &keys, Metric::LogitDiff).unwrap().examples, [pair()], "{text}");
    }
}

#[test]
fn a_refusal_lists_the_files_keys_and_names_the_flag() {
    let refusal =
        |text, keys: &[_]| task_for(text, keys, Metric::LogitDiff).unwrap_err().to_string();
    for text in ["Batch 2\ninput;yes;no\na, b;to;d", r#"{"input": "a", "yes": "b", "no": "c"}"#] {
        let listed = "`input`, `yes`, `no`";
        mentions(&refusal(text, &[]), &[listed, "--key clean="]);
        mentions(&refusal(text, &[("clean", "input")]), &[listed, "--key answer="]);
        let keys = [("clean", "input"), ("answer", "yes")];
        mentions(&refusal(text, &keys), &[listed, "--key foil=", "--metric logprob"]);
        mentions(&refusal(text, &[("clean", "input"), ("group", "kind")]), &["`kind`", listed]);
        mentions(&refusal(text, &[("input", "clean")]), &["`input` is not a key", "`corrupt`"]);
        mentions(&refusal(text, &[("clean", "input"), ("clean", "yes")]), &["twice"]);
    }
}

#[test]
fn a_column_that_nothing_reads_is_never_a_reason_to_refuse() {
    let text = "clean,corrupt,answer,foils\nWhen,When Dan, Mary,[[3]]\nWhen,When, Mary,tensor([3])";
    let file = TaskFile::parse(text, "task".as_ref(), &Keys::new()).unwrap();
    let tokenize = |metric, source| {
        let options = TaskOptions::default().for_metric(&metric).for_source(source);
        file.tokenize(Some(&tokenizer()), &options)
    };
    let task = tokenize(Metric::LogProb, Source::Zero).unwrap();
    assert!(task.examples.iter().all(|example| example.foils.is_empty()));
    assert_eq!(task.examples[1].answers, [ids(" Mary")]);
    mentions(&task.warnings.concat(), &["line 3: every `foil`"]);
    mentions(
        &tokenize(Metric::LogitDiff, Source::Zero).unwrap_err().to_string(),
        &["line 3", "`foils`"],
    );
}

#[test]
fn a_year_in_a_column_of_ids_is_refused_until_the_user_says_what_it_is() {
    let text = "clean,correct_idx\n1407 to 14,7\n1497 to 14,97";
    let as_ids = task_for(text, &[], Metric::LogProb).unwrap_err().to_string();
    mentions(&as_ids, &["line 2", "--key year="]);

    let as_years = task_for(text, &[("year", "correct_idx")], Metric::LogProb).unwrap();
    assert_eq!(as_years.examples[1].answers, [ids("98"), ids("99")]);
    assert_eq!(
        as_years.examples[0].foils,
        (0..8).map(|year| ids(&format!("0{year}"))).collect::<Vec<_>>()
    );
    assert_eq!(as_years.warnings, [""; 0]);
    let whole_year = task_for("clean,y\nto 14,1437", &[("year", "y")], Metric::LogProb);
    mentions(&whole_year.unwrap_err().to_string(), &["two digits", "1437"]);
}

#[test]
fn ids_that_decode_to_word_endings_get_a_warning() {
    mentions(
        &task("clean,correct_idx\nWhen,55\nWhen,8").warnings[0],
        &["line 3", "\"b\"", "tokenizer"],
    );
}

#[test]
fn characters_that_look_like_others_run_as_typed_with_a_warning() {
    for (prompt, cause) in [("When\u{a0}Mary", "no-break space"), ("Zoe\u{308}", "accent")] {
        let task = task(&format!("clean\n{prompt}"));
        assert_eq!(task.examples[0].clean, ids(prompt));
        mentions(&task.warnings.concat(), &["line 2", cause]);
    }
}

#[test]
fn pairs_are_read_as_tasks_are() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let expected = [("Peru".to_owned(), "Lima".to_owned())];
    for text in [
        "Subject,Capitals\n\nsubject, attribute\nPeru, Lima\n",
        r#"{"name": "capitals", "samples": [{"subject": "Peru", "object": "Lima"}]}"#,
    ] {
        std::fs::write(&file, text).unwrap();
        assert_eq!(read_pairs(&file, &Keys::new()).unwrap(), expected, "{text}");
    }
    std::fs::write(&file, "country\tcapital\nPeru\tLima").unwrap();
    mentions(
        &read_pairs(&file, &Keys::new()).unwrap_err().to_string(),
        &["`country`, `capital`", "--key subject="],
    );
    let keys = Keys::new().rename("subject", "country").rename("attribute", "capital");
    assert_eq!(read_pairs(&file, &keys).unwrap(), expected);
}

#[test]
fn vectors_are_read_as_numpy_saves_them() {
    let fixture = |name: &str| format!("tests/fixtures/vectors/{name}.npy");
    for name in ["f32", "f16-row", "f64-big-endian"] {
        assert_eq!(read_vector(fixture(name)).unwrap(), [0.5, -1.0, 2.0], "{name}");
    }
    let rows = read_vectors(fixture("fortran")).unwrap();
    assert!(rows.rows().eq([[0.5, -1.0, 2.0], [4.0, 8.0, -0.25]]));
    mentions(&read_vector(fixture("fortran")).unwrap_err().to_string(), &["one vector", "2 of 3"]);
    mentions(&read_vector(fixture("integers")).unwrap_err().to_string(), &["i8", "float32"]);

    let whole = std::fs::read(fixture("f32")).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    for length in 0..whole.len() {
        std::fs::write(&file, &whole[..length]).unwrap();
        assert!(read_vector(&file).is_err(), "{length} bytes");
    }
}

#[test]
fn a_vector_is_the_one_finite_tensor_of_a_safetensors_file() {
    use safetensors::{Dtype, tensor::TensorView};
    let read = |names: &[&str], values: [f32; 2]| {
        let bytes: Vec<u8> =
            values.iter().flat_map(|&x| half::bf16::from_f32(x).to_le_bytes()).collect();
        let view = TensorView::new(Dtype::BF16, vec![1, 2], &bytes).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let tensors = names.iter().map(|&name| (name, view.clone()));
        std::fs::write(&file, safetensors::serialize(tensors, None).unwrap()).unwrap();
        read_vector(&file).map_err(|error| error.to_string())
    };
    assert_eq!(read(&["v"], [0.5, -3.0]).unwrap(), [0.5, -3.0]);
    mentions(&read(&["v", "w"], [0.5, -3.0]).unwrap_err(), &["2 tensors (v, w)"]);
    mentions(&read(&["0", "2"], [0.5, -3.0]).unwrap_err(), &["2 tensors (0, 2)"]);
    mentions(&read(&["-1"], [0.5, -3.0]).unwrap_err(), &["not from the end"]);
    mentions(&read(&["v"], [0.5, f32::NAN]).unwrap_err(), &["NaN"]);
}

#[test]
fn a_vectors_key_gives_its_layer_only_if_it_names_one() {
    use safetensors::{Dtype, tensor::TensorView};
    let layers = |names: &[&str]| {
        let view = TensorView::new(Dtype::F32, vec![2, 2], &[0; 16]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let tensors = names.iter().map(|&name| (name, view.clone()));
        std::fs::write(&file, safetensors::serialize(tensors, None).unwrap()).unwrap();
        let keys = residuum::text::read_vectors_by_layer(&file).ok()?.keys;
        Some(keys.into_iter().map(|(layer, _)| layer).collect::<Vec<_>>())
    };
    assert_eq!(layers(&["10", "9"]), Some(vec![9, 10]));
    assert_eq!(layers(&["layer_3", "Layer12", "model.layers.5.mlp"]), Some(vec![3, 5, 12]));
    assert_eq!(layers(&["blocks.3.ln1.hook_normalized"]), Some(vec![3]));
    for unkeyed in [&["gpt2"][..], &["v1"], &["v0", "v1"]] {
        assert_eq!(layers(unkeyed), Some(Vec::new()), "{unkeyed:?}");
    }
    for refused in
        [&["v1", "v2"][..], &["blocks.0.hook_mlp_out", "blocks.0.hook_attn_out"], &["3", "mean"]]
    {
        assert_eq!(layers(refused), None, "{refused:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_quoted_csv_cell_reads_as_its_json_string(cell in "a[a日 ,;\t\n\"]{0,12}") {
        let prompt = cell.trim_end_matches(' ');
        let csv = format!("answer,clean\n a,\"{}\"\n", cell.replace('"', "\"\""));
        let json = serde_json::json!({"answer": " a", "clean": prompt}).to_string();
        prop_assert_eq!(examples(&csv), examples(&json));
    }
}

#[test]
fn utf16_with_its_byte_order_mark_reads_as_utf8_does() {
    let text =
        "\u{feff}clean\tcorrupt\tanswer\tfoil\r\nWhen Mary, John\tWhen Dan, John\t Mary\t John\r\n";
    for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text.encode_utf16().flat_map(bytes_of).collect::<Vec<_>>()).unwrap();
        let task =
            TaskFile::read(&file).unwrap().tokenize(Some(&tokenizer()), &TaskOptions::default());
        let mut example = task.unwrap().examples.remove(0);
        (example.origin, example.number) = (None, None);
        assert_eq!(example, pair());
    }
}

#[test]
fn numpys_scalars_tuples_and_a_column_of_grades_are_no_reason_to_refuse() {
    for list in ["[np.int64(5), np.int64(7)]", "(5, 7)", "(np.int32(5), 7)"] {
        let text = format!("clean,answers_idx,marks\nWhen,\"{list}\",high");
        assert_eq!(examples(&text)[0].answers, [[5], [7]], "{list}");
    }
    assert_eq!(examples("clean,answers_idx\nWhen,\"(5,)\"")[0].answers, [[5]]);
}

#[test]
fn templates_and_unseen_characters_that_run_as_typed_get_a_warning() {
    refused("clean,answer\nWhen,\"[' Mary', ' John']\"", &["a list or one text", "`answers`"]);
    for (text, expected) in [
        ("clean,answer\n{} went to, Mary", "not templates"),
        (r#"{"clean": "When\u3000Mary"}"#, "U+3000"),
        (r#"{"clean": "When\u200eMary"}"#, "U+200E"),
        (r#"{"clean": "When Mary\r"}"#, "carriage return"),
    ] {
        let warnings = task(text).warnings;
        assert!(warnings.iter().any(|warning| warning.contains(expected)), "{text}: {warnings:?}");
    }
}

#[test]
fn a_mark_means_the_same_in_every_pair_once_some_differ_in_length() {
    let row = |corrupt: &str| {
        format!(
            r#"{{"clean": "When Mary and John", "corrupt": "{corrupt}", "marks": {{"a": "Mary"}}}}"#
        )
    };
    let first_pairs = |text: String| {
        let file = TaskFile::parse(&text, "task".as_ref(), &Keys::new()).unwrap();
        let task = file.tokenize(Some(&tokenizer()), &TaskOptions::default()).unwrap();
        task.examples[0].pairs(&"a.last".parse().unwrap(), 0).unwrap()[0]
    };
    let (swapped, longer) = (row("When John and Mary"), row("When Dan and John and Mary"));
    let [own, other] = first_pairs(swapped.clone());
    assert_eq!(own, other);
    assert_eq!(
        first_pairs(format!("{swapped}\n{longer}")),
        [own, ids("When John and Mary").len() - 1]
    );
}
