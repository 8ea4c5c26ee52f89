//! `heads`: every head's score as each known kind.

mod maps;

use std::{fmt, path::Path, str::FromStr};

use self::maps::{Map, answer_maps, lookup_maps};
use super::prelude::*;
use crate::{
    Example, Logits, Model, Run, SiteKind,
    analysis::heads::{self, HeadScores, Lookup, Lookups},
    report::PromptLabels,
    text::{Keys, pairs_from_values, read_pairs},
};

/// The memory of one attention weight of the page: in its pattern beside a masked one, in the view,
/// and as text.
const WEIGHT_BYTES: usize = 24;

method! {
    /// Score every head as each known kind of head.
    ///
    /// It gives each score by layer and head: `previous_token`, `duplicate_token`, `induction`,
    /// `copying`, and `positional` with its `offset`. A task and pairs add further ones.
    #[command(
        "heads", Parts, takes(FOR_PROMPTS), each_needs(CHAT, &["prompt", "prompt_file", "task"]),
        example("--task @ioi --html heads.html"),
    )]
    pub struct HeadsRequest {
        prompt: OnePrompt,
        /// Without a prompt: this many random tokens are said twice [default: 50, or what fits]
        #[flag(excludes(OnePrompt::NAMES))]
        length: Option<usize>,
        /// Chooses those tokens
        #[flag(excludes(OnePrompt::NAMES))]
        seed: u64 = 0,
        /// Also score attention to this task's answers, and what each head writes toward them
        task: Option<Records>,
        /// Also rank lookup heads, on this file's pairs of `subject` and `attribute`
        #[flag(needs(&["template"]))]
        pairs: Option<Records>,
        /// The prompt that asks for a subject's attribute, such as 'The capital of {} is'
        #[flag(needs(&["pairs"]))]
        template: Option<Template>,
    }
}

/// A prompt with a gap for a subject. It is typed as `The capital of {} is`.
#[derive(Clone, Debug)]
pub struct Template {
    before: String,
    after: String,
}

impl FromStr for Template {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let [before, after] = text.split("{}").collect::<Vec<_>>()[..] else {
            return Err(Error::Input("expected one {}, where the subject goes".into()));
        };
        Ok(Self { before: before.into(), after: after.into() })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{{}}{}", self.before, self.after)
    }
}

parsed_argument!(Template, Text, "TEXT");

impl HeadsRequest {
    /// What `--key` says of the pairs, and what it says of the task.
    fn keys(&self, workspace: &Workspace) -> (Keys, Keys) {
        let is_for_pairs = |(ours, _): &(String, &str)| {
            self.pairs.is_some()
                && (self.task.is_none() || ["subject", "attribute"].contains(&&**ours))
        };
        let (of_pairs, of_task): (Vec<_>, Vec<_>) =
            workspace.manner().renamed_keys().partition(is_for_pairs);
        (Keys::from_iter(of_pairs), Keys::from_iter(of_task))
    }

    /// The template, filled with each subject of the pairs.
    fn lookups(&self, workspace: &Workspace, keys: &Keys) -> Result<Option<Vec<Lookup>>> {
        let (Some(pairs), Some(Template { before, after })) = (&self.pairs, &self.template) else {
            return Ok(None);
        };
        let pairs = match pairs {
            Records::File(path) => read_pairs(path, keys)?,
            Records::Values(values) => pairs_from_values(values, Path::new("pairs"), keys)?,
        };
        let lookups = Lookups::from_pairs(
            workspace.tokenizer()?,
            before,
            after,
            &pairs,
            workspace.bos()?.is_some(),
        )?;
        workspace.warn(&lookups.warnings);
        Ok(Some(lookups.prompts))
    }

    /// The prompt on which patterns are scored.
    fn example(&self, workspace: &Workspace) -> Result<ReadPrompts> {
        if self.prompt.is_given() {
            let prompts = Prompts { one: self.prompt.clone(), ..Prompts::default() };
            return workspace.examples(&prompts, &Answers::default(), only_prompts());
        }
        let model = workspace.weights()?;
        let fits = (model.dims().context.saturating_sub(1) / 2).min(model.dims().vocab / 3);
        let repeated =
            heads::repeated_tokens(model, self.length.unwrap_or(fits.min(50)), self.seed)?;
        Ok(vec![Example::new(workspace.bos()?.into_iter().chain(repeated).collect::<Vec<_>>())]
            .into())
    }
}

