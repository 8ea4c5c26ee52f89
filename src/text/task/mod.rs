//! Task files: read into rows of text or ids, then tokenized into examples.

mod columns;
mod doubts;
mod generate;
mod messages;
mod options;
mod parse;
mod prompt;
mod row;
mod spacing;
mod tokenize;
mod unread;
mod warnings;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

pub(super) use self::prompt::conversation;
pub use self::{
    generate::BuiltIn,
    options::{Need, TaskOptions},
};
use self::{
    row::{Part, Role, Row},
    tokenize::{Encoded, Encoder},
    unread::Unread,
};
use super::{
    Keys, Spellings, Tokenizer,
    records::{self, locate, origin},
    slips,
};
use crate::{Error, Example, Result, limits, read};

/// Rows that are tokenized together, so that the earliest fault is the one reported, and soon.
const BATCH_ROWS: usize = 256;
/// A tokenizer takes a hundred times its text in memory, so rows of this many bytes go one at a time.
const LONG_ROW_BYTES: usize = 1 << 16;

/// A task file that has been read but not tokenized: JSON Lines, one JSON array, auto-circuit's
/// JSON, CSV, or a `.txt` file with a prompt on each line.
///
/// ```
/// use residuum::text::Keys;
/// use residuum::text::{TaskFile, TaskOptions};
///
/// let file = TaskFile::parse(r#"{"clean": [5, 6], "answer": [7]}"#, "ids.jsonl".as_ref(), &Keys::new())?;
/// assert!(!file.needs_tokenizer());
/// let task = file.tokenize(None, &TaskOptions::default())?;
/// assert_eq!(task.examples[0].clean, [5, 6]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TaskFile {
    path: PathBuf,
    rows: Vec<Row>,
    /// The keys of the first record, for messages.
    names: Vec<String>,
    /// The keys that nothing reads, and that hold what could be answers or foils.
    unread: Vec<String>,
}

/// The examples of a task file.
///
/// ```
/// use residuum::text::Keys;
/// use residuum::text::{TaskFile, TaskOptions};
///
/// # let tokenizer = residuum::text::Tokenizer::load(&residuum::Repo::open("tests/fixtures/tokenizer")?)?;
/// let file = TaskFile::parse(r#"{"clean": "When Mary went", "answer": " to"}"#, "task".as_ref(), &Keys::new())?;
/// let task = file.tokenize(Some(&tokenizer), &TaskOptions::default())?;
/// assert_eq!(tokenizer.decode(&task.examples[0].clean), "When Mary went");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Task {
    /// The examples, in the file's order.
    pub examples: Vec<Example>,
    /// What looks like a slip but runs as typed: one message for each kind.
    pub warnings: Vec<String>,
}

