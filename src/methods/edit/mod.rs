//! `edit`: facts, or one neuron's value, written into the weights.

mod measures;

use std::{ops::Range, path::Path, sync::Arc, time::Instant};

use self::measures::Trial;
use super::prelude::*;
use crate::{
    Indices, Model,
    analysis::{
        edit::{self, Algorithm, Edit, Editing, Editor},
        neurons,
    },
    limits,
    text::Fact,
};

/// The corpus's tokens that are read unless the user says, and the most that perplexity is measured on.
const TOKENS: usize = 50_000;
const HELD_OUT: usize = 2048;

/// The parameters that say how facts are written.
const HOW: &[&str] = &["method", "layers", "steps", "reach", "caution", "seed", "cache"];

parsed_argument!(
    Algorithm,
    Choice,
    "NAME",
    [
        ("rome", "One fact after another, in one layer"),
        ("memit", "All facts at once, over several layers")
    ]
);

method! {
    /// Write facts into the MLPs, or change one neuron's value.
    ///
    /// It gives the model's measures `before` and `after`: `efficacy`, `paraphrase` and `neighborhood`
    /// as shares of the prompts, `fluency`, `perplexity` and a `continuation`. Its product is an `Edit`.
    #[command(
        "edit", Editing, takes(&[WEIGHTS, START, KEYS]), one_of(&["facts", "prompt", "neuron"]),
        each_needs(&["subject", "target", "old"], &["prompt"]), each_needs(&["scale", "value"], &["neuron"]),
        example("--facts facts.json --corpus text.txt --out edited"),
    )]
    pub struct EditRequest {
        /// A file of facts: CounterFact's, zsRE's, or records of `prompt`, `subject` and `target_new`
        #[flag(needs(&["corpus"]))]
        facts: Option<Records>,
        /// Take only these of that file's records, counted from 0, such as 0..100
        #[flag(needs(&["facts"]))]
        records: Option<Range<usize>>,
        /// One fact's prompt, with its subject or {} in it
        #[flag(needs(&["subject"]), needs(&["target"]), needs(&["corpus"]))]
        prompt: Option<String>,
        /// That fact's subject
        subject: Option<String>,
        /// What the prompt should go on with
        target: Option<String>,
        /// What it should no longer go on with [default: the likeliest token]
        old: Option<String>,
        /// In place of facts: change this neuron's value vector
        #[flag(value("L.N"), needs(&["scale", "value"]), excludes(HOW))]
        neuron: Option<Member>,
        /// Multiply that vector by this
        #[flag(excludes(&["value"]))]
        scale: Option<f32>,
        /// Set it to this vector: a JSON list, .npy or safetensors
        value: Option<Records>,
        /// Text for the keys' statistics, of which 50,000 tokens are read unless --max-tokens says. The end of those is held out, for perplexity
        #[flag(kind(ValueKind::Corpus))]
        corpus: Option<Records>,
        cutting: Cutting,
        /// How facts are written [default: rome for one fact, memit for several]
        method: Option<Algorithm>,
        /// The layers to edit [default: around a sixth of the depth]
        #[flag(value("1,2,3|1..4"))]
        layers: Vec<Indices>,
        /// The most steps in which a value is optimised
        #[flag(within(1..=limits::STEPS))]
        steps: Option<usize>,
        /// The most that the subject's stream may move, as a multiple of its length
        #[flag(positive())]
        reach: Option<f32>,
        /// For MEMIT: how many of the corpus's keys weigh as much as one fact
        #[flag(between(0.0..))]
        caution: Option<f32>,
        /// Chooses the texts that are put before each prompt, and those that fluency is scored on
        seed: u64 = 0,
        /// Where statistics are kept for the next edit [default: in the shell, residuum in the user's cache folder]
        #[flag(kind(ValueKind::Cache))]
        cache: Option<OutputFolder>,
        /// A new folder for the whole edited checkpoint
        out: Option<OutputFolder>,
        /// Write the edit alone, for --edit
        save: Option<OutputFile>,
    }
}

