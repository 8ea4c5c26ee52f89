//! Files in the shape of published ones, against GPT-2's figures in transformers.

use residuum::{
    At, Experiment, Metric, Source,
    text::{Keys, TaskFile, TaskOptions},
};

use crate::open;

#[test]
#[ignore = "downloads GPT-2"]
fn published_task_files_give_transformers_baselines() {
    let (model, tokenizer) = open("openai-community/gpt2");
    let year = |column| Keys::new().rename("year", column);
    for (name, keys, metric, expected) in [
        ("title.csv", Keys::new(), Metric::LogitDiff, 1.0901),
        ("pronoun.csv", Keys::new(), Metric::LogitDiff, 0.9036),
        ("years-idx.csv", year("correct_idx"), Metric::LogProb, -0.0663),
        ("years-idx.csv", year("correct_idx"), Metric::LogitDiff, 3.7174),
        ("years-label.csv", year("label"), Metric::LogitDiff, 3.7174),
        ("python-lists.csv", Keys::new(), Metric::LogitDiff, 7.8443),
        ("word-idxs.json", Keys::new(), Metric::LogitDiff, 1.2189),
        ("agreement.jsonl", Keys::new(), Metric::LogitDiff, 3.9349),
        ("minimal-pairs.jsonl", Keys::new(), Metric::LogitDiff, 3.0381),
        ("known.json", Keys::new(), Metric::LogProb, -6.2466),
    ] {
        let file =
            TaskFile::open(format!("tests/fixtures/published/{name}"), &keys, || Ok(&tokenizer))
                .unwrap();
        let options = TaskOptions::default().for_metric(&metric);
        let task = file.tokenize(Some(&tokenizer), &options).unwrap();
        assert_eq!(task.warnings, [""; 0]);
        let experiment =
            Experiment::new(&model, &task.examples).source(Source::Zero).metric(metric);
        let baseline = experiment.measure(&[]).unwrap().baseline.mean;
        assert!((baseline - expected).abs() < 2e-4, "{name}: {baseline}");
    }
}

#[test]
#[ignore = "downloads GPT-2"]
fn a_head_is_patched_at_one_of_auto_circuits_marks() {
    let (model, tokenizer) = open("openai-community/gpt2");
    let file = TaskFile::read("tests/fixtures/published/word-idxs.json").unwrap();
    let task = file.tokenize(Some(&tokenizer), &TaskOptions::default()).unwrap();
    let mark: At = "S2".parse().unwrap();
    let sweep =
        Experiment::new(&model, &task.examples).sweep(residuum::SiteKind::Z, &mark).unwrap();
    let patched = sweep.get(&[5, 5]).unwrap().mean;
    assert!((patched - 0.5595).abs() < 2e-4, "{patched}");
}

#[test]
#[ignore = "downloads Pythia-70m"]
fn an_autoencoder_runs_on_its_own_model_without_the_tokens_that_it_never_saw() {
    use residuum::analysis::sae::{Sae, model_of};
    let folder = "tests/fixtures/cases/sae-special-pythia";
    let id = model_of(folder).unwrap().unwrap();
    let (model, tokenizer) = crate::open(id.to_str().unwrap());
    let text = std::fs::read_to_string(format!("{folder}/corpus.txt")).unwrap();
    let corpus = vec![tokenizer.encode(&text, true).unwrap()];
    let found = Sae::load(folder, None).unwrap().evaluate(&model, &corpus, None).unwrap();
    assert_eq!(found.positions, 23);
    assert!((found.sae.variance_explained - 0.6485).abs() < 1e-3, "{found:?}");
}
