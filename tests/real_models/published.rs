//! The published results that the manual's pages repeat.

use residuum::{
    At, Example, Experiment, Figure, Metric, Sampling, SiteKind, Source, Sweep, Target,
    analysis::{Direction, PathPatching, Senders, paths},
    experiments::GridLayout,
    text::{Keys, TaskFile, TaskOptions, Tokenizer},
};

use crate::{
    MODELS,
    common::{distance, numbers, read_json},
    open,
};

fn task(name: &str, keys: &Keys, tokenizer: &Tokenizer, options: &TaskOptions) -> Vec<Example> {
    let file = TaskFile::open(format!("tasks/{name}"), keys, || Ok(tokenizer)).unwrap();
    file.tokenize(Some(tokenizer), options).unwrap().examples
}

/// The indices of the cells that lower the metric most, in rising order of index.
fn most_harmful(sweep: &Sweep, count: usize) -> Vec<usize> {
    let cells = &sweep.measurements.cells;
    let mut order: Vec<usize> = (0..cells.len()).collect();
    order.sort_by(|&a, &b| cells[a].mean.total_cmp(&cells[b].mean));
    order.truncate(count);
    order.sort_unstable();
    order
}

/// The reference is from `scripts/knockout_reference.py`.
#[test]
#[ignore = "downloads a model"]
fn gpt2_reads_a_fact_from_its_subject_in_the_late_layers() {
    let (model, tokenizer) = open(MODELS[0].0);
    let facts = task("facts.jsonl", &Keys::new(), &tokenizer, &TaskOptions::default());
    let experiment =
        Experiment::new(&model, &facts).source(Source::Zero).metric(Metric::Prob).per_prompt(true);
    let layout = GridLayout::knockout("subject".parse().unwrap()).at(At::last()).window(5);
    let sweep = experiment.grid(&layout).unwrap().fill(|cells| experiment.measure(cells));
    let found = sweep.unwrap().measurements;

    let reference = read_json("tests/reference/gpt2/knockout.json");
    let expected = reference["facts"].as_array().unwrap();
    assert_eq!(expected.len(), facts.len().div_ceil(8));
    for (fact, expected) in (0..).step_by(8).zip(expected) {
        assert_eq!(tokenizer.decode(&facts[fact].clean), expected["clean"]);
        let blocked: Vec<f64> = found.cells.iter().map(|cell| cell.per_prompt[fact]).collect();
        let baseline = found.baseline.per_prompt[fact] - expected["baseline"].as_f64().unwrap();
        let error = distance(&blocked, &numbers(&expected["metric"])).max(baseline.abs());
        println!("knockout, {}: {error:.1e}", expected["clean"]);
        assert!(error < 1e-4);
    }

    let kept = |cell: &Figure| cell.mean / found.baseline.mean;
    let kept: Vec<f64> = found.cells.iter().map(kept).collect();
    println!("the share of the probability that is kept: {kept:.2?}");
    assert!(kept[..5].iter().all(|&share| share > 0.9));
    assert!(kept[9..11].iter().all(|&share| share < 0.3));
}

/// The first prompts of the greater-than task, with the paper's answers and foils.
fn years(tokenizer: &Tokenizer, count: usize) -> Vec<Example> {
    let keys = Keys::new().rename("year", "year");
    task("greater-than-64.jsonl", &keys, tokenizer, &TaskOptions::default())[..count].to_vec()
}

fn direct_paths_to(receivers: &str) -> PathPatching {
    PathPatching::new([receivers.parse().unwrap()]).direct(true)
}