impl EditRequest {
    fn facts(&self, workspace: &Workspace) -> Result<Vec<Fact>> {
        let range = self.records.clone().unwrap_or(0..usize::MAX);
        let mut facts = match (&self.facts, &self.prompt, &self.subject, &self.target) {
            (Some(Records::File(path)), ..) => {
                return within_limit(Fact::read(path, &workspace.keys(), range)?, path);
            }
            (Some(Records::Values(values)), ..) => {
                let taken: Vec<_> =
                    values.iter().take(range.end).skip(range.start).cloned().collect();
                within_limit(
                    Fact::from_values(&taken, "facts".as_ref(), &workspace.keys())?,
                    "facts".as_ref(),
                )?
            }
            (None, Some(prompt), Some(subject), Some(new)) => {
                vec![Fact::new(prompt, subject, new, self.old.as_deref())?]
            }
            _ => Vec::new(),
        };
        // A fact that is typed without an old target is given the model's likeliest, so that it can be scored.
        if let [fact @ Fact { old: None, .. }] = &facts[..] {
            let (model, tokenizer) = (workspace.weights()?, workspace.tokenizer()?);
            let editing = |_: &Model| self.editing(workspace, &facts).map(drop);
            let old = workspace.in_stages(model, &[&editing], || {
                edit::likeliest_target(model, tokenizer, fact, workspace.bos()?.is_some())
            })?;
            old.iter()
                .for_each(|old| workspace.frontend().notice("old target", &format!("{old:?}")));
            facts[0].old = old;
        }
        Ok(facts)
    }

    fn editing(&self, workspace: &Workspace, facts: &[Fact]) -> Result<Editing> {
        let model = workspace.weights()?;
        let algorithm = self.method.unwrap_or(if facts.len() == 1 {
            Algorithm::Rome
        } else {
            Algorithm::Memit
        });
        ensure!(
            algorithm == Algorithm::Memit || self.caution.is_none(),
            "--caution goes with --method memit"
        );
        let mut editing = Editing::new(model, algorithm);
        if !self.layers.is_empty() {
            editing.layers =
                Indices::from_iter(self.layers.clone()).among(model.dims().layers, "layer")?;
        }
        editing.steps = self.steps.unwrap_or(editing.steps);
        editing.reach = self.reach.unwrap_or(editing.reach);
        editing.caution = self.caution.unwrap_or(editing.caution);
        editing.bos = workspace.bos()?.is_some();
        editing.seed = self.seed;
        editing.cache =
            self.cache.clone().map(|cache| cache.0).or_else(|| workspace.frontend().cache());
        editing.check(model, workspace.tokenizer()?, facts)?;
        Ok(editing)
    }

    /// What is to be done, once it is known to fit the model.
    fn plan(&self, workspace: &Workspace, facts: &[Fact]) -> Result<Plan> {
        let Some(Member(neuron)) = self.neuron else {
            return self.editing(workspace, facts).map(Plan::Facts);
        };
        let model = workspace.weights()?;
        let value =
            self.value.as_ref().map_or_else(|| neurons::value(model, neuron), Records::vector)?;
        let scaled: Vec<_> = value.iter().map(|x| x * self.scale.unwrap_or(1.0)).collect();
        let start = Instant::now();
        let edit = Edit::set_value(model, neuron, &scaled)?;
        Ok(Plan::Neuron { edit, seconds: start.elapsed().as_secs_f64() })
    }
}

fn within_limit(facts: Vec<Fact>, source: &Path) -> Result<Vec<Fact>> {
    ensure!(
        facts.len() <= limits::PAIRS,
        "{} gives {} facts, and the limit for one edit is {}; take some with `--records 0..100`",
        source.display(),
        facts.len(),
        limits::PAIRS
    );
    Ok(facts)
}

enum Plan {
    Facts(Editing),
    /// Setting one value takes no search, so making that edit is its own check.
    Neuron {
        edit: Edit,
        seconds: f64,
    },
}

