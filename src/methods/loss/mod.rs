//! `loss`: how much each token surprises the model.

mod view;

use super::prelude::*;
use crate::analysis::token_losses;

method! {
    /// Give the loss of each token.
    ///
    /// It gives the `tokens`, the `loss` of each after the first, and their `mean`. Over a task it gives
    /// the `mean` and its `error`, and each entry of `per_prompt` has those three.
    #[command("loss", Behaviour, takes(FOR_PROMPTS), example("--prompt 'The capital of France is Paris'"))]
    pub struct LossRequest {
        prompts: Prompts,
    }
}

fn run(workspace: &Workspace, request: &LossRequest) -> Result<Outcome> {
    let task = workspace.prompts(&request.prompts)?;
    let Prepared { examples, model, .. } = &task;
    // A token's loss takes about a third of what a listed token does.
    let _room = workspace
        .room_for_list(examples.iter().map(|example| example.clean.len()).sum::<usize>() / 3)?;
    let found = token_losses(model, examples, &workspace.progress("running"))?;

    let tokenizer = workspace.tokenizer().ok();
    let of_prompt = |index: usize| {
        json!({
            "tokens": examples[index].clean,
            "str_tokens": texts_if_any(tokenizer, &examples[index].clean),
            "loss": found.losses[index],
            "mean": found.mean.per_prompt[index],
        })
    };
    let mut outcome = task.outcome();
    outcome.set_all(match request.prompts.task {
        None => of_prompt(0),
        Some(_) => json!({
            "mean": found.mean.mean,
            "error": found.mean.error,
            "prompts": examples.len(),
            "per_prompt": (0..examples.len()).map(of_prompt).collect::<Vec<_>>(),
        }),
    });
    outcome.view.append(view::losses(&found, examples, tokenizer)?);
    Ok(outcome)
}
