//! Results say what they are: settings, axes, standard errors and CSV.

use std::{collections::BTreeMap, fs};

use residuum::{
    At, Example, Experiment, Figure, Source,
    analysis::{
        Top,
        circuit::{Circuit, Goal, Level, Search, discover},
        shards, top_cells,
    },
    experiments::{Columns, GridLayout},
    report::{Figures, PromptLabels, SweepReport, View},
};
use serde_json::{Value, json};

use crate::{
    Folder,
    common::{assert_mentions, read_json},
};

type Row = BTreeMap<String, String>;

/// A folder with `three.jsonl`, whose prompts have the mark `name` at one position and `end` at several.
fn with_three_prompts() -> Folder {
    let folder = Folder::new();
    let line = |(clean, end): ([u32; 4], usize)| {
        let marks = json!({"name": 1, "end": end});
        json!({"clean": clean, "corrupt": [5, 9, 7, 3], "answer": [1], "foil": [2], "marks": marks})
    };
    let prompts = [([5, 6, 7, 3], 3), ([5, 16, 7, 4], 2), ([8, 26, 17, 3], 3)];
    folder.write("three.jsonl", prompts.map(|prompt| line(prompt).to_string()).join("\n"));
    folder
}

fn rows(text: &str) -> Vec<Row> {
    csv::Reader::from_reader(text.as_bytes()).deserialize().collect::<Result<_, _>>().unwrap()
}

/// A command's whole JSON, and the rows of its CSV.
fn results(folder: &Folder, line: &str) -> (Value, Vec<Row>) {
    let (json, _) = folder.run(&format!("{line} --json --csv out.csv"), 0);
    (
        serde_json::from_str(&json).unwrap(),
        rows(&fs::read_to_string(folder.path("out.csv")).unwrap()),
    )
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() <= 1e-6 * expected.abs(), "{found} is not {expected}");
}

#[test]
fn every_result_has_settings_and_axes_and_integers_for_layers_and_heads() {
    let folder = with_three_prompts();
    for (line, axes, count) in [
        ("sweep --task three.jsonl", &["layer", "head"][..], 8),
        ("sweep --task three.jsonl --site mlp", &["layer"], 2),
        ("sweep --task three.jsonl --at each", &["layer", "head", "position"], 32),
        ("sweep --task three.jsonl --per-prompt", &["layer", "head"], 32),
        ("paths --task three.jsonl", &["layer", "head"], 8),
        ("heads --prompt abab --task three.jsonl", &["layer", "head"], 8),
        // The curve's two sizes follow the two members.
        ("judge --task three.jsonl --heads 1.2,0.3", &["member"], 4),
        ("qk --head 1.2 --id 5 --top 3", &["layer", "head", "end", "rank"], 6),
        ("trigrams --head 1.2 --top 3", &["layer", "head", "rank"], 3),
        ("compose --head 1.2", &["pair"], 4),
        ("bigram --id 5 --top 4", &["rank"], 4),
        ("bigram --strongest --top 4", &["rank"], 4),
        ("bigram --corpus text.txt", &["predictor"], 4),
        ("probe --train pairs.csv --test pairs.csv --label attribute", &["layer"], 3),
    ] {
        let (json, rows) = results(&folder, line);
        assert_eq!(json["settings"]["command"], line.split(' ').next().unwrap());
        assert_eq!(json["settings"]["version"], env!("CARGO_PKG_VERSION"));
        assert_eq!((&json["axes"], rows.len()), (&json!(axes), count), "{line}");
        let of_main = rows.iter().filter(|row| row.get("member").is_none_or(|it| !it.is_empty()));
        for index in of_main.flat_map(|row| [row.get("layer"), row.get("head")]).flatten() {
            assert!(index.parse::<usize>().is_ok(), "{line}: {index:?}");
        }
    }
}

#[test]
fn settings_hold_what_was_typed_and_the_defaults() {
    let (json, _) = results(&with_three_prompts(), "discover --task three.jsonl --max-heads 2");
    let settings = &json["settings"];
    assert_eq!((&settings["task"], &settings["max_heads"]), (&json!("three.jsonl"), &json!(2)));
    assert_eq!((&settings["holdout"], &settings["steps"]), (&json!(0.25), &json!(5)));
    assert_eq!((&settings["with"], &settings["bos"]), (&json!("corrupt"), &json!(false)));
}

