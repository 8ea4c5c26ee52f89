//! Facts to edit, and CounterFact's files (Meng et al. 2022).

use std::path::Path;

use serde::Deserialize;

use super::records::{self, Record};
use crate::{Error, Result, error::ensure};

/// What a prompt about a subject should go on with.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fact {
    /// The prompt up to the subject.
    pub before: String,
    /// The subject.
    pub subject: String,
    /// The prompt after the subject.
    pub after: String,
    /// The new target, with its leading space.
    pub new: String,
    /// The old target, likewise.
    pub old: Option<String>,
    /// Other prompts for the same fact.
    pub paraphrases: Vec<String>,
    /// Prompts about other subjects, for which the old target is right.
    pub neighbors: Vec<String>,
}

impl Fact {
    /// From a prompt that holds either `{}` or the subject, once. A space goes before each target.
    ///
    /// # Errors
    /// If it does not, or the subject or a target is empty.
    pub fn new(prompt: &str, subject: &str, new: &str, old: Option<&str>) -> Result<Self> {
        let target = |text: &str| {
            ensure!(!text.trim().is_empty(), "a target is empty");
            Ok(format!(" {}", text.trim()))
        };
        ensure!(!subject.trim().is_empty(), "the subject is empty");
        let place = super::find_once(prompt, if prompt.contains("{}") { "{}" } else { subject })?;
        Ok(Self {
            before: prompt[..place.start].into(),
            subject: subject.trim().into(),
            after: prompt[place.end..].into(),
            new: target(new)?,
            old: old.map(target).transpose()?,
            paraphrases: Vec::new(),
            neighbors: Vec::new(),
        })
    }

    /// The prompt, with its subject.
    pub fn prompt(&self) -> String {
        [&*self.before, &self.subject, &self.after].concat()
    }

    /// Reads CounterFact's records, as a JSON list or as JSON Lines.
    ///
    /// # Errors
    /// If the file is unreadable, or a record is malformed.
    pub fn read_all(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let (path, text) = (path.as_ref(), records::read_text(path.as_ref())?);
        if !text.trim_start().starts_with(['[', '{']) {
            return Err(Error::file(path, "expected CounterFact's records, as JSON"));
        }
        records::parse(path, &text, &[])?.iter().map(Self::of_record).collect()
    }

    fn of_record(record: &Record) -> Result<Self> {
        #[derive(Deserialize)]
        struct Rewrite {
            prompt: String,
            subject: String,
            target_new: Target,
            target_true: Option<Target>,
        }
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a target such as {\"str\": \"Rome\"}")]
        enum Target {
            Named { str: String },
            Plain(String),
        }
        fn text(target: &Target) -> &str {
            let (Target::Named { str: text } | Target::Plain(text)) = target;
            text
        }
        let stored = record
            .get("requested_rewrite")
            .ok_or_else(|| record.fault("there is no `requested_rewrite`"))?;
        let rewrite = Rewrite::deserialize(stored)
            .map_err(|error| record.fault(format_args!("`requested_rewrite`: {error}")))?;
        let list = |key: &str| {
            let found = record.get(key).map(Vec::<String>::deserialize).transpose();
            found
                .map(Option::unwrap_or_default)
                .map_err(|error| record.fault(format_args!("`{key}`: {error}")))
        };
        let fact = Self::new(
            &rewrite.prompt,
            &rewrite.subject,
            text(&rewrite.target_new),
            rewrite.target_true.as_ref().map(text),
        );
        Ok(Self {
            paraphrases: list("paraphrase_prompts")?,
            neighbors: list("neighborhood_prompts")?,
            ..fact.map_err(|error| record.fault(error))?
        })
    }
}
