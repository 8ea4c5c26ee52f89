//! The commands of the methods: their JSON, their files, and what they refuse.

use std::fs;

use residuum::{
    At, Experiment,
    analysis::{attribute, paths},
};
use serde_json::json;

use crate::{
    Folder,
    common::{Checkpoint, assert_mentions, distance, numbers, read_json},
    ids_task,
};

/// Every command that needs nothing but the files of a [`Folder`].
const LINES: [&str; 32] = [
    "logits --prompt ab --all",
    "generate --prompt ab -n 3",
    "sweep --task task.jsonl --estimate --steps 2 --at each",
    "paths --task task.jsonl --to k:1.0",
    "intervene --task task.jsonl --heads 0.0",
    "attribute --task task.jsonl --sources 1.1 --neurons 0",
    "attribute --prompt When --answer _Mary",
    "lens --prompt abc",
    "jacobian --corpus text.txt --context 8 --max-tokens 16 --skip 1 --out lens",
    "discover --task task.jsonl --mib",
    "bigram --token _Mary --normed",
    "bigram --strongest",
    "bigram --corpus text.txt",
    "bigram fit --corpus text.txt --rank 4 --epochs 2",
    "heads --task task.jsonl --pairs pairs.csv --template When_{}_went",
    "qk --head 1.0 --id 4",
    "ov --head 1.0 --token a",
    "ov --head 1.0",
    "trigrams --head 1.0 --corpus text.txt",
    "compose",
    "compose --head 1.2",
    "discover --task task.jsonl --max-edges 12 --judge",
    "judge --task task.jsonl --heads 0.1,1.1 --with zero",
    "graph --prompt abc",
    "neuron 0.1,1.2 --corpus text.txt",
    "neuron --token a",
    "neuron --agreement --corpus text.txt",
    "trace --prompt When_Mary_went --subject Mary --site mlp",
    "edit --neuron 0.1 --scale 2 --corpus text.txt",
    "probe --train pairs.csv --test pairs.csv --label attribute",
    "verify --prompt ab",
    "info",
];

#[test]
fn every_command_gives_a_table_or_one_json_object_and_none_panics_without_layers() {
    let (folder, bare) = (Folder::new(), Folder::of(&Checkpoint::tiny("gpt2-zero-layer")));
    for line in LINES {
        assert!(!folder.run(line, 0).0.trim().is_empty(), "{line}");
        assert!(folder.json(line)["isa"].is_string(), "{line}");
        let status = bare.command(&format!("{line} --html page")).output().unwrap().status;
        assert!(matches!(status.code(), Some(0 | 2)), "{line}");
    }
}

#[test]
fn info_lists_the_finer_sites_and_a_sweep_says_how_to_name_one() {
    let folder = Folder::new();
    let site = "blocks.0.attn.hook_attn_scores";
    assert_mentions(&folder.run("info", 0).0, &[site]);
    let json = folder.json("info");
    let lists = |key: &str| json[key].as_array().unwrap().contains(&site.into());
    assert!(lists("all_sites") && !lists("sites"));
    let refusal = folder.run(&format!("sweep --task @ioi --site {site}"), 2).1;
    assert_mentions(&refusal, &["only its kind, attn.hook_attn_scores"]);
}

#[test]
fn every_command_has_an_example_in_its_help_and_is_completed() {
    let folder = Folder::new();
    let script = folder.run("completions bash", 0).0;
    for parent in ["", "sae ", "bigram "] {
        let help = folder.run(&format!("{parent}--help"), 0).0;
        let entries = help.lines().filter_map(|line| line.strip_prefix("  "));
        let entries = entries.filter(|entry| entry.starts_with(|c: char| c.is_ascii_lowercase()));
        let names: Vec<_> = entries.filter_map(|entry| entry.split_whitespace().next()).collect();
        assert!(names.len() > 1);
        for name in names.into_iter().filter(|&name| name != "help") {
            let own = folder.run(&format!("{parent}{name} --help"), 0).0;
            assert_mentions(&own, &["Example: ", &format!("residuum {parent}{name}")]);
            assert!(script.contains(name));
        }
    }
}

