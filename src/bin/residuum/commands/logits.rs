//! `logits`: the model's prediction.

use anyhow::Result;
use residuum::{Logits, Run, kernels::Kernels, top_tokens};
use serde::Serialize;

use crate::{args::Prompt, context::Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: Prompt,
    /// How many tokens to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
    /// Report every position: its likeliest token, or with --json all its logits
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct Json<'a> {
    tokens: &'a [u32],
    top: Vec<Ranked>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits: Option<&'a [&'a [f32]]>,
}

#[derive(Serialize)]
struct Ranked {
    id: u32,
    token: Option<String>,
    logit: f32,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let (tokens, model) = (context.prompt(&args.prompt)?, context.model()?);
    let result =
        model.run(Run::new(&tokens).logits(if args.all { Logits::All } else { Logits::Last }))?;
    let rows: Vec<&[f32]> = result.logits().rows().collect();
    let best = rows.iter().map(|row| Ok(top_tokens(row, 1)?[0])).collect::<Result<Vec<_>>>()?;
    let last = rows[rows.len() - 1];
    let top = top_tokens(last, args.top)?;

    let ranked =
        top.iter().map(|&(id, logit)| Ranked { id, token: context.token(id), logit }).collect();
    let kernels = Kernels::new(model.isa())?;
    output::report(
        context,
        Json { tokens: &tokens, top: ranked, logits: args.all.then_some(&rows) },
        |out| {
            let labels: Vec<_> = tokens.iter().map(|&id| context.label(id)).collect();
            if args.all {
                writeln!(
                    out,
                    "{:>8}  {:<18}  {:<18}  {:>9}",
                    "position", "token", "likeliest next", "logit"
                )?;
                for (position, (label, &(id, logit))) in labels.iter().zip(&best).enumerate() {
                    writeln!(
                        out,
                        "{position:>8}  {label:<18}  {:<18}  {logit:>9.3}",
                        context.label(id)
                    )?;
                }
            } else {
                writeln!(out, "{}", labels.join(" "))?;
            }
            writeln!(out, "\n{:>8}  {:>9}  {:>11}  token", "id", "logit", "probability")?;
            let log_sum = kernels.log_sum_exp(last);
            top.iter().try_for_each(|&(id, logit)| {
                writeln!(
                    out,
                    "{id:>8}  {logit:>9.3}  {:>11.4}  {}",
                    (f64::from(logit) - log_sum).exp(),
                    context.label(id)
                )
            })
        },
    )
}
