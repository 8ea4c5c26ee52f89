//! `heads`: every head's score as each known kind.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use residuum::{
    Example, Logits, Model, Run, SiteKind,
    analysis::{
        attribute,
        heads::{self, Lookup, LookupScore, Lookups},
    },
    report::{Figures, PromptLabels, View},
    text::{Keys, read_pairs_with},
};
use serde_json::json;

use crate::{
    args::Prompt,
    context::{Context, warn},
    output,
};

const PAGE_WEIGHTS: usize = View::ATTENTION_WEIGHTS;
/// The memory of one of those weights: in its pattern beside a masked one, in the view, and as text.
const WEIGHT_BYTES: usize = 24;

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
    #[arg(long, value_name = "TEXT", requires = "pairs", value_parser = template)]
    template: Option<Template>,
}

/// A prompt, cut where the subject goes.
#[derive(Clone)]
struct Template {
    before: String,
    after: String,
}

fn template(text: &str) -> Result<Template, &'static str> {
    match text.split("{}").collect::<Vec<_>>()[..] {
        [before, after] => Ok(Template { before: before.into(), after: after.into() }),
        _ => Err("expected one {}, where the subject goes"),
    }
}

/// What `--key` says of the pairs, and what it says of the task.
fn split_keys(context: &Context, args: &Args) -> (Keys, Keys) {
    let is_for_pairs = |(ours, _): &(String, String)| {
        args.pairs.is_some() && (args.task.is_none() || ["subject", "attribute"].contains(&&**ours))
    };
    let (of_pairs, of_task): (Vec<_>, Vec<_>) =
        context.global.key.iter().cloned().partition(is_for_pairs);
    (Keys::from_iter(of_pairs), Keys::from_iter(of_task))
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    // Every file is read and tokenized before the first score is computed.
    let (keys_of_pairs, keys_of_task) = split_keys(context, args);
    let read_task =
        |path: &PathBuf| context.examples(&context.task_file(path, &keys_of_task)?, true);
    let task = args.task.as_ref().map(read_task).transpose()?;
    let pairs = args.pairs.as_ref().zip(args.template.as_ref());
    let lookups = pairs.map(|(path, template)| lookups(context, path, &keys_of_pairs, template));
    let lookups = lookups.transpose()?;
    let tokens = tokens(context, args)?;
    let model = context.model()?;
    let weights = model.dims().layers * model.dims().heads * tokens.len() * (tokens.len() + 1) / 2;
    ensure!(
        context.global.html.is_none() || weights <= PAGE_WEIGHTS,
        "the page would hold {weights} attention weights, and the limit is {PAGE_WEIGHTS}; give a shorter prompt"
    );
    // The page's place is kept until it is drawn, so that one which cannot fit is refused now.
    let page =
        model.count_memory(context.global.html.as_ref().map_or(0, |_| weights * WEIGHT_BYTES));
    let scores = heads::scores(model, &tokens)?;
    let lookup_scores = lookups.map(|prompts| heads::lookup(model, &prompts)).transpose()?;
    if scores.induction.iter().flatten().any(|score| score.is_nan()) {
        output::warning(
            "no token of the prompt repeats, so there are no duplicate-token or induction scores",
        );
    }
    let mut maps = vec![
        Map::new("previous_token", "Previous token", &scores.previous_token),
        Map::new("duplicate_token", "Duplicate token", &scores.duplicate_token),
        Map::new("induction", "Induction", &scores.induction),
        Map::new("copying", "Copying", &heads::copying(model)?),
    ];
    if let Some(task) = task {
        maps.extend(answer_maps(model, &task)?);
    }
    maps.extend(lookup_scores.iter().flat_map(|scores| lookup_maps(&scores.concat())));

    let every_head = Figures::by_head(model.dims().layers, model.dims().heads);
    let figures = maps.iter().try_fold(every_head.clone(), |figures, map| map.add_to(figures))?;
    let figures = (figures.value("positional", scores.positional.concat())?)
        .value("offset", scores.offset.concat())?;
    let mut json = json!({"tokens": tokens, "str_tokens": super::ranked::texts(context, &tokens)});
    for name in figures.names() {
        json[name] = json!(figures.nested(name));
    }
    output::report(context, json, |view| {
        if args.prompt.is_given() {
            view.about_prompts(&PromptLabels::new(
                &[Example::new(&*tokens)],
                context.tokenizer().ok(),
            ));
        } else {
            view.about("prompt", format!("{} random tokens, said twice", tokens.len() / 2));
        }
        if context.global.html.is_some() && weights > 0 {
            drop(page);
            attention(view, context, &tokens)?;
        }
        for map in &maps {
            let figures = map.add_to(every_head.clone())?;
            view.heat_map(map.title, &figures, map.key)?;
            view.largest(&figures, map.key)?;
        }
        positional_heads(view, &scores, &figures);
        view.add_figures(figures);
        Ok(())
    })
}

