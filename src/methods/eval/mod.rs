//! `eval`: how well the model does a task.

mod view;

use std::time::Instant;

use super::prelude::*;
use crate::{
    analysis::{Performance, default_metric, evaluate},
    text::TaskOptions,
};

method! {
    /// Measure how well a task is done, and list the worst prompts.
    ///
    /// It gives the `metric` and the `accuracy` with their errors, and the same for each of the `groups`.
    #[command("eval", Behaviour, takes(FOR_PROMPTS), example("--task @ioi --do 'mean head 9.6,9.9,10.0'"))]
    pub struct EvalRequest {
        prompts: Prompts,
        answers: Answers,
        /// What is measured [default: logit-diff, prob-diff, logprob or loss, whichever the task first allows]
        metric: Option<Scoring>,
        /// For `--metric loss` or `kl`: the positions from which the next token is predicted
        #[flag(needs(&["metric"]))]
        loss_at: Option<At>,
        /// How many of the worst prompts to list
        worst: usize = 5,
        /// List every prompt, and put each one's figures in the JSON
        #[flag(excludes(&["worst"]))]
        per_prompt: bool,
    }
}

fn run(workspace: &Workspace, request: &EvalRequest) -> Result<Outcome> {
    let metric = request
        .metric
        .as_ref()
        .map(|metric| metric.at(request.loss_at.as_ref())?.named())
        .transpose()?;
    let task = workspace.task(
        &request.prompts,
        &request.answers,
        TaskOptions::default().for_evaluation(metric.as_ref()),
    )?;
    let (metric, count) =
        (metric.unwrap_or_else(|| default_metric(&task.examples)), task.examples.len());
    let _room = workspace.room_for_list(if request.per_prompt { count } else { count / 4 })?;
    let start = Instant::now();
    let found = evaluate(&task.model, &task.examples, &metric, &workspace.progress("running"))?;

    let mut outcome = task.outcome();
    outcome.resolve("metric", metric.to_string());
    outcome.set("seconds", start.elapsed().as_secs_f64());
    outcome.set_all(fields(&found.all));
    outcome.set(
        "groups",
        Value::Object(found.groups.iter().map(|(name, own)| (name.clone(), fields(own))).collect()),
    );
    let each = found.all.metric.per_prompt.clone();
    if request.per_prompt {
        let accuracy = found.all.accuracy.as_ref().map(|figure| &figure.per_prompt);
        outcome.set("per_prompt", json!({"metric": each, "accuracy": accuracy}));
    }
    outcome.offer("per_prompt", move || Field::json(&each));
    let listed = if request.per_prompt { count } else { request.worst };
    view::show_means(&mut outcome.view, &found)?;
    view::show_prompts(
        &mut outcome.view,
        &found,
        &task.examples,
        listed,
        workspace.tokenizer().ok(),
    )?;
    Ok(outcome)
}

fn fields(Performance { metric, accuracy, .. }: &Performance) -> Value {
    json!({
        "metric": metric.mean,
        "error": metric.error,
        "accuracy": accuracy.as_ref().map(|figure| figure.mean),
        "accuracy_error": accuracy.as_ref().and_then(|figure| figure.error),
        "prompts": metric.per_prompt.len(),
    })
}
