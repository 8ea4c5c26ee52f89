//! Task files: read into rows of text or ids, then tokenized into examples.

pub(super) mod csv;
mod generate;
mod json;
mod row;
mod tokenize;
mod warnings;

use std::path::{Path, PathBuf};

use rayon::prelude::*;

pub use self::generate::BuiltIn;
use self::row::{Fault, Row, Rows};
use super::Tokenizer;
use crate::{Error, Example, Result, limits, read};

/// A task file that has been read but not tokenized: JSON Lines, one JSON array, auto-circuit's
/// JSON, or CSV.
///
/// ```
/// use residuum::text::{TaskFile, TaskOptions};
///
/// let file = TaskFile::parse(r#"{"clean": [5, 6], "answer": [7]}"#, "ids.jsonl".as_ref())?;
/// assert!(!file.needs_tokenizer());
/// let task = file.tokenize(None, &TaskOptions::default())?;
/// assert_eq!(task.examples[0].clean, [5, 6]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TaskFile {
    path: PathBuf,
    rows: Vec<Row>,
}

/// How a [`TaskFile`] becomes a [`Task`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TaskOptions {
    /// The token that every prompt starts with, exactly once; see [`Tokenizer::bos`]. Marks move
    /// with the tokens that they name.
    pub bos: Option<u32>,
    /// Refuses an answer or foil of several tokens, as a logit difference must.
    pub single_token_answers: bool,
    /// Refuses a prompt of more tokens at once, before the rest of the file is tokenized.
    pub context: Option<usize>,
}

/// The examples of a task file.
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
    /// If the file is unreadable, empty, malformed, ambiguous or past a [limit](limits).
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::parse(&read::text(path, limits::TASK_BYTES)?, path)
    }

    /// Reads a task file's text. Messages call it `name`.
    ///
    /// # Errors
    /// As for [`read`](Self::read).
    pub fn parse(text: &str, name: &Path) -> Result<Self> {
        let what = format!("the size of {} in bytes", name.display());
        limits::check(what, text.len(), limits::TASK_BYTES)?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        // Files that were joined each bring their byte-order mark.
        let text = text.replace("\n\u{feff}", "\n");
        let is_json = text.trim_start().starts_with(['{', '['])
            || name
                .extension()
                .is_some_and(|extension| extension == "json" || extension == "jsonl");
        let mut rows = Rows::new(&text);
        let read = if is_json { json::read } else { csv::read };
        read(&text, &mut rows).map_err(|fault| fault.at(name, rows.line()))?;
        let rows = rows.finish();
        if rows.is_empty() {
            return Err(Error::file(name, "holds no prompts"));
        }
        Ok(Self { path: name.into(), rows })
    }

    /// Whether anything in the file is text rather than token ids.
    pub fn needs_tokenizer(&self) -> bool {
        self.rows.iter().flat_map(Row::parts).any(|part| part.text().is_some())
    }

    /// Turns the rows into examples. A model's vocabulary and context are checked when it runs them.
    ///
    /// # Errors
    /// At the first row whose prompts differ in length, whose mark lies outside its prompt, that
    /// breaks `options`, or that has text when there is no tokenizer.
    pub fn tokenize(&self, tokenizer: Option<&Tokenizer>, options: &TaskOptions) -> Result<Task> {
        let example = |row: &Row| -> Result<Example> {
            let origin = format!("{}, line {}", self.path.display(), row.line);
            let example = tokenize::example(row, tokenizer, options)
                .map_err(|fault: Fault| fault.at(&self.path, row.line))?;
            Ok(Example { origin: Some(origin), ..example })
        };
        let mut examples = Vec::with_capacity(self.rows.len());
        // In batches, so that the earliest fault is the one reported, and soon.
        // A tokenizer takes a hundred times its text in memory, so long rows go one at a time.
        let bytes =
            |row: &Row| row.parts().filter_map(|part| part.text()).map(str::len).sum::<usize>();
        let short = |a: &Row, b: &Row| bytes(a).max(bytes(b)) < 1 << 16;
        for batch in self.rows.chunk_by(short).flat_map(|rows| rows.chunks(256)) {
            for result in batch.par_iter().map(example).collect::<Vec<_>>() {
                examples.push(result?);
            }
        }
        Ok(Task { examples, warnings: warnings::of(&self.rows, &self.path) })
    }
}
