//! One sweep in shares.

use residuum::{
    At, Experiment, SiteKind, Source,
    analysis::shards::{compute, merge},
};

use crate::{
    common::{Spec, assert_mentions, refusal},
    task,
};

#[test]
fn shares_of_equal_cost_merge_into_the_single_runs_bits_and_wrong_ones_are_named() {
    let (model, folder) = (Spec::tiny("qwen2").model(), tempfile::tempdir().unwrap());
    let task = task(&model, 5);
    let experiment = Experiment::new(&model, &task).source(Source::Mean).per_prompt(true);
    let grid = experiment.grid(SiteKind::Z, Some(&At::All)).unwrap();
    let paths = [0, 1, 2, 3].map(|index| folder.path().join(format!("share-{index}")));
    for (index, path) in paths.iter().enumerate() {
        assert!(compute(&experiment, &grid, (index, 4), "note", path).unwrap());
    }
    assert!(!compute(&experiment, &grid, (1, 4), "note", &paths[1]).unwrap());
    let (whole, (merged, note)) =
        (experiment.sweep(SiteKind::Z, &At::All).unwrap(), merge(&paths).unwrap());
    assert_eq!(
        (&merged.measurements.cells, &merged.shape, &*note),
        (&whole.measurements.cells, &whole.shape, "note")
    );
    let rows = paths.each_ref().map(|path| crate::common::read_json(path)["work"][0].clone());
    assert!(rows.iter().all(|own| *own == rows[0]), "{rows:?}");

    assert_mentions(&refusal(merge(&paths[..3])), &["missing", "3/4"]);
    assert_mentions(&refusal(merge(&[&paths[..], &paths[2..3]].concat())), &["share-2", "2/4"]);
    let other = experiment.clone().source(Source::Zero);
    assert_mentions(
        &refusal(compute(&other, &grid, (3, 4), "", &paths[3])),
        &["share-3", "another"],
    );
    std::fs::remove_file(&paths[3]).unwrap();
    compute(&other, &grid, (3, 4), "", &paths[3]).unwrap();
    assert_mentions(&refusal(merge(&paths)), &["share-3", "same sweep"]);
}
