//! `trace` over many facts, what `edit` says of fluency, and a corpus that is sampled.

use std::fs;

use residuum::{
    Example, Repo,
    analysis::{Tracing, average_causal_trace, edit},
    text::{TaskFile, TaskOptions, Tokenizer},
};
use serde_json::json;

use crate::{
    Folder,
    common::{assert_mentions, numbers},
};

const FACTS: &str = "prompt,subject,target_true\n\
                     When {} went to,Mary and John,the\n\
                     When {} gave 12 keys to,Dan,Mark\n";

fn tokenizer(folder: &Folder) -> Tokenizer {
    Tokenizer::load(&Repo::open(folder.path("")).unwrap()).unwrap()
}

fn facts(folder: &Folder) -> Vec<Example> {
    let file = TaskFile::read(folder.path("facts.csv")).unwrap();
    file.tokenize(Some(&tokenizer(folder)), &TaskOptions::default()).unwrap().examples
}

fn csv_lines(folder: &Folder) -> Vec<String> {
    fs::read_to_string(folder.path("out.csv")).unwrap().lines().map(Into::into).collect()
}

#[test]
fn a_trace_of_facts_gives_the_librarys_means_and_errors() {
    let folder = Folder::new();
    folder.write("facts.csv", FACTS);
    let tracing = Tracing::default().samples(2);
    let expected = average_causal_trace(&folder.model(), &facts(&folder), &tracing, &|_, _| ());
    let expected = expected.unwrap();

    let found = folder.json("trace --facts facts.csv --samples 2 --csv out.csv");
    assert_eq!(found["axes"], json!(["layer", "tokens"]));
    assert_eq!(found["ticks"]["tokens"][2], "last subject token");
    assert_eq!(found["corrupt_error"], json!(expected.corrupt.error));
    let cell = &expected.recovered[0][2];
    assert_eq!(found["recovered"][0][2], cell.mean);
    assert_eq!(found["error"][0][2], cell.error.unwrap());

    let lines = csv_lines(&folder);
    assert_eq!(lines[0], "layer,tokens,recovered,error,facts");
    assert_eq!(lines.len(), 1 + expected.recovered.concat().len());
    assert!(lines[3].starts_with("0,\"last subject token\",") && lines[3].ends_with(",2"));
}

#[test]
fn known_leaves_out_the_facts_that_the_model_would_not_write() {
    let folder = Folder::new();
    let answer = edit::continuation(&folder.model(), &[5, 6, 7], 1).unwrap()[0];
    let fact =
        |answer: u32| json!({"clean": [5, 6, 7], "marks": {"subject": 1}, "answer": [answer]});
    folder.write("both.jsonl", format!("{}\n{}", fact(answer ^ 1), fact(answer)));
    folder.write("known.jsonl", fact(answer).to_string());
    folder.write("unknown.jsonl", fact(answer ^ 1).to_string());

    let found = folder.json("trace --task both.jsonl --known");
    assert_eq!(found["facts"], 1);
    assert_eq!(found["recovered"], folder.json("trace --facts known.jsonl")["recovered"]);
    assert!(folder.run("trace --facts unknown.jsonl --known", 2).1.contains("leave out --known"));
}

#[test]
fn a_trace_of_one_prompt_names_its_tokens_and_needs_a_subject() {
    let folder = Folder::new();
    folder.write("prompt.txt", "When Mary went\r\n");
    let found = folder.json("trace --prompt-file prompt.txt --subject Mary --csv out.csv");
    let typed = folder.json("trace --prompt When_Mary_went --subject Mary");
    assert_eq!(found["restored"], typed["restored"]);
    assert_eq!(found["str_tokens"], json!(["When", " Mary", " went"]));
    assert_eq!(csv_lines(&folder)[0], "layer,position,token,mark,restored,recovered");

    folder.write("prompt.txt", "When Mary went\n\n");
    assert!(
        folder.run("trace --prompt-file prompt.txt --subject Mary", 0).1.contains("blank line")
    );
    assert!(folder.run("trace --prompt When_Mary_went", 2).1.contains("--subject"));
    assert!(folder.run("trace --facts task.jsonl", 2).1.contains("line 1: there is no `subject`"));
}

#[test]
fn an_edit_that_makes_the_model_loop_loses_fluency() {
    let folder = Folder::new();
    let model = folder.model();
    let prompt = tokenizer(&folder).encode("When Mary went", false).unwrap();
    let line = "edit --prompt When_{}_went --subject Mary --target Dan --old John --steps 1";
    let found = folder.json(&format!("{line} --corpus text.txt --cache cache --csv out.csv"));
    let fluency = edit::fluency(&model, std::slice::from_ref(&prompt), 0).unwrap();
    assert_eq!(found["before"]["fluency"], fluency.mean);
    let text = [&*prompt, &edit::continuation(&model, &prompt, 16).unwrap()].concat();
    assert_eq!(found["before"]["continuation"], tokenizer(&folder).decode(&text));
    assert_eq!(csv_lines(&folder)[0], "measure,when,value,error");

    let bare = folder.json("edit --neuron 0.1 --scale 0");
    assert!(bare["after"]["continuation"].as_str().unwrap().starts_with("The"));

    // A neuron that swamps the stream leaves the model only a few tokens to choose from.
    let (stdout, stderr) = folder.run("edit --neuron 1.1 --scale 1e4 --corpus text.txt --json", 0);
    let found: serde_json::Value = serde_json::from_str(&stdout).unwrap();
    let [before, after] = ["before", "after"].map(|when| found[when]["fluency"].as_f64().unwrap());
    assert!(after < before - 0.15, "{before} {after}");
    assert!(stderr.contains("repeats itself"), "{stderr}");
}

