//! `sae eval`: how well an autoencoder or transcoders do on a text.

use std::path::Path;

use super::{SaeChoice, as_in_training, for_corpus, open_transcoders};
use crate::{
    Corpus,
    analysis::sae::{Quality, SaeEvaluation, Transcoders},
    methods::prelude::*,
};

method! {
    /// Measure an autoencoder or transcoders on a text.
    ///
    /// It gives the `variance_explained`, `l0`, the `dead` features, the `loss` beside the `clean_loss`
    /// and the `zero_loss`, the `loss_recovered`, and the same of any `pca`.
    #[command(
        "sae eval", Representations, takes(FOR_CORPUS), heads_group("Use and train sparse autoencoders and transcoders"),
        example("--sae sae --corpus other.txt --pca text.txt"),
    )]
    pub struct SaeEvalRequest {
        sae: SaeChoice,
        /// A text that it was not trained on
        #[flag(kind(ValueKind::Corpus))]
        corpus: Records,
        cutting: Cutting,
        /// Compare with as many principal components as active features, fitted on this text
        #[flag(kind(ValueKind::Corpus))]
        pca: Option<Records>,
    }
}

fn run(workspace: &Workspace, request: &SaeEvalRequest) -> Result<Outcome> {
    match request.sae.sae.path() {
        Some(name) if Transcoders::are_at(name)? => of_transcoders(workspace, request, name),
        _ => of_autoencoder(workspace, request),
    }
}

fn of_autoencoder(workspace: &Workspace, request: &SaeEvalRequest) -> Result<Outcome> {
    let (sae, workspace, _room) = request.sae.on_model(workspace)?;
    let workspace = for_corpus(&workspace, sae.prepends_bos());
    let progress = workspace.progress("reading");
    let open = |corpus| workspace.corpus(corpus, &request.cutting, &progress);
    let (training, corpus) = (request.pca.as_ref().map(open).transpose()?, open(&request.corpus)?);
    let model = workspace.model_for_corpus(training.as_ref().unwrap_or(&corpus))?;
    let found = sae.evaluate(&model, &corpus, training.as_ref().map(|text| text as &dyn Corpus))?;

    let mut outcome = Outcome::default();
    outcome.set_all(found);
    let SaeEvaluation { positions, l0, dead, clean_loss, zero_loss, .. } = found;
    outcome.view.text(format!(
        "{positions} positions. L0 is {l0:.1}, and {dead} of {} features are dead.\n\
         The loss is {clean_loss:.4}, and {zero_loss:.4} with zeros at the site.",
        sae.features(),
    ));
    let rows = [("autoencoder", &found.sae)]
        .into_iter()
        .chain(found.pca.iter().map(|quality| ("PCA", quality)));
    let row =
        |(name, quality): (&str, &Quality)| [name.to_owned()].into_iter().chain(cells(quality));
    outcome.view.table(
        "",
        ["", "variance explained", "loss", "loss recovered"],
        rows.clone().map(row),
    );
    let figures = Figures::new().axis("method", rows.clone().map(|(name, _)| name));
    outcome.view.add_figures(add_qualities(figures, rows.map(|(_, quality)| quality))?);
    Ok(outcome)
}

fn of_transcoders(workspace: &Workspace, request: &SaeEvalRequest, name: &Path) -> Result<Outcome> {
    let SaeChoice { site, centre, norm_scaling_factor, .. } = &request.sae;
    ensure!(
        request.pca.is_none() && site.is_none() && !centre && norm_scaling_factor.is_none(),
        "these are transcoders, which take no --pca, --site, --centre or --norm-scaling-factor"
    );
    let transcoders = open_transcoders(workspace, name)?;
    // SAELens puts first only a token that the tokenizer itself names.
    let names_bos = workspace.tokenizer()?.special_token("bos_token").is_some();
    let prepends_bos = transcoders.prepends_bos().filter(|&prepends| names_bos || !prepends);
    let workspace = for_corpus(&as_in_training(workspace, prepends_bos), prepends_bos);
    let progress = workspace.progress("reading");
    let corpus = workspace.corpus(&request.corpus, &request.cutting, &progress)?;
    let found = transcoders.evaluate(&workspace.model_for_corpus(&corpus)?, &corpus)?;

    let mut outcome = Outcome::default();
    outcome.set_all(&found);
    let SaeEvaluation { positions, clean_loss, zero_loss, .. } = found.together;
    outcome.view.text(format!(
        "{positions} positions. The loss is {clean_loss:.4}, and {zero_loss:.4} with zeros for these MLPs."
    ));
    let row = |name: String, SaeEvaluation { l0, dead, sae, .. }: &SaeEvaluation| {
        [name, format!("{l0:.1}"), dead.to_string()].into_iter().chain(cells(sae))
    };
    let rows =
        found.layers.iter().zip(&found.each).map(|(layer, each)| row(layer.to_string(), each));
    let together = (found.each.len() > 1).then(|| row("together".into(), &found.together));
    outcome.view.table(
        "",
        ["layer", "L0", "dead", "variance explained", "loss", "loss recovered"],
        rows.chain(together),
    );
    let figures = (Figures::new().axis("layer", found.layers.iter().copied()))
        .value("l0", found.each.iter().map(|each| each.l0))?
        .value("dead", found.each.iter().map(|each| each.dead))?;
    outcome.view.add_figures(add_qualities(figures, found.each.iter().map(|each| &each.sae))?);
    Ok(outcome)
}

fn cells(quality: &Quality) -> [String; 3] {
    [quality.variance_explained, quality.loss, quality.loss_recovered]
        .map(|figure| format!("{figure:.4}"))
}

fn add_qualities<'a>(
    figures: Figures,
    each: impl Iterator<Item = &'a Quality> + Clone,
) -> Result<Figures> {
    (figures.value("variance_explained", each.clone().map(|quality| quality.variance_explained))?)
        .value("loss", each.clone().map(|quality| quality.loss))?
        .value("loss_recovered", each.map(|quality| quality.loss_recovered))
}
