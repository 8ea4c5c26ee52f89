//! `sae train`.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::Result;
use residuum::{
    Error, Indices, Site,
    analysis::sae::{Training, Transcoders, train},
    report::Figures,
    text::TextCorpus,
};
use serde_json::json;

use crate::{
    args::{Cutting, size},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The text
    #[arg(long, value_name = "FILE")]
    corpus: PathBuf,
    #[command(flatten)]
    cutting: Cutting,
    /// The site, such as blocks.8.hook_resid_pre or blocks.3.mlp.hook_post
    #[arg(long, required_unless_present = "transcode", conflicts_with = "transcode")]
    site: Option<Site>,
    /// In place of a site: train a transcoder for the MLP of each of these layers, such as all or 3..6
    #[arg(long, value_name = "LAYERS", num_args = 0..=1, default_missing_value = "all")]
    transcode: Option<Indices>,
    /// The number of features [default: 8 times the site's width]
    #[arg(long, value_name = "N")]
    features: Option<usize>,
    /// The features that are active in a row
    #[arg(long, short = 'k', value_name = "K", default_value_t = Training::default().active)]
    active: usize,
    /// Steps of the optimiser
    #[arg(long, value_name = "N", default_value_t = Training::default().steps)]
    steps: usize,
    /// Rows in a step
    #[arg(long, value_name = "N", default_value_t = Training::default().batch)]
    batch: usize,
    /// The optimiser's rate
    #[arg(long, default_value_t = Training::default().rate)]
    rate: f32,
    /// Chooses the starting directions and the order of the rows
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The activations that are shuffled together. They must fit in --memory
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = size)]
    buffer: usize,
    /// Steps between two saves of the state, which is kept beside --out until the end
    #[arg(long, value_name = "N", default_value_t = Training::default().save_every)]
    save_every: usize,
    /// A new folder for the autoencoder, or for the transcoders
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let mut settings = Training::default()
        .active(args.active)
        .steps(args.steps)
        .batch(args.batch)
        .rate(args.rate)
        .seed(args.seed)
        .buffer(args.buffer)
        .save_every(args.save_every);
    settings.features = args.features;
    let out = args.out.canonicalize().unwrap_or_else(|_| args.out.clone());
    let mut name = out.file_name().unwrap_or_default().to_owned();
    name.push(".partial");
    let state = out.with_file_name(name);
    let start = Instant::now();
    let (features, what) = match args.site {
        Some(site) => (autoencoder(context, args, site, &settings, &state)?, site.to_string()),
        None => transcoders(context, args, &settings, &state)?,
    };
    let steps = settings.steps;
    let seconds = start.elapsed().as_secs_f64();
    let json = json!({"features": features, "steps": steps, "seconds": seconds});
    output::report(context, json, |view| {
        view.text(format!(
            "Trained {features} features on {what} for {steps} steps, in {seconds:.1} s"
        ));
        let figures = Figures::new().value("features", [features])?.value("steps", [steps])?;
        view.add_figures(figures.value("seconds", [seconds])?);
        Ok(())
    })
}

/// Trains and saves an autoencoder, and gives its number of features.
fn autoencoder(
    context: &Context,
    args: &Args,
    site: Site,
    settings: &Training,
    state: &Path,
) -> Result<usize> {
    if state.exists() {
        output::notice("resuming", &state.display().to_string());
    }
    let corpus = args.cutting.open(context, &args.corpus, &|_, _| ())?;
    let model = context.model()?;
    let train_on = |corpus: &TextCorpus| {
        train(model, corpus, site, settings, Some(state), &output::progress("training"))
    };
    let sae = match train_on(&corpus) {
        Ok(sae) if context.global.bos => sae.prepend_bos(true),
        // Release 0.1.0 left out the first token that a tokenizer adds. A state that is refused,
        // which happens before any work, may be from there, and then goes on with its own sequences.
        Err(Error::File { path, .. }) if path == state && !context.global.bos => {
            train_on(&corpus.prepend_bos(false)?)?.prepend_bos(false)
        }
        outcome => outcome?,
    };
    let sae = sae.trained_on(&context.global.model);
    // If the autoencoder cannot be written, the state stays for the next run to go on from.
    if output::saved(sae.save(&args.out)) {
        // A run that is shorter than `save_every` leaves no state.
        let _ = std::fs::remove_file(state);
    }
    Ok(sae.features())
}

/// Trains and saves transcoders. Gives the number of features in each, and what they are for.
fn transcoders(
    context: &Context,
    args: &Args,
    settings: &Training,
    state: &Path,
) -> Result<(usize, String)> {
    let depth = context.unchanged_model()?.dims().layers;
    let layers = args.transcode.clone().unwrap_or_else(Indices::all).among(depth, "layer")?;
    let states: Vec<_> = layers.iter().map(|&layer| Transcoders::state_of(state, layer)).collect();
    if let Some(latest) = states.iter().rfind(|state| state.exists()) {
        output::notice("resuming", &latest.display().to_string());
    }
    let corpus = args.cutting.open(context, &args.corpus, &|_, _| ())?;
    let model = context.model()?;
    let progress = output::progress("training");
    let set = Transcoders::train(model, &corpus, &layers, settings, Some(state), &progress)?;
    let set = if context.global.bos { set.prepend_bos(true) } else { set };
    let set = set.trained_on(&context.global.model);
    if output::saved(set.save(&args.out)) {
        // The transcoders are safe, so a state that cannot be removed does no harm.
        states.iter().for_each(|state| drop(std::fs::remove_file(state)));
    }
    let features = set.iter().map(|(_, transcoder)| transcoder.features()).max().unwrap_or(0);
    let what = match layers[..] {
        [layer] => format!("the MLP of layer {layer}"),
        _ => format!("each of {} MLPs", layers.len()),
    };
    Ok((features, what))
}
