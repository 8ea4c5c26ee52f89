//! The private memory of the process, under `--memory`.
#![cfg(target_os = "linux")]

use std::{fs, thread, time::Duration};

use serde_json::{Value, json};

use crate::{
    Folder,
    common::{Random, Spec, read_json},
};

/// A model on which one prompt's trace is several times what a pass works in.
fn deep_folder() -> Folder {
    let spec = Spec { layers: 24, d_head: 32, d_model: 128, d_mlp: 1024, ..Spec::tiny("llama") };
    let folder = Folder::of(&Spec { vocab: 97, dtype: "BF16", ..spec }.checkpoint());
    let mut random = Random::new(0);
    let [clean, corrupt] = [(); 2].map(|()| random.tokens(290, 97));
    let pair = json!({"clean": clean, "corrupt": corrupt, "answer": [1], "foil": [2]});
    folder.write("long.jsonl", format!("{pair}\n{pair}\n"));
    folder
}

/// The most private memory that a command was seen with, in MiB. It prints to `output.json`.
fn peak_memory(folder: &Folder, line: &str) -> usize {
    let output = fs::File::create(folder.path("output.json")).unwrap();
    let mut command = folder.command(&format!("{line} --json --threads 2"));
    let mut child = command.stdout(output).spawn().unwrap();
    let mut peak_kib = 0;
    while child.try_wait().unwrap().is_none() {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let private = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        let kib = private.map(|size| size.trim_end_matches("kB").trim().parse().unwrap());
        peak_kib = peak_kib.max(kib.unwrap_or(0));
        thread::sleep(Duration::from_millis(1));
    }
    assert!(child.wait().unwrap().success(), "{line}");
    peak_kib / 1024
}

/// A command's JSON without its times, and its [`peak_memory`].
fn watched(folder: &Folder, line: &str) -> (Value, usize) {
    let peak = peak_memory(folder, line);
    let mut result = read_json(folder.path("output.json"));
    // A lean trace takes more rows to resume from, and the settings name the budget.
    let is_figure = |key: &str| !["seconds", "rows", "command", "settings"].contains(&key);
    result.as_object_mut().unwrap().retain(|key, _| is_figure(key));
    (result, peak)
}

/// The budget in MiB that a command names when it is given too little.
fn least_memory(folder: &Folder, line: &str) -> usize {
    let refusal = folder.run(&format!("{line} --memory 1M --threads 2"), 2).1;
    let needed = refusal.split("needs ").nth(1).and_then(|rest| rest.split(" MiB").next());
    needed.expect(&refusal).parse().unwrap()
}

#[test]
fn a_command_names_the_memory_that_it_needs_and_keeps_to_that_with_the_same_bits() {
    let folder = deep_folder();
    for line in [
        "sweep --task long.jsonl --estimate",
        "sweep --task long.jsonl --site mlp --at last --estimate --steps 2",
        "intervene --task long.jsonl --heads 20.1",
    ] {
        let needed = least_memory(&folder, line);
        let (found, peak) = watched(&folder, &format!("{line} --memory {needed}M"));
        let (expected, unbounded) = watched(&folder, line);
        println!("{line}: {peak} MiB of {needed}, and {unbounded} without a budget");
        assert!(peak <= needed && needed < unbounded, "{line}");
        assert_eq!(found, expected, "{line}");
    }
}

#[test]
fn a_graph_is_refused_once_and_has_the_same_figures_under_the_budget_that_it_names() {
    let folder = deep_folder();
    folder.run(
        "sae train --corpus text.txt --features 64 -k 8 --steps 1 --batch 32 --transcode --out set",
        0,
    );
    let long = format!("--tokens {}", ["5,6,7,8"; 12].join(","));
    for flags in [
        "--tokens 5,6,7,8,9,10 --max-features 4000 --node-threshold 0.3",
        &format!("{long} --max-features 50"),
        "--tokens 5,6,7,8,9,10 --transcoders set --html page",
        "--tokens 5,6 --max-features 50 --html page --corpus text.txt",
    ] {
        let line = format!("graph {flags} --ablations 4");
        let needed = least_memory(&folder, &line);
        let refusal = folder.run(&format!("{line} --memory {}M --threads 2", needed - 1), 2).1;
        assert!(refusal.contains(&format!("needs {needed} MiB")), "{line}: {refusal}");
        let (found, peak) = watched(&folder, &format!("{line} --memory {needed}M"));
        println!("{line}: {peak} MiB of {needed}");
        assert!(peak <= needed && needed < 4 * peak, "{line}");
        assert_eq!(found, watched(&folder, &line).0, "{line}");
    }
}

