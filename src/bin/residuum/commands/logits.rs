//! `logits`: the model's prediction.

use anyhow::Result;
use residuum::{
    Example, Logits, Model, Output, Run,
    analysis::Ranked,
    report::{Figures, View},
    top_tokens,
};
use serde::Serialize;
use serde_json::Value;

use super::ranked;
use crate::{args::Prompts, context::Context, output};

/// The memory of a prompt's token in the result.
const PROMPT_TOKEN_BYTES: usize = 128;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
    /// How many tokens to list
    #[arg(long, value_name = "K", default_value_t = 10)]
    top: usize,
    /// Report every position of one prompt: its likeliest token, or with --json all its logits
    #[arg(long, conflicts_with = "task")]
    all: bool,
}

/// What the model makes of one prompt.
struct Prediction<'a> {
    tokens: &'a [u32],
    top: Ranked,
    log_sum: f64,
    /// Under `--all`, the output with each position's logits.
    whole: Option<Output>,
}

#[derive(Serialize)]
struct Json<'a> {
    tokens: &'a [u32],
    str_tokens: Vec<Option<String>>,
    top: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logits: Option<Vec<&'a [f32]>>,
}

#[derive(Serialize)]
struct JsonOfTask<'a> {
    prompts: usize,
    per_prompt: Vec<Json<'a>>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let task = context.prompts(&args.prompts)?;
    let model = context.model()?;
    let wanted = if args.all { Logits::All } else { Logits::Last };
    let _top = context.count_top(task.len(), args.top)?;
    let tokens: usize = task.iter().map(|example| example.clean.len()).sum();
    // The first pass is refused if it does not fit beside the listing.
    let _listing = model.count_memory(tokens * PROMPT_TOKEN_BYTES);
    let mut found = Vec::new();
    model.run_each(
        task.iter().map(|example| Run::of(example).logits(wanted)),
        |index, output| {
            found.push(Prediction::new(model, &task[index], output, args)?);
            Ok(())
        },
    )?;

    if args.prompts.task.is_none() {
        let show = |view: &mut View| found[0].show(view, context, Figures::new());
        return output::report(context, found[0].json(context), |view| show(view));
    }
    let per_prompt = found.iter().map(|prediction| prediction.json(context)).collect();
    output::report(context, JsonOfTask { prompts: task.len(), per_prompt }, |view| {
        let mut numbered = found.iter().enumerate();
        numbered.try_for_each(|(index, own)| {
            own.show(view, context, Figures::new().axis("prompt", [index]))
        })
    })
}

impl<'a> Prediction<'a> {
    fn new(
        model: &Model,
        example: &'a Example,
        output: Output,
        args: &Args,
    ) -> residuum::Result<Self> {
        let logits = output.logits();
        let last = &logits[logits.positions() - 1];
        Ok(Self {
            tokens: &example.clean,
            top: top_tokens(last, args.top)?,
            log_sum: model.kernels().log_sum_exp(last),
            whole: args.all.then_some(output),
        })
    }

    fn probability(&self, logit: f32) -> f64 {
        (f64::from(logit) - self.log_sum).exp()
    }

    fn json(&self, context: &Context) -> Json<'_> {
        Json {
            tokens: self.tokens,
            str_tokens: ranked::texts(context, self.tokens),
            top: ranked::with_probabilities(context, &self.top, self.log_sum),
            logits: self.whole.as_ref().map(|output| output.logits().rows().collect()),
        }
    }

    /// `of` tells its figures from those of other prompts.
    fn show(&self, view: &mut View, context: &Context, of: Figures) -> Result<()> {
        let labels = context.labels(self.tokens);
        match self.whole.as_ref().map(Output::logits) {
            Some(logits) => {
                let row = |(position, (label, logits)): (usize, (String, &[f32]))| {
                    let (id, logit) = top_tokens(logits, 1)?[0];
                    Ok([position.to_string(), label, context.label(id), format!("{logit:.3}")])
                };
                let rows = labels.into_iter().zip(logits.rows()).enumerate().map(row);
                let rows = rows.collect::<Result<Vec<_>>>()?;
                view.table("", ["position", "token", "likeliest next", "logit"], rows);
            }
            None => view.text(labels.join(" ")),
        }
        let row = |&(id, logit): &(u32, f32)| {
            let probability = format!("{:.4}", self.probability(logit));
            [id.to_string(), format!("{logit:.3}"), probability, context.label(id)]
        };
        view.table("", ["id", "logit", "probability", "token"], self.top.iter().map(row));

        let top = || self.top.iter();
        view.add_figures(
            (of.axis("rank", 1..=self.top.len()))
                .value("id", top().map(|&(id, _)| id))?
                .value("token", top().map(|&(id, _)| context.token(id)))?
                .value("logit", top().map(|&(_, logit)| logit))?
                .value("probability", top().map(|&(_, logit)| self.probability(logit)))?,
        );
        Ok(())
    }
}
