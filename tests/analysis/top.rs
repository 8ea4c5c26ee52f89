//! The largest cells exactly, and the others approximately.

use residuum::{
    Experiment, SiteKind, Target,
    analysis::{Top, top_cells},
};

use crate::{common::refusal, models, task};

#[test]
fn the_true_top_is_exact_and_the_other_cells_are_within_a_fiftieth_of_the_largest() {
    let mut approximated = 0;
    for model in models() {
        let task = task(&model, 24);
        let experiment = Experiment::new(&model, &task);
        let neuron =
            |index: usize| vec![Target::new(SiteKind::MlpPost.at(index % 3)).neuron(index / 3)];
        // As in a trained model, one cell matters far more than most.
        let mut cells: Vec<_> = (0..59).map(neuron).collect();
        cells.push(vec![Target::new(SiteKind::ResidPre.at(1))]);
        let exact = experiment.measure(&cells).unwrap();
        let top = top_cells(&experiment, &cells, &Top::new(8)).unwrap();

        let sizes: Vec<f64> = exact.effects().map(f64::abs).collect();
        let mut true_top: Vec<usize> = (0..60).collect();
        true_top.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
        assert_eq!(top.ranking, true_top[..8]);
        assert_eq!(top.measurements.baseline, exact.baseline);
        for (cell, &is_measured) in top.measured.iter().enumerate() {
            let allowed = if is_measured { 0.0 } else { 0.02 * sizes[true_top[0]] };
            assert!((top.measurements.cells[cell].mean - exact.cells[cell].mean).abs() <= allowed);
            approximated += usize::from(!is_measured);
        }

        let all = top_cells(&experiment, &cells, &Top::new(100)).unwrap();
        assert_eq!((all.ranking, all.measurements.cells), (true_top, exact.cells));
        assert!(refusal(top_cells(&experiment, &cells, &Top::new(0))).contains("at least one"));
    }
    assert!(approximated > 0);
}
