//! `probe`: a linear classifier at each depth.

use std::{collections::BTreeSet, path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use residuum::{
    analysis::probe::{Probing, train},
    text::{Labelled, printable},
};
use serde_json::json;

use crate::{
    context::Context,
    output,
    view::{Chart, Section},
};

#[derive(clap::Args)]
pub struct Args {
    /// Labelled sentences to train on: CoNLL-U, JSON Lines or CSV
    #[arg(long, value_name = "FILE")]
    train: PathBuf,
    /// Labelled sentences to test on
    #[arg(long, value_name = "FILE")]
    test: PathBuf,
    /// upos, deprel or a feature such as Number; in other files, a key or column
    #[arg(long)]
    label: String,
    /// The weight of the squared weights in the loss
    #[arg(long, default_value_t = Probing::default().penalty)]
    penalty: f64,
    /// The most steps of the optimiser
    #[arg(long, value_name = "N", default_value_t = Probing::default().steps)]
    steps: usize,
    /// Chooses the control task's labels
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Write one layer's probe, for `intervene --probe` and `generate --probe`
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// That layer [default: the most accurate]
    #[arg(long, value_name = "N", requires = "out")]
    layer: Option<usize>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let [training, test] =
        [&args.train, &args.test].map(|path| Labelled::read_all(path, &args.label));
    let (training, test, model, tokenizer) =
        (training?, test?, context.model()?, context.tokenizer()?);
    let labels = |all: &[Labelled]| -> BTreeSet<String> {
        all.iter().flat_map(|own| &own.spans).map(|span| span.1.clone()).collect()
    };
    let unknown: Vec<_> = labels(&test).difference(&labels(&training)).take(10).cloned().collect();
    if !unknown.is_empty() {
        output::notice(
            "warning",
            &format!("labels of the test that training lacks count as wrong: {unknown:?}"),
        );
    }
    let layers = model.dims().layers;
    ensure!(args.layer.is_none_or(|layer| layer <= layers), "--layer runs from 0 to {layers}");
    let mut settings = Probing::default();
    (settings.penalty, settings.steps) = (args.penalty, args.steps);
    (settings.bos, settings.seed) = (context.global.bos, args.seed);
    let start = Instant::now();
    let found =
        train(model, tokenizer, [&training, &test], &settings, &output::progress("training"))?;
    let seconds = start.elapsed().as_secs_f64();

    let best =
        (0..=layers).max_by(|&a, &b| found.accuracy[a].total_cmp(&found.accuracy[b])).unwrap_or(0);
    let chosen = &found.probes[args.layer.unwrap_or(best)];
    args.out.as_ref().map(|path| chosen.save(path)).transpose()?;
    let json = json!({
        "accuracy": found.accuracy, "control": found.control, "majority": found.majority,
        "best": best, "labels": chosen.labels().collect::<Vec<_>>(), "seconds": seconds,
    });
    output::report(context, json, |view| {
        let title = format!(
            "Accuracy on {} at each layer's input, and at the last's output",
            printable(&args.label)
        );
        let series = vec![
            ("probe", found.accuracy.clone()),
            ("control task", found.control.clone()),
            ("majority class", vec![found.majority; layers + 1]),
        ];
        view.add(Section::Chart(Chart::by_layer(title, series)));
        view.text(format!(
            "Best: {:.4} at {}. {seconds:.1} s",
            found.accuracy[best],
            found.probes[best].site()
        ));
        Ok(())
    })
}
