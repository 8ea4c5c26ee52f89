//! The one reader of records with named fields, under tasks, labels, facts and pairs.
//!
//! A file is JSON Lines, a JSON list, or CSV. Each kind of file describes itself by a [`Schema`],
//! and is handed one [`Record`] at a time. A record's values stay slices of the text until that
//! kind asks for one, so a column that nobody asks for is never a reason to refuse a file.

mod csv;
mod entries;
mod field;
mod json;
mod keys;
mod name;
mod python;
mod record;

use std::path::Path;

pub use self::keys::Keys;
pub(super) use self::{
    entries::entries as json_entries,
    field::{Field, scalar, whole_number, without_zero_fraction},
    name::fold,
    record::{Record, key_hint, quoted},
};
use super::printable::excerpt;
use crate::{Error, Result, error::ensure, limits};

/// What the reader needs to know about one kind of file.
pub(super) struct Schema<'a> {
    /// The kind, for messages, such as "a task".
    pub kind: &'a str,
    /// The keys that [`Keys`] may rename.
    pub keys: &'a [&'a str],
    /// A table's header is a row that holds every name of one of these sets. Messages ask for the
    /// first set.
    pub headers: &'a [&'a [&'a str]],
    /// The key under which one JSON object may list all the records.
    pub list_key: Option<&'a str>,
    /// The most records in one JSON list.
    pub most_records: usize,
}

impl Schema<'_> {
    /// Whether `has_name` finds all that a header needs.
    fn is_met(&self, keys: &Keys, has_name: impl Fn(&str) -> bool) -> bool {
        let has_key = |&our_key: &&str| has_name(keys.name_of(our_key));
        self.headers.iter().any(|names| names.iter().all(has_key))
    }
}

/// Gives a file's text one kind of line end, and drops the byte-order marks that files which were
/// joined each bring along.
pub(super) fn normalize(text: &str) -> String {
    let line_end = if text.contains('\n') { "\r\n" } else { "\r" };
    text.trim_start_matches('\u{feff}').replace(line_end, "\n").replace("\n\u{feff}", "\n")
}

/// Reads a UTF-8 file and [normalizes](normalize) it.
pub(super) fn read_text(path: &Path) -> Result<String> {
    Ok(normalize(&crate::read::text(path, limits::TASK_BYTES)?))
}

/// Values in memory as JSON Lines, so that they are read exactly as a file's would be.
pub(super) fn lines_of(values: &[serde_json::Value]) -> Result<String> {
    let text: String = values.iter().map(|value| format!("{value}\n")).collect();
    limits::check("the size of the records in bytes", text.len(), limits::TASK_BYTES)?;
    ensure!(values.iter().all(serde_json::Value::is_object), "each record must be an object");
    Ok(text)
}

/// Calls `each` with every record of a normalized text. Any error gains the file and the line.
pub(super) fn for_each(
    path: &Path,
    text: &str,
    schema: &Schema,
    keys: &Keys,
    mut each: impl FnMut(&Record) -> Result<()>,
) -> Result<()> {
    keys.check(schema)?;
    // A name that no record has is a slip, which would otherwise pass for an optional key left out.
    let mut unseen: Vec<(&str, &str)> = keys.pairs().collect();
    let mut first_names = None;
    let mut visit = |record: &Record| {
        first_names.get_or_insert_with(|| record.names());
        unseen.retain(|(_, name_in_file)| !record.has(name_in_file));
        each(record)
    };
    let mut lines = Lines { text, offset: 0, line: 1 };
    let outcome = if text.trim_start().starts_with("```") {
        Err(Error::Input("this is a Markdown code fence; remove it and the closing one".into()))
    } else if is_json(path, text) {
        json::read(&mut lines, schema, keys, &mut visit)
    } else {
        csv::read(&mut lines, schema, keys, &mut visit)
    };
    outcome.map_err(|error| locate(error, path, lines.line))?;
    if let (Some((our_key, name_in_file)), Some(names)) = (unseen.first(), first_names) {
        let hint = key_hint(&names, our_key);
        return Err(Error::file(
            path,
            format!("no record has `{}`; {hint}", excerpt(name_in_file)),
        ));
    }
    Ok(())
}

/// Whether a normalized text is a `.txt` file of plain lines. Such a file may also hold records, as
/// Excel's "Unicode Text" does.
pub(super) fn is_plain_text(path: &Path, text: &str, schema: &Schema, keys: &Keys) -> bool {
    let start: String = text.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    let opens_like_records = start.starts_with("{\"") || start == "[{\"" || start == "```";
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("txt"))
        && keys.is_empty()
        && !opens_like_records
        && !csv::has_plain_header(text, schema, keys)
}

fn is_json(path: &Path, text: &str) -> bool {
    let is_named = |extensions: [&str; 2]| {
        let extension = path.extension().unwrap_or_default();
        extensions.iter().any(|known| extension.eq_ignore_ascii_case(known))
    };
    let opens_like_json = text.trim_start().starts_with(['{', '[']);
    if is_named(["csv", "tsv"]) {
        // A table's title may open with a bracket too.
        return opens_like_json && json::starts_with_value(text);
    }
    opens_like_json || is_named(["json", "jsonl"])
}

/// Adds the file and the line to an error about one record.
pub(super) fn locate(error: Error, path: &Path, line: usize) -> Error {
    match error {
        Error::Limit { what, found, limit } => {
            Error::Limit { what: format!("{}: line {line}: {what}", path.display()), found, limit }
        }
        error => Error::file(path, format!("line {line}: {error}")),
    }
}

/// A place in a file, as examples and sentences remember it.
pub(super) fn origin(path: &Path, line: usize) -> String {
    format!("{}, line {line}", path.display())
}

/// A text, and the line that a reader has reached in it.
struct Lines<'a> {
    text: &'a str,
    offset: usize,
    line: usize,
}

impl Lines<'_> {
    /// Moves forward to a byte of the text, and returns its line.
    fn seek(&mut self, offset: usize) -> usize {
        if let Some(passed) = self.text.as_bytes().get(self.offset..offset) {
            self.line += passed.iter().filter(|&&byte| byte == b'\n').count();
            self.offset = offset;
        }
        self.line
    }

    /// Moves forward to the start of `part`, which is a slice of the text.
    fn seek_to(&mut self, part: &str) -> usize {
        self.seek(part.as_ptr().addr() - self.text.as_ptr().addr())
    }
}