fn run(workspace: &Workspace, request: &EditRequest) -> Result<Outcome> {
    if let Some(path) = request.save.as_ref().filter(|path| path.exists()) {
        return Err(Error::Input(format!(
            "{} exists already and is left as it is; remove it or name another file",
            path.display()
        )));
    }
    if request.out.is_some() {
        let of_flag = |error| Error::Input(format!("--out: {error}. --save keeps the edit alone"));
        workspace.repo().check_can_be_saved().map_err(of_flag)?;
    }
    let facts = request.facts(workspace)?;
    workspace.warn(Fact::warnings(&facts));
    let plan = request.plan(workspace, &facts)?;
    let model = workspace.weights()?;

    let reading = workspace.progress("reading");
    let tokens = request.cutting.max_tokens.unwrap_or(TOKENS);
    let corpus =
        request.corpus.as_ref().map(|corpus| workspace.corpus(corpus, &request.cutting, &reading));
    let (known, held_out) = match corpus.transpose()? {
        Some(Sequences::File(text)) => {
            let (known, held_out) = text.tokens(0..tokens).hold_out(HELD_OUT)?;
            (Sequences::File(known), Some(held_out))
        }
        given => (given.unwrap_or(Sequences::Given(Vec::new())), None),
    };

    let mut outcome = Outcome::default();
    let trial = Trial::new(workspace, &facts, held_out.as_ref(), request.seed)?;
    // The same is measured again beside the edited weights, so a refusal must allow for those.
    let room = workspace.room(model.dims().d_mlp * model.dims().d_model, size_of::<f32>())?;
    let before = trial.measure(model)?;
    drop(room);
    let (edit, seconds) = match plan {
        Plan::Neuron { edit, seconds } => (edit, seconds),
        Plan::Facts(editing) => {
            resolve(&mut outcome, &editing, tokens);
            let editor = Editor::new(model, &known, &editing)?;
            let start = Instant::now();
            let edit =
                editor.edit(workspace.tokenizer()?, &facts, &workspace.progress("editing"))?;
            (edit, start.elapsed().as_secs_f64())
        }
    };
    let edited = edit.apply(model)?;
    let after = trial.measure(&edited)?;
    drop(reading);

    let advice = if facts.is_empty() { "" } else { "; try a smaller --reach" };
    let warnings = [
        facts
            .iter()
            .any(|fact| fact.old.is_none())
            .then(|| "a fact without an old target is edited, but not scored".into()),
        after
            .scores
            .is_some_and(|scores| scores.efficacy < 1.0)
            .then(|| "not every fact took; try a larger --reach".into()),
        after
            .is_less_fluent_than(&before)
            .then(|| format!("the edited model repeats itself{advice}")),
    ];
    workspace.warn(warnings.into_iter().flatten());

    outcome.set_all(json!({"before": before.json(), "after": after.json(), "facts": facts.len(), "seconds": seconds}));
    if let [fact] = &facts[..] {
        outcome.view.about("prompt", fact.prompt());
    }
    measures::show(&mut outcome.view, &before, &after)?;
    let is_lost =
        request.out.is_none() && request.save.is_none() && workspace.frontend().owns_process();
    let advice = if is_lost { " Keep it with --out or --save." } else { "" };
    outcome.view.text(format!("The edit took {seconds:.2} s.{advice}"));

    // The edited weights are too large to keep with the result, so they are written now.
    if let Some(folder) = &request.out {
        outcome.attempt(edit::save_checkpoint(&edited, workspace.repo(), folder));
    }
    let edit = Arc::new(edit);
    outcome.keep(edit.clone());
    outcome.saves("save", move |path| edit.save(path));
    Ok(outcome)
}

/// States the defaults that depend on the model and the facts.
fn resolve(outcome: &mut Outcome, editing: &Editing, tokens: usize) {
    outcome.resolve("method", editing.algorithm.to_string());
    outcome.resolve("layers", &editing.layers);
    outcome.resolve("steps", editing.steps);
    outcome.resolve("reach", editing.reach);
    if editing.algorithm == Algorithm::Memit {
        outcome.resolve("caution", editing.caution);
    }
    outcome.resolve("max_tokens", tokens);
}
