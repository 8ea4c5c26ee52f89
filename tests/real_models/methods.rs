//! The methods on published models.

use residuum::{
    At, Experiment, Model,
    analysis::{
        attribute, bigram,
        circuit::{Circuit, Goal, Level, Search, discover},
        heads::{self, Head, Lookup},
        paths,
    },
    text::{BuiltIn, Keys, TaskFile, TaskOptions, read_pairs},
    top_tokens,
};

use crate::{
    MODELS,
    common::{distance, ids, numbers, read_json},
    induction, ioi, open,
};

fn sorted(mut heads: Vec<Head>) -> Vec<Head> {
    heads.sort_unstable();
    heads
}

fn check_methods((id, folder, _, tolerance): (&str, &str, f64, f64)) {
    let rows = read_json("tests/reference/bigram.json");
    let (model, tokenizer) = open(id);
    let check = |file: &str, key: &str, found: &[f64], tolerance: f64| {
        let error = distance(
            found,
            &numbers(&read_json(format!("tests/reference/{folder}/{file}.json"))[key]),
        );
        println!("{id}, {file} {key}: {error:.1e}");
        assert!(error < tolerance);
    };
    let found = attribute(&model, &ioi::task(&tokenizer, "ioi-8.jsonl").unwrap(), &[]).unwrap();
    check("attribute", "total", &[found.total], tolerance);
    check("attribute", "embed", &[found.embed], tolerance);
    check("attribute", "heads", &found.heads.concat(), tolerance);
    check("attribute", "mlps", &found.mlps, tolerance);

    let tokens = ids(&read_json(format!("tests/reference/{folder}/head-scores.json"))["tokens"]);
    let found = heads::scores(&model, &tokens).unwrap();
    check("head-scores", "previous_token", &found.previous_token.concat(), 1e-4);
    check("head-scores", "duplicate_token", &found.duplicate_token.concat(), 1e-4);
    check("head-scores", "induction", &found.induction.concat(), 1e-4);

    let expected = rows.as_array().unwrap().iter().find(|row| row["model"] == id).unwrap();
    let token = tokenizer.encode_continuation(expected["token"].as_str().unwrap()).unwrap()[0];
    let top =
        top_tokens(&bigram::row(&model, token, bigram::DirectPath::Bare).unwrap(), 5).unwrap();
    let (tokens, logits): (Vec<_>, Vec<_>) = top.into_iter().unzip();
    assert!(
        tokens == ids(&expected["ids"]) && distance(&logits, &numbers(&expected["logits"])) < 1e-4
    );
}

#[test]
#[ignore = "downloads a model"]
fn in_gpt2_attribution_head_scores_and_bigrams_match_the_reference_values() {
    check_methods(MODELS[0]);
}

#[test]
#[ignore = "downloads a model"]
fn in_smollm2_attribution_head_scores_and_bigrams_match_the_reference_values() {
    check_methods(MODELS[1]);
}

#[test]
#[ignore = "downloads a model"]
fn in_pythia_attribution_head_scores_and_bigrams_match_the_reference_values() {
    check_methods(MODELS[2]);
}

#[test]
#[ignore = "downloads a model"]
fn path_patching_matches_the_reference_values() {
    let (model, tokenizer) = open(MODELS[0].0);
    let task = ioi::task(&tokenizer, "ioi-8.jsonl").unwrap();
    for (to, file) in [("logits", "logits"), ("q:9.6,9.9,10.0", "q-9.6-9.9-10.0")] {
        let found = paths(&Experiment::new(&model, &task), &to.parse().unwrap(), &At::All).unwrap();
        let means: Vec<_> = found.measurements.cells.iter().map(|cell| cell.mean).collect();
        let error = distance(
            &means,
            &numbers(&read_json(format!("tests/reference/gpt2/paths-{file}.json"))["metric"]),
        );
        println!("GPT-2, paths to {to}: {error:.1e}");
        assert!(error < 1e-4);
    }
}

#[test]
#[ignore = "downloads a model"]
fn gpt2_has_the_published_induction_heads() {
    let found = induction::study(&Model::load(MODELS[0].0).unwrap()).unwrap();
    println!("K-composition {:.2?}, losses {:.2?}", found.composition, found.losses);
    assert_eq!(sorted(found.induction), [(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)]);
    assert_eq!(found.previous, (4, 11));
    assert!(found.composition.len() == 5 && found.composition.iter().all(|&times| times > 2.0));
    let [clean, ablated, random] = found.losses;
    assert!(ablated - clean > 3.0 * (random - clean).abs());
}

