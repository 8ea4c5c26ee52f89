//! Facts to edit, and files of them: CounterFact's (Meng et al. 2022), zsRE's, or a plain table.

use std::{
    ops::{Bound, RangeBounds},
    path::Path,
};

use super::{
    records::{self, Field, Keys, Record, Schema},
    slips,
};
use crate::{Error, Result, error::ensure, limits};

const SCHEMA: Schema = Schema {
    kind: "a file of facts",
    keys: &[
        "prompt",
        "subject",
        "target_new",
        "target_true",
        "paraphrase_prompts",
        "neighborhood_prompts",
    ],
    headers: &[&["prompt", "subject"], &["src", "subject"], &["requested_rewrite"]],
    list_key: None,
    most_records: limits::RECORDS,
};

// Each key's spellings: CounterFact's, ours, zsRE's, and that of the flag of `edit`.
const PROMPT: &[&str] = &["requested_rewrite.prompt", "prompt", "src"];
pub(super) const SUBJECT: &[&str] = &["requested_rewrite.subject", "subject"];
const NEW_TARGET: &[&str] = &["requested_rewrite.target_new", "target_new", "alt", "target"];
const OLD_TARGET: &[&str] = &["requested_rewrite.target_true", "target_true", "answers", "old"];
const PARAPHRASES: &[&str] = &["paraphrase_prompts", "rephrase"];
const NEIGHBORS: &[&str] = &["neighborhood_prompts"];

/// What a prompt about a subject should go on with.
///
/// ```
/// use residuum::text::Fact;
///
/// let fact = Fact::new("{} is in", "The Louvre", "Rome", Some("Paris"))?;
/// assert_eq!(fact.prompt() + &fact.new, "The Louvre is in Rome");
/// # Ok::<(), residuum::Error>(())
/// ```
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
    /// From a prompt that holds either `{}` or the subject, once. A space goes before each target,
    /// and any at the prompt's end are dropped.
    ///
    /// # Errors
    /// If it does not, or the subject or a target is empty.
    pub fn new(prompt: &str, subject: &str, new: &str, old: Option<&str>) -> Result<Self> {
        let target = |text: &str| {
            ensure!(!text.trim().is_empty(), "a target is empty");
            Ok(format!(" {}", text.trim()))
        };
        let (prompt, subject) = (prompt.trim_end_matches(' '), subject.trim());
        ensure!(!subject.is_empty(), "the subject is empty");
        let place = super::find_once(prompt, if prompt.contains("{}") { "{}" } else { subject })?;
        Ok(Self {
            before: prompt[..place.start].into(),
            subject: subject.into(),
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

    /// Reads the records of CounterFact or zsRE, or flat ones with a `prompt`, a `subject` and a
    /// `target_new`, from a JSON list, JSON Lines or CSV. Only a range of them is taken, which counts
    /// from 0 and may end past the last.
    ///
    /// # Errors
    /// If the file is unreadable, `keys` does not fit it, or the range holds no record or a
    /// malformed one.
    pub fn read(
        path: impl AsRef<Path>,
        keys: &Keys,
        range: impl RangeBounds<usize>,
    ) -> Result<Vec<Self>> {
        let path = path.as_ref();
        Self::parse(&records::read_text(path)?, path, keys, range)
    }

    /// Facts from objects in memory, with the keys of a file's records. Messages call them `name`,
    /// and count them as lines, from 1.
    ///
    /// # Errors
    /// If there is none, `keys` does not fit them, or one is malformed.
    pub fn from_values(
        values: &[serde_json::Value],
        name: &Path,
        keys: &Keys,
    ) -> Result<Vec<Self>> {
        Self::parse(&records::lines_of(values)?, name, keys, ..)
    }

    fn parse(
        text: &str,
        path: &Path,
        keys: &Keys,
        range: impl RangeBounds<usize>,
    ) -> Result<Vec<Self>> {
        let mut facts = Vec::new();
        let mut count = 0;
        records::for_each(path, text, &SCHEMA, keys, |record| {
            if range.contains(&count) {
                facts.push(Self::of_record(record)?);
            }
            count += 1;
            Ok(())
        })?;
        if !facts.is_empty() {
            return Ok(facts);
        }
        let problem = match range.start_bound() {
            Bound::Included(start) if count > 0 && *start >= count => {
                format!("holds {count} records, counted from 0, and the range starts at {start}")
            }
            _ if count > 0 => format!("holds {count} records, and none is in the range"),
            _ => "holds no records".into(),
        };
        Err(Error::file(path, problem))
    }

    /// What looks like a slip in some facts, but runs as typed: one message for each kind.
    pub fn warnings(facts: &[Self]) -> Vec<String> {
        let place = |fact: &Self| format!("the fact about {:?}", fact.subject);
        let texts = |fact: &Self| {
            let targets = [&fact.new].into_iter().chain(&fact.old);
            let others = targets.chain(&fact.paraphrases).chain(&fact.neighbors).cloned();
            [fact.prompt()]
                .into_iter()
                .chain(others)
                .map(|text| (place(fact), text))
                .collect::<Vec<_>>()
        };
        let placed: Vec<_> = facts.iter().flat_map(texts).collect();
        slips::of_characters(placed.iter().map(|(place, text)| (&**place, &**text)))
    }

    fn of_record(record: &Record) -> Result<Self> {
        let prompt = record.require("prompt", PROMPT)?.text()?;
        let subject = record.require("subject", SUBJECT)?.text()?;
        let new = target(&record.require("target_new", NEW_TARGET)?)?;
        // zsRE lists the true answers, and the list may be empty.
        let old = record.get("target_true", OLD_TARGET)?.filter(|field| field.json() != "[]");
        let old = old.as_ref().map(target).transpose()?;
        Ok(Self {
            paraphrases: prompts(record.get("paraphrase_prompts", PARAPHRASES)?)?,
            neighbors: prompts(record.get("neighborhood_prompts", NEIGHBORS)?)?,
            ..Self::new(&prompt, &subject, &new, old.as_deref())?
        })
    }
}

/// Text, CounterFact's `{"str": "Rome"}`, or the first of a list.
pub(super) fn target(field: &Field) -> Result<String> {
    let inner = field.member("str").or_else(|| field.member("0"));
    let text = inner.as_ref().unwrap_or(field).text();
    text.map_err(|_| field.mismatch(r#"a target such as "Rome" or {"str": "Rome"}"#))
}

/// One prompt, or a list of them. A target follows each with its own space.
fn prompts(field: Option<Field>) -> Result<Vec<String>> {
    let Some(field) = field else { return Ok(Vec::new()) };
    let trimmed = |text: &str| text.trim_end_matches(' ').to_owned();
    let prompts = match field.list() {
        Some(items) => items.iter().map(|item| item.as_str().map(trimmed)).collect(),
        None => field.text().ok().map(|text| vec![trimmed(&text)]),
    };
    prompts.ok_or_else(|| field.mismatch("a prompt or a list of prompts"))
}