#[test]
fn a_sweeps_errors_are_those_of_its_prompts_and_its_csv_has_the_same_figures() {
    let folder = with_three_prompts();
    let (json, rows) = results(&folder, "sweep --task three.jsonl");
    let each = &folder.json("sweep --task three.jsonl --per-prompt")["per_prompt"];
    let baselines: Vec<f64> = (0..3).map(|prompt| number(&each["baseline"][prompt])).collect();
    let metrics: Vec<f64> = (0..3).map(|prompt| number(&each["metric"][prompt][1][2])).collect();
    let effects =
        metrics.iter().zip(&baselines).map(|(metric, baseline)| metric - baseline).collect();
    let error = |values| Figure::of(values).error.unwrap();
    assert_close(number(&json["effect_error"][1][2]), error(effects));
    assert_close(number(&json["error"][1][2]), error(metrics));
    assert_close(number(&json["baseline_error"]), error(baselines));

    let row = &rows[6];
    assert_eq!((&*row["layer"], &*row["head"]), ("1", "2"));
    for key in ["metric", "error", "effect_error"] {
        assert_eq!(row[key].parse::<f64>().unwrap(), json[key][1][2]);
    }
    let effect = number(&json["metric"][1][2]) - number(&json["baseline"]);
    assert_eq!(row["effect"].parse::<f64>().unwrap(), effect);
}

#[test]
fn positions_are_labelled_with_tokens_and_with_the_marks_that_all_prompts_have_there() {
    let folder = with_three_prompts();
    let line = "sweep --task three.jsonl --site resid --at each";
    let ticks = &folder.json(line)["ticks"];
    assert_eq!(ticks["mark"], json!(["", "name", "", ""]));
    assert_eq!(ticks["token"], folder.json("verify --tokens 5,6,7,3")["str_tokens"]);
    let token = format!("\"{}\"", ticks["token"][1].as_str().unwrap());
    assert_mentions(&folder.run(line, 0).0, &[&token, "name", "first prompt"]);
}

#[test]
fn text_stays_text_in_a_spreadsheet() {
    let guarded =
        ["=1+1", " =A1", "-", "+x", "@x", "\tx", "007", " 1e5", "SEPT2", "1/2", "true", "'"];
    let plain = [" Mary", "a,b", "say \"x\"", "line\nbreak", "é", "gpt2", ""];
    let figures = Figures::new().axis("token", guarded.into_iter().chain(plain));
    let csv = figures.value("effect", [-1.5; 19]).unwrap().to_csv();
    assert!(csv.starts_with('\u{feff}'));
    let rows = rows(&csv);
    let expected =
        guarded.map(|text| format!("'{text}")).into_iter().chain(plain.map(String::from));
    assert_eq!(
        rows.iter().map(|row| row["token"].clone()).collect::<Vec<_>>(),
        expected.collect::<Vec<_>>()
    );
    assert!(rows.iter().all(|row| row["effect"] == "-1.5"));
}

#[test]
fn figures_that_do_not_fit_are_refused() {
    let grid = Figures::by_head(2, 3);
    assert!(grid.clone().value("effect", [0.0; 5]).is_err());
    assert!(grid.clone().label("token", ["a"]).is_err());
    let grid = grid.value("effect", [0.0; 6]).unwrap();
    assert!(View::default().heat_map("", &grid, "metric").is_err());
    assert!(View::default().lines("", &grid, &["effect"]).is_err());
}

#[test]
fn a_merge_has_the_errors_labels_and_settings_of_the_single_sweep() {
    let folder = with_three_prompts();
    let sweep = "sweep --task three.jsonl --site mlp --at each";
    for share in 0..2 {
        folder.run(&format!("{sweep} --shard {share}/2 --out s{share}"), 0);
    }
    let (merged, merged_rows) = results(&folder, "merge s1 s0");
    let (single, single_rows) = results(&folder, sweep);
    assert_eq!(merged_rows, single_rows);
    assert_eq!(merged["ticks"], single["ticks"]);
    assert_eq!(
        (&merged["settings"]["site"], &merged["settings"]["command"]),
        (&json!("mlp"), &json!("merge"))
    );

    // One share's axes must not be believed if they do not fit the cells.
    let mut share = read_json(folder.path("s0"));
    share["axes"][0]["ticks"] = json!(["0"]);
    folder.write("s0", share.to_string());
    assert_mentions(&folder.run("merge s0 s1", 2).1, &["s0", "damaged"]);
}

#[test]
fn shares_of_the_first_release_get_axes_and_errors() {
    let folder = Folder::new();
    for name in ["share-0.json", "share-1.json"] {
        folder.write(name, fs::read(format!("tests/released/files/{name}")).unwrap());
    }
    let (json, rows) = results(&folder, "merge share-0.json share-1.json");
    assert_eq!(json["axes"], json!(["layer", "head"]));
    assert!(rows[..8].iter().all(|row| row["effect_error"].parse::<f64>().unwrap() > 0.0));
}