#[test]
fn attribute_paths_and_lens_hold_the_librarys_figures() {
    let (folder, task) = (Folder::new(), ids_task());
    let (model, found) = (folder.model(), folder.json("attribute --task ids.jsonl"));
    assert_eq!(found["heads"], json!(attribute(&model, &task, &[]).unwrap().heads));
    let sum: f64 =
        ["embed", "heads", "mlps", "bias"].iter().flat_map(|key| numbers(&found[key])).sum();
    assert!(distance(&[sum], &numbers(&found["total"])) < 1e-5);
    let exact =
        paths(&Experiment::new(&model, &task), &"v:1.2".parse().unwrap(), &At::All).unwrap();
    assert_eq!(
        folder.json("paths --task ids.jsonl --to v:1.2")["metric"][0][3],
        exact.get(&[0, 3]).unwrap().mean
    );
    assert_eq!(
        folder.json("lens --tokens 5,6")["layers"][1],
        folder.json("logits --tokens 5,6 --top 5")["top"]
    );
}

#[test]
fn a_discovered_circuit_gives_the_same_figure_in_intervene_and_judge() {
    let folder = Folder::new();
    for goal in ["--max-heads 3", "--max-edges 20"] {
        let found = folder
            .json(&format!("discover --task task.jsonl {goal} --out own --eap eap --dot dot"));
        let metric = numbers(&found["whole"]["metric"]["mean"]);
        for file in ["own", "eap"] {
            let again = folder.json(&format!("intervene --task task.jsonl --circuit {file}"));
            assert!(distance(&numbers(&again["metric"]), &metric) < 1e-5);
        }
        assert_eq!(
            folder.json("judge --task task.jsonl --circuit own")["faithfulness"],
            found["faithfulness"]
        );
    }
}

#[test]
fn shares_counted_from_0_or_from_1_merge_into_the_single_sweep() {
    let (folder, sweep) = (Folder::new(), "sweep --task ids.jsonl --at each --per-prompt");
    let computed = |index| {
        folder.json(&format!("{sweep} --shard {index}/3 --out s{index}"))["computed"] == true
    };
    assert_eq!([0, 1, 2, 3, 1].map(computed), [true, true, true, true, false]);
    let whole = folder.json(sweep);
    for merged in ["merge s0 s1 s2", "merge s3 s1 s2"].map(|line| folder.json(line)) {
        ["baseline", "metric", "per_prompt"]
            .iter()
            .for_each(|key| assert_eq!(merged[key], whole[key]));
    }
    assert_mentions(&folder.run("merge s0 s1", 2).1, &["missing", "2/3"]);
    assert_mentions(&folder.run("merge s0 s1 s2 s3", 2).1, &["s0", "s3"]);
}

#[test]
fn every_command_runs_under_an_edit_as_on_the_saved_checkpoint() {
    let folder = Folder::new();
    let line = "edit --prompt When_{} --subject Mary --target Dan --old John --reach 4 --corpus text.txt --cache cache --save own --out out";
    let found = folder.json(line);
    assert_eq!(
        (&found["before"]["efficacy"], &found["after"]["efficacy"]),
        (&json!(0.0), &json!(1.0))
    );
    let saved = residuum::Model::load(folder.path("out")).unwrap().logits(&[5]).unwrap();
    let [plain, edited] = ["", " --edit own"].map(|flag| {
        let logits = numbers(&folder.json(&format!("logits --tokens 5 --all{flag}"))["logits"]);
        logits.into_iter().map(|x| x as f32).collect::<Vec<_>>()
    });
    assert!(edited == saved && plain != saved);
    assert_mentions(&folder.run(line, 2).1, &["out", "exists"]);
}

#[test]
fn a_saved_probe_steers_and_is_projected_out() {
    let folder = Folder::new();
    folder.json("probe --train pairs.csv --test pairs.csv --label attribute --out probe --layer 1");
    let metric = |flags| {
        folder.json(&format!("intervene --task ids.jsonl --probe probe --label to {flags}"))
    };
    let [none, steered, removed] = ["--scale 0", "--scale 2", "--project-out"].map(metric);
    assert_eq!(none["metric"], none["baseline"]);
    assert!(steered["metric"] != none["metric"] && removed["metric"] != none["metric"]);
}

#[test]
fn an_autoencoder_is_trained_measured_read_and_swept() {
    let folder = Folder::new();
    folder.json("sae train --corpus text.txt --site blocks.1.hook_resid_pre -k 4 --features 32 --steps 60 --batch 32 --rate 0.02 --save-every 20 --out sae");
    assert!(!folder.path("sae.partial").exists());
    let found = folder.json("sae eval --sae sae --corpus text.txt --pca text.txt");
    assert!(numbers(&found["variance_explained"])[0] > 0.3 && found["pca"]["loss"].is_f64());
    let swept = folder.json("sae sweep --sae sae --task task.jsonl --with zero --top 3");
    assert_eq!(swept["spliced"], swept["baseline"]);
    let feature = &swept["features"][0];
    let scaled = folder
        .json(&format!("sae sweep --sae sae --task task.jsonl --features {feature} --scale 0"));
    assert_eq!(scaled["metric"][0], swept["metric"][0]);
    let shown = folder.run(&format!("sae feature {feature} --sae sae --corpus text.txt"), 0).0;
    assert_mentions(&shown, &["triggers", "promotes"]);

    let kind = fs::canonicalize("tests/reference/sae/jumprelu").unwrap();
    let output = Folder::bare()
        .args(["sae", "encode", "--json", "--sae", ".", "--input", "input.json"])
        .current_dir(&kind)
        .output();
    let found: serde_json::Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    for key in ["features", "reconstruction"] {
        assert!(
            distance(&numbers(&found[key]), &numbers(&read_json(kind.join("expected.json"))[key]))
                < 1e-4
        );
    }
}

