//! `bigram`: the direct path.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::{ArgGroup, builder::RangedU64ValueParser};
use residuum::{
    analysis::bigram::{self, Counts, Fitting, Predictor},
    limits,
    report::Figures,
    top_tokens,
};
use serde_json::json;

use super::ranked;
use crate::{
    args::{Cutting, Token},
    context::Context,
    output,
};

#[derive(clap::Args)]
#[command(subcommand_negates_reqs = true)]
#[command(group(ArgGroup::new("mode").required(true).args(["token", "id", "strongest", "corpus"])))]
pub struct Args {
    #[command(subcommand)]
    fit: Option<Fit>,
    #[command(flatten)]
    token: Token,
    /// List the strongest pairs of different tokens in the whole table
    #[arg(long)]
    strongest: bool,
    /// Compare the direct path, the model and the counted bigrams on this text
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    #[command(flatten)]
    cutting: Cutting,
    /// Go through the final norm
    #[arg(long, conflicts_with = "corpus")]
    normed: bool,
    /// How many tokens or pairs to list
    #[arg(long, value_name = "K", default_value_t = 10, conflicts_with = "corpus")]
    top: usize,
}

#[derive(clap::Subcommand)]
enum Fit {
    /// Train a transformer of no layers on a text, with the model's tokenizer
    #[command(
        after_help = "Example: residuum bigram fit --corpus text.txt --rank 64 --out bigrams"
    )]
    Fit(FitArgs),
}

#[derive(clap::Args)]
struct FitArgs {
    /// The text
    #[arg(long, value_name = "FILE")]
    corpus: PathBuf,
    #[command(flatten)]
    cutting: Cutting,
    /// The width of the stream
    #[arg(long, value_name = "N", default_value_t = Fitting::default().rank)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::from(1..=limits::LEARNED as u64))]
    rank: usize,
    /// Passes over the different tokens
    #[arg(long, value_name = "N", default_value_t = Fitting::default().epochs)]
    epochs: usize,
    /// Chooses the starting weights
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// A new folder for the checkpoint
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    args.cutting.need(args.corpus.as_ref())?;
    if let Some(Fit::Fit(own)) = &args.fit {
        let modes = [
            args.token.token.is_some(),
            args.token.id.is_some(),
            args.corpus.is_some(),
            args.strongest,
            args.normed,
        ];
        ensure!(!modes.contains(&true), "the flags of `bigram fit` go after `fit`");
        return fit(context, own);
    }
    if let Some(corpus) = &args.corpus {
        return compare(context, corpus, &args.cutting);
    }
    let path = if args.normed { bigram::Path::Normed } else { bigram::Path::Bare };
    let Some(token) = context.one_token(&args.token)? else {
        return strongest(context, path, args.top);
    };
    let _top = context.count_top(1, args.top)?;
    let top = top_tokens(&bigram::row(context.model()?, token, path)?, args.top)?;
    let json =
        json!({"id": token, "token": context.token(token), "top": ranked::json(context, &top)});
    output::report(context, json, |view| {
        let figures = Figures::new().axis("rank", 1..=top.len());
        let figures = ranked::add_tokens(context, figures, "", top.iter().map(|&(id, _)| id))?
            .value("logit", top.iter().map(|&(_, logit)| logit))?;
        let rows = top
            .iter()
            .map(|&(id, logit)| [id.to_string(), format!("{logit:.3}"), context.label(id)]);
        let title = format!("After {}", context.label(token));
        view.table_of(&figures, title, ["id", "logit", "token"], rows);
        view.add_figures(figures);
        Ok(())
    })
}

fn strongest(context: &Context, path: bigram::Path, count: usize) -> Result<()> {
    let _pairs = context.count_list(count.min(context.model()?.dims().vocab.pow(2)))?;
    let found = bigram::strongest(context.model()?, path, count, &output::progress("scanning"))?;
    let pairs = found.iter().map(|&(first, next, logit)| {
        json!({"ids": [first, next], "tokens": [context.token(first), context.token(next)], "logit": logit})
    });
    output::report(context, json!({"pairs": pairs.collect::<Vec<_>>()}), |view| {
        let row = |&(first, next, logit): &(u32, u32, f32)| {
            [format!("{logit:.3}"), context.label(first), context.label(next)]
        };
        let figures = Figures::new().axis("rank", 1..=found.len());
        let figures =
            ranked::add_tokens(context, figures, "", found.iter().map(|&(first, ..)| first))?;
        let figures =
            ranked::add_tokens(context, figures, "next_", found.iter().map(|&(_, next, _)| next))?
                .value("logit", found.iter().map(|&(.., logit)| logit))?;
        view.table_of(&figures, "", ["logit", "token", "next"], found.iter().map(row));
        view.add_figures(figures);
        Ok(())
    })
}

fn compare(context: &Context, path: &Path, cutting: &Cutting) -> Result<()> {
    // The corpus comes first, since it gives the model any means that `--do` asks for.
    let progress = output::progress("reading");
    let corpus = cutting.open(context, path, &progress)?;
    let found = bigram::compare(context.model()?, &corpus)?;
    output::report(context, found, |view| {
        let row = |(name, own): (&str, &Predictor)| {
            let figures = [own.loss, own.accuracy, own.repeats, own.agreement];
            let [loss, accuracy, repeats, agreement] = figures.map(|figure| format!("{figure:.3}"));
            [name.into(), loss, accuracy, repeats, agreement]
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
        view.table_of(&figures, format!("{} predictions", found.pairs), columns, rows.map(row));
        view.add_figures(figures);
        Ok(())
    })
}

fn fit(context: &Context, args: &FitArgs) -> Result<()> {
    // The library would refuse this too, but only once the whole text has been counted.
    let most = limits::LEARNED / context.model()?.dims().vocab;
    ensure!(args.rank <= most, "--rank is {}, and this vocabulary allows {most}", args.rank);
    let counts =
        Counts::new(&args.cutting.open(context, &args.corpus, &output::progress("counting"))?)?;
    let settings = Fitting::default().rank(args.rank).epochs(args.epochs).seed(args.seed);
    let found = bigram::fit(context.model()?, &counts, &settings, &output::progress("training"))?;
    if let Some(folder) = &args.out {
        output::saved(found.save(folder, Some(&context.repo)));
    }
    let (loss, entropy, tokens) = (found.loss(), counts.entropy(), counts.tokens().len());
    let json = json!({"loss": loss, "entropy": entropy, "rank": args.rank, "tokens": tokens});
    output::report(context, json, |view| {
        view.text(format!(
            "Loss {loss:.4} at rank {}, over {tokens} different tokens. The text's bigram entropy is {entropy:.4}",
            args.rank
        ));
        let figures = Figures::new().value("rank", [args.rank])?.value("tokens", [tokens])?;
        view.add_figures(figures.value("loss", [loss])?.value("entropy", [entropy])?);
        Ok(())
    })
}