fn prompts_of_several_lengths() -> Vec<Example> {
    let example = |index: u32| {
        let start = vec![3; index as usize % 3];
        let prompt = |subject| [&start[..], &[5 + index, subject, 42]].concat();
        let example = Example::new(prompt(17)).corrupt(prompt(18)).answer([8]).foil([9]);
        example.span("subject", start.len()..start.len() + 2)
    };
    (0..8).map(example).collect()
}

#[test]
fn every_layout_is_shown_and_keeps_its_axes_through_shares() {
    let folder = Folder::new();
    let (model, task) = (folder.model(), prompts_of_several_lengths());
    let experiment = Experiment::new(&model, &task).source(Source::Zero);
    let labels = PromptLabels::new(&task, None);
    let by_mark: Columns = "each:subject.last,-1".parse().unwrap();
    let knockout = GridLayout::knockout("subject".parse().unwrap()).at(At::last()).window(2);
    let neurons = GridLayout::neurons().layers("1".parse().unwrap());
    for (index, (layout, start, shown)) in [
        (knockout, "layer,metric,error,effect,effect_error,baseline,baseline_error\n0,", "effect"),
        (neurons.clone(), "layer,neuron,metric,", "strongest neurons"),
        (neurons.at(by_mark), "layer,neuron,position,token,metric,", " at -1 \" #42\""),
    ]
    .into_iter()
    .enumerate()
    {
        let grid = experiment.grid(&layout).unwrap();
        let paths = [0, 1].map(|share| folder.path(&format!("{index}-{share}")));
        for (share, path) in paths.iter().enumerate() {
            shards::compute(&experiment, &grid, (share, 2), "", path).unwrap();
        }
        let single = grid.fill(|cells| experiment.measure(cells)).unwrap();
        let [single, merged] = [single, shards::merge(&paths).unwrap().0].map(|sweep| {
            let mut view = View::default();
            view.sweep(&SweepReport::new(&sweep, "Title").prompts(&labels)).unwrap();
            view
        });
        assert!(single.to_csv().starts_with(start), "{}", single.to_csv());
        assert_mentions(&single.to_string(), &[shown, "the mean of 8 prompts"]);
        assert_eq!(single.to_html(""), merged.to_html(""));
    }
}

#[test]
fn the_strongest_neurons_are_named_and_estimates_are_marked() {
    let (model, task) = (Folder::new().model(), prompts_of_several_lengths());
    let experiment = Experiment::new(&model, &task);
    let grid = experiment.grid(&GridLayout::neurons()).unwrap();
    let top = top_cells(&experiment, &grid.cells, &Top::new(2)).unwrap();
    let sweep = grid.fill(|_| Ok(top.measurements.clone())).unwrap();
    let mut view = View::default();
    view.sweep(&SweepReport::new(&sweep, "Title").partly_measured(&top.measured, &top.ranking))
        .unwrap();

    let row = &rows(&view.to_csv())[top.ranking[0]];
    assert_eq!(row["measured"], "true");
    let effect: f64 = row["effect"].parse().unwrap();
    let name = format!("{}.{} ({effect:+.1}", row["layer"], row["neuron"]);
    // The last digit written here may have been rounded up.
    assert_mentions(&view.to_string(), &[&name[..name.len() - 1], "(~"]);
}

#[test]
fn a_members_error_is_that_of_a_sweep_although_some_prompts_were_held_out() {
    let (model, task) = (Folder::new().model(), prompts_of_several_lengths());
    let experiment = Experiment::new(&model, &task);
    let sweep = experiment.sweep(residuum::SiteKind::Z, &At::All).unwrap();
    let discovery = discover(&experiment, &Search::new(Level::Heads, Goal::Size(3))).unwrap();
    assert_eq!((discovery.held_out.len(), discovery.effects.len()), (2, 3));
    for (effect, (layer, head)) in discovery.effects.iter().zip(discovery.circuit.heads()) {
        assert_close(
            effect.error.unwrap(),
            sweep.get(&[layer, head]).unwrap().effect_error.unwrap(),
        );
    }
}

