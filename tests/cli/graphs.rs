//! `graph`, and transcoders from `sae train`.

use std::fs;

use serde_json::{Value, json};

use crate::{
    Folder,
    common::{assert_mentions, numbers, read_json},
};

const GRAPH: &str = "graph --prompt When_Mary_and_John --max-features 60";

/// The JSON of a command under one change, whose node's name must keep its underscores.
fn under(folder: &Folder, line: &str, change: &str) -> Value {
    let output = folder.command(line).args(["--json", "--do", change]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

/// Scaling the most influential node to zero by its name, in another command, has the effect that
/// the graph measured. In the graph itself, scaling it scales its activation.
fn check_scaling(folder: &Folder, line: &str, keys: &str) {
    let graph = folder.json(line);
    let find = |graph: &Value, key: &str, value: &Value| {
        graph["nodes"].as_array().unwrap().iter().find(|node| node[key] == *value).unwrap().clone()
    };
    let ablation = &graph["ablations"][0];
    let id = ablation["node_id"].as_str().unwrap();
    let node = find(&graph, "node_id", &ablation["node_id"]);
    let token = find(&graph, "is_target_logit", &true.into())["feature"].as_u64().unwrap();
    let above_mean = |factor: u8| {
        let change = format!("scale feature {id} by={factor}{keys}");
        let found = under(folder, "logits --prompt When_Mary_and_John --all", &change);
        let logits = numbers(found["logits"].as_array().unwrap().last().unwrap());
        logits[token as usize] - logits.iter().sum::<f64>() / logits.len() as f64
    };
    assert!((above_mean(0) - above_mean(1) - ablation["measured"].as_f64().unwrap()).abs() < 1e-4);

    // These apply the change themselves, before they read the prompt.
    let doses = format!("scale feature {id} by=1,40{keys}");
    let line_of_loss = "intervene --prompt When_Mary_and_John --answer _Mary --metric logprob";
    let measured = under(folder, line_of_loss, &doses);
    assert_eq!(measured["metric"][0], measured["baseline"]);
    assert_ne!(measured["metric"][1], measured["baseline"]);
    let generated = under(folder, "generate --prompt When_Mary_and_John -n 2", &doses);
    assert_eq!(generated["replies"].as_array().unwrap().len(), 2);

    let louder = under(folder, line, &format!("scale feature {id} by=2"));
    let [before, after] = [node, find(&louder, "node_id", &ablation["node_id"])]
        .map(|node| node["activation"].as_f64().unwrap());
    assert!((after - 2.0 * before).abs() < 1e-5);
}

#[test]
fn a_graph_of_neurons_is_printed_saved_and_drawn() {
    let folder = Folder::new();
    let files = "--out mine.json --html mine.html --csv mine.csv --corpus text.txt";
    let (printed, _) = folder.run(&format!("{GRAPH} {files}"), 0);
    assert_mentions(
        &printed,
        &["The 60 most influential", "Strongest paths", "→", "measured", "correlation"],
    );
    let saved = read_json(folder.path("mine.json"));
    let json = folder.json(GRAPH);
    for key in ["qParams", "nodes", "links", "replacement", "completeness", "ablations"] {
        assert_eq!(saved[key], json[key]);
    }
    assert!(saved["metadata"]["slug"] == "mine" && json["seconds"].is_number());
    assert_eq!(json["nodes"], folder.json(&format!("{GRAPH} --bos"))["nodes"]);
    assert_mentions(
        &fs::read_to_string(folder.path("mine.html")).unwrap(),
        &["<canvas", "\"peak\":"],
    );
    let rows = fs::read_to_string(folder.path("mine.csv")).unwrap().lines().count();
    assert_eq!(rows, 1 + json["nodes"].as_array().unwrap().len());
    check_scaling(&folder, GRAPH, "");

    assert_eq!(json["metadata"]["scan"], "neurons");
    assert_eq!(
        folder.json(&format!("{GRAPH} --scan gpt2-small"))["metadata"]["scan"],
        "gpt2-small"
    );
    assert_mentions(&folder.run(&format!("{GRAPH} --scan gpt2-small"), 2).1, &["--out"]);
    assert_mentions(&folder.run(&format!("{GRAPH} --corpus text.txt"), 2).1, &["--html"]);
    assert_mentions(&folder.run(&format!("{GRAPH} --node-threshold 80"), 2).1, &["at most 1"]);
}

#[test]
fn no_token_goes_before_a_special_one_unless_that_is_asked_for() {
    let folder = Folder::new();
    folder.write("tokenizer.json", fs::read("tests/fixtures/chat/tokenizer.json").unwrap());
    let template = "{% for turn in messages %}<|user|>{{ turn.content }}{% endfor %}<|assistant|>";
    let config = json!({"bos_token": "<|begin|>", "chat_template": template});
    folder.write("tokenizer_config.json", config.to_string());
    for (prompt, start) in [
        ("--chat --prompt Mary", "<|user|>M"),
        ("--prompt <|user|>Mary", "<|user|>M"),
        ("--tokens 87,5,6", "<|user|>"),
        ("--prompt Mary", "<|begin|>M"),
        ("--prompt <|begin|>Mary", "<|begin|>M"),
        ("--chat --prompt Mary --bos", "<|begin|><|user|>M"),
    ] {
        let graph = folder.json(&format!("graph {prompt} --max-features 20"));
        let metadata = &graph["metadata"];
        assert!(metadata["prompt"].as_str().unwrap().starts_with(start), "{prompt}: {metadata}");
        // A node's name must mean the same position in every command.
        let scale =
            format!("scale feature {} by=0", graph["ablations"][0]["node_id"].as_str().unwrap());
        let scaled = under(&folder, &format!("logits {prompt}"), &scale);
        assert_eq!(scaled["str_tokens"], metadata["prompt_tokens"], "{prompt}");
    }
}

#[test]
fn transcoders_are_trained_measured_and_used_in_a_graph() {
    let folder = Folder::new();
    let train = "sae train --corpus text.txt --features 32 -k 4 --steps 20 --batch 32 --transcode";
    folder.run(&format!("{train} --out set"), 0);
    assert!(!folder.path("set.partial.0").exists());
    let evaluation = folder.json("sae eval --sae set --corpus text.txt");
    assert_eq!(numbers(&evaluation["layers"]), [0.0, 1.0]);
    assert_eq!(evaluation["l0"], 8.0);

    let line = format!("{GRAPH} --transcoders set");
    assert!(folder.json(&line)["replacement"].as_f64().unwrap() < 1.0);
    check_scaling(&folder, &line, " transcoders=set");

    let id = folder.json(&line)["ablations"][0]["node_id"].clone();
    let scale = |keys| format!("scale feature {} by=2{keys}", id.as_str().unwrap());
    let [plain, named] = ["", " transcoders=./set"].map(|keys| under(&folder, &line, &scale(keys)));
    assert_eq!(plain["nodes"], named["nodes"]);
    let absolute =
        folder.command(GRAPH).arg("--json").arg("--transcoders").arg(folder.path("set")).output();
    let absolute: Value = serde_json::from_slice(&absolute.unwrap().stdout).unwrap();
    assert_eq!(absolute["metadata"]["scan"], "set");

    folder.run(&format!("{train} 1 --out one"), 0);
    let alone = folder.json("sae eval --sae one --corpus text.txt");
    assert_eq!(alone["loss"], evaluation["each"][1]["loss"]);
    assert_mentions(&folder.run(&format!("{GRAPH} --transcoders one"), 0).1, &["1 of 2 layers"]);
}

#[test]
fn an_autoencoders_commands_take_the_means_of_their_corpus() {
    let folder = Folder::new();
    let site = "--site blocks.1.hook_resid_pre";
    folder
        .run(&format!("sae train --corpus text.txt {site} -k 4 --steps 5 --batch 32 --out sae"), 0);
    for (line, key) in [("sae feature 0,1,2,3", "features"), ("sae eval", "clean_loss")] {
        let line = format!("{line} --sae sae --corpus text.txt");
        assert_ne!(under(&folder, &line, "mean mlp 0")[key], folder.json(&line)[key]);
    }
}