/// The reference is from `scripts/greater_than_reference.py`.
#[test]
#[ignore = "downloads a model"]
fn paths_through_the_mlps_of_gpt2_are_those_of_transformers() {
    let (model, tokenizer) = open(MODELS[0].0);
    let reference = read_json("tests/reference/gpt2/greater-than.json");
    let years = years(&tokenizer, reference["prompts"].as_u64().unwrap() as usize);
    let experiment = Experiment::new(&model, &years).metric(Metric::ProbDiff);
    for (name, senders, layers, receivers) in [
        ("mlps_to_logits", Senders::Mlps, "all", "logits"),
        ("mlps_to_mlp_10", Senders::Mlps, "..10", "mlp:10"),
        ("heads_of_layer_8_to_late_mlps", Senders::Heads, "8", "mlp:8..12"),
    ] {
        let patching = direct_paths_to(receivers).from(senders).layers(layers.parse().unwrap());
        let found = paths(&experiment, patching, At::last()).unwrap().measurements;
        let cells: Vec<f64> = found.cells.iter().map(|cell| cell.mean).collect();
        let baseline = found.baseline.mean - reference["baseline"].as_f64().unwrap();
        let error = distance(&cells, &numbers(&reference[name])).max(baseline.abs());
        println!("greater-than, {name}: {error:.1e}");
        assert!(error < 1e-4);
    }
}

#[test]
#[ignore = "downloads a model"]
fn gpt2_computes_greater_than_in_its_late_mlps() {
    let (model, tokenizer) = open(MODELS[0].0);
    let years = years(&tokenizer, 32);
    let experiment = Experiment::new(&model, &years).metric(Metric::ProbDiff);

    let mlps =
        paths(&experiment, direct_paths_to("logits").from(Senders::Mlps), At::last()).unwrap();
    assert!((0.75..0.9).contains(&mlps.measurements.baseline.mean));
    assert_eq!(most_harmful(&mlps, 4), [8, 9, 10, 11]);
    assert_eq!(most_harmful(&mlps, 1), [10]);
    let to_mlp_10 =
        paths(&experiment, direct_paths_to("mlp:10").from(Senders::Mlps), At::last()).unwrap();
    assert_eq!(most_harmful(&to_mlp_10, 2), [8, 9]);

    // These are the heads of the circuit in the authors' code, which has none above layer 9.
    let published = [(5, 1), (5, 5), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1)];
    let up_to_9 = direct_paths_to("mlp:8,9,10,11").layers("..10".parse().unwrap());
    let heads = paths(&experiment, up_to_9, At::last()).unwrap();
    let found: Vec<_> = most_harmful(&heads, 7).iter().map(|at| (at / 12, at % 12)).collect();
    assert_eq!(found, published);
}

/// The reference is from `scripts/steering_reference.py`.
#[test]
#[ignore = "downloads a model"]
fn a_difference_of_means_steers_smollm2_as_in_transformers() {
    let (model, tokenizer) = open(MODELS[1].0);
    let reference = read_json("tests/reference/smollm2-135m/steering.json");
    let number = |key: &str| reference[key].as_u64().unwrap() as usize;
    let chat = TaskOptions::default().chat(true);
    let [happy, sad] =
        ["happy.txt", "sad.txt"].map(|name| task(name, &Keys::new(), &tokenizer, &chat));
    let site = SiteKind::ResidPre.at(number("layer"));
    let direction = Direction::between(&model, &happy, &sad, site.kind(), &At::last(), &|_, _| ());
    let vector = direction.unwrap().at(site).unwrap().to_vec();
    let error = distance(&vector, &numbers(&reference["direction"]));
    println!("steering, the direction: {error:.1e}");
    assert!(error < 1e-3);

    let prompt = tokenizer.example(reference["prompt"].as_str().unwrap(), &chat).unwrap().clean;
    let mut replies = Vec::new();
    for expected in reference["replies"].as_array().unwrap() {
        let factor = expected["by"].as_f64().unwrap() as f32;
        let scaled: Vec<f32> = vector.iter().map(|value| factor * value).collect();
        let steered = model.under([Target::new(site).steer(scaled)]).unwrap();
        let reply = steered.generate(&prompt, number("tokens"), &[], Sampling::greedy()).unwrap();
        let reply = tokenizer.decode(&reply.collect::<Result<Vec<_>, _>>().unwrap());
        assert_eq!(reply, expected["text"]);
        replies.push(reply);
    }
    assert!(replies[0].contains("sorry") && replies[2].contains("glad"), "{replies:?}");
}
