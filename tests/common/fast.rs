//! Random sweeps under `Fast`, beside the exact ones.

use residuum::{
    At, Example, Experiment, Fast, Metric, Model,
    SiteKind::*,
    Source,
    experiments::{Columns, GridLayout},
};

use super::{Random, distance};

/// Sweeps a random site from a random source under a random metric. Unless every cell came out exact,
/// it gives the largest error as a share of the largest effect, and what was swept.
pub fn error_of_random_sweep(
    model: &Model,
    task: &[Example],
    random: &mut Random,
) -> Option<(f64, String)> {
    let kind = random.pick(&[Z, Z, Q, K, V, Pattern, AttnOut, MlpOut, ResidPre]);
    let source = random.pick(&[Source::Corrupt, Source::Zero, Source::Mean, Source::Clean]);
    let metrics =
        [Metric::LogitDiff, Metric::LogProb, Metric::Prob, Metric::Kl, Metric::Loss(At::All)];
    let metric = metrics[random.below(metrics.len())].clone();
    // A site without heads has few cells, unless each position has its own.
    let has_heads = ![AttnOut, MlpOut, ResidPre].contains(&kind);
    let choices = if !has_heads {
        0..1
    } else if model.dims().d_model > 256 {
        1..3
    } else {
        0..3
    };
    let columns = [Columns::Each, At::All.into(), At::last().into()];
    let at = columns[choices.start + random.below(choices.len())].clone();
    let what = format!("{} prompts, {kind:?} at {at}, {source:?}, {metric:?}", task.len());

    let experiment = Experiment::new(model, task).source(source).metric(metric);
    let cells = experiment.grid(&GridLayout::sites(kind).at(at)).ok()?.cells;
    let fast = Fast::new().on_any_cpu();
    let rough: Vec<f64> = experiment.clone().fast(&fast).measure(&cells).ok()?.effects().collect();
    (fast.report().approximated > 0).then(|| {
        let exact: Vec<f64> = experiment.measure(&cells).unwrap().effects().collect();
        (distance(&rough, &exact) / distance(&exact, &vec![0.0; exact.len()]), what)
    })
}

/// Holds misses to under one in a thousand, of sweeps of which a fair part were approximated.
pub fn assert_few_misses(sweeps: usize, mut errors: Vec<(f64, String)>) {
    errors.sort_by(|a, b| b.0.total_cmp(&a.0));
    let misses = errors.iter().filter(|(error, _)| error.is_nan() || *error > 0.02).count();
    println!("{} of {sweeps} sweeps were approximated, and {misses} missed", errors.len());
    errors.iter().take(5).for_each(|(error, what)| println!("{:.2}%: {what}", 100.0 * error));
    assert!(5 * errors.len() > sweeps && 1000 * misses < errors.len());
}
