//! Discovering and judging circuits, and autoencoders, from the command line.

use std::fs;

use residuum::{
    Repo, SiteKind,
    analysis::sae::{Training, train},
    text::{TextCorpus, Tokenizer},
};
use serde_json::{Value, json};

use crate::{
    Folder,
    common::{assert_mentions, read_json},
};

#[test]
fn discover_shows_each_exact_effect_beside_its_estimate_and_both_kinds_of_faithfulness() {
    let folder = Folder::new();
    let line = "discover --task ids.jsonl --max-heads 3";
    let shown = folder.run(line, 0).0;
    assert_mentions(&shown, &["exact", "estimate", "ratio", "recovered"]);
    let effects = folder.json(line)["effects"].as_array().unwrap().clone();
    assert_eq!(effects.len(), 3);
    for effect in effects {
        let head = effect["name"].as_str().unwrap();
        let patched = folder.json(&format!("intervene --task ids.jsonl --heads {head}"));
        let change = patched["metric"].as_f64().unwrap() - patched["baseline"].as_f64().unwrap();
        assert_eq!(effect["exact"], change);
        let row = shown.lines().find(|row| row.trim_start().starts_with(head)).unwrap();
        let figures = [change, effect["estimate"].as_f64().unwrap()].map(|x| format!("{x:+.4}"));
        assert!(row.split_whitespace().skip(1).eq(&figures), "{row}");
    }
    let under_kl = folder.run("judge --task ids.jsonl --heads 0.1 --metric kl", 0).0;
    assert_mentions(&under_kl, &["ratio", "undefined", "means recovered"]);
}

#[test]
fn judge_warns_of_a_task_that_the_model_gets_wrong() {
    let folder = Folder::new();
    let logits = folder.model().logits(&[5, 6, 7]).unwrap();
    let [answer, foil] = if logits[1] < logits[2] { [[1], [2]] } else { [[2], [1]] };
    let pair = json!({"clean": [5, 6, 7], "corrupt": [5, 8, 7], "answer": answer, "foil": foil});
    folder.write("wrong.jsonl", pair.to_string());
    for line in ["judge --heads 0.1", "discover --max-heads 2"] {
        let warnings = folder.run(&format!("{line} --task wrong.jsonl"), 0).1;
        assert_mentions(&warnings, &["warning", "does not clearly do this task"]);
    }
}

#[test]
fn judge_cuts_a_graph_of_scores_to_the_size_that_it_is_given() {
    let folder = Folder::new();
    let edges =
        json!({"input->m0": {"score": 2}, "m0->logits": {"score": -3}, "m1->logits": {"score": 1}});
    folder.write("graph", json!({"cfg": {}, "edges": edges}).to_string());
    let line = "judge --task ids.jsonl --circuit graph";
    assert_mentions(&folder.run(line, 2).1, &["--max-edges"]);
    let judged = folder.json(&format!("{line} --max-edges 2"));
    assert_eq!(judged["edges"], json!(["m0->logits", "input->m0"]));
}

#[test]
fn a_number_out_of_range_is_refused_before_any_file_is_read() {
    let folder = Folder::new();
    for (line, flag) in [
        ("discover --max-heads 2 --judge --draws 1001", "--draws"),
        ("discover --max-heads 2 --steps 0", "--steps"),
        ("discover --max-heads 2 --holdout 1", "--holdout"),
        ("discover --faithfulness 1.5", "--faithfulness"),
        ("discover --acdc NaN", "--acdc"),
        ("judge --heads 0.1 --draws 1001", "--draws"),
        ("sae sweep --sae missing --steps 1001", "--steps"),
        ("sae sweep --sae missing --features 1 --scale inf", "--scale"),
    ] {
        let refusal = folder.run(&format!("{line} --task missing"), 2).1;
        assert_mentions(&refusal, &[&format!("error: {flag}")]);
    }
}

