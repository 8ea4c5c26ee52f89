//! How a task file becomes a task.

use std::collections::BTreeMap;

use super::row::Role;
use crate::{Metric, Source, macros::builder_methods, text::tokenizer::start_with};

/// What is to be made of a task's corrupt prompts, its answers or its foils.
///
/// ```
/// use residuum::text::Keys;
/// use residuum::text::{Need, TaskFile, TaskOptions};
///
/// let file = TaskFile::parse(r#"{"clean": [5, 6], "foil": 7}"#, "ids.jsonl".as_ref(), &Keys::new())?;
/// assert!(file.tokenize(None, &TaskOptions::default()).is_err());
/// let options = TaskOptions::default().foils(Need::Unused);
/// assert!(file.tokenize(None, &options)?.examples[0].foils.is_empty());
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Need {
    /// A row without them is refused, with the keys that the file has.
    Required,
    /// They may be absent, and then another metric is chosen. So a file without them is refused if
    /// it has a column that is not read and could hold them, and so is one in which only some rows
    /// have them.
    Deciding,
    /// They may be absent, and are refused if they are malformed.
    #[default]
    Optional,
    /// They serve only a figure beside the one that was asked for, so they are left out as
    /// [unused](Self::Unused) ones are. Answers go with the foils, without which they give another figure.
    Incidental,
    /// They are never a reason to refuse. If one row's are malformed, every row's are left out,
    /// with a warning.
    Unused,
}

/// How a [`TaskFile`](super::TaskFile) becomes a [`Task`](super::Task).
///
/// ```
/// use residuum::text::Keys;
/// use residuum::text::{TaskFile, TaskOptions};
///
/// let file = TaskFile::parse(r#"{"clean": [5, 6]}"#, "ids.jsonl".as_ref(), &Keys::new())?;
/// let task = file.tokenize(None, &TaskOptions::default().bos(0))?;
/// assert_eq!(task.examples[0].clean, [0, 5, 6]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TaskOptions {
    /// The token that every prompt starts with, exactly once; see
    /// [`Tokenizer::bos`](crate::text::Tokenizer::bos). Marks move with the tokens that they name.
    pub bos: Option<u32>,
    /// A prompt that starts with one of these tokens gets no `bos` before it.
    pub in_place_of_bos: Vec<u32>,
    /// Leaves a prompt that is token ids without `bos`.
    pub ids_as_given: bool,
    /// Refuses an answer or foil of several tokens, as a logit difference must.
    pub single_token_answers: bool,
    /// Refuses a prompt of more tokens at once, before the rest of the file is tokenized.
    pub context: Option<usize>,
    /// What is made of the corrupt prompts.
    pub corrupt: Need,
    /// What is made of the answers.
    pub answers: Need,
    /// What is made of the foils.
    pub foils: Need,
    /// Puts each prompt that is plain text through the model's chat template, as a user's turn and
    /// ready for the reply. A prompt that is a list of messages always goes through it.
    pub chat: bool,
    /// The system message that every conversation starts with.
    pub system: Option<String>,
    /// The text that begins the assistant's reply, after all that the template writes.
    pub prefill: Option<String>,
    /// The positions of the mark `reply` are read, so a conversation that ends with one is no slip.
    pub reads_reply: bool,
    /// What the chat template is told beside the messages, as by the keyword arguments of
    /// transformers' `apply_chat_template`: Qwen3's `enable_thinking`, or Llama's `date_string`.
    pub template_variables: BTreeMap<String, serde_json::Value>,
    /// Marks for every clean prompt, each a text that appears in it once. They become its
    /// [`spans`](crate::Example::spans), in place of any of the file's marks of the same name.
    pub marks: BTreeMap<String, String>,
}

impl TaskOptions {
    builder_methods!(bos: u32, single_token_answers: bool, context: usize, corrupt: Need, answers: Need, foils: Need, chat: bool, reads_reply: bool);

    /// A prompt's tokens, started as [`bos`](#structfield.bos) asks.
    pub fn started(&self, mut ids: Vec<u32>) -> Vec<u32> {
        if let Some(bos) = self.bos.filter(|_| !self.spares_bos(&ids)) {
            start_with(bos, &mut ids);
        }
        ids
    }

    pub(super) fn spares_bos(&self, ids: &[u32]) -> bool {
        ids.first().is_some_and(|&id| Some(id) != self.bos && self.in_place_of_bos.contains(&id))
    }

    /// Sets [`system`](#structfield.system).
    #[must_use]
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// Sets [`prefill`](#structfield.prefill).
    #[must_use]
    pub fn prefill(self, text: impl Into<String>) -> Self {
        Self { prefill: Some(text.into()), ..self }
    }

    /// Adds one of the [`marks`](Self::marks).
    #[must_use]
    pub fn mark(mut self, name: impl Into<String>, text: impl Into<String>) -> Self {
        self.marks.insert(name.into(), text.into());
        self
    }

    /// Requires the answers and foils that a metric reads, and no others.
    #[must_use]
    pub fn for_metric(self, metric: &Metric) -> Self {
        let (answers, foils) = match metric {
            Metric::LogitDiff | Metric::ProbDiff => (Need::Required, Need::Required),
            Metric::Accuracy => (Need::Required, Need::Optional),
            Metric::LogProb | Metric::Prob | Metric::Rank => (Need::Required, Need::Unused),
            Metric::Kl | Metric::KlAt(_) | Metric::Loss(_) => (Need::Unused, Need::Unused),
        };
        Self {
            answers,
            foils,
            single_token_answers: matches!(metric, Metric::LogitDiff | Metric::Rank),
            ..self
        }
    }

    /// Requires what an evaluation reads, for a metric or for the one that
    /// the task will choose. The accuracy beside it reads any answers and foils.
    #[must_use]
    pub fn for_evaluation(self, metric: Option<&Metric>) -> Self {
        let options = self.corrupt(Need::Unused);
        let Some(metric) = metric else {
            return options.answers(Need::Deciding).foils(Need::Deciding);
        };
        let options = options.for_metric(metric);
        if options.answers == Need::Unused {
            return options.answers(Need::Incidental).foils(Need::Incidental);
        }
        let read = |need| if need == Need::Unused { Need::Optional } else { need };
        Self { answers: read(options.answers), foils: read(options.foils), ..options }
    }

    /// Marks the corrupt prompts as unused if a patch's values come from elsewhere.
    #[must_use]
    pub fn for_source(self, source: Source) -> Self {
        match source {
            Source::Zero | Source::Mean | Source::Other => Self { corrupt: Need::Unused, ..self },
            _ => self,
        }
    }

    pub(super) fn need(&self, role: Role) -> Need {
        match role {
            Role::Corrupt => self.corrupt,
            Role::Answer => self.answers,
            Role::Foil => self.foils,
        }
    }
}
