//! `bigram fit`: a transformer of no layers, trained on a text.

use crate::{
    analysis::bigram::{self, Counts, Fitting},
    limits,
    methods::prelude::*,
};

method! {
    /// Train a transformer of no layers on a text, with the model's tokenizer.
    ///
    /// It gives the `loss`, and the text's bigram `entropy`, which is the least that the loss can be.
    #[command(
        "bigram fit", Parts, takes(&[FILES, MACHINE, &["memory"], START]),
        example("--corpus text.txt --rank 64 --out bigrams"),
    )]
    pub struct BigramFitRequest {
        /// The text
        #[flag(kind(ValueKind::Corpus))]
        corpus: Records,
        cutting: Cutting,
        /// The width of the stream
        #[flag(within(1..=limits::LEARNED))]
        rank: usize = Fitting::default().rank,
        /// Passes over the different tokens
        epochs: usize = Fitting::default().epochs,
        /// Chooses the starting weights
        seed: u64 = 0,
        /// A new folder for the checkpoint
        out: Option<OutputFolder>,
    }
}

fn run(workspace: &Workspace, request: &BigramFitRequest) -> Result<Outcome> {
    let (model, rank) = (workspace.weights()?, request.rank);
    // Fitting would refuse this too, but only once the whole text has been counted.
    let most = limits::LEARNED / model.dims().vocab;
    ensure!(rank <= most, "--rank is {rank}, and this vocabulary allows {most}");
    let counts = Counts::new(&workspace.corpus(
        &request.corpus,
        &request.cutting,
        &workspace.progress("counting"),
    )?)?;
    let settings = Fitting::default().rank(rank).epochs(request.epochs).seed(request.seed);
    let found = bigram::fit(model, &counts, &settings, &workspace.progress("training"))?;

    let (loss, entropy, tokens) = (found.loss(), counts.entropy(), counts.tokens().len());
    let mut outcome = Outcome::default();
    outcome.view.text(format!(
        "Loss {loss:.4} at rank {rank}, over {tokens} different tokens. The text's bigram entropy is {entropy:.4}"
    ));
    let figures = Figures::new().value("rank", [rank])?.value("tokens", [tokens])?;
    outcome.add_figures(figures.value("loss", [loss])?.value("entropy", [entropy])?);
    let repo = workspace.repo().clone();
    outcome.saves("out", move |folder| found.save(folder, Some(&repo)));
    Ok(outcome)
}