#[test]
fn no_output_is_written_over_an_input_or_another_output() {
    let folder = Folder::new();
    fs::create_dir(folder.path("models--a--b")).unwrap();
    folder.write("models--a--b/config", "cached");
    let before = ["task.jsonl", "config.json"].map(|name| fs::read(folder.path(name)).unwrap());
    for (line, parts) in [
        ("sweep --task task.jsonl --html ./task.jsonl", ["--html", "an input"]),
        ("--html task.jsonl sweep --task task.jsonl", ["--html", "an input"]),
        (
            "activations --corpus text.txt --sites hook_embed --out config.json",
            ["--out", "an input"],
        ),
        ("discover --task task.jsonl --max-heads 1 --out same --dot same", ["--out", "--dot"]),
        ("lens --prompt a --html models--a--b/config", ["--html", "an input"]),
        ("lens --prompt a --html models--a--b", ["--html", "regular file"]),
        ("lens --prompt a --html nowhere/page", ["nowhere", "folder"]),
    ] {
        assert_mentions(&folder.run(line, 2).1, &parts);
    }
    assert_eq!(
        ["task.jsonl", "config.json"].map(|name| fs::read(folder.path(name)).unwrap()),
        before
    );
}

#[test]
fn a_flag_that_would_do_nothing_is_refused() {
    let (folder, fact) = (
        Folder::new(),
        "edit --prompt {}_went --subject Mary --target to --corpus text.txt --cache cache",
    );
    for (line, flag) in [
        ("generate --prompt a --at 0", "--heads"),
        ("intervene --task ids.jsonl --neurons 0.1 --site q", "--site"),
        ("bigram --id 20 fit --corpus text.txt", "--id"),
        ("discover --task ids.jsonl --max-heads 2 --draws 1", "--judge"),
        ("neuron 0.1 --sample 4", "--sample"),
        ("edit --neuron 0.1 --scale 0 --steps 3", "--steps"),
        ("edit --neuron 0.1 --scale 0 --save task.jsonl", "exists"),
        (&format!("{fact} --caution 5"), "--caution"),
        (&format!("{fact} --layers 1"), "from layer 1 on"),
    ] {
        assert_mentions(&folder.run(line, 2).1, &[flag]);
    }
}

#[test]
fn a_report_has_one_figure_for_the_unseen_prompts_under_any_source_and_metric() {
    let folder = Folder::new();
    let pair = |at| {
        format!(r#"{{"clean": [{at}, 6, 7], "corrupt": [9, {at}, 7], "answer": [1], "foil": [2]}}"#)
    };
    folder.write("eight.jsonl", (10..18).map(pair).collect::<Vec<_>>().join("\n"));
    for flags in ["--with corrupt-mean", "--with corrupt", "--metric kl"] {
        let found =
            folder.json(&format!("discover --task eight.jsonl --max-heads 4 --judge {flags}"));
        assert!(found["faithfulness"].is_f64());
        assert_eq!(found["unseen"]["faithfulness"], found["judgement"]["faithfulness"]);
    }
}

#[test]
#[cfg(unix)]
fn ctrl_c_leaves_no_part_of_a_file() {
    let folder = Folder::new();
    folder.write("text.txt", "When Mary and John went to the park. ".repeat(20_000));
    fs::create_dir(folder.path("out")).unwrap();
    let entries = || folder.path("out").read_dir().unwrap().count();
    let line =
        "activations --corpus text.txt --sites blocks.1.attn.hook_z --isa scalar --out out/rows";
    let mut child = folder.command(line).spawn().unwrap();
    while entries() == 0 && child.try_wait().unwrap().is_none() {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    std::process::Command::new("sh")
        .args(["-c", &format!("kill -INT {}", child.id())])
        .status()
        .unwrap();
    assert_eq!((child.wait().unwrap().code(), entries()), (Some(130), 0));
}
