//! Pairs of a subject and its attribute, such as a country and its capital.

use std::path::Path;

use super::records::{self, Keys, Record, Schema};
use crate::{Error, Result, error::ensure, limits};

/// The relations of Hernandez et al. (2024) list `samples`, and call the attribute `object`.
const SCHEMA: Schema = Schema {
    kind: "a file of pairs",
    keys: &["subject", "attribute"],
    headers: &[&["subject", "attribute"], &["subject", "object"]],
    list_key: Some("samples"),
    most_records: limits::RECORDS,
};

/// Reads pairs of a `subject` and an `attribute` from JSON Lines, a JSON list or CSV.
///
/// # Errors
/// If the file is unreadable or malformed, a record lacks either, or `keys` does not fit the file.
pub fn read_pairs(path: impl AsRef<Path>, keys: &Keys) -> Result<Vec<(String, String)>> {
    let path = path.as_ref();
    parse(&records::read_text(path)?, path, keys)
}

/// Pairs from objects in memory, with the keys of a file's records. Messages call them `name`.
///
/// # Errors
/// As for [`read_pairs`].
pub fn pairs_from_values(
    values: &[serde_json::Value],
    name: &Path,
    keys: &Keys,
) -> Result<Vec<(String, String)>> {
    parse(&records::lines_of(values)?, name, keys)
}

fn parse(text: &str, path: &Path, keys: &Keys) -> Result<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    records::for_each(path, text, &SCHEMA, keys, |record| {
        let subject = word(record, "subject", &["subject"])?;
        let attribute = word(record, "attribute", &["attribute", "object"])?;
        pairs.push((subject, attribute));
        Ok(())
    })?;
    if pairs.is_empty() {
        return Err(Error::file(path, "holds no records"));
    }
    Ok(pairs)
}

fn word(record: &Record, our_key: &str, spellings: &[&str]) -> Result<String> {
    let text = record.require(our_key, spellings)?.text()?;
    ensure!(!text.trim().is_empty(), "`{our_key}` is empty");
    Ok(text.trim().into())
}
