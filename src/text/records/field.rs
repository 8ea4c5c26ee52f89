//! One value of a record, and the types that it can be read as.

use std::borrow::Cow;

use serde_json::Value;

use super::{entries::entries, name::fold, python};
use crate::{Error, Result, error::ensure, limits, text::printable::excerpt};

/// How a record's values are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Syntax {
    Json,
    /// Cells of a table, which are text unless the column is read as a number or a list.
    Cells {
        header_line: usize,
    },
}

/// A value that has not been parsed yet.
pub struct Field<'a> {
    /// What the file calls it.
    pub name: Cow<'a, str>,
    source: Cow<'a, str>,
    syntax: Syntax,
    is_in_table: bool,
}

impl<'a> Field<'a> {
    pub(super) fn new(name: &'a str, source: &'a str, syntax: Syntax) -> Self {
        Self {
            name: name.into(),
            source: source.into(),
            syntax,
            is_in_table: syntax != Syntax::Json,
        }
    }

    /// The error for a value that is not `expected`.
    pub fn mismatch(&self, expected: &str) -> Error {
        let name = excerpt(self.name.trim());
        Error::Input(format!("`{name}` must be {expected}, not {}", excerpt(&self.source)))
    }

    /// The value as JSON text. A cell may also spell a list or an object as Python prints it.
    pub fn json(&self) -> Cow<'_, str> {
        let source = self.source.trim();
        match self.syntax {
            Syntax::Cells { .. } if source.starts_with(['[', '{', '(']) => {
                python::to_json(source).map_or(source.into(), Cow::Owned)
            }
            _ => source.into(),
        }
    }

    /// The cell exactly as it was typed, or `None` if the value is JSON.
    ///
    /// This is for text in which a leading space counts. Under a header such as `clean, answer`
    /// nobody can tell that space from padding, so such a column is refused.
    pub fn exact_cell(&self) -> Result<Option<&str>> {
        let Syntax::Cells { header_line } = self.syntax else { return Ok(None) };
        ensure!(
            !self.is_padded(),
            "the column {:?} on line {header_line} is padded, so spaces in its cells could be \
             padding or text; remove the spaces around the delimiters",
            excerpt(&self.name)
        );
        Ok(Some(&self.source))
    }

    /// Whether it is a cell of a table, or lies in one.
    pub fn is_in_table(&self) -> bool {
        self.is_in_table
    }

    fn is_padded(&self) -> bool {
        self.name.starts_with(char::is_whitespace)
    }

    /// Text, a number or a truth value, as text. A cell loses any padding that its header has too.
    pub fn text(&self) -> Result<String> {
        if self.syntax == Syntax::Json {
            let text = serde_json::from_str(&self.source).ok().as_ref().and_then(scalar);
            return text.ok_or_else(|| self.mismatch("one value"));
        }
        if !self.is_padded() {
            return Ok(self.source.to_string());
        }
        let cell = self.source.trim_start();
        ensure!(
            !cell.starts_with('"'),
            "the quotes of {} follow a space, so they could be quoting or text; remove the spaces \
             around the delimiters",
            excerpt(cell)
        );
        Ok(cell.into())
    }

    /// The items, if the value is a list.
    pub fn list(&self) -> Option<Vec<Value>> {
        serde_json::from_str(&self.json()).ok()
    }

    /// The member of an object under this key, or the item of a list at this index.
    pub fn member(&self, step: &str) -> Option<Self> {
        let container = self.json();
        let entries = entries(&container, "the number of keys", limits::EXAMPLE_ENTRIES).ok()?;
        let (_, source) = if container.starts_with('[') {
            entries.get(step.parse::<usize>().ok()?)?
        } else {
            let step = fold(step);
            entries.iter().find(|(key, _)| fold(key) == step)?
        };
        (*source != "null").then(|| Self {
            name: format!("{}.{step}", self.name.trim()).into(),
            source: source.to_string().into(),
            syntax: Syntax::Json,
            is_in_table: self.is_in_table,
        })
    }
}

/// Text, a number or a truth value, as text.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// Data frames write a column of whole numbers as `12.0` once it has a gap.
pub fn without_zero_fraction(number: &str) -> &str {
    let number = number.trim();
    match number.split_once('.') {
        Some((whole, "0")) => whole,
        _ => number,
    }
}

/// A whole number, also as data frames and spreadsheets write one: `12.0` or `1.2E+01`.
pub fn whole_number<T: TryFrom<i64>>(text: &str) -> Option<T> {
    let text = text.trim();
    if let Some((mantissa, exponent)) = text.split_once(['e', 'E']) {
        // A spreadsheet rounds to the digits that it shows, so `1.42E+04` may stand for 14235.
        let decimals = mantissa.split_once('.').map_or(0, |(_, decimals)| decimals.len());
        if exponent.parse::<usize>().ok()? > decimals {
            return None;
        }
    }
    // Infinity and NaN have no fraction of 0 either.
    let number = text.parse::<f64>().ok().filter(|number| number.fract() == 0.0)?;
    T::try_from(number as i64).ok()
}
