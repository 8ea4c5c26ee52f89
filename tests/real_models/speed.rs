//! What `Fast` and `top_cells` lose on published models.

use residuum::{
    At, Experiment, Fast, Metric, SiteKind, Source,
    analysis::{Top, top_cells},
    experiments::GridLayout,
};

use crate::{
    MODELS,
    common::{Random, distance, fast},
    ioi, open,
};

const GPT_NEO: &str = "EleutherAI/gpt-neo-125m";

fn check_fast_sweeps((id, ..): (&str, &str, f64, f64)) {
    let (model, tokenizer) = open(id);
    let task = ioi::task(&tokenizer, "bench-swap.jsonl").unwrap();
    for (source, at) in [(Source::Corrupt, At::All), (Source::Zero, At::last())] {
        let experiment = Experiment::new(&model, &task).source(source);
        let fast = Fast::new().on_any_cpu();
        let [exact, rough] = [experiment.clone(), experiment.fast(&fast)].map(|experiment| {
            experiment.sweep(SiteKind::Z, &at).unwrap().measurements.effects().collect::<Vec<_>>()
        });
        let error = distance(&rough, &exact) / distance(&exact, &vec![0.0; exact.len()]);
        println!("{id}, {source:?}: {:.2}% in {}", 100.0 * error, fast.report().arithmetic);
        assert!(error <= 0.02);
        assert!(source == Source::Zero || fast.report().approximated > 0);
    }
}

#[test]
#[ignore = "downloads a model"]
fn in_gpt2_no_cell_of_a_fast_sweep_is_off_by_more_than_a_fiftieth_of_the_largest_effect() {
    check_fast_sweeps(MODELS[0]);
}

#[test]
#[ignore = "downloads a model"]
fn in_smollm2_no_cell_of_a_fast_sweep_is_off_by_more_than_a_fiftieth_of_the_largest_effect() {
    check_fast_sweeps(MODELS[1]);
}

#[test]
#[ignore = "downloads a model"]
fn in_pythia_no_cell_of_a_fast_sweep_is_off_by_more_than_a_fiftieth_of_the_largest_effect() {
    check_fast_sweeps(MODELS[2]);
}

/// `FAST_SWEEPS` sets how many random sweeps there are.
#[test]
#[ignore = "downloads models"]
fn random_fast_sweeps_of_gpt2_pythia_gpt_neo_and_smollm2_stay_within_a_fiftieth() {
    let count = std::env::var("FAST_SWEEPS").map_or(4, |count| count.parse().unwrap());
    let models = [MODELS[0].0, MODELS[2].0, GPT_NEO, MODELS[1].0].map(open);
    let mut errors = Vec::new();
    let first = std::env::var("FAST_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    for seed in first..first + count {
        let mut random = Random::new(seed as u64);
        // SmolLM2 has twice the heads and layers of the others, so it takes fewer turns.
        let (model, tokenizer) = &models[seed % 10 / 3];
        let name = random.pick(&["bench-abc.jsonl", "bench-swap.jsonl", "greater-than-64.jsonl"]);
        let mut task = ioi::task(tokenizer, name)
            .or_else(|_| ioi::task(tokenizer, "bench-swap.jsonl"))
            .unwrap();
        task.rotate_left(random.below(8));
        task.truncate(random.pick(&[1, 2, 2, 4]));
        errors.extend(fast::error_of_random_sweep(model, &task, &mut random));
    }
    fast::assert_few_misses(count, errors);
}

/// Holds a top to the true one, and the other cells to 2%. It gives how many cells were measured.
fn check_top(experiment: &Experiment, kind: SiteKind, count: usize) -> usize {
    let cells = experiment.grid(&GridLayout::sites(kind)).unwrap().cells;
    let effects: Vec<f64> = experiment.measure(&cells).unwrap().effects().collect();
    let mut true_top: Vec<usize> = (0..cells.len()).collect();
    true_top.sort_by(|&a, &b| effects[b].abs().total_cmp(&effects[a].abs()));

    let fast = Fast::new().on_any_cpu();
    let top = top_cells(&experiment.clone().fast(&fast), &cells, &Top::new(count)).unwrap();
    assert_eq!(top.ranking, true_top[..count]);
    let found: Vec<f64> = top.measurements.effects().collect();
    assert!(distance(&found, &effects) <= 0.02 * effects[true_top[0]].abs());
    top.measured.iter().filter(|&&is_measured| is_measured).count()
}

#[test]
#[ignore = "downloads a model"]
fn the_top_of_gpt2s_heads_has_those_that_gradients_miss() {
    let (model, tokenizer) = open(MODELS[0].0);
    // The gradient misses head 4.11 here, and head 0.10 under zero ablation.
    let task = ioi::task(&tokenizer, "bench-abc.jsonl").unwrap();
    assert!(check_top(&Experiment::new(&model, &task), SiteKind::Z, 20) < 50);
    let task = ioi::task(&tokenizer, "ioi-8.jsonl").unwrap();
    check_top(&Experiment::new(&model, &task).source(Source::Zero), SiteKind::Z, 5);
}

#[test]
#[ignore = "downloads a model"]
fn the_top_of_gpt_neos_heads_is_right_on_a_single_prompt() {
    let (model, tokenizer) = open(GPT_NEO);
    let task = ioi::task(&tokenizer, "../tests/fixtures/ioi-one.jsonl").unwrap();
    check_top(&Experiment::new(&model, &task).metric(Metric::LogProb), SiteKind::Z, 5);
}

#[test]
#[ignore = "downloads a model"]
fn in_gpt_neo_the_errors_on_copies_of_one_prompt_are_not_expected_to_cancel() {
    let (model, tokenizer) = open(GPT_NEO);
    let task = ioi::task(&tokenizer, "../tests/fixtures/ioi-swapped.jsonl").unwrap();
    let copies = vec![task[0].clone(); 8];
    let fast = Fast::new().on_any_cpu();
    let experiments =
        [Experiment::new(&model, &task), Experiment::new(&model, &copies).fast(&fast)];
    let [exact, rough] = experiments.map(|experiment| {
        experiment.sweep(SiteKind::Z, &At::All).unwrap().measurements.effects().collect::<Vec<_>>()
    });
    assert!(distance(&rough, &exact) <= 0.01 * fast.report().largest_effect);
}

#[test]
#[ignore = "downloads a model"]
fn the_top_of_pythias_values_is_right_on_two_short_prompts() {
    let (model, tokenizer) = open(MODELS[2].0);
    let task = ioi::task(&tokenizer, "../tests/fixtures/capitals-two.jsonl").unwrap();
    check_top(&Experiment::new(&model, &task).metric(Metric::LogProb), SiteKind::V, 3);
}
