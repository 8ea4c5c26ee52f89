//! Everyday questions with default settings, against transformers' figures.
#![cfg(feature = "cli")]

use std::process::Command;

use serde_json::Value;

const DISTILGPT2: &str = "distilbert/distilgpt2";

/// Runs a command among the cases. Its words are split at `|`.
fn run(model: &str, line: &str) -> Value {
    let mut command = Command::new(env!("CARGO_BIN_EXE_residuum"));
    command.args(line.split('|')).args(["--json", "--model", model]);
    let output = command.current_dir("tests/fixtures/cases").output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn assert_near(found: &Value, expected: f64, tolerance: f64) {
    assert!((found.as_f64().unwrap() - expected).abs() < tolerance, "{found}, not {expected}");
}

#[test]
#[ignore = "downloads a model"]
fn the_first_positions_huge_activations_stay_out_of_the_mean() {
    let task = "--task|../../../tasks/ioi-8.jsonl";
    let sweep = run(crate::MODELS[0].0, &format!("sweep|{task}|--site|mlp|--with|mean|--at|last"));
    let baseline = sweep["baseline"].as_f64().unwrap();
    assert_near(&sweep["metric"][1], baseline + 0.045, 1e-3);
    assert_near(&sweep["metric"][2], baseline + 0.037, 1e-3);
    let changed = run(crate::MODELS[0].0, &format!("eval|{task}|--do|mean mlp 2 at=-1"));
    assert_eq!(changed["metric"], sweep["metric"][2]);
}

#[test]
#[ignore = "downloads a model"]
fn in_distilgpt2_files_as_people_save_them_give_the_right_figures() {
    let run = |line| run(DISTILGPT2, line);
    assert_near(&run("loss|--task|strings-short.json")["mean"], 7.1513, 1e-4);
    let top =
        &run("logits|--prompt|Outside there is|--do|add resid 3 file=vector-one.pt")["top"][0];
    assert_eq!(top["id"], 6729);
    assert_near(&top["probability"], 0.5454, 1e-4);
    let sides = "--positive|replies-glad.csv|--negative|replies-sour.csv|--key|clean=prompt";
    let direction = self::run(DISTILGPT2, &format!("direction|{sides}|--at|generated"));
    assert_near(&direction["norm"][3], 12.2961, 1e-3);
    assert_eq!(run("eval|--task|groups.csv")["groups"].as_object().unwrap().len(), 2);
    assert_eq!(run("eval|--task|no-space.csv")["settings"]["metric"], "logit-diff");
}

#[test]
#[ignore = "downloads a model"]
fn in_pythia_a_streams_direction_is_projected_out_of_all_that_writes_to_the_stream() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("number.json").display().to_string();
    let run = |line: String| run(crate::MODELS[2].0, &line);
    run(format!("direction|--positive|number-pos.txt|--negative|number-neg.txt|--out|{file}"));
    let changes = ["resid", "attn", "mlp"]
        .map(|site| format!("--do|project-out {site} all from=3 file={file}"));
    let top = run(format!("logits|--prompt|The keys on the table|{}", changes.join("|")));
    let are = top["top"].as_array().unwrap().iter().find(|entry| entry["token"] == " are").unwrap();
    assert_near(&are["probability"], 0.2269, 2e-3);
}
