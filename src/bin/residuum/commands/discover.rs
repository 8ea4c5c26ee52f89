//! `discover`: from a task to a circuit.

use anyhow::Result;
use clap::ArgGroup;
use residuum::analysis::circuit::{Goal, Level, Search, discover};
use serde_json::json;

use super::circuit::{self, Effort, Files};
use crate::{args::TaskArgs, context::Context, output};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("goal").required(true)))]
pub struct Args {
    #[command(flatten)]
    task: TaskArgs,
    /// Find at most this many heads
    #[arg(long, value_name = "N", group = "goal", conflicts_with = "edges")]
    max_heads: Option<usize>,
    /// Find at most this many edges
    #[arg(long, value_name = "N", group = "goal")]
    max_edges: Option<usize>,
    /// Find few members that reach this faithfulness
    #[arg(long, value_name = "SHARE", group = "goal")]
    faithfulness: Option<f64>,
    /// Search as ACDC does: drop each member that moves the metric by less than this
    #[arg(long, value_name = "THRESHOLD", group = "goal")]
    acdc: Option<f64>,
    /// With --faithfulness or --acdc: search among edges, not heads
    #[arg(long)]
    edges: bool,
    /// Steps of integrated gradients; 1 is plain attribution patching
    #[arg(long, value_name = "N", default_value_t = defaults().steps)]
    steps: usize,
    /// The share of the prompts that the search does not see
    #[arg(long, value_name = "SHARE", default_value_t = defaults().holdout)]
    holdout: f64,
    /// Measure completeness, necessity and the curve too, on the unseen prompts. --html implies it
    #[arg(long)]
    judge: bool,
    #[command(flatten)]
    effort: Effort,
    #[command(flatten)]
    files: Files,
}

fn defaults() -> Search {
    Search::new(Level::Heads, Goal::Size(0))
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let level = if args.edges || args.max_edges.is_some() { Level::Edges } else { Level::Heads };
    let size = Goal::Size(args.max_heads.or(args.max_edges).unwrap_or_default());
    let goal = args.faithfulness.map(Goal::Faithfulness).or(args.acdc.map(Goal::Threshold));
    let mut search = Search::new(level, goal.unwrap_or(size));
    (search.steps, search.holdout, search.seed) = (args.steps, args.holdout, args.effort.seed);
    let with = args.task.with.unwrap_or_default();

    let ((found, judgement), _, seconds) =
        context.experiment(&args.task, with.into(), |experiment, task| {
            let found = discover(&experiment, &search)?;
            let unseen: Vec<_> = found.held_out.iter().map(|&index| task[index].clone()).collect();
            let on = experiment.on_task(if unseen.is_empty() { task } else { &unseen });
            let wanted = args.judge || context.global.html.is_some();
            let judgement =
                wanted.then(|| found.circuit.judge(&on, &args.effort.judging())).transpose()?;
            Ok((found, judgement))
        })?;
    args.files.write(&found.circuit)?;

    let mut json = circuit::json(&found.circuit, with, &found.whole, seconds);
    json["unseen"] = json!(found.unseen);
    json["held_out"] = json!(found.held_out);
    json["judgement"] = json!(judgement);
    output::report(context, json, |view| {
        let unseen = found.unseen.as_ref().map(|figures| ("unseen", figures));
        let figures: Vec<_> = [("all", &found.whole)].into_iter().chain(unseen).collect();
        let prompts = if unseen.is_some() { "unseen prompts" } else { "all prompts" };
        circuit::show(
            view,
            &found.circuit,
            with,
            &figures,
            judgement.as_ref().map(|own| (prompts, own)),
        );
        view.text(format!("{seconds:.2} s on {}", context.isa()));
        Ok(())
    })
}
