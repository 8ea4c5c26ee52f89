//! `attention`: where the heads attend.

mod view;

use super::prelude::*;
use crate::{
    Selection, SiteKind,
    analysis::{attention_between, attention_patterns, heads::with_patterns},
    limits,
};

method! {
    /// Give heads' attention weights, or their mean between some positions.
    ///
    /// For one prompt it gives the `tokens`, the `heads` and their `pattern`, by head, query and key.
    /// With `to` it gives the `attention` and its `error`, by layer and head.
    #[command("attention", Computation, takes(FOR_PROMPTS), example("--task @ioi --from last --to IO"))]
    pub struct AttentionRequest {
        prompts: Prompts,
        /// The heads whose weights are given, each as layer.head or as a whole layer [default: all]
        #[flag(excludes(&["to"]))]
        heads: Vec<Selection>,
        /// For --to: the queries, whose weights are averaged
        #[flag(needs(&["to"]))]
        from: At = At::last(),
        /// Give each head's total weight on these keys, as a mean over the prompts
        to: Option<At>,
    }
}

fn run(workspace: &Workspace, request: &AttentionRequest) -> Result<Outcome> {
    match &request.to {
        Some(to) => between(workspace, request, to),
        None => patterns(workspace, request),
    }
}

fn between(
    workspace: &Workspace,
    AttentionRequest { prompts, from, .. }: &AttentionRequest,
    to: &At,
) -> Result<Outcome> {
    let task = workspace.task(prompts, &Answers::default(), only_prompts())?;
    let found =
        attention_between(&task.model, &task.examples, from, to, &workspace.progress("running"))?;

    let dims = task.model.dims();
    let figures = Figures::by_head(dims.layers, dims.heads)
        .means(["attention", "error"], found.heads.iter().flatten())?;
    let title = format!(
        "Attention from {from} to {to}, the mean of {}",
        counted(task.examples.len(), "prompt")
    );
    let mut outcome = task.outcome();
    outcome.set("prompts", task.examples.len());
    outcome.view.heat_map(title, &figures, "attention")?;
    outcome.view.largest(&figures, "attention")?;
    outcome.add_figures(figures);
    Ok(outcome)
}

fn patterns(workspace: &Workspace, request: &AttentionRequest) -> Result<Outcome> {
    let task = workspace.prompts(&request.prompts)?;
    ensure!(
        task.examples.len() == 1,
        "patterns are of one prompt; to average over a task, give --to, such as --from last --to IO"
    );
    let dims = task.model.dims();
    let heads = match &request.heads[..] {
        [] => with_patterns(&task.model),
        named => Selection::from_iter(named.to_vec())
            .having(SiteKind::Pattern, &task.model)
            .members_at(SiteKind::Pattern, dims)?,
    };
    let (tokens, len) = (&task.examples[0].clean, task.examples[0].clean.len());
    let what = "the number of weights, which fewer --heads would lower,";
    limits::check(what, heads.len().saturating_mul(len * (len + 1) / 2), View::ATTENTION_WEIGHTS)?;
    let _room = workspace.room_for_figures(heads.len() * len * len)?;
    let found = attention_patterns(&task.model, &task.examples[0], &heads)?;

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = task.outcome();
    outcome.view.append(view::patterns(&found, tokenizer)?);
    outcome.set_tokens(tokens, tokenizer);
    outcome.set("heads", heads.iter().copied().map(dotted).collect::<Vec<_>>());
    let mut weights = Vec::with_capacity(heads.len() * len * len);
    found.weights.into_iter().for_each(|table| weights.extend_from_slice(table.as_slice()));
    outcome.set_field("pattern", Field::Floats(vec![heads.len(), len, len], weights));
    Ok(outcome)
}
