//! `probe`: a linear classifier at each depth.

mod view;

use std::{sync::Arc, time::Instant};

use super::prelude::*;
use crate::{
    analysis::probe::{Probing, train, unseen_labels},
    limits,
    text::Labelled,
};

method! {
    /// Train a linear classifier at each layer.
    ///
    /// It gives the `accuracy` and the `control` task's by layer, with their errors; that of the
    /// `majority` label; the `best` layer; and the `labels`. Its product is a `Probes`.
    #[command(
        "probe", Representations, takes(FOR_CORPUS), takes(&[KEYS]),
        example("--bos --train dev.conllu --test test.conllu --label upos"),
    )]
    pub struct ProbeRequest {
        /// Labelled sentences to train on: CoNLL-U, JSON Lines or CSV
        train: Records,
        /// Labelled sentences to test on
        test: Records,
        /// upos, deprel or a feature such as Number; in other files, a key or column
        label: String = "label".into(),
        /// The weight of the squared weights in the loss
        #[flag(positive())]
        penalty: f64 = Probing::default().penalty,
        /// The most steps of the optimiser
        #[flag(within(..=limits::STEPS))]
        steps: usize = Probing::default().steps,
        /// Chooses the control task's labels
        seed: u64 = 0,
        /// Write one layer's probe, for `intervene --probe` and `generate --probe`
        out: Option<OutputFile>,
        /// That layer [default: the most accurate]
        #[flag(needs(&["out"]))]
        layer: Option<usize>,
    }
}

fn run(workspace: &Workspace, request: &ProbeRequest) -> Result<Outcome> {
    let read = |records: &Records, name: &str| match records {
        Records::File(path) => Labelled::read(path, &request.label, &workspace.keys()),
        Records::Values(values) => {
            Labelled::from_values(values, name.as_ref(), &request.label, &workspace.keys())
        }
    };
    let (training, test) = (read(&request.train, "train")?, read(&request.test, "test")?);
    workspace.warn(Labelled::warnings(training.iter().chain(&test)));
    let unseen: Vec<_> = unseen_labels(&training, &test).into_iter().take(10).collect();
    if !unseen.is_empty() {
        workspace
            .warn([format!("labels of the test that training lacks count as wrong: {unseen:?}")]);
    }

    let (tokenizer, has_bos) = (workspace.tokenizer()?, workspace.bos()?.is_some());
    let model = workspace.model_for_first(
        training.iter().map(|sentence| tokenizer.encode(&sentence.text, has_bos)),
    )?;
    let layers = model.dims().layers;
    ensure!(request.layer.is_none_or(|layer| layer <= layers), "--layer runs from 0 to {layers}");
    let settings = Probing::default()
        .penalty(request.penalty)
        .steps(request.steps)
        .bos(has_bos)
        .seed(request.seed);
    let start = Instant::now();
    let trained = Arc::new(train(
        &model,
        tokenizer,
        [&training, &test],
        &settings,
        &workspace.progress("training"),
    )?);
    let seconds = start.elapsed().as_secs_f64();

    let best = trained.best();
    let chosen = request.layer.unwrap_or(best);
    let errors =
        |shares: &[f64]| shares.iter().map(|&share| trained.error_of(share)).collect::<Vec<_>>();
    let mut outcome = Outcome::default();
    outcome.set_all(json!({
        "accuracy": trained.accuracy,
        "error": errors(&trained.accuracy),
        "control": trained.control,
        "control_error": errors(&trained.control),
        "majority": trained.majority,
        "tested": trained.tested,
        "best": best,
        "labels": trained.probes[chosen].labels().collect::<Vec<_>>(),
        "seconds": seconds,
    }));
    outcome.view.probes(&request.label, &trained)?;
    outcome.view.text(format!(
        "Best: {:.4} at {}. {seconds:.1} s",
        trained.accuracy[best],
        trained.probes[best].site()
    ));
    outcome.keep(trained.clone());
    outcome.saves("out", move |path| trained.probes[chosen].save(path));
    Ok(outcome)
}
