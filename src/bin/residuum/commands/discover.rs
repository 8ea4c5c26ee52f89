//! `discover`: from a task to a circuit.

use anyhow::{Result, ensure};
use clap::ArgGroup;
use residuum::analysis::circuit::{Goal, Judging, Level, Search, discover};
use serde_json::json;

use super::circuit::{self, Effort, Files};
use crate::{
    args::{TaskArgs, With},
    context::Context,
    output,
};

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
    /// Steps of integrated gradients; 1 is plain attribution patching [default: 5, or 1 without another prompt]
    #[arg(long, value_name = "N", conflicts_with = "acdc")]
    steps: Option<usize>,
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
    let with = args.task.with.unwrap_or_default();
    let steps = if matches!(with, With::Corrupt | With::Clean) { search.steps } else { 1 };
    search.steps = args.steps.unwrap_or(steps);
    (search.holdout, search.seed) = (args.holdout, args.effort.seed);
    let (judged, mut judging) =
        (args.judge || context.global.html.is_some(), args.effort.judging());
    let usual = Judging::default();
    ensure!(
        judged || (judging.members, judging.draws) == (usual.members, usual.draws),
        "--members and --draws need --judge"
    );

    let ((found, judgement, each), _, seconds) =
        context.experiment(&args.task, with.into(), |experiment, _| {
            let found = discover(&experiment, &search)?;
            judging.prompts.clone_from(&found.held_out);
            let judgement =
                judged.then(|| found.circuit.judge(&experiment, &judging)).transpose()?;
            let each = circuit::per_prompt(&found.circuit, &experiment, &args.task)?;
            Ok((found, judgement, each))
        })?;
    args.files.write(&found.circuit)?;
    if args.max_edges.is_some() && found.circuit.members().len() == 0 {
        output::notice(
            "warning",
            "so few of the strongest edges make no path from the input to the logits; allow more",
        );
    }
    if args.faithfulness.is_some_and(|goal| found.whole.faithfulness.mean < goal) {
        output::notice(
            "warning",
            "the goal was reached on the prompts that were searched, but not with the unseen ones",
        );
    }

    let mut json = circuit::json(&found.circuit, with, &found.whole, each.as_ref(), seconds);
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
