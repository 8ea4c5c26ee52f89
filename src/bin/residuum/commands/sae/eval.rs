//! `sae eval`.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{Corpus, analysis::sae::Quality};

use super::Which;
use crate::{args::Cutting, context::Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// A text that it was not trained on
    #[arg(long, value_name = "FILE")]
    corpus: PathBuf,
    #[command(flatten)]
    cutting: Cutting,
    /// Compare with as many principal components as active features, fitted on this text
    #[arg(long, value_name = "FILE")]
    pca: Option<PathBuf>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let sae = args.which.load(context)?;
    let found = {
        let progress = output::progress("reading");
        let open = |path: &PathBuf| args.cutting.open(context, path, &progress);
        let training = args.pca.as_ref().map(open).transpose()?;
        let training = training.as_ref().map(|text| text as &dyn Corpus);
        sae.evaluate(context.model()?, &open(&args.corpus)?, training)?
    };
    output::report(context, found, |view| {
        view.text(format!(
            "{} positions. L0 is {:.1}, and {} of {} features are dead.\nThe loss is {:.4}, and {:.4} with zeros at the site.",
            found.positions, found.l0, found.dead, sae.features(), found.clean_loss, found.zero_loss
        ));
        let row = |(name, own): (&str, &Quality)| {
            let figures = [own.variance_explained, own.loss, own.loss_recovered];
            let [variance, loss, recovered] = figures.map(|figure| format!("{figure:.4}"));
            [name.into(), variance, loss, recovered]
        };
        let rows = [("autoencoder", &found.sae)]
            .into_iter()
            .chain(found.pca.iter().map(|own| ("PCA", own)));
        view.table("", ["", "variance explained", "loss", "loss recovered"], rows.map(row));
        Ok(())
    })
}
