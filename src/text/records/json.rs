//! JSON Lines, a JSON list, or one object that holds such a list.
//!
//! Values stay slices of the text until their meaning is known. So each has a line, a repeated key
//! is seen, and an extra key costs neither memory nor stack, however deeply it nests.

use serde_json::{Deserializer, value::RawValue};

use super::{
    Keys, Lines, Record, Schema, entries::entries, field::Syntax, name::Name, record::quoted,
};
use crate::{Error, Result, error::ensure, limits, text::printable::excerpt};

pub(super) fn read(
    lines: &mut Lines,
    schema: &Schema,
    keys: &Keys,
    each: &mut dyn FnMut(&Record) -> Result<()>,
) -> Result<()> {
    let mut values = Deserializer::from_str(lines.text).into_iter::<&RawValue>();
    while let Some(value) = values.next() {
        let json = value.map(RawValue::get).map_err(|error| {
            lines.seek(values.byte_offset());
            invalid(lines.text, &error)
        })?;
        let line = lines.seek_to(json);
        if json.starts_with('[') {
            read_list(lines, json, schema, keys, None, each)?;
            continue;
        }
        let object = Object::of_item(json, schema, keys)?;
        let record = object.record(line, keys, None);
        let is_record = schema.is_met(keys, |name| record.has(name));
        let is_whole_file = json.len() == lines.text.trim().len();
        match if is_record { None } else { object.list(schema, keys, is_whole_file)? } {
            Some(list) => read_list(lines, list, schema, keys, Some(&record), each)?,
            None => each(&record)?,
        }
    }
    Ok(())
}

fn read_list(
    lines: &mut Lines,
    list: &str,
    schema: &Schema,
    keys: &Keys,
    parent: Option<&Record>,
    each: &mut dyn FnMut(&Record) -> Result<()>,
) -> Result<()> {
    ensure!(list.starts_with('['), "expected a list of objects, found {}", excerpt(list));
    for (_, item) in entries(list, "the number of records", schema.most_records)? {
        let line = lines.seek_to(item);
        each(&Object::of_item(item, schema, keys)?.record(line, keys, parent))?;
    }
    Ok(())
}

/// Whether the text opens with a whole JSON value.
pub(super) fn starts_with_value(text: &str) -> bool {
    matches!(Deserializer::from_str(text).into_iter::<&RawValue>().next(), Some(Ok(_)))
}

/// A syntax error, with the text at which it arose, since that is seldom at the record's start.
fn invalid(text: &str, error: &serde_json::Error) -> Error {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
    let cause = if rest.starts_with(['/', '#']) {
        "; JSON has no comments"
    } else if rest.starts_with(['\'', '“', '”']) {
        "; JSON's strings need straight double quotes"
    } else if rest.starts_with("NaN") {
        "; write null in place of NaN"
    } else if rest.starts_with([']', '}', ',']) {
        "; look for a stray comma"
    } else {
        ""
    };
    Error::Input(format!("not valid JSON: {error}{cause}"))
}

/// An object's keys, and the text of each one's value.
struct Object<'a> {
    names: Vec<Name>,
    values: Vec<&'a str>,
}

impl<'a> Object<'a> {
    fn parse(json: &'a str) -> Result<Self> {
        ensure!(json.starts_with('{'), "expected an object, found {}", excerpt(json));
        let members = entries(json, "the number of keys", limits::EXAMPLE_ENTRIES)?;
        let (names, values) = members.iter().map(|(key, value)| (Name::new(key), *value)).unzip();
        Ok(Self { names, values })
    }

    /// An object, or a bare text or list, where this kind of file needs only one key.
    fn of_item(json: &'a str, schema: &Schema, keys: &Keys) -> Result<Self> {
        match schema.headers[0] {
            [only] if json.starts_with(['"', '[']) => {
                Ok(Self { names: vec![Name::new(keys.name_of(only))], values: vec![json] })
            }
            _ => Self::parse(json),
        }
    }

    /// The list of records that this object holds: under the usual key, or, if the object is the whole
    /// file, under any one. Texts count as records only under its only key, since beside others
    /// they may as well be one record's choices.
    fn list(&self, schema: &Schema, keys: &Keys, is_whole_file: bool) -> Result<Option<&'a str>> {
        let usual = schema.list_key.map(|key| self.value_of(key)).transpose()?.flatten();
        if usual.is_some() || !is_whole_file {
            return Ok(usual);
        }
        let holds_records = |list: &str| {
            let mut items =
                Deserializer::from_str(list.strip_prefix('[')?).into_iter::<&RawValue>();
            let first = items.next()?.ok()?.get();
            let item = Object::of_item(first, schema, keys).ok()?;
            let record = item.record(0, keys, None);
            Some(
                (first.starts_with('{') || self.values.len() == 1)
                    && schema.is_met(keys, |name| record.has(name)),
            )
        };
        let entries = self.names.iter().zip(self.values.iter().copied());
        let (names, lists): (Vec<_>, Vec<_>) = entries
            .filter(|(_, value)| holds_records(value) == Some(true))
            .map(|(name, list)| (&name.spelled, list))
            .unzip();
        ensure!(
            lists.len() < 2,
            "each of {} lists records; save the one that is meant alone",
            quoted(&names)
        );
        Ok(lists.first().copied())
    }

    fn record(&'a self, line: usize, keys: &'a Keys, parent: Option<&'a Record>) -> Record<'a> {
        Record {
            line,
            keys,
            parent,
            names: &self.names,
            values: &self.values,
            syntax: Syntax::Json,
        }
    }

    fn value_of(&self, key: &str) -> Result<Option<&'a str>> {
        let mut matches =
            self.names.iter().zip(&self.values).filter(|(name, _)| name.folded == key);
        let first = matches.next().map(|(_, value)| *value);
        ensure!(matches.next().is_none(), "`{key}` is given twice");
        Ok(first)
    }
}
