//! `eval`: how well the model does a task.

use std::time::Instant;

use anyhow::Result;
use residuum::{
    At,
    analysis::{Performance, default_metric, evaluate},
    text::TaskOptions,
};
use serde_json::{Map, Value, json};

use crate::{
    args::{Answers, MetricName, Prompts},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
    #[command(flatten)]
    answers: Answers,
    /// What is measured [default: logit-diff, prob-diff, logprob or loss, whichever the task first allows]
    #[arg(long, value_enum)]
    metric: Option<MetricName>,
    /// For `--metric loss`: the positions from which the next token is predicted
    #[arg(long, value_name = "POSITIONS", allow_hyphen_values = true, requires = "metric")]
    loss_at: Option<At>,
    /// How many of the worst prompts to list
    #[arg(long, value_name = "N", default_value_t = 5)]
    worst: usize,
    /// List every prompt, and put each one's figures in the JSON
    #[arg(long, conflicts_with = "worst")]
    per_prompt: bool,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let metric = args.metric.map(|name| name.metric(args.loss_at.as_ref())).transpose()?;
    let options = TaskOptions::default().for_evaluation(metric.as_ref());
    let task = context.answered_prompts(&args.prompts, &args.answers, options)?;
    let metric = metric.unwrap_or_else(|| default_metric(&task));
    context.global.settings.resolve("metric", metric.to_string());
    let _listed = context.count_list(if args.per_prompt { task.len() } else { task.len() / 4 })?;
    let start = Instant::now();
    let found = evaluate(context.model()?, &task, &metric, &output::progress("running"))?;

    let mut json = figures(&found.all);
    let groups = found.groups.iter().map(|(name, own)| (name.clone(), figures(own)));
    json["groups"] = groups.collect::<Map<_, _>>().into();
    json["seconds"] = start.elapsed().as_secs_f64().into();
    if args.per_prompt {
        let accuracy = found.all.accuracy.as_ref().map(|figure| &figure.per_prompt);
        json["per_prompt"] = json!({"metric": found.all.metric.per_prompt, "accuracy": accuracy});
    }
    output::report(context, json, |view| {
        let listed = if args.per_prompt { task.len() } else { args.worst };
        view.append(found.view(&task, listed, context.tokenizer().ok())?);
        Ok(())
    })
}

fn figures(Performance { metric, accuracy, .. }: &Performance) -> Value {
    json!({
        "metric": metric.mean,
        "error": metric.error,
        "accuracy": accuracy.as_ref().map(|figure| figure.mean),
        "accuracy_error": accuracy.as_ref().and_then(|figure| figure.error),
        "prompts": metric.per_prompt.len(),
    })
}
