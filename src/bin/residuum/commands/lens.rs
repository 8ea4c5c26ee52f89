//! `lens`: the prediction after each layer.

use anyhow::Result;
use residuum::analysis::{Prediction, lens};
use serde_json::json;

use super::ranked;
use crate::{
    args::Prompt,
    context::Context,
    output,
    view::{Heat, Section, numbers},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompt: Prompt,
    /// How many tokens to list after each layer
    #[arg(long, value_name = "K", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    top: u16,
}

fn probability(prediction: &Prediction, logit: f32) -> f64 {
    (f64::from(logit) - prediction.log_sum).exp()
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let tokens = context.prompt(&args.prompt)?;
    let found = lens(context.model()?, &tokens, args.top.into())?;
    let last = || found.iter().map(|layer| &layer[tokens.len() - 1]);
    let best = |layer: &Vec<Prediction>| {
        ranked::json(context, &layer.iter().map(|own| own.top[0]).collect::<Vec<_>>())
    };
    let json = json!({
        "tokens": tokens,
        "layers": last().map(|own| ranked::json(context, &own.top)).collect::<Vec<_>>(),
        "positions": found.iter().map(best).collect::<Vec<_>>(),
    });
    output::report(context, json, |view| {
        let all = || found.iter().flatten();
        view.add(Section::Heat(Heat {
            title: "The likeliest next token after each layer".into(),
            corner: "layer",
            rows: numbers(found.len()),
            columns: context.labels(&tokens),
            values: all().map(|own| probability(own, own.top[0].1)).collect(),
            labels: all().map(|own| context.label(own.top[0].0)).collect(),
        }));
        let row = |(layer, own): (usize, &Prediction)| {
            let entry = |&(id, logit): &(u32, f32)| {
                format!("{} {:.3}", context.label(id), probability(own, logit))
            };
            [layer.to_string(), own.top.iter().map(entry).collect::<Vec<_>>().join("  ")]
        };
        view.table(
            "At the last position",
            ["layer", "tokens and probabilities"],
            last().enumerate().map(row),
        );
        Ok(())
    })
}
