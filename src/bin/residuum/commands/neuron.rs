//! `neuron`: MLPs as key-value memories.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ArgGroup;
use residuum::{Selection, analysis::neurons, report::Figures};
use serde_json::json;

use super::ranked;
use crate::{
    args::{Cutting, Token, dotted, members, numbers::at_least},
    context::Context,
    output,
};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("mode").required(true).args(["neurons", "token", "id", "agreement"])))]
#[command(mut_arg("token", |arg| arg.help("In place of neurons: find those whose values promote this token")))]
pub struct Args {
    /// Neurons, each as layer.neuron; either may be a range
    #[arg(value_name = "L.N", value_parser = members)]
    neurons: Vec<Selection>,
    #[command(flatten)]
    token: Token,
    /// In place of neurons: by layer, how often a value's top token follows its key's top triggers
    #[arg(long, requires = "corpus")]
    agreement: bool,
    /// With --agreement: how many neurons of each layer are sampled
    #[arg(long, value_name = "N", default_value_t = 300, value_parser = at_least(1), conflicts_with_all = ["neurons", "Token"])]
    sample: usize,
    /// Chooses them
    #[arg(long, default_value_t = 0, conflicts_with_all = ["neurons", "Token"])]
    seed: u64,
    /// A text in which to find what triggers the keys
    #[arg(long, value_name = "FILE", conflicts_with = "Token")]
    corpus: Option<PathBuf>,
    #[command(flatten)]
    cutting: Cutting,
    /// How many tokens, contexts or neurons to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    args.cutting.need(args.corpus.as_ref())?;
    if let Some(token) = context.one_token(&args.token)? {
        return promoting(context, token, args.top);
    }
    if let Some(path) = args.corpus.as_ref().filter(|_| args.agreement) {
        return agreement(context, path, args);
    }
    let model = context.model()?;
    let dims = model.dims();
    let chosen =
        Selection::from_iter(args.neurons.clone()).members(dims.layers, dims.d_mlp, "neuron")?;
    // Each context is some tokens long.
    let lists = if args.corpus.is_some() { 6 } else { 2 };
    let _top = context.count_top(lists * chosen.len(), args.top)?;
    let values = chosen.iter().map(|&neuron| neurons::promotes(model, neuron, args.top));
    let values = values.collect::<Result<Vec<_>, _>>()?;
    let keys = match &args.corpus {
        Some(path) => {
            let progress = output::progress("reading");
            let corpus = args.cutting.open(context, path, &progress)?;
            neurons::triggers(context.model()?, &corpus, &chosen, args.top)?
        }
        None => Vec::new(),
    };
    let all = || (0..values.len()).map(|at| (chosen[at], &values[at], keys.get(at)));
    let json = all().map(|(neuron, value, key)| {
        let promotes = ranked::extremes_json(context, value);
        let triggers = key.map(|key| ranked::triggers_json(context, key));
        json!({"neuron": dotted(neuron), "promotes": promotes, "triggers": triggers})
    });
    output::report(context, json!({"neurons": json.collect::<Vec<_>>()}), |view| {
        let tokenizer = context.tokenizer().ok();
        for (neuron @ (layer, index), value, key) in all() {
            let name = format!("neuron {}", dotted(neuron));
            let of = Figures::new().axis("layer", [layer]).axis("neuron", [index]);
            view.extremes(format!("What {name} promotes"), &of, value, tokenizer)?;
            if let Some(key) = key {
                view.triggers(&name, &of, key, tokenizer)?;
            }
        }
        Ok(())
    })
}

fn promoting(context: &Context, token: u32, count: usize) -> Result<()> {
    let dims = context.model()?.dims();
    let _top = context.count_list(count.min(dims.layers * dims.d_mlp))?;
    let found = neurons::promoting(context.model()?, token, count)?;
    let json =
        found.iter().map(|&(neuron, logit)| json!({"neuron": dotted(neuron), "logit": logit}));
    let json =
        json!({"id": token, "token": context.token(token), "neurons": json.collect::<Vec<_>>()});
    output::report(context, json, |view| {
        let figures = (Figures::new().axis("rank", 1..=found.len()))
            .value("layer", found.iter().map(|&((layer, _), _)| layer))?
            .value("neuron", found.iter().map(|&((_, index), _)| index))?
            .value("logit", found.iter().map(|&(_, logit)| logit))?;
        view.add_figures(figures);
        let rows = found.iter().map(|&(neuron, logit)| [dotted(neuron), format!("{logit:+.3}")]);
        view.table(format!("What promotes {}", context.label(token)), ["neuron", "logit"], rows);
        Ok(())
    })
}

fn agreement(context: &Context, path: &Path, args: &Args) -> Result<()> {
    let found = {
        let progress = output::progress("reading");
        let corpus = args.cutting.open(context, path, &progress)?;
        neurons::agreement_with_errors(context.model()?, &corpus, args.sample, args.top, args.seed)?
    };
    let scaled = |name: &str, scale: f64| {
        (Figures::new().axis("layer", 0..found.len()))
            .value(name, found.iter().map(|share| scale * share.mean))?
            .value("error", found.iter().map(|share| share.error.map(|error| scale * error)))
    };
    let figures = scaled("agreement", 1.0)?;
    let json = json!({"agreement": figures.nested("agreement"), "error": figures.nested("error")});
    output::report(context, json, |view| {
        let title =
            format!("How often a value's top token follows its key's top {} triggers", args.top);
        view.lines(title, &scaled("percent", 100.0)?, &["percent"])?;
        view.add_figures(figures);
        Ok(())
    })
}
