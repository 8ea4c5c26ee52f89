//! `sae`: sparse autoencoders.

mod encode;
mod eval;
mod feature;
mod sweep;
mod train;

use std::path::PathBuf;

use anyhow::Result;
use residuum::{Site, analysis::sae::Sae};

use crate::context::Context;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Turn vectors into features and back
    #[command(after_help = "Example: residuum sae encode --sae sae --input vectors.json")]
    Encode(encode::Args),
    /// Train a TopK autoencoder. The same command goes on after a kill
    #[command(
        after_help = "Example: residuum sae train --corpus text.txt --site blocks.8.hook_resid_pre --out sae"
    )]
    Train(train::Args),
    /// Measure an autoencoder on a text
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
    /// A folder of SAELens or sparsify, or one on the hub as org/name:folder
    #[arg(long, value_name = "DIR")]
    sae: PathBuf,
    /// Its site, if its config does not say
    #[arg(long)]
    site: Option<Site>,
    /// Remove each vector's mean first, as gpt2-small-res-jb expects
    #[arg(long, alias = "center")]
    centre: bool,
}

impl Which {
    fn load(&self, context: &Context) -> Result<Sae> {
        let sae = Sae::load(&self.sae)?.with_isa(context.isa())?;
        let sae = if self.centre { sae.centred(true) } else { sae };
        Ok(match self.site {
            Some(site) => sae.at(site),
            None => sae,
        })
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    match &args.command {
        Command::Encode(args) => encode::run(context, args),
        Command::Train(args) => train::run(context, args),
        Command::Eval(args) => eval::run(context, args),
        Command::Feature(args) => feature::run(context, args),
        Command::Sweep(args) => sweep::run(context, args),
    }
}
