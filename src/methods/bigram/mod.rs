//! `bigram`: the direct path.

pub mod fit;

use super::{prelude::*, shared::ranked};
use crate::{
    analysis::bigram::{self, DirectPath, Predictor},
    top_tokens,
};

method! {
    /// Read the direct path from embedding to unembedding, or train one.
    ///
    /// After a token it gives the `top` tokens, and with `strongest` the `pairs`. On a corpus it gives
    /// the figures of four predictors: `bare`, `normed`, `model` and `counts`.
    #[command(
        "bigram", Parts, takes(FOR_CORPUS),
        one_of(&["token", "id", "strongest", "corpus"]), each_needs(&["do", "bos"], &["corpus"]),
        example("--token ' Barack'"),
    )]
    pub struct BigramRequest {
        token: OneToken,
        /// List the strongest pairs of different tokens in the whole table
        strongest: bool,
        /// Compare the direct path, the model and the counted bigrams on this text
        #[flag(kind(ValueKind::Corpus), excludes(&["normed", "top"]))]
        corpus: Option<Records>,
        cutting: Cutting,
        /// Go through the final norm
        normed: bool,
        /// How many tokens or pairs to list
        #[flag(value("K"))]
        top: usize = 10,
    }
}

fn run(workspace: &Workspace, request: &BigramRequest) -> Result<Outcome> {
    if let Some(corpus) = &request.corpus {
        return compare(workspace, corpus, &request.cutting);
    }
    let path = if request.normed { DirectPath::Normed } else { DirectPath::Bare };
    match workspace.token(&request.token)? {
        Some(token) => after(workspace, token, path, request.top),
        None => strongest(workspace, path, request.top),
    }
}

fn after(workspace: &Workspace, token: u32, path: DirectPath, count: usize) -> Result<Outcome> {
    let _room = workspace.room_for_top(1, count)?;
    let top = top_tokens(&bigram::row(workspace.weights()?, token, path)?, count)?;

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = Outcome::default();
    outcome.set_all(json!({"id": token, "token": text_if_any(tokenizer, token), "top": ranked::json(tokenizer, &top)}));
    let figures = (Figures::new().axis("rank", 1..=top.len()))
        .tokens("", top.iter().map(|&(id, _)| id), tokenizer)?
        .value("logit", top.iter().map(|&(_, logit)| logit))?;
    let rows = top
        .iter()
        .map(|&(id, logit)| [id.to_string(), format!("{logit:.3}"), quoted(tokenizer, id)]);
    outcome.view.table_of(
        &figures,
        format!("After {}", quoted(tokenizer, token)),
        ["id", "logit", "token"],
        rows,
    );
    outcome.view.add_figures(figures);
    Ok(outcome)
}

fn strongest(workspace: &Workspace, path: DirectPath, count: usize) -> Result<Outcome> {
    let model = workspace.weights()?;
    let _room = workspace.room_for_list(count.min(model.dims().vocab.pow(2)))?;
    let found = bigram::strongest(model, path, count, &workspace.progress("scanning"))?;

    let tokenizer = workspace.tokenizer().ok();
    let pair = |&(first, next, logit): &(u32, u32, f32)| json!({"ids": [first, next], "tokens": texts_if_any(tokenizer, &[first, next]), "logit": logit});
    let row = |&(first, next, logit): &(u32, u32, f32)| {
        [format!("{logit:.3}"), quoted(tokenizer, first), quoted(tokenizer, next)]
    };
    let figures = (Figures::new().axis("rank", 1..=found.len()))
        .tokens("", found.iter().map(|&(first, ..)| first), tokenizer)?
        .tokens("next_", found.iter().map(|&(_, next, _)| next), tokenizer)?
        .value("logit", found.iter().map(|&(.., logit)| logit))?;
    let mut outcome = Outcome::default();
    outcome.set("pairs", found.iter().map(pair).collect::<Vec<_>>());
    outcome.view.table_of(&figures, "", ["logit", "token", "next"], found.iter().map(row));
    outcome.view.add_figures(figures);
    Ok(outcome)
}

fn compare(workspace: &Workspace, corpus: &Records, cutting: &Cutting) -> Result<Outcome> {
    let progress = workspace.progress("reading");
    let corpus = workspace.corpus(corpus, cutting, &progress)?;
    let found = bigram::compare(&workspace.model_for_corpus(&corpus)?, &corpus)?;

    let row = |(name, own): (&str, &Predictor)| {
        let figures = [own.loss, own.accuracy, own.repeats, own.agreement];
        [name.to_owned()].into_iter().chain(figures.map(|figure| format!("{figure:.3}")))
    };
    let rows = [
        ("direct path, bare", &found.bare),
        ("direct path, normed", &found.normed),
        ("whole model", &found.model),
        ("counts", &found.counts),
    ];
    let columns = ["", "loss", "right", "repeats the token", "agrees with counts"];
    let figures = (Figures::new().axis("predictor", ["bare", "normed", "model", "counts"]))
        .value("loss", rows.map(|(_, predictor)| predictor.loss))?
        .value("accuracy", rows.map(|(_, predictor)| predictor.accuracy))?
        .value("repeats", rows.map(|(_, predictor)| predictor.repeats))?
        .value("agreement", rows.map(|(_, predictor)| predictor.agreement))?;
    let mut outcome = Outcome::default();
    // Here `model` is a predictor, so the model's name is only among the settings.
    outcome.set_all(found);
    outcome.view.table_of(&figures, format!("{} predictions", found.pairs), columns, rows.map(row));
    outcome.view.add_figures(figures);
    Ok(outcome)
}
