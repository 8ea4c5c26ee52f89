//! `loss`: how much each token surprises the model.

use anyhow::Result;
use residuum::analysis::token_losses;
use serde_json::json;

use super::ranked;
use crate::{args::Prompts, context::Context, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let task = context.prompts(&args.prompts)?;
    // A token's loss takes about a third of what a listed token does.
    let _losses =
        context.count_list(task.iter().map(|example| example.clean.len()).sum::<usize>() / 3)?;
    let found = token_losses(context.model()?, &task, &output::progress("running"))?;
    let of_prompt = |index: usize| {
        json!({
            "tokens": task[index].clean,
            "str_tokens": ranked::texts(context, &task[index].clean),
            "loss": found.losses[index],
            "mean": found.mean.per_prompt[index],
        })
    };
    let json = match args.prompts.task {
        None => of_prompt(0),
        Some(_) => json!({
            "mean": found.mean.mean,
            "error": found.mean.error,
            "prompts": task.len(),
            "per_prompt": (0..task.len()).map(of_prompt).collect::<Vec<_>>(),
        }),
    };
    output::report(context, json, |view| {
        view.append(found.view(&task, context.tokenizer().ok())?);
        Ok(())
    })
}
