//! `heads`: every head's score as each known kind.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use residuum::{
    SiteKind,
    analysis::{
        attribute,
        heads::{self, Lookup, LookupScore},
    },
    text::read_pairs,
};
use serde_json::json;

use super::ranked;
use crate::{args::Prompt, context::Context, output, view::Section};

/// The most attention weights in a page: about 60 MB.
const PAGE_WEIGHTS: usize = 25_000_000;

#[derive(clap::Args)]
#[command(mut_group("Prompt", |group| group.required(false)))]
pub struct Args {
    #[command(flatten)]
    prompt: Prompt,
    /// Without a prompt: this many random tokens are said twice [default: 50, or what fits]
    #[arg(long, value_name = "N", conflicts_with = "Prompt")]
    length: Option<usize>,
    /// Chooses those tokens
    #[arg(long, default_value_t = 0, conflicts_with = "Prompt")]
    seed: u64,
    /// Also score attention to this task's answers, and what each head writes toward them
    #[arg(long, value_name = "FILE")]
    task: Option<PathBuf>,
    /// Also rank lookup heads, on this file's pairs of `subject` and `attribute`
    #[arg(long, value_name = "FILE", requires = "template")]
    pairs: Option<PathBuf>,
    /// The prompt that asks for a subject's attribute, such as 'The capital of {} is'
    #[arg(long, value_name = "TEXT", requires = "pairs")]
    template: Option<String>,
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let (model, tokens) = (context.model()?, tokens(context, args)?);
    let weights = model.dims().layers * model.dims().heads * tokens.len() * (tokens.len() + 1) / 2;
    ensure!(
        context.global.html.is_none() || weights <= PAGE_WEIGHTS,
        "the page would hold {weights} attention weights, and the limit is {PAGE_WEIGHTS}; give a shorter prompt"
    );
    let mut asked = Vec::new();
    if let Some(path) = &args.task {
        let task = context.task(path, true)?;
        super::attribute::warn_of_missing_foils(&task);
        asked.push((
            "answer_attention",
            "Attention to the answer",
            heads::attention_to_answer(model, &task)?,
        ));
        asked.push((
            "answer_effect",
            "Direct effect on the answer",
            attribute(model, &task, &[])?.heads,
        ));
    }
    if let Some((path, template)) = args.pairs.as_ref().zip(args.template.as_ref()) {
        let found = lookup(context, path, template)?;
        let table = |field: fn(&LookupScore) -> f64| {
            found.iter().map(|layer| layer.iter().map(field).collect()).collect()
        };
        asked.extend([
            ("lookup_attention", "Lookup: attention to the subject", table(|own| own.attention)),
            (
                "lookup_accuracy",
                "Lookup: subjects whose attribute it writes",
                table(|own| own.accuracy),
            ),
            ("lookup", "Lookup: the product of the two", table(|own| own.score)),
        ]);
    }
    let scores = heads::scores(model, &tokens)?;
    if scores.induction.iter().flatten().any(|score| score.is_nan()) {
        output::notice(
            "warning",
            "no token of the prompt repeats, so there are no duplicate-token or induction scores",
        );
    }
    let mut tables = vec![
        ("previous_token", "Previous token", scores.previous_token),
        ("duplicate_token", "Duplicate token", scores.duplicate_token),
        ("induction", "Induction", scores.induction),
        ("copying", "Copying", heads::copying(model)?),
    ];
    tables.extend(asked);

    let mut json =
        json!({"tokens": tokens, "positional": scores.positional, "offset": scores.offset});
    tables.iter().for_each(|(key, _, table)| json[*key] = json!(table));
    output::report(context, json, |view| {
        if context.global.html.is_some() && weights > 0 {
            view.add(attention(context, &tokens)?);
        }
        tables.iter().for_each(|(_, title, table)| view.heads(*title, table));
        let (all, width) = (scores.positional.concat(), model.dims().heads);
        let mut order: Vec<usize> = (0..all.len()).filter(|&head| all[head].is_finite()).collect();
        order.sort_by(|&a, &b| all[b].total_cmp(&all[a]));
        let rows = order.into_iter().take(10).map(|index| {
            let (layer, head) = (index / width, index % width);
            [
                format!("{layer}.{head}"),
                scores.offset[layer][head].to_string(),
                format!("{:.3}", all[index]),
            ]
        });
        view.table("Positional heads", ["head", "positions back", "attention"], rows);
        Ok(())
    })
}

fn tokens(context: &Context, args: &Args) -> Result<Vec<u32>> {
    if args.prompt.is_given() {
        return context.prompt(&args.prompt);
    }
    let model = context.model()?;
    let fits = (model.dims().context.saturating_sub(1) / 2).min(model.dims().vocab / 3);
    let repeated = heads::repeated_tokens(model, args.length.unwrap_or(fits.min(50)), args.seed)?;
    Ok(context.bos()?.into_iter().chain(repeated).collect())
}

fn lookup(context: &Context, path: &Path, template: &str) -> Result<Vec<Vec<LookupScore>>> {
    let (pairs, tokenizer) = (read_pairs(path)?, context.tokenizer()?);
    let [before, after] = template.split("{}").collect::<Vec<_>>()[..] else {
        anyhow::bail!("--template needs one {{}}, where the subject goes");
    };
    let mut starts = HashMap::new();
    let prompt = |(subject, attribute): &(String, String)| {
        let (text, span) =
            (format!("{before}{subject}{after}"), before.len()..before.len() + subject.len());
        let (tokens, mut spans) = tokenizer.encode_spans(&text, context.global.bos, [span])?;
        let answer = tokenizer.encode_continuation(&format!(" {}", attribute.trim()))?;
        ensure!(!answer.is_empty(), "{subject:?} has no attribute");
        if let Some(other) =
            starts.insert(answer[0], attribute.clone()).filter(|own| own != attribute)
        {
            output::notice(
                "warning",
                &format!(
                    "{other:?} and {attribute:?} have the same first token, so they count as one"
                ),
            );
        }
        Ok(Lookup::new(tokens, spans.remove(0), answer[0]))
    };
    Ok(heads::lookup(context.model()?, &pairs.iter().map(prompt).collect::<Result<Vec<_>>>()?)?)
}

fn attention(context: &Context, tokens: &[u32]) -> Result<Section> {
    let (model, len) = (context.model()?, tokens.len());
    let (trace, mut heads, mut weights) = (model.trace(tokens)?, Vec::new(), Vec::new());
    for layer in 0..model.dims().layers {
        let pattern = trace.activations(SiteKind::Pattern.at(layer))?;
        for head in 0..model.dims().heads {
            let rows = pattern.rows().enumerate().map(|(query, row)| {
                row[head * len..][..=query]
                    .iter()
                    .map(|weight| (weight * 1000.0).round() as u16)
                    .collect()
            });
            heads.push(format!("{layer}.{head}"));
            weights.push(rows.collect());
        }
    }
    Ok(Section::Attention { tokens: ranked::pieces(context, tokens), heads, weights })
}