#[test]
fn a_sample_reaches_the_end_of_a_corpus() {
    let folder = Folder::new();
    folder.write("long.txt", " Mary".repeat(400) + &" John".repeat(4000));
    let seen = |flags: &str| {
        let found = folder.json(&format!("neuron 0.1 --corpus long.txt --max-tokens 300{flags}"));
        found["neurons"][0]["triggers"]["contexts"].to_string()
    };
    assert!(!seen("").contains("John"));
    assert!(seen(" --shuffle 1").contains("John"));
    assert!(folder.run("neuron 0.1 --shuffle 1", 2).1.contains("--corpus"));
}

#[test]
fn neurons_are_rows_with_a_layer_and_an_index() {
    let folder = Folder::new();
    folder.run("neuron 0.1,1.2..3 --top 2 --csv out.csv", 0);
    let lines = csv_lines(&folder);
    assert_eq!(lines[0], "layer,neuron,end,rank,id,token,logit");
    assert!(lines.len() == 9 && lines[8].starts_with("1,2,\"bottom\",2,"), "{lines:?}");

    let found = folder.json("neuron --agreement --corpus text.txt --csv out.csv");
    assert_eq!(csv_lines(&folder)[0], "layer,agreement,error");
    assert!(found["error"][0].is_f64());
}

#[test]
fn a_trace_runs_under_changes_that_name_its_marks() {
    let folder = Folder::new();
    folder.write("facts.csv", FACTS);
    let one = "trace --prompt When_Mary_went_to --answer _John --samples 1";
    let typed = folder.json(&format!("{one} --subject Mary"));
    assert_eq!(folder.json(&format!("{one} --mark subject=Mary")), typed);

    // Nothing of the noise reaches a last token that can never attend to the subject or beyond it.
    let blind = "--do knockout_attn_all_at=-1_keys=subject.first..-1";
    for line in [&format!("{one} --subject Mary"), "trace --facts facts.csv --samples 1"] {
        let plain = folder.json(line);
        assert_ne!(plain["clean"], plain["corrupt"]);
        let found = folder.json(&format!("{line} {blind}"));
        assert_eq!(found["clean"], found["corrupt"], "{line}");
        assert_ne!(folder.json(&format!("{line} --do mean_mlp_0"))["clean"], plain["clean"]);
    }
}

#[test]
fn a_trace_under_chat_finds_its_subject_in_the_template() {
    let folder = Folder::new();
    folder.write("chat_template.jinja", "Mary and {{ messages[0].content }} to");
    folder.write("facts.csv", "clean,subject,answer\nDan went,Dan,Mark\n");
    folder.write("plain.csv", "clean,subject,answer\nMary and Dan went to,Dan,Mark\n");
    let plain = folder.json("trace --prompt Mary_and_Dan_went_to --subject Dan");
    assert_eq!(folder.json("trace --chat --prompt Dan_went --subject Dan"), plain);
    let plain = folder.json("trace --facts plain.csv");
    assert_eq!(folder.json("trace --chat --facts facts.csv"), plain);
}

#[test]
fn a_mean_is_taken_over_the_corpus_that_is_read() {
    let folder = Folder::new();
    // With its input held at the mean and its attention off, the layer's neurons are the same at every token but the first.
    let found = folder.json("neuron 1.1 --corpus text.txt --do mean_resid_1 --do zero_attn_1");
    let contexts = found["neurons"][0]["triggers"]["contexts"].as_array().unwrap();
    let values = contexts.iter().flat_map(|own| numbers(&own["values"]));
    let mut rounded: Vec<_> = values.map(|value| (value * 1e4).round() as i64).collect();
    assert!(rounded.len() > 4);
    rounded.sort_unstable();
    rounded.dedup();
    assert!(rounded.len() <= 2, "{rounded:?}");
}

#[test]
fn pages_state_the_command_the_model_and_the_prompt() {
    let folder = Folder::new();
    folder.write("facts.csv", FACTS);
    let edit = "edit --prompt When_{}_went --subject Mary --target Dan --steps 1 --cache cache";
    for (line, prompt) in [
        ("trace --prompt When_Mary_went --subject Mary", "When Mary went"),
        ("trace --facts facts.csv", "When Mary and John went to"),
        (&format!("{edit} --corpus text.txt"), r#"["prompt","When Mary went"]"#),
        ("neuron 0.1 --corpus text.txt", r#"["corpus","text.txt"]"#),
    ] {
        folder.run(&format!("{line} --html page.html"), 0);
        let page = fs::read_to_string(folder.path("page.html")).unwrap();
        assert_mentions(&page, &[r#"["command","residuum "#, r#"["model","."]"#, prompt]);
    }
}
