//! `logits`: the model's prediction.

use anyhow::Result;
use residuum::{Logits, Run, kernels::Kernels, top_tokens};
use serde::Serialize;
use serde_json::Value;

use super::ranked;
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
    top: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits: Option<&'a [&'a [f32]]>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let (tokens, model) = (context.prompt(&args.prompt)?, context.model()?);
    let result =
        model.run(Run::new(&tokens).logits(if args.all { Logits::All } else { Logits::Last }))?;
    let rows: Vec<&[f32]> = result.logits().rows().collect();
    let best = rows.iter().map(|row| Ok(top_tokens(row, 1)?[0])).collect::<Result<Vec<_>>>()?;
    let last = rows[rows.len() - 1];
    let top = top_tokens(last, args.top)?;

    let log_sum = Kernels::new(model.isa())?.log_sum_exp(last);
    let logits = args.all.then_some(&rows[..]);
    output::report(
        context,
        Json { tokens: &tokens, top: ranked::json(context, &top), logits },
        |view| {
            let labels = context.labels(&tokens);
            if args.all {
                let row = |(position, (label, &(id, logit))): (usize, (String, &(u32, f32)))| {
                    [position.to_string(), label, context.label(id), format!("{logit:.3}")]
                };
                let rows = labels.into_iter().zip(&best).enumerate().map(row);
                view.table("", ["position", "token", "likeliest next", "logit"], rows);
            } else {
                view.text(labels.join(" "));
            }
            let row = |&(id, logit): &(u32, f32)| {
                let probability = format!("{:.4}", (f64::from(logit) - log_sum).exp());
                [id.to_string(), format!("{logit:.3}"), probability, context.label(id)]
            };
            view.table("", ["id", "logit", "probability", "token"], top.iter().map(row));
            Ok(())
        },
    )
}
