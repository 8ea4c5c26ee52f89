//! `sae eval`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use residuum::{
    Corpus,
    analysis::sae::{Evaluation, Quality, Sae},
    report::Figures,
};

use super::{Which, as_in_training, under_bos};
use crate::{args::Cutting, commands::graph::open_transcoders, context::Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub(super) which: Which,
    /// A text that it was not trained on
    #[arg(long, value_name = "FILE")]
    corpus: PathBuf,
    #[command(flatten)]
    cutting: Cutting,
    /// Compare with as many principal components as active features, fitted on this text
    #[arg(long, value_name = "FILE")]
    pca: Option<PathBuf>,
}

pub fn run(context: &Context, sae: &Sae, args: &Args) -> Result<()> {
    let evaluation = {
        let progress = output::progress("reading");
        let open = |path: &PathBuf| {
            as_in_training(
                context,
                sae.prepends_bos(),
                args.cutting.open(context, path, &progress)?,
            )
        };
        let training = args.pca.as_ref().map(open).transpose()?;
        let training = training.as_ref().map(|text| text as &dyn Corpus);
        let corpus = open(&args.corpus)?;
        sae.evaluate(context.model()?, &corpus, training)?
    };
    output::report(context, evaluation, |view| {
        view.text(format!(
            "{} positions. L0 is {:.1}, and {} of {} features are dead.\nThe loss is {:.4}, and {:.4} with zeros at the site.",
            evaluation.positions, evaluation.l0, evaluation.dead, sae.features(), evaluation.clean_loss, evaluation.zero_loss
        ));
        let row = |(name, quality): (&str, &Quality)| {
            let figures = [quality.variance_explained, quality.loss, quality.loss_recovered];
            let [variance, loss, recovered] = figures.map(|figure| format!("{figure:.4}"));
            [name.into(), variance, loss, recovered]
        };
        let rows = [("autoencoder", &evaluation.sae)]
            .into_iter()
            .chain(evaluation.pca.iter().map(|quality| ("PCA", quality)));
        view.table("", ["", "variance explained", "loss", "loss recovered"], rows.clone().map(row));
        let column = |figure: fn(&Quality) -> f64| rows.clone().map(move |(_, any)| figure(any));
        let figures = (Figures::new().axis("method", rows.clone().map(|(name, _)| name)))
            .value("variance_explained", column(|quality| quality.variance_explained))?
            .value("loss", column(|quality| quality.loss))?
            .value("loss_recovered", column(|quality| quality.loss_recovered))?;
        view.add_figures(figures);
        Ok(())
    })
}

pub fn run_on_transcoders(context: &Context, args: &Args) -> Result<()> {
    ensure!(
        args.pca.is_none() && args.which.is_plain(),
        "these are transcoders, which take no --pca, --site, --centre or --norm-scaling-factor"
    );
    let transcoders = open_transcoders(context, &args.which.sae)?;
    let tokenizer = context.tokenizer()?;
    // SAELens puts first only a token that the tokenizer itself names.
    let has_bos =
        transcoders.prepends_bos() == Some(true) && tokenizer.special_token("bos_token").is_some();
    let with_bos = if has_bos { under_bos(context)? } else { None };
    let context = with_bos.as_ref().unwrap_or(context);
    let evaluation = {
        let progress = output::progress("reading");
        let corpus = args.cutting.open(context, &args.corpus, &progress)?;
        let corpus = as_in_training(context, transcoders.prepends_bos(), corpus)?;
        transcoders.evaluate(context.model()?, &corpus)?
    };
    output::report(context, &evaluation, |view| {
        let all = &evaluation.together;
        view.text(format!(
            "{} positions. The loss is {:.4}, and {:.4} with zeros for these MLPs.",
            all.positions, all.clean_loss, all.zero_loss
        ));
        let row = |name: String, Evaluation { l0, dead, sae, .. }: &Evaluation| {
            let figures = [sae.variance_explained, sae.loss, sae.loss_recovered];
            let [variance, loss, recovered] = figures.map(|figure| format!("{figure:.4}"));
            [name, format!("{l0:.1}"), dead.to_string(), variance, loss, recovered]
        };
        let layers = evaluation.layers.iter().zip(&evaluation.each);
        let rows = layers.map(|(layer, each)| row(layer.to_string(), each));
        let together = (evaluation.each.len() > 1).then(|| row("together".into(), all));
        let columns = ["layer", "L0", "dead", "variance explained", "loss", "loss recovered"];
        view.table("", columns, rows.chain(together));
        let column = |figure: fn(&Evaluation) -> f64| evaluation.each.iter().map(figure);
        let figures = (Figures::new().axis("layer", evaluation.layers.iter().copied()))
            .value("l0", column(|each| each.l0))?
            .value("dead", evaluation.each.iter().map(|each| each.dead))?
            .value("variance_explained", column(|each| each.sae.variance_explained))?
            .value("loss", column(|each| each.sae.loss))?
            .value("loss_recovered", column(|each| each.sae.loss_recovered))?;
        view.add_figures(figures);
        Ok(())
    })
}