/// Puts the standard autoencoder into a folder, with some more of SAELens's metadata.
fn write_autoencoder(folder: &Folder, name: &str, key: &str, value: Value) {
    fs::create_dir(folder.path(name)).unwrap();
    let weights = fs::read("tests/reference/sae/standard/sae_weights.safetensors").unwrap();
    folder.write(&format!("{name}/sae_weights.safetensors"), weights);
    let mut config = read_json("tests/reference/sae/standard/cfg.json");
    config["metadata"][key] = value;
    folder.write(&format!("{name}/cfg.json"), config.to_string());
}

/// The results of the commands that run an autoencoder on a model.
fn on_model(folder: &Folder, flags: &str) -> [Value; 3] {
    [
        folder.json(&format!("sae eval --corpus text.txt --context 9 {flags}")),
        folder.json(&format!("sae feature 3 --corpus text.txt --context 9 {flags}")),
        folder.json(&format!("sae sweep --task ids.jsonl {flags}"))["metric"].clone(),
    ]
}

#[test]
fn an_autoencoders_config_implies_the_flags_of_its_training() {
    let folder = Folder::new();
    write_autoencoder(&folder, "plain", "prepend_bos", false.into());
    write_autoencoder(&folder, "bos", "prepend_bos", true.into());
    write_autoencoder(&folder, "early", "sae_lens_training_version", "3.5.0".into());
    let plain = on_model(&folder, "--sae plain");
    for (name, flag) in [("bos", "--bos"), ("early", "--centre")] {
        let implied = on_model(&folder, &format!("--sae {name}"));
        assert_eq!(implied, on_model(&folder, &format!("--sae plain {flag}")));
        assert!(implied.iter().zip(&plain).all(|(implied, plain)| implied != plain));
    }
    assert_eq!(on_model(&folder, "--sae early --no-centre"), plain);

    folder.json(
        "sae train --corpus text.txt --site blocks.1.hook_resid_pre --steps 2 --bos --out new",
    );
    assert_eq!(read_json(folder.path("new/cfg.json"))["metadata"]["prepend_bos"], true);
}

