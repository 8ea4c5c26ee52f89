//! `attention`: where the heads attend.

use anyhow::{Result, ensure};
use residuum::{
    At, Example, Selection,
    analysis::{attention_between, attention_patterns},
    limits,
    report::View,
};
use serde::Serialize;
use serde_json::json;

use super::ranked;
use crate::{
    args::{Answers, Prompts, counted, dotted},
    context::{Context, only_prompts},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
    /// The heads whose weights are given, each as layer.head or as a whole layer [default: all]
    #[arg(long, value_name = "9.9,5.5", conflicts_with = "to")]
    heads: Vec<Selection>,
    /// For --to: the queries, whose weights are averaged
    #[arg(long, value_name = "POSITIONS", default_value = "last", requires = "to")]
    #[arg(allow_hyphen_values = true)]
    from: At,
    /// Give each head's total weight on these keys, as a mean over the prompts
    #[arg(long, value_name = "POSITIONS", allow_hyphen_values = true)]
    to: Option<At>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    if let Some(to) = &args.to {
        let task = context.answered_prompts(&args.prompts, &Answers::default(), only_prompts())?;
        return between(context, &task, &args.from, to);
    }
    let task = context.prompts(&args.prompts)?;
    ensure!(
        task.len() == 1,
        "patterns are of one prompt; to average over a task, give --to, such as --from last --to IO"
    );
    patterns(context, &task[0], &args.heads)
}

fn between(context: &Context, task: &[Example], from: &At, to: &At) -> Result<()> {
    let found = attention_between(context.model()?, task, from, to, &output::progress("running"))?;
    let json = json!({
        "attention": ranked::means(&found.heads),
        "error": ranked::errors(&found.heads),
        "prompts": task.len(),
    });
    output::report(context, json, |view| {
        let prompts = counted(task.len(), "prompt");
        view.append(found.view(&format!("Attention from {from} to {to}, the mean of {prompts}"))?);
        Ok(())
    })
}

#[derive(Serialize)]
struct Json<'a> {
    tokens: &'a [u32],
    str_tokens: Vec<Option<String>>,
    heads: Vec<String>,
    pattern: Vec<Vec<&'a [f32]>>,
}

fn patterns(context: &Context, example: &Example, heads: &[Selection]) -> Result<()> {
    let model = context.model()?;
    let dims = model.dims();
    let selection =
        if heads.is_empty() { "all".parse()? } else { Selection::from_iter(heads.to_vec()) };
    let heads = selection.members(dims.layers, dims.heads, "head")?;
    let len = example.clean.len();
    let what = "the number of weights, which fewer --heads would lower,";
    limits::check(what, heads.len().saturating_mul(len * (len + 1) / 2), View::ATTENTION_WEIGHTS)?;

    let _figures = context.count_figures(heads.len() * len * len)?;
    let found = attention_patterns(model, example, &heads)?;
    let json = Json {
        tokens: &example.clean,
        str_tokens: ranked::texts(context, &example.clean),
        heads: heads.into_iter().map(dotted).collect(),
        pattern: found.weights.iter().map(|table| table.rows().collect()).collect(),
    };
    output::report(context, json, |view| {
        view.append(found.view(context.tokenizer().ok())?);
        Ok(())
    })
}
