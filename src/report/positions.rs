//! The token and the marks at each position of a task.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::{Figures, View, tokens::piece_of, words::with_error};
use crate::{
    Error, Example, Experiment, Place, Result, Source,
    text::{Need, TaskOptions, Tokenizer, printable},
};

/// What a report says of a task's prompts. The first prompt's tokens stand for all.
///
/// ```
/// use residuum::{Example, report::{Figures, PromptLabels}};
///
/// let task = [Example::new([5, 17, 42]).span("subject", 0..2)];
/// let labels = PromptLabels::new(&task, None);
/// let figures = Figures::new().axis("position", ["subject.last", "2"]).label_positions(&labels)?;
/// assert!(figures.to_csv().contains("\"subject.last\",\"' #17\""));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct PromptLabels {
    prompts: usize,
    /// The first prompt whole, since a token alone may be only part of a character.
    text: String,
    tokens: Vec<String>,
    /// Where each mark lies in the first prompt.
    marks: BTreeMap<String, Range<usize>>,
    /// The marks that lie there in every prompt. Only those can label a numbered position.
    fixed_marks: Vec<String>,
    /// Only labels [of an experiment](Self::of_experiment) have this, and older shares lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    experiment: Option<ExperimentLabels>,
}

/// The parts of the first example that an experiment reads beside its clean prompt.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct ExperimentLabels {
    corrupt: Option<String>,
    answers: Vec<String>,
    foils: Vec<String>,
    /// The metric on the clean prompts, where the baseline is that on the corrupt ones.
    clean_figure: Option<String>,
}

fn decoded(tokenizer: Option<&Tokenizer>, tokens: &[u32]) -> String {
    let ids = || tokens.iter().map(|&id| piece_of(None, id)).collect();
    tokenizer.map_or_else(ids, |tokenizer| tokenizer.decode(tokens))
}

impl PromptLabels {
    /// Without a tokenizer, a token is written as its id.
    pub fn new(task: &[Example], tokenizer: Option<&Tokenizer>) -> Self {
        let Some(first) = task.first() else { return Self::default() };
        let place_in = |example: &Example, name: &String| {
            Place::Mark(name.clone()).positions(example, example.clean.len()).ok()
        };
        let names = first.marks.keys().chain(first.spans.keys());
        let marks: BTreeMap<_, _> =
            names.filter_map(|name| Some((name.clone(), place_in(first, name)?))).collect();
        let is_fixed = |name: &&String| {
            task.iter().all(|example| place_in(example, name).as_ref() == marks.get(*name))
        };
        Self {
            prompts: task.len(),
            text: decoded(tokenizer, &first.clean),
            tokens: first.clean.iter().map(|&id| piece_of(tokenizer, id)).collect(),
            fixed_marks: marks.keys().filter(is_fixed).cloned().collect(),
            marks,
            experiment: None,
        }
    }

    /// With the corrupt prompt, the answers and the foils too, as far as the experiment reads them.
    /// One that patches into the corrupt prompts has their metric as its baseline, so the clean
    /// prompts are run here for the figure that a patch could restore.
    ///
    /// # Errors
    /// As for [`Experiment::measure`].
    pub fn of_experiment(experiment: &Experiment, tokenizer: Option<&Tokenizer>) -> Result<Self> {
        let labels = Self::new(experiment.task(), tokenizer);
        let Some(first) = experiment.task().first() else { return Ok(labels) };
        let source = experiment.chosen_source();
        let on_clean = experiment.exactly().source(Source::Zero).on_progress(&|_, _| ());
        let clean = (source == Source::Clean).then(|| on_clean.measure(&[])).transpose()?;

        let needs = TaskOptions::default().for_source(source);
        let needs = experiment.chosen_metric().into_iter().fold(needs, TaskOptions::for_metric);
        // An answer's leading space is lost where it is decoded as the start of a text.
        let continuation = |tokens: &Vec<u32>| {
            let whole = decoded(tokenizer, &[&first.clean[..], tokens].concat());
            whole.strip_prefix(&labels.text).map_or_else(|| decoded(tokenizer, tokens), Into::into)
        };
        let texts = |all: &[Vec<u32>], need| {
            all.iter().filter(|_| need != Need::Unused).map(continuation).collect()
        };
        let corrupt = first.corrupt.as_ref().filter(|_| needs.corrupt != Need::Unused);
        let experiment = Some(ExperimentLabels {
            corrupt: corrupt.map(|tokens| decoded(tokenizer, tokens)),
            answers: texts(&first.answers, needs.answers),
            foils: texts(&first.foils, needs.foils),
            clean_figure: clean.map(|clean| with_error(&clean.baseline)),
        });
        Ok(Self { experiment, ..labels })
    }

