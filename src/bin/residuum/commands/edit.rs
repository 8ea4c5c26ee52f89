//! `edit`: facts, or one neuron's value, written into the weights.

mod measures;

use std::{ops::Range, path::PathBuf, time::Instant};

use anyhow::{Result, anyhow, ensure};
use clap::{ArgGroup, ValueEnum};
use residuum::{
    Indices,
    analysis::{
        edit::{self, Edit, Editing, Editor, Method},
        neurons,
    },
    limits,
    text::{Fact, read_vector},
};
use serde_json::json;

use self::measures::Trial;
use crate::{
    args::{
        Cutting, member,
        numbers::{self, between, finite, not_negative, positive},
    },
    context::{Context, warn},
    output,
};

/// The corpus's tokens that are read unless the user says, and the most that perplexity is measured on.
const TOKENS: usize = 50_000;
const HELD_OUT: usize = 2048;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("what").required(true).args(["facts", "prompt", "neuron"])))]
#[command(group(ArgGroup::new("new_value").args(["scale", "value"]).conflicts_with_all(["facts", "prompt"])))]
#[command(group(ArgGroup::new("how").multiple(true).conflicts_with("neuron").args(["method", "layers", "steps", "reach", "caution", "seed", "cache"])))]
#[command(mut_arg("max_tokens", |arg| arg.help(format!("Read only this many of the corpus's tokens [default: {TOKENS}]"))))]
pub struct Args {
    /// A file of facts: CounterFact's, zsRE's, or records of `prompt`, `subject` and `target_new`
    #[arg(long, value_name = "FILE", requires = "corpus")]
    facts: Option<PathBuf>,
    /// Take only these of that file's records, counted from 0, such as 0..100
    #[arg(long, value_name = "START..END", value_parser = numbers::range, conflicts_with_all = ["prompt", "neuron"])]
    records: Option<Range<usize>>,
    /// One fact's prompt, with its subject or {} in it
    #[arg(long, value_name = "TEXT", requires_all = ["subject", "target", "corpus"])]
    prompt: Option<String>,
    /// That fact's subject
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["facts", "neuron"])]
    subject: Option<String>,
    /// What the prompt should go on with
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["facts", "neuron"])]
    target: Option<String>,
    /// What it should no longer go on with [default: the likeliest token]
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["facts", "neuron"])]
    old: Option<String>,
    /// In place of facts: change this neuron's value vector
    #[arg(long, value_name = "L.N", value_parser = member, requires = "new_value")]
    neuron: Option<(usize, usize)>,
    /// Multiply that vector by this
    #[arg(long, allow_negative_numbers = true, value_parser = finite)]
    scale: Option<f32>,
    /// Set it to this vector: a JSON list, .npy or safetensors
    #[arg(long, value_name = "FILE")]
    value: Option<PathBuf>,
    /// Text for the keys' statistics. The end of what is read is held out, for perplexity
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    #[command(flatten)]
    cutting: Cutting,
    /// [default: rome for one fact, memit for several]
    #[arg(long, value_enum)]
    method: Option<MethodName>,
    /// The layers to edit [default: around a sixth of the depth]
    #[arg(long, value_name = "1,2,3|1..4")]
    layers: Vec<Indices>,
    /// The most steps in which a value is optimised
    #[arg(long, value_name = "N", value_parser = between(1, limits::STEPS))]
    steps: Option<usize>,
    /// The most that the subject's stream may move, as a multiple of its length
    #[arg(long, value_parser = positive::<f32>)]
    reach: Option<f32>,
    /// For MEMIT: how many of the corpus's keys weigh as much as one fact
    #[arg(long, value_parser = not_negative)]
    caution: Option<f32>,
    /// Chooses the texts that are put before each prompt, and those that fluency is scored on
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Where statistics are kept [default: residuum in the user's cache folder]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// A new folder for the whole edited checkpoint
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Write the edit alone, for --edit
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum MethodName {
    /// One fact after another, in one layer
    Rome,
    /// All facts at once, over several layers
    Memit,
}

impl Args {
    fn facts(&self, context: &Context) -> Result<Vec<Fact>> {
        if let Some(path) = &self.facts {
            let range = self.records.clone().unwrap_or(0..usize::MAX);
            let facts = Fact::read_with(path, &context.keys(), range)?;
            ensure!(
                facts.len() <= limits::PAIRS,
                "{} gives {} facts, and the limit for one edit is {}; take some with \
                 `--records 0..100`",
                path.display(),
                facts.len(),
                limits::PAIRS
            );
            return Ok(facts);
        }
        let (Some(prompt), Some(subject), Some(new)) = (&self.prompt, &self.subject, &self.target)
        else {
            return Ok(Vec::new());
        };
        let mut fact = Fact::new(prompt, subject, new, self.old.as_deref())?;
        if fact.old.is_none() {
            fact.old = edit::likeliest_target(
                context.model()?,
                context.tokenizer()?,
                &fact,
                context.global.bos,
            )?;
            fact.old.iter().for_each(|old| output::notice("old target", &format!("{old:?}")));
        }
        Ok(vec![fact])
    }

    fn settings(&self, context: &Context, facts: usize) -> Result<Editing> {
        let method = match (self.method, facts) {
            (Some(MethodName::Rome), _) | (None, 1) => Method::Rome,
            _ => Method::Memit,
        };
        ensure!(
            method == Method::Memit || self.caution.is_none(),
            "--caution goes with --method memit"
        );
        let mut settings = Editing::new(context.model()?, method);
        if !self.layers.is_empty() {
            let depth = context.model()?.dims().layers;
            settings.layers = Indices::from_iter(self.layers.clone()).among(depth, "layer")?;
        }
        settings.steps = self.steps.unwrap_or(settings.steps);
        settings.reach = self.reach.unwrap_or(settings.reach);
        settings.caution = self.caution.unwrap_or(settings.caution);
        settings.bos = context.global.bos;
        settings.seed = self.seed;
        settings.cache = self.cache.clone().or_else(|| Some(dirs::cache_dir()?.join("residuum")));
        let asked = &context.global.settings;
        asked.resolve("method", if method == Method::Rome { "rome" } else { "memit" });
        asked.resolve("layers", &settings.layers);
        asked.resolve("steps", settings.steps);
        asked.resolve("reach", settings.reach);
        if method == Method::Memit {
            asked.resolve("caution", settings.caution);
        }
        asked.resolve("max_tokens", self.cutting.max_tokens.unwrap_or(TOKENS));
        Ok(settings)
    }

    /// What is to be done, once it is known to fit the model.
    fn plan(&self, context: &Context, facts: &[Fact]) -> Result<Plan> {
        let model = context.model()?;
        let Some(neuron) = self.neuron else {
            let settings = self.settings(context, facts.len())?;
            settings.check(model, context.tokenizer()?, facts)?;
            return Ok(Plan::Facts(settings));
        };
        let value =
            self.value.as_ref().map_or_else(|| neurons::value(model, neuron), read_vector)?;
        let scaled: Vec<_> = value.iter().map(|x| x * self.scale.unwrap_or(1.0)).collect();
        let start = Instant::now();
        let edit = Edit::set_value(model, neuron, &scaled)?;
        Ok(Plan::Neuron { edit, seconds: start.elapsed().as_secs_f64() })
    }
}

enum Plan {
    Facts(Editing),
    /// Setting one value takes no search, so making that edit is its own check.
    Neuron {
        edit: Edit,
        seconds: f64,
    },
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    args.cutting.need(args.corpus.as_ref())?;
    if let Some(path) = args.save.as_ref().filter(|path| path.exists()) {
        anyhow::bail!(
            "{} exists already and is left as it is; remove it or name another file",
            path.display()
        );
    }
    let facts = args.facts(context)?;
    warn(Fact::warnings(&facts));
    let plan = args.plan(context, &facts)?;
    let model = context.model()?;

    let reading = output::progress("reading");
    let corpus = args.corpus.as_ref().map(|path| args.cutting.open(context, path, &reading));
    let tokens = 0..args.cutting.max_tokens.unwrap_or(TOKENS);
    let parts = corpus.transpose()?.map(|corpus| corpus.tokens(tokens).hold_out(HELD_OUT));
    let (known, held_out) = parts.transpose()?.unzip();
    let trial = Trial::new(context, &facts, held_out.as_ref(), args.seed)?;
    let before = trial.measure(model)?;

    let (edit, seconds) = match plan {
        Plan::Neuron { edit, seconds } => (edit, seconds),
        Plan::Facts(settings) => {
            let known = known.ok_or_else(|| anyhow!("facts need --corpus"))?;
            let editor = Editor::new(model, &known, &settings)?;
            let start = Instant::now();
            let edit = editor.edit(context.tokenizer()?, &facts, &output::progress("editing"))?;
            (edit, start.elapsed().as_secs_f64())
        }
    };
    let edited = edit.apply(model)?;
    let after = trial.measure(&edited)?;
    drop(reading);
    if facts.iter().any(|fact| fact.old.is_none()) {
        output::warning("a fact without an old target is edited, but not scored");
    }
    if after.scores.is_some_and(|scores| scores.efficacy < 1.0) {
        output::warning("not every fact took; try a larger --reach");
    }
    if after.is_less_fluent_than(&before) {
        let advice = if facts.is_empty() { "" } else { "; try a smaller --reach" };
        output::warning(&format!("the edited model repeats itself{advice}"));
    }
    if let Some(path) = &args.save {
        output::saved(edit.save(path));
    }
    if let Some(folder) = &args.out {
        output::saved(edit::save_checkpoint(&edited, &context.repo, folder));
    }

    let json = json!({
        "before": before.json(), "after": after.json(), "facts": facts.len(), "seconds": seconds,
    });
    output::report(context, json, |view| {
        if let [fact] = &facts[..] {
            view.about("prompt", fact.prompt());
        }
        measures::show(view, &before, &after)?;
        let kept = args.out.is_some() || args.save.is_some();
        view.text(format!(
            "The edit took {seconds:.2} s.{}",
            if kept { "" } else { " Keep it with --out or --save." }
        ));
        Ok(())
    })
}
