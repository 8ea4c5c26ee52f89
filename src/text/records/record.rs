//! One object or row, and how a key is found in it.

use super::{
    Keys,
    field::{Field, Syntax},
    name::{Name, fold},
};
use crate::{Error, Result, text::printable::excerpt};

/// The most names that a message lists.
const NAMES_SHOWN: usize = 40;

/// One object of JSON or one row of a table.
pub struct Record<'a> {
    /// The line on which it starts.
    pub line: usize,
    /// The user's renamings.
    pub keys: &'a Keys,
    /// The object whose list holds this record, if the file is one object.
    pub parent: Option<&'a Record<'a>>,
    pub(super) names: &'a [Name],
    /// The text of each name's value. A blank cell or a `null` counts as absent.
    pub(super) values: &'a [&'a str],
    pub(super) syntax: Syntax,
}

impl<'a> Record<'a> {
    /// The value that the file calls `name`. Failing that, dots in `name` reach into a value.
    pub fn field(&self, name: &str) -> Result<Option<Field<'a>>> {
        if let Some(field) = self.top_level_field(name)? {
            return Ok(Some(field));
        }
        let Some((outer, steps)) = name.split_once('.') else { return Ok(None) };
        let mut field = self.top_level_field(outer)?;
        for step in steps.split('.') {
            field = field.and_then(|field| field.member(step));
        }
        Ok(field)
    }

    fn top_level_field(&self, name: &str) -> Result<Option<Field<'a>>> {
        let folded = fold(name);
        let is_absent = |value: &str| match self.syntax {
            Syntax::Json => value == "null",
            Syntax::Cells { .. } => value.trim_matches(' ').is_empty(),
        };
        let entries = self.names.iter().zip(self.values);
        let mut matches =
            entries.filter(|(name, value)| name.folded == folded && !is_absent(value));
        match (matches.next(), matches.next()) {
            (Some((first, _)), Some((second, _))) => Err(both(&first.spelled, &second.spelled)),
            (only, _) => {
                Ok(only.map(|(name, value)| Field::new(&name.spelled, value, self.syntax)))
            }
        }
    }

    /// The value of `our_key`: under the name that the user gave for it, or else under the
    /// first of `spellings` that the record has.
    pub fn get(&self, our_key: &str, spellings: &[&str]) -> Result<Option<Field<'a>>> {
        if let Some(name_in_file) = self.keys.renamed(our_key) {
            return self.field(name_in_file);
        }
        spellings.iter().find_map(|name| self.field(name).transpose()).transpose()
    }

    /// [`get`](Self::get), for a key that every record needs.
    pub fn require(&self, our_key: &str, spellings: &[&str]) -> Result<Field<'a>> {
        self.get(our_key, spellings)?.ok_or_else(|| {
            let renamed = self.keys.renamed(our_key);
            let candidates = if renamed.is_some() { renamed.as_slice() } else { spellings };
            Error::Input(match candidates.iter().find(|name| self.has(name)) {
                Some(name) => format!("`{}` is empty, and every record needs it", excerpt(name)),
                None => format!("there is no `{our_key}`; {}", key_hint(&self.names(), our_key)),
            })
        })
    }

    /// Whether the record has this name, even with no value under it.
    pub fn has(&self, name: &str) -> bool {
        let folded = fold(name);
        self.names.iter().any(|known| known.folded == folded)
            || name.contains('.') && matches!(self.field(name), Ok(Some(_)))
    }

    /// The record's keys, as the file spells them.
    pub fn names(&self) -> Vec<String> {
        spelled(self.names)
    }

    /// The error for two keys that say the same thing.
    pub fn conflict(first: &Field, second: &Field) -> Error {
        both(&first.name, &second.name)
    }
}

pub(super) fn spelled(names: &[Name]) -> Vec<String> {
    let names = names.iter().map(|name| name.spelled.trim());
    names.filter(|name| !name.is_empty()).map(Into::into).collect()
}

fn both(first: &str, second: &str) -> Error {
    Error::Input(format!("both `{}` and `{}` are given; keep one", excerpt(first), excerpt(second)))
}

/// The end of a refusal: the keys that the file has, and how to say which of them is `our_key`.
pub fn key_hint(names: &[String], our_key: &str) -> String {
    if names.is_empty() {
        return "the record has no keys".into();
    }
    format!(
        "the file's keys are {}. If one of them holds it, say so with `--key {our_key}=THEIRS`",
        quoted(names)
    )
}

/// Names as a message lists them.
pub fn quoted(names: &[impl AsRef<str>]) -> String {
    let shown = names.iter().take(NAMES_SHOWN).map(|name| format!("`{}`", excerpt(name.as_ref())));
    let more = if names.len() > NAMES_SHOWN { ", …" } else { "" };
    shown.collect::<Vec<_>>().join(", ") + more
}
