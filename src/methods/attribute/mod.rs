//! `attribute`: the residual sum's terms, by their direct effect on the answer.

mod view;

use super::prelude::*;
use crate::{
    Indices,
    analysis::{Attribution, Detail, attribute},
};

method! {
    /// Split the answer's logit among the terms of the residual sum.
    ///
    /// It gives the `total` and its parts: `embed`, `heads` by layer and head, `mlps` by layer, `bias`
    /// and `changes`, with the standard errors under `error`. `sources` and `neurons` split some further.
    #[command("attribute", Computation, takes(FOR_PROMPTS), example("--task @ioi --sources 9.9 --neurons 10"))]
    pub struct AttributeRequest {
        prompts: Prompts,
        answers: Answers,
        /// Split these heads' parts by source position
        sources: Members,
        /// Split these layers' MLPs by neuron
        #[flag(value("3,8..10"))]
        neurons: Vec<Indices>,
        /// How many of those parts to list
        #[flag(value("K"))]
        top: usize = 10,
    }
}

fn run(workspace: &Workspace, request: &AttributeRequest) -> Result<Outcome> {
    let task = workspace.task(&request.prompts, &request.answers, answer_logits())?;
    let dims = task.model.dims();
    let sources =
        request.sources.heads(dims)?.into_iter().map(|(layer, head)| Detail::Sources(layer, head));
    let layers = Indices::from_iter(request.neurons.clone()).among(dims.layers, "layer")?;
    let details: Vec<_> = sources.chain(layers.into_iter().map(Detail::Neurons)).collect();

    let longest = task.examples.iter().map(|example| example.clean.len()).max().unwrap_or(0);
    let parts = details
        .iter()
        .map(|detail| if matches!(detail, Detail::Neurons(_)) { dims.d_mlp } else { longest });
    // Every part is a few figures, and only the `top` are listed with their text.
    let _room =
        workspace.room_for_list(parts.map(|parts| parts / 6 + request.top.min(parts)).sum())?;
    let found = attribute(&task.model, &task.examples, &details)?;

    let mut outcome = task.outcome();
    outcome.set_all(fields(&found, &details));
    outcome.set("prompts", task.examples.len());
    outcome.view.append(view::terms(
        &found,
        &task.examples,
        &details,
        request.top,
        workspace.tokenizer().ok(),
    )?);
    Ok(outcome)
}

fn fields(found: &Attribution, details: &[Detail]) -> Value {
    let mut sources = Vec::new();
    let mut neurons = Vec::new();
    for (detail, (effects, weights)) in details.iter().zip(found.details.iter().zip(&found.weights))
    {
        // An MLP's last part is its bias.
        match (*detail, effects.split_last()) {
            (Detail::Sources(layer, head), _) => {
                sources.push(json!({"head": dotted((layer, head)), "effects": effects, "attention": weights}));
            }
            (Detail::Neurons(layer), Some((bias, effects))) => neurons.push(json!({
                "layer": layer,
                "effects": effects,
                "activations": weights[..effects.len()],
                "bias": bias,
            })),
            _ => {}
        }
    }
    json!({
        "total": found.total,
        "embed": found.embed,
        "heads": found.heads,
        "mlps": found.mlps,
        "bias": found.bias,
        "changes": found.changes,
        "error": found.error,
        "sources": sources,
        "neurons": neurons,
    })
}