#[test]
#[ignore = "downloads a model"]
fn gpt2_has_the_published_ioi_circuit() {
    let (model, tokenizer) = open(MODELS[0].0);
    let found = ioi::study(&model, &ioi::task(&tokenizer, "ioi-128.jsonl").unwrap()).unwrap();
    println!("values {:.2?}\nbackups {:.2?}", &found.to_values[..8], &found.backups[..6]);
    println!("copied {}, left {}, kept {}", found.copied, found.without_movers, found.faithfulness);
    assert_eq!(sorted(ioi::first(&found.to_logits, 3)), [(9, 6), (9, 9), (10, 0)]);
    assert_eq!(
        sorted(found.to_logits[142..].iter().map(|own| own.0).collect()),
        [(10, 7), (11, 10)]
    );
    assert_eq!(sorted(ioi::first(&found.to_queries, 4)), [(7, 3), (7, 9), (8, 6), (8, 10)]);
    let senders = ioi::first(&found.to_values, 8);
    assert!([(5, 5), (6, 9), (3, 0), (0, 1)].iter().all(|head| senders.contains(head)));
    assert!(found.copied > 0.85 && found.without_movers > 0.5);
    // The negative mover has less to suppress; the other three are among the paper's backups.
    assert_eq!(ioi::first(&found.backups, 4), [(10, 7), (11, 2), (10, 2), (10, 6)]);
    assert!((found.faithfulness - 0.885).abs() < 0.001);
}

#[test]
#[ignore = "downloads a model"]
fn discovery_finds_most_of_the_ioi_circuit_and_is_more_faithful() {
    let (model, tokenizer) = open(MODELS[0].0);
    let task = ioi::task(&tokenizer, "ioi-128.jsonl").unwrap();
    let experiment = Experiment::new(&model, &task);
    let found = discover(&experiment, &Search::new(Level::Heads, Goal::Size(26))).unwrap();
    let (heads, published) = (found.circuit.heads(), ioi::published(&model).unwrap().heads());
    assert!(heads.iter().filter(|head| published.contains(head)).count() >= 21);
    assert!(heads.contains(&(10, 7)) && heads.contains(&(11, 10)));
    let everywhere = Circuit::of_heads(&model, published.into_iter().map(|head| (head, At::All)));
    let theirs =
        everywhere.unwrap().measure(&experiment).unwrap().cells[0].mean / found.whole.baseline.mean;
    assert!((theirs - 0.495).abs() < 0.001 && found.whole.faithfulness.mean >= theirs);
}

#[test]
#[ignore = "downloads a model"]
fn discovery_replaces_a_head_that_only_its_estimate_speaks_for() {
    let (model, tokenizer) = open(MODELS[0].0);
    let task = ioi::task(&tokenizer, "agreement-24.jsonl").unwrap();
    let search = Search::new(Level::Heads, Goal::Size(10));
    let discovery = discover(&Experiment::new(&model, &task), &search).unwrap();
    let idle = discovery.rejected.iter().find(|effect| effect.name == "0.5").unwrap();
    assert!((idle.estimate.unwrap() + 0.755).abs() < 1e-3 && (idle.exact - 0.0005).abs() < 1e-4);
    assert!(discovery.circuit.heads().contains(&(4, 11)));
    assert!(discovery.whole.faithfulness.mean > 0.926);
}

#[test]
#[ignore = "downloads models"]
fn each_built_in_task_is_one_that_gpt2_does_better_on_the_clean_prompts() {
    let (model, tokenizer) = open(MODELS[0].0);
    for kind in [BuiltIn::Ioi, BuiltIn::Induction, BuiltIn::GreaterThan] {
        let text = kind.generate(&tokenizer, 12, 0).unwrap();
        assert!(
            text == kind.generate(&tokenizer, 12, 0).unwrap()
                && text != kind.generate(&tokenizer, 12, 1).unwrap()
        );
        let task = TaskFile::parse(&text, "task".as_ref(), &Keys::new())
            .unwrap()
            .tokenize(Some(&tokenizer), &TaskOptions::default());
        let task = task.unwrap().examples;
        let found = Circuit::of_edges(&model, [""; 0])
            .unwrap()
            .measure(&Experiment::new(&model, &task))
            .unwrap();
        assert!(found.baseline.mean > found.cells[0].mean.max(0.0) + 1.0, "{kind:?} {found:?}");
    }
}

#[test]
#[ignore = "downloads a model"]
fn head_9_8_of_gpt2_looks_capitals_up() {
    let (model, tokenizer) = open(MODELS[0].0);
    let prompt = |(country, capital): (String, String)| {
        let tokens = tokenizer.encode(&format!("The capital of {country} is"), false).unwrap();
        let subject = 3..tokens.len() - 1;
        Lookup::new(
            tokens,
            subject,
            tokenizer.encode_continuation(&format!(" {capital}")).unwrap()[0],
        )
    };
    let prompts: Vec<_> =
        read_pairs("tasks/capitals.csv", &Keys::new()).unwrap().into_iter().map(prompt).collect();
    let scores = heads::lookup(&model, &prompts).unwrap();
    assert!(scores.concat().iter().filter(|own| own.score > scores[9][8].score).count() < 2);
}