fn run(workspace: &Workspace, request: &HeadsRequest) -> Result<Outcome> {
    // Every file is read and tokenized before the first score is computed.
    let (keys_of_pairs, keys_of_task) = request.keys(workspace);
    let read_task = |task| {
        workspace.tokenize(&workspace.task_file(task, "task", &keys_of_task)?, answer_logits())
    };
    let task = request.task.as_ref().map(read_task).transpose()?;
    let lookups = request.lookups(workspace, &keys_of_pairs)?;
    let prompt = request.example(workspace)?;
    let tokens = prompt.examples[0].clean.clone();
    // Any means are the task's, if there is one.
    let prepared = workspace.prepare(task.clone().map_or(prompt, ReadPrompts::from))?;
    let model = &prepared.model;

    let (dims, most) = (model.dims(), View::ATTENTION_WEIGHTS);
    let weights = heads::with_patterns(model).len() * tokens.len() * (tokens.len() + 1) / 2;
    let wanted = workspace.frontend().wants_page();
    ensure!(
        wanted < Wanted::Yes || weights <= most,
        "the page would hold {weights} attention weights, and the limit is {most}; give a shorter prompt"
    );
    let is_drawn = wanted > Wanted::No && (1..=most).contains(&weights);
    let room = workspace.room(if is_drawn { weights } else { 0 }, WEIGHT_BYTES)?;

    let of_patterns = |model: &Model| heads::scores(model, &tokens);
    let of_task = |model: &Model| {
        task.iter().map(|task| answer_maps(model, task)).collect::<Result<Vec<_>>>()
    };
    let of_pairs = |model: &Model| {
        lookups.iter().map(|prompts| lookup_maps(model, prompts)).collect::<Result<Vec<_>>>()
    };
    let stages: [Stage; 4] = [
        &|model| of_patterns(model).map(drop),
        &|model| heads::copying(model).map(drop),
        &|model| of_task(model).map(drop),
        &|model| of_pairs(model).map(drop),
    ];
    let (scores, maps) = workspace.in_stages(model, &stages, || {
        let scores = of_patterns(model)?;
        let mut maps = vec![
            Map::new("previous_token", "Previous token", &scores.previous_token),
            Map::new("duplicate_token", "Duplicate token", &scores.duplicate_token),
            Map::new("induction", "Induction", &scores.induction),
            Map::new("copying", "Copying", &heads::copying(model)?),
        ];
        maps.extend(
            of_task(model)?.into_iter().flatten().chain(of_pairs(model)?.into_iter().flatten()),
        );
        Ok((scores, maps))
    })?;
    let attending = heads::with_patterns(model);
    if attending.iter().any(|&(layer, head)| scores.induction[layer][head].is_nan()) {
        workspace.warn([
            "no token of the prompt repeats, so there are no duplicate-token or induction scores",
        ]);
    }

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = prepared.outcome();
    outcome.set_tokens(&tokens, tokenizer);
    if request.prompt.is_given() {
        outcome.view.about_prompts(&PromptLabels::new(&[Example::new(&*tokens)], tokenizer));
    } else {
        outcome.view.about("prompt", format!("{} random tokens, said twice", tokens.len() / 2));
    }
    if is_drawn {
        drop(room);
        show_patterns(&mut outcome.view, model, &tokens, tokenizer)?;
    }
    let every_head = Figures::by_head(dims.layers, dims.heads);
    maps.iter().try_for_each(|map| map.show(&mut outcome.view, &every_head))?;
    let figures = (maps.iter().try_fold(every_head, |figures, map| map.add_to(figures))?)
        .value("positional", scores.positional.concat())?
        .value("offset", scores.offset.concat())?;
    list_positional(&mut outcome.view, &scores, &figures);
    outcome.add_figures(figures);
    Ok(outcome)
}

/// Lists the ten heads that attend most to one distance back.
fn list_positional(view: &mut View, scores: &HeadScores, figures: &Figures) {
    let mut heads = Vec::new();
    for (layer, scores) in scores.positional.iter().enumerate() {
        heads.extend(scores.iter().enumerate().map(|(head, &score)| (layer, head, score)));
    }
    heads.retain(|(.., score)| score.is_finite());
    heads.sort_by(|(.., a), (.., b)| b.total_cmp(a));
    let row = |(layer, head, score): (usize, usize, f64)| {
        [dotted((layer, head)), scores.offset[layer][head].to_string(), format!("{score:.3}")]
    };
    let columns = ["head", "positions back", "attention"];
    view.table_of(figures, "Positional heads", columns, heads.into_iter().take(10).map(row));
}

fn show_patterns(
    view: &mut View,
    model: &Model,
    tokens: &[u32],
    tokenizer: Option<&Tokenizer>,
) -> Result<()> {
    let sites = Vec::from_iter(model.sites_of(SiteKind::Pattern));
    let output = model.run(Run::new(tokens).read_all(sites.clone()).logits(Logits::None))?;
    let heads = heads::with_patterns(model);
    let texts: Vec<_> = tokens.iter().map(|&id| piece_of(tokenizer, id)).collect();
    view.attention(&texts, &heads, |index, query, key| {
        let (layer, head) = heads[index];
        let table = &output.reads()[sites.partition_point(|site| site.layer() < Some(layer))];
        table[query][head * tokens.len() + key]
    })
}
