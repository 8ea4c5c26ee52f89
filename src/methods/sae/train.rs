//! `sae train`: an autoencoder or transcoders, from a text.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use crate::{
    Indices, Site,
    analysis::sae::{Training, Transcoders, train},
    methods::prelude::*,
};

method! {
    /// Train a TopK autoencoder, or transcoders. The same command goes on after a kill.
    ///
    /// It gives the number of `features` and of `steps`. Its product is an `Sae`, or `Transcoders`.
    #[command(
        "sae train", Representations, takes(FOR_CORPUS), one_of(&["site", "transcode"]),
        example("--corpus text.txt --site blocks.8.hook_resid_pre --out sae"),
    )]
    pub struct SaeTrainRequest {
        /// The text
        #[flag(kind(ValueKind::Corpus))]
        corpus: Records,
        cutting: Cutting,
        /// The site, such as blocks.8.hook_resid_pre or blocks.3.mlp.hook_post
        site: Option<Site>,
        /// In place of a site: train a transcoder for the MLP of each of these layers, such as all or 3..6
        #[flag(bare("all"))]
        transcode: Option<Indices>,
        /// The number of features [default: 8 times the site's width]
        features: Option<usize>,
        /// The features that are active in a row
        #[flag(value("K"), short('k'))]
        active: usize = Training::default().active,
        /// Steps of the optimiser
        steps: usize = Training::default().steps,
        /// Rows in a step
        batch: usize = Training::default().batch,
        /// The optimiser's rate
        rate: f32 = Training::default().rate,
        /// Chooses the starting directions and the order of the rows
        seed: u64 = 0,
        /// The activations that are shuffled together. They must fit in --memory
        buffer: Bytes = Bytes(Training::default().buffer),
        /// Steps between two saves of the state, which is kept beside --out until the end
        save_every: usize = Training::default().save_every,
        /// A new folder for the autoencoder, or for the transcoders
        #[flag(required_in_shell())]
        out: Option<OutputFolder>,
    }
}

impl SaeTrainRequest {
    fn training(&self) -> Training {
        let mut training = Training::default()
            .active(self.active)
            .steps(self.steps)
            .batch(self.batch)
            .rate(self.rate)
            .seed(self.seed)
            .buffer(self.buffer.0)
            .save_every(self.save_every);
        training.features = self.features;
        training
    }

    /// The file from which a training that was killed goes on.
    fn state(&self) -> Option<PathBuf> {
        let out = self.out.as_ref()?;
        let out = out.canonicalize().unwrap_or_else(|_| out.0.clone());
        let mut name = out.file_name().unwrap_or_default().to_owned();
        name.push(".partial");
        Some(out.with_file_name(name))
    }
}

fn run(workspace: &Workspace, request: &SaeTrainRequest) -> Result<Outcome> {
    let mut outcome = Outcome::default();
    let start = Instant::now();
    let (features, what) = match request.site {
        Some(site) => (autoencoder(&mut outcome, workspace, request, site)?, site.to_string()),
        None => transcoders(&mut outcome, workspace, request)?,
    };
    let (steps, seconds) = (request.steps, start.elapsed().as_secs_f64());
    outcome.view.text(format!(
        "Trained {features} features on {what} for {steps} steps, in {seconds:.1} s"
    ));
    outcome.add_figures(
        Figures::new()
            .value("features", [features])?
            .value("steps", [steps])?
            .value("seconds", [seconds])?,
    );
    Ok(outcome)
}

/// Trains an autoencoder, and gives its number of features.
fn autoencoder(
    outcome: &mut Outcome,
    workspace: &Workspace,
    request: &SaeTrainRequest,
    site: Site,
) -> Result<usize> {
    let (training, state) = (request.training(), request.state());
    announce(workspace, state.as_slice());
    let train_in = |workspace: &Workspace| {
        let corpus = workspace.corpus(&request.corpus, &request.cutting, &|_, _| ())?;
        let model = workspace.model_for_corpus(&corpus)?;
        train(&model, &corpus, site, &training, state.as_deref(), &workspace.progress("training"))
    };
    let has_bos = workspace.bos()?.is_some();
    let sae = match train_in(workspace) {
        Ok(sae) if has_bos => sae.prepend_bos(true),
        // Version 0.1 left out the first token that a tokenizer adds. A state that is refused, which
        // happens before any work, may be from there, and then goes on with its own sequences.
        Err(Error::File { path, .. }) if Some(&path) == state.as_ref() && !has_bos => {
            train_in(&workspace.starting(Start::Never))?.prepend_bos(false)
        }
        trained => trained?,
    };
    let sae = Arc::new(sae.trained_on(workspace.name()));
    let features = sae.features();
    outcome.keep(sae.clone());
    outcome.saves("out", move |folder| sae.save(folder).map(|()| forget(state.as_slice())));
    Ok(features)
}

/// Trains transcoders. Gives the number of features in each, and what they are for.
fn transcoders(
    outcome: &mut Outcome,
    workspace: &Workspace,
    request: &SaeTrainRequest,
) -> Result<(usize, String)> {
    let layers = request
        .transcode
        .clone()
        .unwrap_or_default()
        .among(workspace.weights()?.dims().layers, "layer")?;
    let state = request.state();
    let of_layers =
        |state: &Path| layers.iter().map(|&layer| Transcoders::state_of(state, layer)).collect();
    let states: Vec<PathBuf> = state.as_deref().map(of_layers).unwrap_or_default();
    announce(workspace, &states);

    let corpus = workspace.corpus(&request.corpus, &request.cutting, &|_, _| ())?;
    let (model, progress) = (workspace.model_for_corpus(&corpus)?, workspace.progress("training"));
    let set = Transcoders::train(
        &model,
        &corpus,
        &layers,
        &request.training(),
        state.as_deref(),
        &progress,
    )?;
    let set = if workspace.bos()?.is_some() { set.prepend_bos(true) } else { set };
    let set = Arc::new(set.trained_on(workspace.name()));
    let features = set.iter().map(|(_, transcoder)| transcoder.features()).max().unwrap_or(0);
    outcome.keep(set.clone());
    outcome.saves("out", move |folder| set.save(folder).map(|()| forget(&states)));
    let what = match layers[..] {
        [layer] => format!("the MLP of layer {layer}"),
        _ => format!("each of {} MLPs", layers.len()),
    };
    Ok((features, what))
}

fn announce(workspace: &Workspace, states: &[PathBuf]) {
    if let Some(latest) = states.iter().rfind(|state| state.exists()) {
        workspace.frontend().notice("resuming", &latest.display().to_string());
    }
}

/// Removes the states once what was trained is safe. Until then they stay for the next run to go on
/// from. A short run leaves none, and one that cannot be removed does no harm.
fn forget(states: &[PathBuf]) {
    states.iter().for_each(|state| drop(std::fs::remove_file(state)));
}
