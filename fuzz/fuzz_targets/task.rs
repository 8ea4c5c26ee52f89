//! Any task file, through to an experiment under each metric and source.
#![no_main]

use std::{path::Path, sync::LazyLock};

use residuum::{
    At, Experiment, Metric, Model, Repo, SiteKind, Source,
    text::{Keys, TaskFile, TaskOptions, Tokenizer},
};
use residuum_fuzz::common::Spec;

static PARTS: LazyLock<(Model, Tokenizer)> = LazyLock::new(|| {
    let spec =
        Spec { layers: 1, d_head: 2, d_model: 8, d_mlp: 4, vocab: 1000, ..Spec::tiny("gpt2") };
    (spec.model(), Tokenizer::load(&Repo::open("tests/fixtures/chat").unwrap()).unwrap())
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let ((model, tokenizer), choice) = (&*PARTS, text.len());
    let mut options = TaskOptions::default();
    (options.bos, options.single_token_answers) = ([None, Some(0)][choice % 2], choice % 7 == 0);
    options.chat = choice % 17 < 4;
    if choice % 19 < 3 {
        options = options.mark("S2", "Mary");
    }
    let metrics = [
        Metric::LogitDiff,
        Metric::LogProb,
        Metric::Kl,
        Metric::Loss(At::All),
        Metric::Prob,
        Metric::ProbDiff,
        Metric::Accuracy,
        Metric::Rank,
    ];
    let metric = metrics[choice / 2 % 8].clone();
    if choice % 11 < 4 {
        options = options.for_metric(&metric);
    }
    let keys = match choice % 13 {
        0 => Keys::new().rename("year", "correct_idx"),
        1 => Keys::new().rename("answer_word", "answers.0"),
        _ => Keys::new(),
    };
    let file = TaskFile::parse(text, Path::new("task"), &keys);
    let Ok(task) = file.and_then(|file| file.tokenize(Some(tokenizer), &options)) else { return };
    let sources = [Source::Zero, Source::Mean, Source::Corrupt, Source::CorruptMean, Source::Clean];
    let experiment = Experiment::new(model, &task.examples).source(sources[choice % 5]);
    let at = ["all", "last", "S2"][choice % 3].parse().unwrap();
    if let Ok(sweep) = experiment.metric(metric).sweep(SiteKind::AttnOut, &at) {
        assert!(sweep.measurements.cells[0].mean.is_finite());
    }
});
