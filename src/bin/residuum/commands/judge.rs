//! `judge`: how good a given circuit is.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{At, analysis::circuit::Circuit};
use serde_json::json;

use super::circuit::{self, Effort, Files};
use crate::{
    args::{TaskArgs, member},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    task: TaskArgs,
    /// A circuit file, or the EAP-IG library's graph JSON
    #[arg(long, value_name = "FILE", required_unless_present = "heads", conflicts_with = "heads")]
    circuit: Option<PathBuf>,
    /// A circuit of these heads
    #[arg(long, value_name = "9.6,9.9", value_delimiter = ',', value_parser = member)]
    heads: Vec<(usize, usize)>,
    #[command(flatten)]
    effort: Effort,
    #[command(flatten)]
    files: Files,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let (model, with) = (context.model()?, args.task.with.unwrap_or_default());
    let own = match &args.circuit {
        Some(path) => Circuit::load(model, path)?,
        None => Circuit::of_heads(model, args.heads.iter().map(|&head| (head, At::All)))?,
    };
    args.files.write(&own)?;
    let ((found, each), _, seconds) =
        context.experiment(&args.task, with.into(), |experiment, _| {
            Ok((
                own.judge(&experiment, &args.effort.judging())?,
                circuit::per_prompt(&own, &experiment, &args.task)?,
            ))
        })?;
    let mut json = circuit::json(&own, with, &found.faithfulness, each.as_ref(), seconds);
    json["judgement"] = json!(found);
    output::report(context, json, |view| {
        circuit::show(
            view,
            &own,
            with,
            &[("all", &found.faithfulness)],
            Some(("all prompts", &found)),
        );
        Ok(())
    })
}
