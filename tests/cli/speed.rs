//! `--fast`, `--top` and `--memory`.

use serde_json::Value;

use crate::{
    Folder,
    common::{assert_mentions, distance, numbers},
};

/// The portable kernel runs on every CPU, and has the others' bits.
const FAST: &str = "--fast --int8 portable";

/// A folder whose `many.jsonl` has enough prompts for a sample of them.
fn folder() -> Folder {
    let folder = Folder::new();
    let pair = |n: u32| {
        let [a, b, c] = [n + 3, 2 * n + 7, 90 - n];
        format!(
            r#"{{"clean": [5, {a}, {b}, 7], "corrupt": [5, {c}, {a}, 7], "answer": [1], "foil": [2]}}"#
        )
    };
    folder.write("many.jsonl", (0..40).map(pair).collect::<Vec<_>>().join("\n"));
    folder
}

/// The largest error under a key, as a share of the largest distance from the baseline.
fn relative_error(rough: &Value, exact: &Value, key: &str, baseline: &str) -> f64 {
    assert_eq!(rough[baseline], exact[baseline]);
    let exact_figures = numbers(&exact[key]);
    let baselines = vec![exact[baseline].as_f64().unwrap(); exact_figures.len()];
    distance(&numbers(&rough[key]), &exact_figures) / distance(&exact_figures, &baselines)
}

#[test]
fn fast_figures_are_near_the_exact_ones_and_say_what_they_are() {
    let folder = folder();
    let trace = "trace --prompt When_Mary_and_John_went_to_the_park_and_gave --subject Mary";
    for (command, key, baseline) in [
        ("sweep --task many.jsonl --at each", "metric", "baseline"),
        ("sweep --task many.jsonl --site neuron", "metric", "baseline"),
        ("intervene --task many.jsonl --layers 0 --metric kl", "metric", "baseline"),
        ("paths --task many.jsonl --to v:1.0,1.1 --metric kl", "metric", "baseline"),
        (trace, "restored", "corrupt"),
    ] {
        let exact = folder.json(command);
        let rough = folder.json(&format!("{command} {FAST}"));
        assert!(exact.get("fast").is_none());
        assert!(relative_error(&rough, &exact, key, baseline) <= 0.02, "{command}");
        let is_exact = rough["fast"]["approximated"] == 0;
        assert_eq!(is_exact, rough[key] == exact[key], "{command}: {}", rough["fast"]);
        assert!(is_exact || rough["fast"]["checked"] != 0, "{command}");
    }
    let (text, _) = folder.run(&format!("sweep --task many.jsonl --site neuron {FAST}"), 0);
    assert_mentions(&text, &["approximate", "checked", "not proved"]);
}

#[test]
fn circuits_are_found_and_judged_under_fast() {
    let folder = folder();
    for (members, file) in [("--max-heads 3", "heads.json"), ("--max-edges 12", "edges.json")] {
        let discover = format!("discover --task many.jsonl --metric kl {members}");
        let [exact, rough] = [String::new(), format!("--out {file} {FAST}")]
            .map(|flags| folder.json(format!("{discover} {flags}").trim_end()));
        assert!(exact.get("fast").is_none() && rough["fast"]["largest_effect"] != 0.0);
        let judge = &format!("judge --task many.jsonl --metric kl --circuit {file}");
        let [exact, rough] = [judge, &format!("{judge} {FAST}")]
            .map(|line| folder.json(line)["faithfulness"].as_f64().unwrap());
        assert!((exact - rough).abs() < 0.05, "{members}: {rough}, not {exact}");
    }
}

#[test]
fn fast_says_when_it_stays_exact_and_is_refused_where_it_would_do_nothing() {
    let folder = folder();
    let (_, notes) = folder.run(&format!("intervene --task ids.jsonl --heads 0.1 {FAST}"), 0);
    assert_mentions(&notes, &["too few", "exactly"]);
    let (_, notes) = folder.run("discover --task many.jsonl --max-edges 12 --fast --isa scalar", 0);
    assert_mentions(&notes, &["no faster"]);
    for command in ["logits --tokens 1,2", "sweep --task ids.jsonl --estimate"] {
        assert_mentions(&folder.run(&format!("{command} --fast"), 2).1, &["--fast"]);
    }
}

#[test]
fn fast_shares_are_not_merged_with_exact_ones() {
    let folder = folder();
    let share = |index: usize, flags: &str| {
        format!("sweep --task many.jsonl --at each --shard {index}/2 --out {index}{flags}")
    };
    folder.run(&share(0, &format!("f.json {FAST}")), 0);
    folder.run(&share(1, &format!("f.json {FAST}")), 0);
    folder.run(&share(1, ".json"), 0);
    assert_mentions(&folder.run("merge 0f.json 1f.json", 0).0, &["--fast"]);
    folder.run("merge 0f.json 1.json", 2);
}

#[test]
fn top_marks_the_cells_that_it_measured() {
    let folder = folder();
    let sweep = "sweep --task many.jsonl --site neuron";
    let [exact, top] = ["", " --top 4"].map(|flags| folder.json(&format!("{sweep}{flags}")));
    let measured = top["measured"].to_string().replace("true", "1").replace("false", "0");
    let measured = numbers(&serde_json::from_str(&measured).unwrap());
    assert!(measured.contains(&0.0) && measured.iter().sum::<f64>() > 4.0);
    assert_eq!(top["measured"][1].as_array().map(Vec::len), Some(88));
    for (cell, figure) in numbers(&top["metric"]).into_iter().enumerate() {
        assert!(measured[cell] == 0.0 || figure == numbers(&exact["metric"])[cell]);
    }
    assert!(relative_error(&top, &exact, "metric", "baseline") <= 0.02);
    folder.run(&format!("{sweep} --top 4 --metric kl --with zero"), 0);
    assert_mentions(&folder.run(&format!("{sweep} --top 4"), 0).0, &["~", "approximate", "2%"]);
}

#[test]
fn a_budget_changes_no_figure_and_needs_its_unit() {
    let folder = folder();
    let sweep = "sweep --task many.jsonl --site mlp";
    assert_eq!(
        folder.json(&format!("{sweep} --memory 1M"))["metric"],
        folder.json(sweep)["metric"]
    );
    assert_mentions(&folder.run(&format!("{sweep} --memory 768"), 2).1, &["unit"]);
}
