//! What int8 and `top_cells` lose on published models.

use residuum::{
    At, Experiment, Fast, SiteKind, Source,
    analysis::{Top, top_cells},
    experiments::{Arithmetic, GridLayout},
};

use crate::{MODELS, common::distance, ioi, open};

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
        assert!(id != MODELS[0].0 || fast.report().arithmetic == Arithmetic::Int8);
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

#[test]
#[ignore = "downloads a model"]
fn the_top_of_gpt2s_heads_is_measured_with_the_previous_token_head_that_gradients_miss() {
    let (model, tokenizer) = open(MODELS[0].0);
    let task = ioi::task(&tokenizer, "bench-abc.jsonl").unwrap();
    let experiment = Experiment::new(&model, &task);
    let cells = experiment.grid(&GridLayout::sites(SiteKind::Z)).unwrap().cells;
    let effects: Vec<f64> = experiment.measure(&cells).unwrap().effects().map(f64::abs).collect();
    let mut true_top: Vec<usize> = (0..cells.len()).collect();
    true_top.sort_by(|&a, &b| effects[b].total_cmp(&effects[a]));

    let top = top_cells(&experiment.fast(&Fast::new()), &cells, &Top::new(20)).unwrap();
    let measured = true_top[..20].iter().filter(|&&cell| top.measured[cell]).count();
    assert!(measured >= 18 && top.measured[4 * 12 + 11], "{measured} of the top 20");
    assert!(top.measured.iter().filter(|&&is_measured| is_measured).count() < 50);
}