/// One score of every head, in the order of the pass.
struct Map {
    key: &'static str,
    title: &'static str,
    values: Vec<f64>,
    /// For a mean over prompts, its standard errors.
    errors: Option<Vec<Option<f64>>>,
}

impl Map {
    fn new(key: &'static str, title: &'static str, by_layer: &[Vec<f64>]) -> Self {
        Self { key, title, values: by_layer.concat(), errors: None }
    }

    fn add_to(&self, figures: Figures) -> residuum::Result<Figures> {
        let figures = figures.value(self.key, self.values.iter().copied())?;
        match &self.errors {
            Some(errors) => figures.value(&format!("{}_error", self.key), errors.iter().copied()),
            None => Ok(figures),
        }
    }
}

fn answer_maps(model: &Model, task: &[Example]) -> Result<[Map; 2]> {
    let attention = heads::answer_attention(model, task)?.concat();
    let shares = attribute(model, task, &[])?;
    Ok([
        Map {
            key: "answer_attention",
            title: "Attention to the answer",
            values: attention.iter().map(|head| head.mean).collect(),
            errors: Some(attention.iter().map(|head| head.error).collect()),
        },
        Map {
            key: "answer_effect",
            title: "Direct effect on the answer",
            values: shares.heads.concat(),
            errors: Some(match shares.error {
                Some(errors) => errors.heads.concat().into_iter().map(Some).collect(),
                None => vec![None; attention.len()],
            }),
        },
    ])
}

fn lookup_maps(scores: &[LookupScore]) -> [Map; 3] {
    [
        Map {
            key: "lookup_attention",
            title: "Lookup: attention to the subject",
            values: scores.iter().map(|head| head.attention).collect(),
            errors: Some(scores.iter().map(|head| Some(head.attention_error)).collect()),
        },
        Map {
            key: "lookup_accuracy",
            title: "Lookup: subjects whose attribute it writes",
            values: scores.iter().map(|head| head.accuracy).collect(),
            errors: Some(scores.iter().map(|head| Some(head.accuracy_error)).collect()),
        },
        Map {
            key: "lookup",
            title: "Lookup: the product of the two",
            values: scores.iter().map(|head| head.score).collect(),
            errors: None,
        },
    ]
}

/// Lists the ten heads that attend most to one distance back.
fn positional_heads(view: &mut View, scores: &heads::Scores, figures: &Figures) {
    let mut heads = Vec::new();
    for (layer, scores) in scores.positional.iter().enumerate() {
        heads.extend(scores.iter().enumerate().map(|(head, &score)| (layer, head, score)));
    }
    heads.retain(|(.., score)| score.is_finite());
    heads.sort_by(|(.., a), (.., b)| b.total_cmp(a));
    let rows = heads.into_iter().take(10).map(|(layer, head, score)| {
        [format!("{layer}.{head}"), scores.offset[layer][head].to_string(), format!("{score:.3}")]
    });
    view.table_of(figures, "Positional heads", ["head", "positions back", "attention"], rows);
}

fn tokens(context: &Context, args: &Args) -> Result<Vec<u32>> {
    if args.prompt.is_given() {
        return context.prompt(&args.prompt);
    }
    let model = context.model()?;
    let fits = (model.dims().context.saturating_sub(1) / 2).min(model.dims().vocab / 3);
    let repeated = heads::repeated_tokens(model, args.length.unwrap_or(fits.min(50)), args.seed)?;
    let example = Example::new(context.bos()?.into_iter().chain(repeated).collect::<Vec<_>>());
    context.prepare_for(std::slice::from_ref(&example))?;
    Ok(example.clean)
}

/// The template, filled with each subject of a file of pairs.
fn lookups(
    context: &Context,
    path: &Path,
    keys: &Keys,
    template: &Template,
) -> Result<Vec<Lookup>> {
    let pairs = read_pairs_with(path, keys)?;
    let Template { before, after } = template;
    let lookups =
        Lookups::from_pairs(context.tokenizer()?, before, after, &pairs, context.global.bos)?;
    warn(&lookups.warnings);
    Ok(lookups.prompts)
}

fn attention(view: &mut View, context: &Context, tokens: &[u32]) -> Result<()> {
    let model = context.model()?;
    let layers = 0..model.dims().layers;
    let sites = layers.clone().map(|layer| SiteKind::Pattern.at(layer));
    let output = model.run(Run::new(tokens).read_all(sites).logits(Logits::None))?;
    let patterns = output.reads();
    let heads: Vec<_> =
        layers.flat_map(|layer| (0..model.dims().heads).map(move |head| (layer, head))).collect();
    let text = |&id: &u32| context.token(id).unwrap_or_else(|| format!(" #{id}"));
    Ok(view.attention(
        &tokens.iter().map(text).collect::<Vec<_>>(),
        &heads,
        |index, query, key| {
            let (layer, head) = heads[index];
            patterns[layer][query][head * tokens.len() + key]
        },
    )?)
}