#[test]
fn training_is_refused_if_its_buffer_does_not_fit_and_keeps_to_a_budget_with_one_that_does() {
    let folder = deep_folder();
    folder.write("long.txt", "When Mary and John went to the store. ".repeat(3000));
    for (what, out) in [("--site blocks.0.mlp.hook_post", "sae"), ("--transcode 0", "set")] {
        let line = format!(
            "sae train --corpus long.txt {what} --features 64 -k 4 --steps 4 --batch 64 --memory 40M --out {out}"
        );
        assert!(folder.run(&line, 2).1.contains("--buffer"), "{line}");
        let (_, peak) = watched(&folder, &format!("{line} --buffer 8M"));
        assert!(peak <= 40, "{line}: {peak} MiB");
    }
}

#[test]
fn commands_with_large_results_count_those_too() {
    let spec = Spec { layers: 4, heads: 8, d_head: 16, d_model: 128, ..Spec::tiny("llama") };
    let folder = Folder::of(&Spec { d_mlp: 4096, vocab: 30_000, ..spec }.checkpoint());
    let mut random = Random::new(0);
    let mut pair = || {
        let [clean, corrupt] = [(); 2].map(|()| random.tokens(5, 97));
        format!("{}\n", json!({"clean": clean, "corrupt": corrupt, "answer": [1], "foil": [2]}))
    };
    folder.write("many.jsonl", (0..40).map(|_| pair()).collect::<String>());
    let tokens: Vec<String> = random.tokens(200, 97).iter().map(u32::to_string).collect();
    let prompt = format!("--tokens {}", tokens.join(","));
    for line in [
        &format!("logits --all {prompt}"),
        &format!("attention --csv out.csv {prompt}"),
        &format!("heads --html out.html {prompt}"),
        "logits --task many.jsonl --top 1000",
        &format!("lens --top 9000 {prompt}"),
        "bigram --id 5 --top 30000",
        "bigram --strongest --top 50000",
        "qk --head 1.1 --id 5 --top 30000",
        "ov --head 1.1 --top 5000",
        "trigrams --head 1.1 --top 20000",
        "neuron 1.0..4 --top 9000",
        "neuron --id 5 --top 16000",
        "attribute --task many.jsonl --neurons all --top 4096",
        "sweep --task ids.jsonl --site neuron --at each --estimate --csv out.csv",
    ] {
        let needed = least_memory(&folder, line);
        let peak = peak_memory(&folder, &format!("{line} --memory {needed}M"));
        assert!(peak <= needed, "{line}: {peak} MiB of {needed}");
    }
}

#[test]
fn contexts_count_even_if_they_outnumber_the_vocabulary() {
    let folder = Folder::new();
    folder.write("long.txt", "When Mary and John went to the store. ".repeat(4000));
    folder.run("sae train --corpus text.txt --site blocks.1.hook_resid_pre --features 4 -k 4 --steps 1 --batch 32 --out sae", 0);
    for method in ["sae feature 0,1,2,3 --sae sae", "neuron 1.0..4"] {
        let line = format!(
            "{method} --corpus long.txt --context 24 --top 100000 --html page --csv out.csv"
        );
        let needed = least_memory(&folder, &line);
        let peak = peak_memory(&folder, &format!("{line} --memory {needed}M"));
        println!("{line}: {peak} MiB of {needed}");
        assert!(peak <= needed && needed < 4 * peak, "{line}: {peak} MiB of {needed}");
    }
}

#[test]
fn a_command_of_several_stages_is_refused_only_once() {
    let spec = Spec { layers: 3, heads: 8, d_head: 16, d_model: 128, ..Spec::tiny("llama") };
    let folder = Folder::of(&Spec { d_mlp: 1024, vocab: 30_000, ..spec }.checkpoint());
    for line in [
        "heads --task ids.jsonl --pairs pairs.csv --template {}_went",
        "neuron 1.0..4 --corpus text.txt",
        "trigrams --head 1.1 --corpus text.txt",
        "edit --neuron 1.3 --scale 0",
        "edit --prompt When_{}_went --subject Mary --target to --corpus text.txt --steps 1 --cache cache",
        "sae train --corpus text.txt --transcode 0 --features 2048 -k 4 --steps 1 --batch 32 --out set",
    ] {
        let needed = least_memory(&folder, line);
        folder.run(&format!("{line} --memory {needed}M --threads 2"), 0);
    }
}