impl TaskFile {
    /// Reads a UTF-8 task file.
    ///
    /// # Errors
    /// If the file is unreadable, empty, malformed, ambiguous or past a [limit](limits). A fault in a
    /// corrupt prompt, an answer or a foil is left for [`tokenize`](Self::tokenize) to report.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&read::text(path, limits::TASK_BYTES)?, path, &Keys::new())
    }

    /// A task as `--task` and `--key` name it. That is a file, whose keys may have other names, or
    /// where there is no such file, the [built-in task](BuiltIn) of a name such as `@ioi`, `@ioi:64` or
    /// `@ioi:64:1`. That gives its count and its seed, which are otherwise 16 and 0. Only such a task
    /// asks for the tokenizer.
    ///
    /// ```
    /// use residuum::{Error, text::{Keys, TaskFile}};
    ///
    /// let no_tokenizer = || Err(Error::Input("there is no tokenizer".into()));
    /// assert!(TaskFile::open("tasks/ioi-8.jsonl", &Keys::new(), no_tokenizer).is_ok());
    /// assert!(TaskFile::open("@ioi:8", &Keys::new(), no_tokenizer).is_err());
    /// ```
    ///
    /// # Errors
    /// As for [`read`](Self::read) and [`BuiltIn::generate`], and if `keys` does not fit the file or
    /// `tokenizer` fails.
    pub fn open<'a>(
        path: impl AsRef<Path>,
        keys: &Keys,
        tokenizer: impl FnOnce() -> Result<&'a Tokenizer>,
    ) -> Result<Self> {
        let path = path.as_ref();
        let built_in = path.to_str().and_then(|name| name.strip_prefix('@'));
        let Some(name) = built_in.filter(|_| !path.exists()) else {
            return Self::parse(&read::text(path, limits::TASK_BYTES)?, path, keys);
        };
        let mut parts = name.splitn(3, ':');
        let kind: BuiltIn = parts.next().unwrap_or_default().parse()?;
        let count = parts.next().unwrap_or("16").parse().ok();
        let seed = parts.next().unwrap_or("0").parse().ok();
        let (count, seed) = count.zip(seed).ok_or_else(|| {
            Error::Input("expected a task such as @ioi, @ioi:64 or @ioi:64:1".into())
        })?;
        Self::parse(&kind.generate(tokenizer()?, count, seed)?, path, keys)
    }

    /// The same for a file's text. Messages call it `name`.
    ///
    /// # Errors
    /// As for [`read`](Self::read), and if `keys` does not fit it.
    pub fn parse(text: &str, name: &Path, keys: &Keys) -> Result<Self> {
        let what = format!("the size of {} in bytes", name.display());
        limits::check(what, text.len(), limits::TASK_BYTES)?;
        let mut file =
            Self { path: name.into(), rows: Vec::new(), names: Vec::new(), unread: Vec::new() };
        let text = records::normalize(text);
        if records::is_plain_text(name, &text, &columns::SCHEMA, keys) {
            return file.with_lines(&text);
        }
        let (mut entries, mut unread) = (0, Unread::default());
        records::for_each(name, &text, &columns::SCHEMA, keys, |record| {
            let row = parse::row(record)?;
            entries += row.continuations().count() + row.word_marks.len();
            let what = "the number of answers, foils and shared marks so far";
            limits::check(what, entries, limits::TASK_ANSWERS)?;
            limits::check("the number of prompts so far", file.rows.len() + 1, limits::PROMPTS)?;
            if file.rows.is_empty() {
                file.names = record.names();
            }
            unread.see(record, &row, file.rows.len());
            file.rows.push(row);
            Ok(())
        })?;
        file.unread = unread.found;
        if let Some(problem) = doubts::of_answers(&file.rows, &file.names, keys) {
            file.rows
                .iter_mut()
                .for_each(|row| row.roles[Role::Answer as usize] = Err(problem.clone()));
        }
        let mut groups = Spellings::default();
        for group in file.rows.iter_mut().filter_map(|row| row.group.as_mut()) {
            *group = groups.first(group).into();
        }
        file.unless_empty()
    }

    /// A task from values in memory. Each is an object with the keys of a task file, or only a
    /// prompt: text, token ids or messages. Messages call the task `name`, and count its values as
    /// lines, from 1.
    ///
    /// ```
    /// use residuum::text::{Keys, TaskFile, TaskOptions};
    /// use serde_json::json;
    ///
    /// let values = [json!({"clean": [5, 6], "answer": [7]}), json!([8, 9])];
    /// let file = TaskFile::from_values(&values, "task".as_ref(), &Keys::new())?;
    /// assert_eq!(file.tokenize(None, &TaskOptions::default())?.examples[1].clean, [8, 9]);
    /// # Ok::<(), residuum::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn from_values(values: &[serde_json::Value], name: &Path, keys: &Keys) -> Result<Self> {
        limits::check("the number of prompts", values.len(), limits::PROMPTS)?;
        let line = |value: &serde_json::Value| match value.is_object() {
            true => format!("{value}\n"),
            false => format!("{{\"clean\": {value}}}\n"),
        };
        Self::parse(&values.iter().map(line).collect::<String>(), name, keys)
    }

    /// Takes each line that is not blank as a prompt. Nobody sees the spaces at a line's end, so
    /// they are left out.
    fn with_lines(mut self, text: &str) -> Result<Self> {
        for (line, prompt) in (1..).zip(text.lines()).filter(|(_, text)| !text.trim().is_empty()) {
            limits::check("the number of prompts so far", self.rows.len() + 1, limits::PROMPTS)
                .and(limits::check("a prompt's size in bytes", prompt.len(), limits::PROMPT_BYTES))
                .map_err(|error| locate(error, &self.path, line))?;
            self.rows.push(Row::new(line, Part::Text(prompt.trim_end().into())));
        }
        self.unless_empty()
    }

    fn unless_empty(self) -> Result<Self> {
        if self.rows.is_empty() {
            return Err(Error::file(&self.path, "holds no prompts"));
        }
        Ok(self)
    }

    /// Whether anything in the file is text rather than token ids.
    pub fn needs_tokenizer(&self) -> bool {
        self.rows.iter().any(|row| row.texts().next().is_some())
    }

    /// Words for the end of a refusal: the keys that the file has, and how to say which of them
    /// holds `our_key`.
    pub fn key_hint(&self, our_key: &str) -> String {
        if self.names.is_empty() {
            return format!(
                "the file is only prompts; give each its `{our_key}` in JSON Lines or CSV"
            );
        }
        records::key_hint(&self.names, our_key)
    }

    /// Turns the rows into examples. A model's vocabulary and context are checked when it runs them.
    ///
    /// # Errors
    /// At the first row whose mark lies outside its prompt, whose
    /// answers or foils are malformed, that breaks `options`, or that has text when there is no
    /// tokenizer. Also if a chat template is needed and the model has none.
    pub fn tokenize(&self, tokenizer: Option<&Tokenizer>, options: &TaskOptions) -> Result<Task> {
        let task = self.tokenize_by(Encoder { tokenizer, options, seeks_marks: false })?;
        // Where some pairs differ in length, a mark has to mean the same in those that happen not to.
        let differs =
            |own: &Example| own.corrupt.as_ref().is_some_and(|it| it.len() != own.clean.len());
        let is_by_position = |own: &Example| !differs(own) && !own.spans.is_empty();
        if task.examples.iter().any(differs) && task.examples.iter().any(is_by_position) {
            return self.tokenize_by(Encoder { tokenizer, options, seeks_marks: true });
        }
        Ok(task)
    }

    fn tokenize_by(&self, encoder: Encoder) -> Result<Task> {
        let Encoder { tokenizer, options, .. } = encoder;
        // A model without a template is not the fault of any one row.
        let is_chat = |row: &Row| options.chat || !row.clean.messages().is_empty();
        if let Some(tokenizer) = tokenizer.filter(|_| self.rows.iter().any(is_chat)) {
            tokenizer.chat_template()?;
        }
        let encode =
            |row: &Row| encoder.example(row).map_err(|error| locate(error, &self.path, row.line));
        let is_short = |row: &Row| row.texts().map(str::len).sum::<usize>() < LONG_ROW_BYTES;
        let runs_of_short_rows = self.rows.chunk_by(|a, b| is_short(a) && is_short(b));

        let mut examples = Vec::with_capacity(self.rows.len());
        let mut warnings = warnings::of(&self.rows, &self.path, tokenizer, options);
        let mut spaced_replies = Vec::new();
        let mut dropped_roles = Vec::new();
        for batch in runs_of_short_rows.flat_map(|rows| rows.chunks(BATCH_ROWS)) {
            let results: Vec<_> = batch.par_iter().map(encode).collect();
            for (row, result) in batch.iter().zip(results) {
                let Encoded { example, left_out, spaced_reply } = result?;
                let origin = origin(&self.path, row.line);
                for (role, error) in left_out {
                    if !dropped_roles.contains(&role) {
                        dropped_roles.push(role);
                        let key = role.key();
                        warnings.push(format!("{origin}: every `{key}` is left out, as {error}"));
                    }
                }
                spaced_replies.extend(spaced_reply.map(|warning| (origin.clone(), warning)));
                examples.push(Example {
                    origin: Some(origin),
                    number: Some(examples.len()),
                    ..example
                });
            }
        }
        warnings.extend(slips::summarize(spaced_replies.into_iter()));
        for role in Role::ALL {
            warnings.extend(self.check_presence(role, options)?);
        }
        if options.foils == Need::Incidental && dropped_roles.contains(&Role::Foil) {
            dropped_roles.push(Role::Answer);
        }
        // A figure over only the rows that happened to be readable would pass for the whole task's.
        for role in dropped_roles {
            examples.iter_mut().for_each(|example| match role {
                Role::Corrupt => (example.corrupt, example.marked_corrupt) = (None, None),
                Role::Answer => example.answers.clear(),
                Role::Foil => example.foils.clear(),
            });
        }
        Ok(Task { examples, warnings })
    }

    /// Refuses a role's absence where that would change a figure unnoticed, or else may warn of it.
    fn check_presence(&self, role: Role, options: &TaskOptions) -> Result<Option<String>> {
        let has = |role| self.rows.iter().any(|row| !row.parts(role).is_empty());
        let need = options.need(role);
        if need == Need::Required || need == Need::Deciding && has(role) {
            return self.require(role).map(|()| None);
        }
        let is_next =
            !has(role) && (role == Role::Answer || role == Role::Foil && has(Role::Answer));
        if need == Need::Unused || !is_next || self.unread.is_empty() {
            return Ok(None);
        }
        let key = role.key();
        let problem = format!(
            "there is no `{key}`, and {} is not read. If it holds the {key}s, say so with `--key {key}={}`",
            records::quoted(&self.unread),
            if let [only] = &self.unread[..] { only } else { "THEIRS" },
        );
        if need != Need::Deciding {
            return Ok(Some(format!("{}: {problem}", self.path.display())));
        }
        let metric = if role == Role::Foil { "logprob" } else { "loss" };
        Err(Error::file(&self.path, format!("{problem}; if not, give `--metric {metric}`")))
    }

    /// Refuses the first row that has nothing in a role.
    fn require(&self, role: Role) -> Result<()> {
        let lacks_role = |row: &Row| row.parts(role).is_empty();
        let Some(row) = self.rows.iter().find(|row| lacks_role(row)) else { return Ok(()) };
        let key = role.key();
        let mut problem = format!("there is no `{key}`");
        if self.rows.iter().all(lacks_role) {
            problem += &format!("; {}", self.key_hint(key));
            if role != Role::Corrupt && row.ends_in_digit() {
                problem += &format!(". {}", doubts::YEAR_HINT);
            }
        } else {
            problem += ", though other rows have one";
        }
        if role == Role::Foil && self.rows.iter().all(lacks_role) {
            problem += ". The metric logit-diff needs a foil, and `--metric logprob` does not";
        }
        Err(locate(Error::Input(problem), &self.path, row.line))
    }
}

/// One prompt, tokenized as a task's row would be.
pub(super) fn example_of_text(
    tokenizer: &Tokenizer,
    text: &str,
    options: &TaskOptions,
) -> Result<Example> {
    limits::check("a prompt's size in bytes", text.len(), limits::PROMPT_BYTES)?;
    let encoder = Encoder { tokenizer: Some(tokenizer), options, seeks_marks: false };
    encoder.marked_prompt("prompt", &Row::new(1, Part::Text(text.into())))
}
