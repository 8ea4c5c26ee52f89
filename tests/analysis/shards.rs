//! One sweep in shares.

use residuum::{
    At, Example, Experiment, Metric, SiteKind, Source, Target,
    analysis::shards::{compute, merge},
    experiments::GridLayout,
};

use crate::{
    common::{Checkpoint, Spec, assert_mentions, read_json, refusal},
    task,
};

#[test]
fn shares_of_equal_cost_merge_into_the_single_runs_bits_and_wrong_ones_are_named() {
    let (model, folder) = (Spec::tiny("qwen2").model(), tempfile::tempdir().unwrap());
    let task = task(&model, 5);
    let experiment = Experiment::new(&model, &task).source(Source::Mean).per_prompt(true);
    let grid = experiment.grid(&GridLayout::sites(SiteKind::Z)).unwrap();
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
    let rows = paths.each_ref().map(|path| read_json(path)["work"][0].as_u64().unwrap());
    assert_eq!(rows, [whole.measurements.work.rows / 4; 4]);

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

/// `tests/released` has shares of the command line's sweeps. This covers what only a program can ask for.
#[test]
fn a_job_has_the_hash_that_the_first_release_gave_it_for_every_kind_of_target_and_setting() {
    let model = Checkpoint::tiny("gpt2-relu").load().unwrap();
    let mut example = Example::new([5, 6, 7]).corrupt([5, 8, 7]).answer([1]).foil([2]);
    example.marks.insert("the \"end\"".into(), -2);
    example.group = Some("one".into());
    let task = [example];
    let direction: Vec<f32> = (0..48).map(|index| (index - 5) as f32 * 0.1).collect();
    let marked: At = "0,the \"end\"".parse().unwrap();
    let mut grid =
        Experiment::new(&model, &task).grid(&GridLayout::sites(SiteKind::MlpOut)).unwrap();
    grid.cells = vec![
        vec![
            Target::new(SiteKind::Embed.at(0)).steer(direction.clone()).at(marked.clone()),
            Target::new(SiteKind::Z.at(1)).head(2).freeze(),
        ],
        vec![
            Target::new(SiteKind::MlpPost.at(0)).neuron(7).at("except:-1".parse().unwrap()),
            Target::new(SiteKind::Final.at(0)).project_out(direction),
        ],
    ];
    let settings = [
        (Source::Corrupt, Metric::LogitDiff),
        (Source::Zero, Metric::LogProb),
        (Source::Clean, Metric::Kl),
        (Source::Mean, Metric::Loss(At::All)),
        (Source::CorruptMean, Metric::Loss(marked)),
    ];
    let hashes = settings.map(|(source, metric)| {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("share");
        let experiment = Experiment::new(&model, &task).source(source).metric(metric);
        compute(&experiment, &grid, (0, 1), "", &path).unwrap();
        read_json(path)["job"].as_str().unwrap().to_owned()
    });
    assert_eq!(
        hashes,
        [
            "13efe56bc1ec3b8c8c91451b659e21d4",
            "341ec9de6676e6d771774012f311b320",
            "676875779bd8e7315b6be60b62ca9e3e",
            // The first release took another mean, and gave this e011b447c141aeb7c741f3e65807de0d.
            "2ae62f7cc0a011100fdc054f12452341",
            "52a7668094069813f678ba83daff18ae"
        ]
    );
}

#[test]
fn a_sweep_with_a_custom_metric_is_not_cut_into_shares() {
    let model = Spec::tiny("gpt2").model();
    let task = task(&model, 1);
    let first_logit = |_: &residuum::Example, logits: &[f32]| f64::from(logits[0]);
    let experiment = Experiment::new(&model, &task).custom_metric(&first_logit);
    let grid = experiment.grid(&GridLayout::sites(residuum::SiteKind::Z)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let outcome = compute(&experiment, &grid, (0, 2), "", folder.path().join("0.json"));
    assert_mentions(&refusal(outcome), &["custom metric"]);
}
