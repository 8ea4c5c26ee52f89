//! `judge`: how good a given circuit is.

use std::path::PathBuf;

use anyhow::Result;
use residuum::{At, Selection, analysis::circuit::Circuit, report::CircuitReport};
use serde_json::json;

use super::circuit::{self, Effort, Files};
use crate::{
    args::{TaskArgs, members, name},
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
    /// Keep this many of an EAP graph's edges, those with the largest scores, whatever it marks as kept
    #[arg(long, value_name = "N", conflicts_with = "heads")]
    max_edges: Option<usize>,
    /// A circuit of these heads, each as layer.head; either may be a range
    #[arg(long, value_name = "9.6,9.9", value_parser = members)]
    heads: Vec<Selection>,
    #[command(flatten)]
    effort: Effort,
    #[command(flatten)]
    files: Files,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let model = context.model()?;
    let with = args.task.with.unwrap_or_default();
    context.global.settings.resolve("with", name(with));
    let judged = match (&args.circuit, args.max_edges) {
        (Some(path), Some(edges)) => Circuit::load_strongest(model, path, edges)?,
        (Some(path), None) => Circuit::load(model, path)?,
        (None, _) => {
            let dims = model.dims();
            let heads = Selection::from_iter(args.heads.clone()).members(
                dims.layers,
                dims.heads,
                "head",
            )?;
            Circuit::of_heads(model, heads.into_iter().map(|head| (head, At::All)))?
        }
    };
    if judged.members().len() == 0 {
        let cause =
            if args.max_edges.is_some() { circuit::NO_PATH } else { "the circuit is empty" };
        output::warning(cause);
    }
    args.effort.check(model, judged.level(), with)?;
    let ((judgement, each, edges, warnings), _, seconds) =
        context.experiment(&args.task, with.into(), |experiment, _| {
            let judgement = judged.judge(&experiment, &args.effort.judging())?;
            let each = circuit::per_prompt(&judged, &experiment, &args.task)?;
            let warnings = judgement.faithfulness.warnings(&experiment);
            let edges = args.effort.edges(context, &judged, &experiment);
            Ok((judgement, each, edges, warnings))
        })?;
    circuit::warn(&warnings);
    for outcome in args.files.write(&judged) {
        output::saved(outcome);
    }

    let mut json =
        circuit::json(&judged, with, &judgement.faithfulness, each.as_ref(), &edges, seconds);
    json["judgement"] = json!(judgement);
    json["warnings"] = json!(warnings);
    output::report(context, json, |view| {
        let report = CircuitReport::new(&judged, &judgement.faithfulness, with.into());
        Ok(view.circuit_report(&report.judgement(Some(&judgement)).edges(&edges))?)
    })
}
