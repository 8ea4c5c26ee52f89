//! What holds of every command, because its flags are made from its request.

use residuum::{
    analysis::probe::Probe,
    methods::{Method, commands, shared_parameters, sweep::SweepRequest},
    workspace::Workspace,
};
use serde_json::{Value, json};

use crate::{Folder, common::assert_mentions};

#[test]
fn every_parameter_has_help_and_every_constraint_names_parameters() {
    for command in commands() {
        let name = command.name;
        assert!(!command.summary.is_empty() && !command.example.is_empty(), "{name}");
        let mut names: Vec<_> = command.parameters().map(|parameter| parameter.name).collect();
        names.sort_unstable();
        assert!(names.is_sorted_by(|a, b| a < b), "{name} has two parameters of one name");
        for parameter in command.parameters() {
            assert!(!parameter.help.is_empty(), "{name} {}", parameter.name);
        }
        for constraint in command.constraints() {
            let is_known = |any: &str| {
                names.contains(&any) || shared_parameters().iter().any(|shared| shared.name == any)
            };
            assert!(constraint.names().into_iter().all(is_known), "{name}: {constraint:?}");
        }
    }
}

#[test]
fn a_shared_flag_that_a_command_does_not_take_is_refused_on_either_side_of_its_name() {
    let folder = Folder::new();
    for (command, flag) in [
        ("task induction", "--edit nofile"),
        ("compose", "--bos"),
        ("logits --tokens 1", "--fast"),
        ("qk --head 0.1 --id 3", "--chat"),
        ("verify --tokens 3", "--do zero_mlp_0"),
        ("info", "--csv out.csv"),
    ] {
        let name = flag.split(' ').next().unwrap();
        for line in [format!("{command} {flag}"), format!("{flag} {command}")] {
            assert_mentions(&folder.run(&line, 2).1, &[name]);
        }
    }
    let completions = Folder::bare().args(["--json", "completions", "bash"]).output().unwrap();
    assert_eq!(completions.status.code(), Some(2));
    assert_mentions(&folder.run("info --refresh", 0).1, &["--refresh has no effect"]);
}

#[test]
fn a_shared_flag_means_the_same_before_its_commands_name() {
    let folder = Folder::new();
    let [first, second] = ["--do scale_mlp_0_by=2", "--do zero_head_1.1"];
    let expected = folder.json(&format!("logits --tokens 3,4 --bos {first} {second}"));
    assert_eq!(folder.json(&format!("--bos {first} logits --tokens 3,4 {second}")), expected);
    assert_ne!(folder.json(&format!("logits --tokens 3,4 --bos {second}")), expected);
    assert_mentions(&folder.run("--threads 1 logits --tokens 3 --threads 2", 2).1, &["twice"]);
}

#[test]
fn a_request_that_is_read_from_json_gives_the_commands_result() {
    let folder = Folder::new();
    let given =
        json!({"task": folder.path("ids.jsonl"), "site": "mlp", "at": "last", "with": "zero"});
    let request: SweepRequest = serde_json::from_value(given).unwrap();
    let written = serde_json::to_value(&request).unwrap();
    let request: SweepRequest = serde_json::from_value(written.clone()).unwrap();
    assert_eq!(serde_json::to_value(&request).unwrap(), written);

    let outcome = request.run(&Workspace::load(folder.path("")).unwrap()).unwrap();
    let expected = folder.json("sweep --task ids.jsonl --site mlp --at last --with zero");
    assert_eq!(outcome.to_json()["metric"], expected["metric"]);
    assert!(serde_json::from_value::<SweepRequest>(json!({"sight": "mlp"})).is_err());
}

#[test]
fn the_short_flags_are_spellings_of_a_change() {
    let folder = Folder::new();
    folder.run("probe --train pairs.csv --test pairs.csv --label attribute --out probe", 0);
    let site = Probe::load(folder.path("probe")).unwrap().site();
    for (short, change) in [
        ("--heads 1.1,0.2 --with zero --at last", "zero head 1.1,0.2 at=-1"),
        ("--layers 0 --site mlp --with mean", "mean mlp 0"),
        ("--neurons 0.3", "corrupt neuron 0.3"),
        ("--probe probe --label to --scale 3", &format!("add {site} file=probe label=to by=3")),
    ] {
        let line = "intervene --task ids.jsonl";
        let spelled_out = folder.command(line).args(["--json", "--do", change]).output().unwrap();
        let expected: Value = serde_json::from_slice(&spelled_out.stdout).expect(change);
        assert_eq!(
            folder.json(&format!("{line} {short}"))["metric"],
            expected["metric"],
            "{short}"
        );
    }
}

#[test]
fn shares_of_another_model_are_refused_if_one_is_named() {
    let folder = Folder::new();
    folder.run("sweep --task ids.jsonl --shard 1/1 --out share", 0);
    assert_eq!(folder.json("merge share --model ."), folder.json("merge share"));
    assert_mentions(&folder.run("merge share --model other", 2).1, &["not of other"]);
}
