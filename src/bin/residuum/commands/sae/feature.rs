//! `sae feature`.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{analysis::sae::Sae, report::Figures};
use serde_json::json;

use super::{Which, as_in_training};
use crate::{
    args::{Cutting, trimmed},
    commands::ranked,
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    /// The features
    #[arg(required = true, value_name = "N", value_delimiter = ',', value_parser = trimmed::<usize>)]
    features: Vec<usize>,
    #[command(flatten)]
    pub(super) which: Which,
    /// A text in which to find them
    #[arg(long, value_name = "FILE")]
    corpus: PathBuf,
    #[command(flatten)]
    cutting: Cutting,
    /// How many tokens and contexts to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
}

pub fn run(context: &Context, sae: &Sae, args: &Args) -> Result<()> {
    let weights = context.unchanged_model()?;
    let promoted = args.features.iter().map(|&feature| sae.promotes(weights, feature, args.top));
    let promoted = promoted.collect::<Result<Vec<_>, _>>()?;
    let found = {
        let progress = output::progress("reading");
        let corpus = args.cutting.open(context, &args.corpus, &progress)?;
        let model = context.model()?;
        sae.triggers(
            model,
            &as_in_training(context, sae.prepends_bos(), corpus)?,
            &args.features,
            args.top,
        )?
    };
    let all = || args.features.iter().zip(promoted.iter().zip(&found));
    let json = all().map(|(feature, (promoted, found))| {
        let (promoted, found) =
            (ranked::extremes_json(context, promoted), ranked::triggers_json(context, found));
        json!({"feature": feature, "promotes": promoted, "triggers": found})
    });
    output::report(context, json!({"features": json.collect::<Vec<_>>()}), |view| {
        let tokenizer = context.tokenizer().ok();
        for (&feature, (promoted, found)) in all() {
            let of = Figures::new().axis("feature", [feature]);
            view.triggers(&format!("feature {feature}"), &of, found, tokenizer)?;
            view.extremes(format!("What feature {feature} promotes"), &of, promoted, tokenizer)?;
        }
        Ok(())
    })
}