    /// Which prompts an experiment's baseline is of, if that is known and there are two kinds.
    pub(super) fn kind_of_baseline(&self) -> Option<&'static str> {
        let experiment = self.experiment.as_ref().filter(|labels| labels.corrupt.is_some())?;
        Some(if experiment.clean_figure.is_some() { "corrupt" } else { "clean" })
    }

    /// The number of prompts.
    pub fn prompts(&self) -> usize {
        self.prompts
    }

    /// The first prompt, as text.
    pub fn first_prompt(&self) -> &str {
        &self.text
    }

    /// The first prompt's text at a place, and the marks that a numbered position has.
    fn at(&self, place: &Place) -> Option<(String, String)> {
        let mut first = Example::new(vec![0; self.tokens.len()]);
        first.spans.clone_from(&self.marks);
        let positions = place.positions(&first, self.tokens.len()).ok()?;
        let covers = |name: &&String| {
            matches!(place, Place::Index(_))
                && self.marks.get(*name).is_some_and(|mark| mark.contains(&positions.start))
        };
        let marks: Vec<_> = self.fixed_marks.iter().filter(covers).cloned().collect();
        Some((self.tokens.get(positions)?.concat(), marks.join(" ")))
    }
}

impl Figures {
    /// Labels the latest axis, whose ticks are [places](Place), with the first prompt's `token` at
    /// each. Where a position has the same `mark` in every prompt, that is a label too.
    ///
    /// # Errors
    /// If there is no axis.
    pub fn label_positions(self, labels: &PromptLabels) -> Result<Self> {
        let axis = self.axes.last();
        let axis = axis.ok_or_else(|| Error::Input("there is no axis of positions".into()))?;
        let label = |tick| {
            let place = axis.ticks.values.text_at(tick).parse().ok();
            place.and_then(|place| labels.at(&place)).unwrap_or_default()
        };
        let (tokens, marks): (Vec<_>, Vec<_>) = (0..axis.len()).map(label).unzip();
        let figures = self.label("token", tokens)?;
        if marks.iter().all(String::is_empty) { Ok(figures) } else { figures.label("mark", marks) }
    }
}

impl View {
    /// States the `prompt` at the top of the page, or the `first prompt` if there are several. For
    /// an experiment, its corrupt prompt, answers and foils follow.
    pub fn about_prompts(&mut self, labels: &PromptLabels) {
        /// A task of years or of names may have hundreds of answers.
        const LISTED: usize = 12;
        match labels.prompts {
            0 => {}
            1 => self.about("prompt", &labels.text),
            _ => self.about("first prompt", &labels.text),
        }
        let Some(experiment) = &labels.experiment else { return };
        let its = if labels.prompts == 1 { "" } else { "its " };
        if let Some(corrupt) = &experiment.corrupt {
            self.about(&format!("{its}corrupt prompt"), corrupt);
        }
        for (noun, texts) in [("answer", &experiment.answers), ("foil", &experiment.foils)] {
            let quoted = texts.iter().take(LISTED).map(|text| format!("\"{}\"", printable(text)));
            let more = (texts.len() > LISTED).then(|| format!("and {} more", texts.len() - LISTED));
            let list = quoted.chain(more).collect::<Vec<_>>().join(" ");
            match texts.len() {
                0 => {}
                1 => self.about(&format!("{its}{noun}"), list),
                _ => self.about(&format!("{its}{noun}s"), list),
            }
        }
        if let Some(figure) = &experiment.clean_figure {
            self.about("clean figure", figure);
        }
    }
}
