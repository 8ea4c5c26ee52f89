//! `lens`: the prediction after each layer.

use anyhow::{Result, ensure};
use residuum::{
    At, Columns, Figure,
    analysis::{Prediction, lens, track, view_of_lens},
    text::{Need, prompt_warnings},
};
use serde_json::{Value, json};

use super::ranked;
use crate::{
    args::{Answers, Prompts, Token},
    context::{Context, only_prompts, warn},
    output,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
    /// How many tokens to list after each layer
    #[arg(long, value_name = "K", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(conflicts_with = "task")]
    top: u16,
    /// Give the rank and probability of this token, with any leading space [default for a task: each prompt's answer]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    track: Option<String>,
    /// The same, for a token's id
    #[arg(long, value_name = "N", conflicts_with = "track")]
    track_id: Option<u32>,
    /// The positions at which it is tracked, a column each [default: all of one prompt, or a task's last]
    #[arg(long, value_name = "POSITIONS", allow_hyphen_values = true)]
    at: Option<Columns>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let token = context.one_token(&Token { token: args.track.clone(), id: args.track_id })?;
    let is_task = args.prompts.task.is_some();
    let is_tracking = is_task || token.is_some();
    ensure!(is_tracking || args.at.is_none(), "--at goes with --track or --task");
    let answers = if is_task && token.is_none() { Need::Required } else { Need::Unused };
    let options = only_prompts().answers(answers);
    let task = context.answered_prompts(&args.prompts, &Answers::default(), options)?;
    let (model, tokenizer) = (context.model()?, context.tokenizer().ok());

    if let Some((prompt, answer)) = args.prompts.one.prompt.as_ref().zip(args.track.as_ref())
        && !context.global.tokenizing.chat
    {
        // The prompt's own slips have been named already.
        let known = prompt_warnings(prompt, None);
        warn(prompt_warnings(prompt, Some(answer)).iter().filter(|slip| !known.contains(slip)));
    }

    let tokens = &task[0].clean;
    let shown = if is_task { 0 } else { model.dims().layers * tokens.len() };
    let _predictions = context.count_list(shown + shown / 3)?;
    let _top = context.count_top(if is_task { 0 } else { model.dims().layers }, args.top.into())?;
    let predictions = (!is_task).then(|| lens(model, tokens, args.top.into())).transpose()?;
    let mut json = match &predictions {
        Some(predictions) => predictions_json(context, tokens, predictions),
        None => json!({"prompts": task.len()}),
    };
    let columns = args.at.clone().unwrap_or(if is_task { At::last() } else { At::All }.into());
    let tracked =
        is_tracking.then(|| track(model, &task, token, &columns, &output::progress("running")));
    let tracked = tracked.transpose()?;
    if let Some(tracked) = &tracked {
        json["rank"] = ranks_json(&tracked.rank, task.len());
        json["probability"] = ranked::means(&tracked.probability).into();
        if is_task {
            json["rank_error"] = ranked::errors(&tracked.rank).into();
            json["probability_error"] = ranked::errors(&tracked.probability).into();
        }
    }
    output::report(context, json, |view| {
        if let Some(tracked) = &tracked {
            view.append(tracked.view(token, &task, tokenizer)?);
        } else if let Some(predictions) = &predictions {
            view.append(view_of_lens(predictions, tokens, tokenizer)?);
        }
        Ok(())
    })
}

fn predictions_json(context: &Context, tokens: &[u32], predictions: &[Vec<Prediction>]) -> Value {
    let first = |prediction: &Prediction, count: usize| {
        let top = &prediction.top[..count.min(prediction.top.len())];
        ranked::with_probabilities(context, top, prediction.log_sum)
    };
    let last = |layer: &Vec<Prediction>| first(&layer[tokens.len() - 1], usize::MAX);
    let best =
        |layer: &Vec<Prediction>| layer.iter().flat_map(|own| first(own, 1)).collect::<Value>();
    json!({
        "tokens": tokens,
        "str_tokens": ranked::texts(context, tokens),
        "layers": predictions.iter().map(last).collect::<Vec<_>>(),
        "positions": predictions.iter().map(best).collect::<Vec<_>>(),
    })
}

/// The ranks on one prompt are whole numbers.
fn ranks_json(ranks: &[Vec<Figure>], prompts: usize) -> Value {
    let number = |rank: &Figure| match prompts == 1 && rank.mean.fract() == 0.0 {
        true => Value::from(rank.mean as u64),
        false => rank.mean.into(),
    };
    ranks.iter().map(|layer| layer.iter().map(number).collect::<Value>()).collect()
}