/// Makes a folder's tokenizer put a token before every prompt, as Llama's does.
fn let_the_tokenizer_add_a_token(folder: &Folder) {
    let mut tokenizer = read_json(folder.path("tokenizer.json"));
    let template = json!([{"SpecialToken": {"id": "s", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    tokenizer["post_processor"] = json!({
        "type": "TemplateProcessing", "single": template, "pair": template,
        "special_tokens": {"s": {"id": "s", "ids": [0], "tokens": ["s"]}},
    });
    folder.write("tokenizer.json", tokenizer.to_string());
}

#[test]
fn an_autoencoder_that_was_trained_without_a_first_token_gets_none_from_the_tokenizer() {
    let folder = Folder::new();
    write_autoencoder(&folder, "without", "prepend_bos", false.into());
    write_autoencoder(&folder, "unstated", "prepend_bos", Value::Null);
    let evaluate = |name: &str| folder.json(&format!("sae eval --corpus text.txt --sae {name}"));
    let plain = evaluate("unstated");
    let_the_tokenizer_add_a_token(&folder);
    assert_eq!(evaluate("without"), plain);
    assert_ne!(evaluate("unstated"), plain);
}

#[test]
fn a_training_that_began_without_the_tokenizers_first_token_goes_on_without_it() {
    let folder = Folder::new();
    let line = "sae train --corpus text.txt --context 9 --site blocks.1.hook_resid_pre --steps 3";
    folder.json(&format!("{line} --out whole"));

    // The library leaves its last state behind, here that after two of the three steps.
    let tokenizer = Tokenizer::load(&Repo::open(folder.path("")).unwrap()).unwrap();
    let corpus = TextCorpus::open(folder.path("text.txt"), &tokenizer, 9, None).unwrap();
    let mut settings = Training::default();
    settings.steps = 3;
    settings.save_every = 2;
    let state = folder.path("resumed.partial");
    let site = SiteKind::ResidPre.at(1);
    train(&folder.model(), &corpus, site, &settings, Some(&state), &|_, _| ()).unwrap();

    let_the_tokenizer_add_a_token(&folder);
    let refusal = folder.run(&format!("{line} --seed 1 --out resumed"), 2).1;
    assert_mentions(&refusal, &["state of a run with another"]);
    folder.json(&format!("{line} --out resumed"));
    let weights = |name: &str| fs::read(folder.path(name).join("sae_weights.safetensors")).unwrap();
    assert!(weights("resumed") == weights("whole"));
}

#[test]
fn the_benchmarks_areas_are_those_of_the_circuits_that_its_file_ranks() {
    for name in ["gpt2-relu", "qwen3"] {
        let folder = Folder::of(&crate::Checkpoint::tiny(name));
        let found = folder.json(
            "discover --task ids.jsonl --mib --eap scores.json --csv curve.csv --svg curve.svg",
        );
        let again = folder.json("judge --task ids.jsonl --mib --circuit scores.json");
        assert!(["cpr", "cmd", "curve"].iter().all(|key| found[key] == again[key]));
        let read = |file| std::fs::read_to_string(folder.path(file)).unwrap();
        assert_eq!(read("curve.csv").lines().count(), 11);
        assert!(read("curve.svg").contains("<polyline"));

        let (model, task) = (folder.model().ungrouped(), crate::ids_task());
        let graph: serde_json::Value = serde_json::from_str(&read("scores.json")).unwrap();
        let edges = graph["edges"].as_object().unwrap().iter();
        let mut edges =
            Vec::from_iter(edges.map(|(name, edge)| (name, edge["score"].as_f64().unwrap())));
        let mut area = |key: fn(f64) -> f64, height: fn(f64) -> f64| {
            use residuum::analysis::circuit::{Circuit, SHARES};
            edges.sort_by(|a, b| key(b.1).total_cmp(&key(a.1)));
            let heights = SHARES.map(|share| {
                let kept = edges[..(share * edges.len() as f64) as usize].iter().map(|edge| edge.0);
                let circuit = Circuit::of_edges(&model, kept).unwrap();
                height(
                    circuit
                        .faithfulness(&residuum::Experiment::new(&model, &task))
                        .unwrap()
                        .recovered
                        .mean,
                )
            });
            (1..10)
                .map(|at| (SHARES[at] - SHARES[at - 1]) * (heights[at] + heights[at - 1]) / 2.0)
                .sum::<f64>()
        };
        assert!((area(|score| score, |it| it) - found["cpr"].as_f64().unwrap()).abs() < 1e-3);
        assert!(
            (area(f64::abs, |it| (1.0 - it).abs()) - found["cmd"].as_f64().unwrap()).abs() < 1e-3
        );

        // All of the metric's change leaves the input, so those edges' scores have the sign of the whole.
        let from_input: f64 =
            edges.iter().filter(|edge| edge.0.starts_with("input")).map(|edge| edge.1).sum();
        let whole =
            found["baseline"]["mean"].as_f64().unwrap() - found["empty"]["mean"].as_f64().unwrap();
        assert!((from_input / whole - 1.0).abs() < 0.5, "{from_input} {whole}");
    }
}

#[test]
fn a_curve_takes_the_users_sizes_and_is_in_the_csv() {
    let folder = Folder::new();
    for (flag, expected) in [
        ("", vec![1, 4, 8]),
        (" --sizes 0.25,0.75", vec![2, 6, 8]),
        (" --sizes 3,1,99", vec![1, 3, 8]),
    ] {
        let found =
            folder.json(&format!("judge --task ids.jsonl --heads all.all --csv all.csv{flag}"));
        let sizes = found["judgement"]["curve"]
            .as_array()
            .unwrap()
            .iter()
            .map(|point| point["size"].as_u64().unwrap());
        assert_eq!(Vec::from_iter(sizes), expected);
        assert_eq!(
            std::fs::read_to_string(folder.path("all.csv")).unwrap().lines().count(),
            1 + 8 + 3
        );
    }
    assert!(
        folder
            .run("judge --task ids.jsonl --heads all.all --sizes 0.5,3", 2)
            .1
            .contains("all shares")
    );
}
