//! `attribute`: the residual sum's terms, by their direct effect on the answer.

use std::path::{Path, PathBuf};

use anyhow::Result;
use residuum::{
    Example,
    analysis::{Detail, attribute},
    text::TaskFile,
};
use serde_json::json;

use crate::{
    args::{counted, member, trimmed},
    context::Context,
    output,
    view::Heat,
};

#[derive(clap::Args)]
pub struct Args {
    /// A file of prompts with answers, or a built-in task such as @ioi
    #[arg(
        long,
        value_name = "FILE",
        required_unless_present = "prompt",
        conflicts_with = "prompt"
    )]
    task: Option<PathBuf>,
    /// One prompt, in place of a task
    #[arg(long, value_name = "TEXT", requires = "answer", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// That prompt's answer: one token, with any leading space
    #[arg(long, value_name = "TEXT", requires = "prompt", allow_hyphen_values = true)]
    answer: Option<String>,
    /// A token whose logit is subtracted from the answer's
    #[arg(long, value_name = "TEXT", requires = "prompt", allow_hyphen_values = true)]
    foil: Option<String>,
    /// Split these heads' parts by source position
    #[arg(long, value_name = "9.6,9.9", value_delimiter = ',', value_parser = member)]
    sources: Vec<(usize, usize)>,
    /// Split these layers' MLPs by neuron
    #[arg(long, value_name = "3,4", value_delimiter = ',', value_parser = trimmed::<usize>)]
    neurons: Vec<usize>,
    /// How many of those parts to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
}

fn task(context: &Context, args: &Args) -> Result<Vec<Example>> {
    if let Some(path) = &args.task {
        return context.task(path, true);
    }
    let row = json!({"clean": args.prompt, "answer": args.answer, "foil": args.foil});
    context.examples(&TaskFile::parse(&row.to_string(), Path::new("--prompt"))?, true)
}

pub fn warn_of_missing_foils(task: &[Example]) {
    if task.iter().any(|example| example.foils.is_empty()) {
        output::notice(
            "warning",
            "without a foil, a part includes what it adds to every logit alike, which changes no prediction",
        );
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let task = task(context, args)?;
    warn_of_missing_foils(&task);
    let sources = args.sources.iter().map(|&(layer, head)| Detail::Sources(layer, head));
    let details: Vec<_> =
        sources.chain(args.neurons.iter().copied().map(Detail::Neurons)).collect();
    let found = attribute(context.model()?, &task, &details)?;

    let mut parts = found.details.iter().zip(&found.weights);
    let sources: Vec<_> = args.sources.iter().zip(&mut parts).collect();
    // An MLP's last part is its bias.
    let neurons: Vec<_> = (args.neurons.iter().zip(parts))
        .filter_map(|(layer, (effects, values))| {
            Some((layer, effects.split_last()?, values.split_last()?.1))
        })
        .collect();
    let json = json!({
        "total": found.total, "embed": found.embed, "heads": found.heads, "mlps": found.mlps, "bias": found.bias,
        "sources": sources.iter().map(|((layer, head), (effects, attention))| {
            json!({"head": format!("{layer}.{head}"), "effects": effects, "attention": attention})
        }).collect::<Vec<_>>(),
        "neurons": neurons.iter().map(|(layer, (bias, effects), activations)| {
            json!({"layer": layer, "effects": effects, "activations": activations, "bias": bias})
        }).collect::<Vec<_>>(),
    });
    output::report(context, json, |view| {
        let (heads, mlps) =
            (found.heads.concat().iter().sum::<f64>(), found.mlps.iter().sum::<f64>());
        view.text(format!(
            "Total {:.4} = embedding {:+.4}, heads {heads:+.4}, MLPs {mlps:+.4}, biases {:+.4}; the mean of {}",
            found.total, found.embed, found.bias, counted(task.len(), "prompt")
        ));
        let table =
            found.heads.iter().zip(&found.mlps).map(|(heads, mlp)| [&heads[..], &[*mlp]].concat());
        let mut map =
            Heat::of("Direct effect on the answer", "L\\head", &table.collect::<Vec<_>>());
        map.columns.last_mut().into_iter().for_each(|last| *last = "mlp".into());
        view.ranked(map, ".");

        let largest = |effects: &[f64]| {
            let mut order: Vec<usize> = (0..effects.len()).collect();
            order.sort_by(|&a, &b| effects[b].abs().total_cmp(&effects[a].abs()));
            order.into_iter().take(args.top)
        };
        for ((layer, head), (effects, weights)) in sources {
            let token =
                |at: usize| task[0].clean.get(at).map(|&id| context.label(id)).unwrap_or_default();
            let row = |at: usize| {
                [
                    at.to_string(),
                    format!("{:.3}", weights[at]),
                    format!("{:+.4}", effects[at]),
                    token(at),
                ]
            };
            let columns = ["position", "attention", "effect", "in the first prompt"];
            view.table(
                format!("Head {layer}.{head} by source"),
                columns,
                largest(effects).map(row),
            );
        }
        for (layer, (bias, effects), values) in neurons {
            let row = |at: usize| {
                [
                    format!("{layer}.{at}"),
                    format!("{:.3}", values[at]),
                    format!("{:+.4}", effects[at]),
                ]
            };
            let title = format!("MLP {layer} by neuron; its bias adds {bias:+.4}");
            view.table(title, ["neuron", "activation", "effect"], largest(effects).map(row));
        }
        Ok(())
    })
}