#[test]
fn the_edges_between_heads_are_measured_as_if_each_alone_were_patched() {
    let folder = with_three_prompts();
    let judge = "judge --task three.jsonl --heads 0.1,1.2";
    assert_eq!(folder.json(judge)["strongest_edges"], json!([]));
    let edges = &folder.json(&format!("{judge} --html page"))["strongest_edges"];
    assert_eq!(edges.as_array().unwrap().len(), 4);
    assert_mentions(&folder.run(&format!("{judge} --show-edges 3 --with zero"), 2).1, &["corrupt"]);
    assert!(!folder.run(&format!("{judge} --html page --with zero"), 0).1.contains("edges"));
    let (result, error) = folder.run(&format!("{judge} --show-edges 3 --metric rank"), 2);
    assert!(result.contains("Necessity") && error.contains("error: the circuit's edges"));

    let (model, task) = (folder.model(), prompts_of_several_lengths());
    let experiment = Experiment::new(&model, &task);
    let circuit = Circuit::of_heads(&model, [((0, 1), At::All), ((1, 2), At::All)]).unwrap();
    let edges = circuit.strongest_edges(&experiment, 9, 1).unwrap();
    assert_eq!(edges.len(), 5);
    assert!(edges.is_sorted_by(|a, b| a.exact.abs() >= b.exact.abs()));
    let every_edge = Circuit::whole(&model, Level::Edges).unwrap();
    let others =
        every_edge.members().map(|(name, _)| name).filter(|name| name != "a0.h1->a1.h2<v>");
    let patched = Circuit::of_edges(&model, others).unwrap().measure(&experiment).unwrap();
    let edge = edges.iter().find(|edge| edge.name == "0.1->1.2<v>").unwrap();
    assert_close(edge.exact, patched.effects().next().unwrap());
}

#[test]
fn scores_over_prompts_and_probes_have_standard_errors() {
    let folder = with_three_prompts();
    folder.write("one.jsonl", r#"{"clean": [1, 6, 7], "answer": [1], "foil": [2]}"#);
    folder.write(
        "two.jsonl",
        fs::read_to_string(folder.path("one.jsonl")).unwrap()
            + "\n"
            + r#"{"clean": [5, 6], "answer": [1], "foil": [2]}"#,
    );
    // The second prompt lacks the answer, so of the two figures one is 0, and the error equals the mean.
    let two = folder.json("heads --task two.jsonl");
    assert_close(
        number(&two["answer_attention_error"][1][2]),
        number(&two["answer_attention"][1][2]),
    );
    assert!(number(&two["answer_effect_error"][1][2]) > 0.0);
    assert!(folder.json("heads --task one.jsonl")["answer_attention_error"][1][2].is_null());

    let probe = folder.json("probe --train pairs.csv --test pairs.csv --label attribute --steps 0");
    let right = (3.0 * number(&probe["accuracy"][0])).round() as usize;
    let outcomes = (0..3).map(|label| f64::from(label < right)).collect();
    assert!((1..3).contains(&right));
    assert_close(number(&probe["error"][0]), Figure::of(outcomes).error.unwrap());
}

#[test]
fn a_page_of_patching_names_both_prompts_and_the_answer_and_gives_the_clean_figure() {
    let folder = Folder::new();
    let about = |line: &str| -> BTreeMap<String, String> {
        folder.run(&format!("{line} --html page"), 0);
        let page = fs::read_to_string(folder.path("page")).unwrap();
        let mut data = serde_json::Deserializer::from_str(page.split_once("json\">").unwrap().1)
            .into_iter::<Value>();
        let pairs = data.next().unwrap().unwrap()["about"].take();
        serde_json::from_value::<Vec<_>>(pairs).unwrap().into_iter().collect()
    };
    let baseline = |with: &str| {
        format!(
            "{:.4}",
            number(&folder.json(&format!("sweep --task task.jsonl --with {with}"))["baseline"])
        )
    };
    let denoising = "sweep --task task.jsonl --site resid --at each --with clean";
    folder.run(&format!("{denoising} --shard 0/1 --out share"), 0);
    for line in [
        denoising,
        "merge share",
        "sweep --task task.jsonl --at each",
        "paths --task task.jsonl --with clean",
        "intervene --task task.jsonl --heads 1.1 --with clean",
        "judge --task task.jsonl --heads 1.1 --with clean",
    ] {
        let about = about(line);
        assert_eq!(about["corrupt prompt"], "When Dan and John went to", "{line}");
        assert_eq!([&about["answer"], &about["foil"]], ["\" Mary\"", "\" John\""], "{line}");
        assert!(about["clean figure"].starts_with(&baseline("corrupt")), "{line}");
    }
    assert!(about(denoising)["corrupt figure"].starts_with(&baseline("clean")));

    // What an experiment does not read is not named.
    let unpatched = about("sweep --task task.jsonl --with zero --metric prob");
    let named = ["corrupt prompt", "answer", "foil"].map(|name| unpatched.contains_key(name));
    assert_eq!(named, [false, true, false]);
}

#[test]
fn a_page_leaves_out_a_csv_that_would_swell_it() {
    let page_bytes = |rows: usize| {
        let mut view = View::default();
        view.add_figures(Figures::new().axis("row", 0..rows));
        view.to_html("").len()
    };
    assert!(page_bytes(100_001) < page_bytes(1000));
}
