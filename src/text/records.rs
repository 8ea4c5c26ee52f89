//! Files of records with named fields: JSON Lines, a JSON list, or CSV.

use std::path::Path;

use serde_json::{Deserializer, Map, Value, value::RawValue};

use super::task::csv::{check_quotes, reader};
use crate::{Error, Result, limits, read};

/// One object or row. Its keys are in lower case, and an empty cell or a `null` is absent.
pub(super) struct Record {
    /// The file and the line.
    pub origin: String,
    fields: Map<String, Value>,
}

impl Record {
    pub fn fault(&self, problem: impl std::fmt::Display) -> Error {
        Error::Input(format!("{}: {problem}", self.origin))
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.fields.get(&key.to_lowercase())
    }

    /// A field that is text, a number or a truth value, as text.
    pub fn text(&self, key: &str) -> Result<String> {
        let keys = || self.fields.keys().collect::<Vec<_>>();
        let value = self.get(key).ok_or_else(|| {
            self.fault(format_args!("`{key}` is empty or absent; there are only {:?}", keys()))
        })?;
        scalar(value).ok_or_else(|| {
            self.fault(format_args!("`{key}` must be one value, not a list or an object"))
        })
    }
}

pub(super) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

pub(super) fn read_text(path: &Path) -> Result<String> {
    Ok(read::text(path, limits::TASK_BYTES)?.replace("\r\n", "\n").replace("\n\u{feff}", "\n"))
}

/// The records of a file's text. A CSV header must have one of the `known` columns.
pub(super) fn parse(path: &Path, text: &str, known: &[&str]) -> Result<Vec<Record>> {
    let (mut records, mut seen) = (Vec::new(), (0, 1));
    let mut origin = |rest: &str| {
        let offset = rest.as_ptr().addr() - text.as_ptr().addr();
        seen = (offset, seen.1 + text[seen.0..offset].matches('\n').count());
        format!("{}, line {}", path.display(), seen.1)
    };
    let mut push = |origin: String, pairs: Vec<(String, Value)>| {
        let mut record = Record { origin, fields: Map::new() };
        for (key, value) in pairs.into_iter().filter(|(_, value)| !value.is_null()) {
            if record.fields.insert(key.trim().to_lowercase(), value).is_some() {
                return Err(record.fault(format_args!("`{key}` is given twice")));
            }
        }
        records.push(record);
        Ok(())
    };
    let body = text.trim_start();
    if body.starts_with(['{', '[']) {
        let invalid = |error| Error::file(path, format!("not valid JSON: {error}"));
        for value in Deserializer::from_str(text).into_iter::<&RawValue>() {
            let value = value.map_err(invalid)?;
            let items = if value.get().starts_with('[') {
                serde_json::from_str(value.get()).map_err(invalid)?
            } else {
                vec![value]
            };
            for item in items {
                let origin = origin(item.get());
                let object: Map<_, _> = serde_json::from_str(item.get()).map_err(|error| {
                    Error::Input(format!("{origin}: expected an object: {error}"))
                })?;
                push(origin, object.into_iter().collect())?;
            }
        }
    } else {
        let body = &text[text[..text.len() - body.len()].rfind('\n').map_or(0, |end| end + 1)..];
        let header =
            |&delimiter: &u8| Some((delimiter, reader(body, delimiter).records().next()?.ok()?));
        let is_known =
            |name: &str| known.iter().any(|known| name.trim().eq_ignore_ascii_case(known));
        let found = b",;\t".iter().filter_map(header).find(|(_, names)| names.iter().any(is_known));
        let (delimiter, names) = found.ok_or_else(|| {
            Error::file(path, format!("expected JSON, or a CSV header with one of {known:?}"))
        })?;
        for row in reader(body, delimiter).records() {
            let row = row.map_err(|error| Error::file(path, error))?;
            if row == names || row.iter().all(|cell| cell.trim().is_empty()) {
                continue;
            }
            let source = body[row.position().map_or(0, |at| at.byte() as usize)..]
                .trim_start_matches(['\r', '\n']);
            let origin = origin(source);
            check_quotes(&row, source)
                .map_err(|problem| Error::Input(format!("{origin}: {problem}")))?;
            if row.len() != names.len() {
                return Err(Error::Input(format!(
                    "{origin}: the row has {} cells and the header {}",
                    row.len(),
                    names.len()
                )));
            }
            let cells = names.iter().zip(&row).filter(|(_, cell)| !cell.is_empty());
            push(origin, cells.map(|(name, cell)| (name.into(), cell.into())).collect())?;
        }
    }
    if records.is_empty() { Err(Error::file(path, "holds no records")) } else { Ok(records) }
}

/// Reads pairs of a `subject` and an `attribute` from JSON Lines, a JSON list or CSV.
///
/// # Errors
/// If the file is unreadable or malformed, or a record lacks either.
pub fn read_pairs(path: impl AsRef<Path>) -> Result<Vec<(String, String)>> {
    let path = path.as_ref();
    let pair = |record: &Record| {
        Ok((record.text("subject")?.trim().into(), record.text("attribute")?.trim().into()))
    };
    parse(path, &read_text(path)?, &["subject"])?.iter().map(pair).collect()
}
