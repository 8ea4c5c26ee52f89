//! `sae`: sparse autoencoders.

mod encode;
mod eval;
mod feature;
mod sweep;
mod train;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use residuum::{
    Site,
    analysis::sae::{Sae, Transcoders},
    text::TextCorpus,
};

use crate::{Cli, context::Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

impl Args {
    /// The autoencoder or transcoders that the command runs on a model.
    pub fn dictionary(&self) -> Option<&Path> {
        match &self.command {
            Command::Eval(args) => Some(&args.which.sae),
            Command::Feature(args) => Some(&args.which.sae),
            Command::Sweep(args) => Some(&args.which.sae),
            Command::Encode(_) | Command::Train(_) => None,
        }
    }
}

#[derive(clap::Subcommand)]
enum Command {
    /// Turn vectors into features and back
    #[command(after_help = "Example: residuum sae encode --sae sae --input vectors.json")]
    Encode(encode::Args),
    /// Train a TopK autoencoder, or transcoders. The same command goes on after a kill
    #[command(
        after_help = "Example: residuum sae train --corpus text.txt --site blocks.8.hook_resid_pre --out sae"
    )]
    Train(train::Args),
    /// Measure an autoencoder or transcoders on a text
    #[command(
        after_help = "Example: residuum sae eval --sae sae --corpus other.txt --pca text.txt"
    )]
    Eval(eval::Args),
    /// Show features' contexts, the tokens that they promote, and their histograms
    #[command(
        after_help = "Example: residuum sae feature 7 --sae sae --corpus text.txt --html feature.html"
    )]
    Feature(feature::Args),
    /// Ablate, patch or scale features, and measure the effects
    #[command(after_help = "Example: residuum sae sweep --sae sae --task @ioi --with corrupt")]
    Sweep(sweep::Args),
}

#[derive(clap::Args)]
struct Which {
    /// A folder of SAELens or sparsify, or one on the hub as org/name:folder. `eval` takes transcoders too
    #[arg(long, alias = "transcoders", value_name = "DIR")]
    sae: PathBuf,
    /// Its site, if its config does not say
    #[arg(long)]
    site: Option<Site>,
    /// Remove each vector's mean first [default: if its config implies a centred stream, except in `encode`]
    #[arg(long, alias = "center")]
    centre: bool,
    /// Leave each vector's mean, whatever its config implies
    #[arg(long, alias = "no-center", conflicts_with = "centre")]
    no_centre: bool,
    /// The factor that its inputs were scaled by, if `normalize_activations` is `expected_average_only_in`
    #[arg(long, value_name = "FACTOR")]
    norm_scaling_factor: Option<f32>,
}

impl Which {
    /// Whether no flag says how an autoencoder is to be read.
    fn is_plain(&self) -> bool {
        self.site.is_none() && !self.centre && self.norm_scaling_factor.is_none()
    }

    fn load(&self, context: &Context) -> Result<Sae> {
        let mut sae = match self.norm_scaling_factor {
            Some(factor) => Sae::load_scaled(&self.sae, factor)?,
            None => Sae::load(&self.sae)?,
        };
        if self.centre || self.no_centre {
            sae = sae.centred(self.centre);
        }
        if let Some(site) = self.site {
            sae = sae.at(site);
        }
        Ok(sae.with_isa(context.isa())?)
    }

    /// Runs a command that gives the autoencoder the model's activations, made as they were in its
    /// training: centred if they were, and from sequences with the same first token.
    fn run_on_model(
        &self,
        context: &Context,
        run: impl FnOnce(&Context, &Sae) -> Result<()>,
    ) -> Result<()> {
        let sae = self.load(context)?;
        let with_bos = if sae.prepends_bos() == Some(true) { under_bos(context)? } else { None };
        let context = with_bos.as_ref().unwrap_or(context);
        let model = context.unchanged_model()?;
        let _memory = model.reserve("the autoencoder", sae.bytes())?;
        let mut sae = sae.for_model(model)?;
        if let Ok(tokenizer) = context.tokenizer() {
            sae = sae.for_tokenizer(tokenizer);
        }
        if sae.is_centred() && !self.centre {
            let note = "by its config the autoencoder was trained on a centred stream, so each vector's mean is removed; --no-centre leaves it";
            output::notice("note", note);
        }
        run(context, &sae)
    }
}

/// A corpus without the first token that its tokenizer adds, if the dictionary was trained without
/// one and `--bos` does not ask for it.
fn as_in_training<'a>(
    context: &Context,
    prepends_bos: Option<bool>,
    corpus: TextCorpus<'a>,
) -> Result<TextCorpus<'a>> {
    let has_none = prepends_bos == Some(false) && !context.global.bos;
    Ok(if has_none { corpus.prepend_bos(false)? } else { corpus })
}

/// The context that `--bos` would have given, unless it was given or the model has no such token.
fn under_bos(context: &Context) -> Result<Option<Context>> {
    if context.global.bos {
        return Ok(None);
    }
    let mut global = Cli::parse().global;
    global.bos = true;
    global.model.clone_from(&context.global.model);
    // The first context has started the threads.
    global.threads = None;
    let context = Context::open(global)?;
    context.unchanged_model()?;
    if context.bos().is_err() {
        // SAELens trains without one then, whatever `prepend_bos` says.
        return Ok(None);
    }
    let note = "its config has `prepend_bos`, so each sequence starts with the beginning-of-text token, as under --bos";
    output::notice("note", note);
    Ok(Some(context))
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    match &args.command {
        Command::Encode(args) => encode::run(context, args),
        Command::Train(args) => train::run(context, args),
        Command::Eval(args) if Transcoders::are_at(&args.which.sae)? => {
            eval::run_on_transcoders(context, args)
        }
        Command::Eval(args) => {
            args.which.run_on_model(context, |context, sae| eval::run(context, sae, args))
        }
        Command::Feature(args) => {
            args.which.run_on_model(context, |context, sae| feature::run(context, sae, args))
        }
        Command::Sweep(args) => {
            args.which.run_on_model(context, |context, sae| sweep::run(context, sae, args))
        }
    }
}
