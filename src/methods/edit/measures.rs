//! What is measured before an edit and after it.

use crate::{
    Corpus, Figure, Model,
    analysis::{
        edit::{self, EditScores},
        perplexity,
    },
    methods::prelude::*,
    text::{Fact, TextCorpus},
};

/// The tokens of the continuation that is shown, and of each prompt that is taken from a corpus.
const SHOWN_TOKENS: usize = 16;
const PROMPT_TOKENS: usize = 8;

/// The prompt when there are neither facts nor a corpus. After just one token, a sound GPT-2 loops too.
const ANY_START: &str = "The story begins in";

/// A fall in fluency that is worth a warning. Two samples of a sound model differ by far less.
const FLUENCY_LOST: f64 = 0.1;

/// What a model is tried on.
pub struct Trial<'a> {
    workspace: &'a Workspace,
    facts: &'a [Fact],
    held_out: Option<&'a TextCorpus<'a>>,
    /// What the model is asked to go on from. There is none if it has no tokenizer.
    prompts: Vec<Vec<u32>>,
    seed: u64,
}

pub struct Measures {
    pub scores: Option<EditScores>,
    perplexity: Option<f64>,
    fluency: Option<Figure>,
    /// The first prompt's likeliest continuation.
    continuation: Option<String>,
}

impl<'a> Trial<'a> {
    pub fn new(
        workspace: &'a Workspace,
        facts: &'a [Fact],
        held_out: Option<&'a TextCorpus<'a>>,
        seed: u64,
    ) -> Result<Self> {
        let mut prompts = Vec::new();
        for fact in facts {
            prompts
                .push(workspace.tokenizer()?.encode(&fact.prompt(), workspace.bos()?.is_some())?);
        }
        if let Some(text) = held_out.filter(|_| facts.is_empty()) {
            prompts = text.sequences().collect::<Result<_>>()?;
            prompts.iter_mut().for_each(|prompt| prompt.truncate(PROMPT_TOKENS));
        }
        if let Some(tokenizer) = workspace.tokenizer().ok().filter(|_| prompts.is_empty()) {
            prompts.push(tokenizer.encode(ANY_START, workspace.bos()?.is_some())?);
        }
        Ok(Self { workspace, facts, held_out, prompts, seed })
    }

    pub fn measure(&self, model: &Model) -> Result<Measures> {
        let generating = |model: &Model| edit::fluency(model, &self.prompts, self.seed).map(drop);
        self.workspace.in_stages(model, &[&generating], || self.measure_in_turn(model))
    }

    fn measure_in_turn(&self, model: &Model) -> Result<Measures> {
        let Self { workspace, facts, held_out, ref prompts, seed } = *self;
        let perplexity = held_out.map(|text| perplexity(model, text)).transpose()?;
        let mut measures = Measures { scores: None, perplexity, fluency: None, continuation: None };
        if !facts.is_empty() {
            let scores =
                edit::scores(model, workspace.tokenizer()?, facts, workspace.bos()?.is_some())?;
            measures.scores = Some(scores);
        }
        if let Some(first) = prompts.first() {
            measures.fluency = Some(edit::fluency(model, prompts, seed)?);
            let tokens = edit::continuation(model, first, SHOWN_TOKENS)?;
            let text = workspace.tokenizer()?.decode(&[&**first, &tokens].concat());
            measures.continuation = Some(text);
        }
        Ok(measures)
    }
}

impl Measures {
    /// Each measure's name, its value if it was taken, and its standard error.
    fn all(&self) -> [(&'static str, Option<f64>, Option<f64>); 5] {
        let Self { scores, perplexity, fluency, .. } = self;
        let score = |name, parts: fn(EditScores) -> (f64, Option<f64>)| {
            let (value, error) = scores.map(parts).unzip();
            (name, value, error.flatten())
        };
        let fluency = fluency.as_ref();
        [
            score("efficacy", |all| (all.efficacy, all.efficacy_error)),
            score("paraphrase", |all| (all.paraphrase, all.paraphrase_error)),
            score("neighborhood", |all| (all.neighborhood, all.neighborhood_error)),
            ("fluency", fluency.map(|it| it.mean), fluency.and_then(|it| it.error)),
            ("perplexity", *perplexity, None),
        ]
    }

    pub fn json(&self) -> Value {
        let mut json = self.scores.map_or_else(|| json!({}), |scores| json!(scores));
        json["perplexity"] = json!(self.perplexity);
        json["fluency"] = json!(self.fluency.as_ref().map(|fluency| fluency.mean));
        json["fluency_error"] = json!(self.fluency.as_ref().and_then(|fluency| fluency.error));
        json["continuation"] = json!(self.continuation);
        json
    }

    pub fn is_less_fluent_than(&self, before: &Self) -> bool {
        let both = before.fluency.as_ref().zip(self.fluency.as_ref());
        both.is_some_and(|(before, after)| before.mean - after.mean > FLUENCY_LOST)
    }
}

pub fn show(view: &mut View, before: &Measures, after: &Measures) -> Result<()> {
    let mut names = Vec::new();
    let mut cells = Vec::new();
    for ((name, before, before_error), (_, after, after_error)) in
        before.all().into_iter().zip(after.all())
    {
        if before.or(after).is_some_and(f64::is_finite) {
            names.push(name);
            cells.extend([(before, before_error), (after, after_error)]);
        }
    }
    if names.is_empty() {
        return Ok(());
    }

    let text = |&(value, error): &(Option<f64>, Option<f64>)| {
        let error = error.map(|error| format!(" ± {error:.3}")).unwrap_or_default();
        format!("{:.3}{error}", value.unwrap_or(f64::NAN))
    };
    let rows = names.iter().zip(cells.chunks(2));
    let rows = rows.map(|(&name, cells)| [name.into(), text(&cells[0]), text(&cells[1])]);
    view.table("", ["", "before", "after"], rows);
    if let (Some(before), Some(after)) = (&before.continuation, &after.continuation) {
        view.text(format!("Before: {before:?}\nAfter:  {after:?}"));
    }
    let figures = (Figures::new().axis("measure", names).axis("when", ["before", "after"]))
        .value("value", cells.iter().map(|&(value, _)| value))?
        .value("error", cells.iter().map(|&(_, error)| error))?;
    view.add_figures(figures);
    Ok(())
}
