//! `attribute`: the residual sum's terms, by their direct effect on the answer.

use anyhow::Result;
use residuum::{
    Indices, Selection,
    analysis::{Attribution, Detail, attribute},
};
use serde_json::{Value, json};

use crate::{
    args::{Answers, Prompts, dotted, members},
    context::{Context, answer_logits},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
    #[command(flatten)]
    answers: Answers,
    /// Split these heads' parts by source position
    #[arg(long, value_name = "9.6,9.9", value_parser = members)]
    sources: Vec<Selection>,
    /// Split these layers' MLPs by neuron
    #[arg(long, value_name = "3,8..10", allow_hyphen_values = true)]
    neurons: Vec<Indices>,
    /// How many of those parts to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let task = context.answered_prompts(&args.prompts, &args.answers, answer_logits())?;
    let model = context.model()?;
    let dims = model.dims();
    let heads =
        Selection::from_iter(args.sources.clone()).members(dims.layers, dims.heads, "head")?;
    let layers = Indices::from_iter(args.neurons.clone()).among(dims.layers, "layer")?;
    let sources = heads.into_iter().map(|(layer, head)| Detail::Sources(layer, head));
    let details: Vec<_> = sources.chain(layers.into_iter().map(Detail::Neurons)).collect();
    let longest = task.iter().map(|example| example.clean.len()).max().unwrap_or(0);
    let parts = details
        .iter()
        .map(|detail| if matches!(detail, Detail::Neurons(_)) { dims.d_mlp } else { longest });
    // Every part is a few figures, and only the `top` are listed with their text.
    let _parts = context.count_list(parts.map(|parts| parts / 6 + args.top.min(parts)).sum())?;
    let found = attribute(model, &task, &details)?;

    output::report(context, json(&found, &details, task.len()), |view| {
        view.append(found.view(&task, &details, args.top, context.tokenizer().ok())?);
        Ok(())
    })
}

fn json(found: &Attribution, details: &[Detail], prompts: usize) -> Value {
    let mut sources = Vec::new();
    let mut neurons = Vec::new();
    for (detail, (effects, weights)) in details.iter().zip(found.details.iter().zip(&found.weights))
    {
        // An MLP's last part is its bias.
        match (*detail, effects.split_last()) {
            (Detail::Sources(layer, head), _) => {
                let head = dotted((layer, head));
                sources.push(json!({"head": head, "effects": effects, "attention": weights}));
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
        "prompts": prompts,
    })
}
