//! Chat templates against transformers, whose results `scripts/chat_reference.py` writes.

use std::{collections::BTreeMap, fs};

use residuum::{
    Repo, Result,
    text::{Keys, Message, TaskFile, TaskOptions, Tokenizer},
};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use crate::{BOS, CHAT, assert_refused, folder_with, load, task};

#[derive(Deserialize)]
struct Case {
    model: String,
    template: Option<String>,
    /// This stays text, because templates see the order of its keys.
    messages: Box<RawValue>,
    variables: BTreeMap<String, Value>,
    text: Option<String>,
    ids: Option<Vec<u32>>,
}

/// The case's tokenizer, in a folder that must outlive it if the template is replaced.
fn tokenizer_of(case: &Case) -> (Tokenizer, Option<tempfile::TempDir>) {
    let Some(template) = &case.template else { return (load(&case.model), None) };
    let folder = tempfile::tempdir().unwrap();
    let repo = Repo::open(&case.model).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(repo.find_optional(name).unwrap().unwrap(), folder.path().join(name)).unwrap();
    }
    fs::copy(template, folder.path().join("chat_template.jinja")).unwrap();
    (load(folder.path()), Some(folder))
}

/// Holds each case to transformers' ids, or to its refusal. Returns how many there are of each.
fn compare(path: &str) -> [usize; 2] {
    let lines = fs::read_to_string(path).unwrap();
    let cases: Vec<Case> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut differences = Vec::new();
    for cases in cases.chunk_by(|a, b| (&a.model, &a.template) == (&b.model, &b.template)) {
        let (tokenizer, _folder) = tokenizer_of(&cases[0]);
        for case in cases {
            let mut options = TaskOptions::default();
            options.template_variables.clone_from(&case.variables);
            let line = format!(r#"{{"clean": {}}}"#, case.messages);
            let file = TaskFile::parse(&line, "case".as_ref(), &Keys::new()).unwrap();
            let task = file.tokenize(Some(&tokenizer), &options);
            let ids = task.map(|mut task| task.examples.remove(0).clean);
            if ids.as_ref().ok() != case.ids.as_ref() {
                let ours = ids.map(|ids| tokenizer.decode(&ids));
                let name = case.template.as_ref().unwrap_or(&case.model);
                differences.push(format!("{name} on {line}:\n  {ours:?}\n  {:?}", case.text));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    let refused = cases.iter().filter(|case| case.ids.is_none()).count();
    [cases.len() - refused, refused]
}

/// The file is from `scripts/chat_reference.py tests/fixtures/chat`, with its templates.
#[test]
fn ids_and_refusals_are_those_of_transformers() {
    assert_eq!(compare("tests/fixtures/chat/cases.jsonl"), [25, 3]);
}

#[test]
#[ignore = "needs the output of scripts/chat_reference.py, named in RESIDUUM_CHAT_CASES"]
fn published_templates_give_the_ids_of_transformers() {
    let path = std::env::var("RESIDUUM_CHAT_CASES").expect("scripts/check_chat.sh sets this");
    let [equal, refused] = compare(&path);
    println!("{equal} conversations have the same ids, and both refuse {refused}");
    assert!(equal > 0);
}

fn render(files: &[(&str, &str)]) -> Result<String> {
    let folder = folder_with(files);
    load(folder.path()).render_chat(&[Message::new("user", "Mary")], &TaskOptions::default())
}

fn render_source(source: &str) -> Result<String> {
    render(&[("chat_template.jinja", source)])
}

#[test]
fn a_template_is_found_in_each_place_that_repositories_keep_one() {
    let config = "tokenizer_config.json";
    let json = ("chat_template.json", r#"{"chat_template": "json"}"#);
    let named = r#"{"chat_template": [{"name": "tools", "template": "a"},
        {"name": "default", "template": "b"}]}"#;
    assert_eq!(render_source("\u{feff}own\r\nfile\r\n").unwrap(), "own\nfile");
    assert_eq!(render(&[(config, "{}"), json]).unwrap(), "json");
    assert_eq!(render(&[(config, named), json]).unwrap(), "b");
    assert_refused(render(&[(config, &named.replace("default", "rag"))]), "[tools, rag]");
    assert_refused(render(&[(config, "{}")]), "has no chat template");
}

#[test]
fn a_template_that_fails_says_why() {
    assert_refused(render_source("{{ raise_exception('no users') }}"), "no users");
    assert_refused(render_source("{% for %}"), "the chat template is not valid");
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    assert_refused(render_source(endless), "ran for more than");
    let wordy = "{% for a in range(99999) %}{{ 'a' * 99999 }}{% endfor %}";
    assert_refused(render_source(wordy), "past a prompt's limit");
    assert_refused(render_source("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"), "recursion");
}

#[test]
fn what_is_iterable_is_as_in_python() {
    for test in ["iterable", "sequence"] {
        let values = "[none, 1, true, 'a', [], {}, undefined]";
        let source = "{% for x in VALUES %}{{ 'y' if x is TEST else 'n' }}{% endfor %}";
        let source = source.replace("VALUES", values).replace("TEST", test);
        assert_eq!(render_source(&source).unwrap(), "nnnyyyy");
    }
}

#[test]
fn a_template_can_read_the_date() {
    let date = render_source("{{ strftime_now('%d %b %Y') }}").unwrap();
    assert_eq!(date.split(' ').map(str::len).collect::<Vec<_>>(), [2, 3, 4], "{date}");
}

#[test]
fn the_beginning_of_text_token_is_never_doubled() {
    let tokenizer = load(CHAT);
    assert_eq!(tokenizer.encode("Mary", false).unwrap()[0], BOS);
    let chat = TaskOptions::default().chat(true);
    for options in [chat.clone(), chat.bos(BOS)] {
        let ids = tokenizer.example("Mary", &options).unwrap().clean;
        assert_eq!(tokenizer.decode(&ids), "<|begin|><|user|>\nMary<|end|>\n<|assistant|>\n");
    }
}

#[test]
fn a_prompt_under_chat_is_a_users_turn_after_the_system_text() {
    let options = TaskOptions::default().chat(true).system("be kind");
    let plain = task("task", r#"{"clean": "a Mary", "corrupt": "a Dan"}"#, &options).unwrap();
    let turns = |name: &str| serde_json::json!([{"role": "system", "content": "be kind"}, {"role": "user", "content": name}]);
    let values = [serde_json::json!({"clean": turns("a Mary"), "corrupt": turns("a Dan")})];
    let file = TaskFile::from_values(&values, "task".as_ref(), &Keys::new()).unwrap();
    let tokenizer = load(CHAT);
    let spelled_out = file.tokenize(Some(&tokenizer), &TaskOptions::default()).unwrap();
    assert_eq!(plain.examples, spelled_out.examples);
    assert_eq!(
        tokenizer.decode(plain.examples[0].corrupt.as_ref().unwrap()),
        "<|begin|><|system|>\nbe kind<|end|>\n<|user|>\na Dan<|end|>\n<|assistant|>\n"
    );
    assert_refused(file.tokenize(Some(&tokenizer), &options), "a system message of its own");
}

#[test]
fn what_no_template_can_take_is_refused() {
    let chat = TaskOptions::default().chat(true);
    for (text, options, expected) in [
        (r#"{"clean": [5, 6]}"#, &chat, "token ids"),
        (r#"{"clean": ""}"#, &chat, "is empty"),
        (r#"{"clean": [{"role": "user"}]}"#, &chat, "a message must be such as"),
        (r#"{"clean": "a"}"#, &TaskOptions::default().system("b"), "needs `--chat`"),
    ] {
        assert_refused(task("task", text, options), expected);
    }
}

#[test]
fn a_reply_starts_without_a_space() {
    let chat = TaskOptions::default().chat(true);
    let word = task("task", r#"{"clean": "who", "answer_word": "Mary"}"#, &chat).unwrap();
    assert_eq!(load(CHAT).decode(&word.examples[0].answers[0]), "Mary");
    assert!(word.warnings.is_empty());
    let typed = task("task", r#"{"clean": "who", "answer": " Mary"}"#, &chat).unwrap();
    assert_eq!(load(CHAT).decode(&typed.examples[0].answers[0]), " Mary");
    assert!(typed.warnings[0].contains("leading space"));
}
