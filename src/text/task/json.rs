//! JSON Lines, one JSON array, and auto-circuit's JSON.
//!
//! Values stay slices of the text until their meaning is known. So each has a line, a repeated key
//! is seen, and an extra key costs neither memory nor stack, however deeply it nests.

use std::fmt;

use serde::de::{Deserializer as _, MapAccess, SeqAccess, Visitor};
use serde_json::{Deserializer, value::RawValue};

use super::row::{Fault, Field, Filled, Form, Part, Row, Rows, excerpt};
use crate::limits;

pub fn read(text: &str, rows: &mut Rows) -> Result<(), Fault> {
    let offset = |json: &str| json.as_ptr().addr() - text.as_ptr().addr();
    let mut values = Deserializer::from_str(text).into_iter::<&RawValue>();
    while let Some(value) = values.next() {
        let json = value.map(RawValue::get).map_err(|error| {
            rows.seek(values.byte_offset());
            format!("not valid JSON: {error}")
        })?;
        rows.seek(offset(json));
        let list = if json.starts_with('{') {
            let members = members(json)?;
            match wrapped_prompts(&members)? {
                Some(list) => list,
                None => {
                    rows.push(row(&members)?)?;
                    continue;
                }
            }
        } else {
            json
        };
        if !list.starts_with('[') {
            return Err(not_an_example(list));
        }
        for (_, item) in entries(list, "the number of prompts", limits::PROMPTS)? {
            rows.seek(offset(item));
            rows.push(row(&members(item)?)?)?;
        }
    }
    Ok(())
}

/// The list under auto-circuit's `prompts`, unless the object is itself an example.
fn wrapped_prompts<'a>(members: &[Entry<'a>]) -> Result<Option<&'a str>, Fault> {
    if members.iter().any(|(key, _)| Field::named(key) == Some(Field::Clean)) {
        return Ok(None);
    }
    let mut lists = members.iter().filter(|(key, _)| key == "prompts");
    match (lists.next(), lists.next()) {
        (_, Some(_)) => Err("`prompts` is given twice".to_owned().into()),
        (list, None) => Ok(list.map(|(_, json)| *json)),
    }
}

fn not_an_example(json: &str) -> Fault {
    format!(r#"expected an object such as {{"clean": "…"}}, found {}"#, excerpt(json)).into()
}

fn members(json: &str) -> Result<Vec<Entry<'_>>, Fault> {
    if !json.starts_with('{') {
        return Err(not_an_example(json));
    }
    entries(json, "the number of keys", limits::EXAMPLE_ENTRIES)
}

fn row(members: &[Entry]) -> Result<Row, Fault> {
    let (mut row, mut filled) = (Row::default(), Filled::default());
    for (name, json) in members.iter().filter(|(_, json)| *json != "null") {
        if let Some(field) = Field::named(name) {
            filled.add(field, name)?;
            set(&mut row, field, name, json)?;
        }
    }
    Ok(row)
}

/// Fills a field, which the file calls `name`, from JSON text.
pub fn set(row: &mut Row, field: Field, name: &str, json: &str) -> Result<(), Fault> {
    let expected =
        |what: &str| Fault::from(format!("`{name}` must be {what}, not {}", excerpt(json)));
    let one = "text in quotes or a list of token ids";
    let list = |opening: char, what: &str| match json.starts_with(opening) {
        true => entries(json, &format!("the length of `{name}`"), limits::EXAMPLE_ENTRIES),
        false => Err(expected(what)),
    };
    match field {
        Field::Clean => row.clean = Some(part(json)?.ok_or_else(|| expected(one))?),
        Field::Corrupt => row.corrupt = Some(part(json)?.ok_or_else(|| expected(one))?),
        Field::Continuation(side, Form::One) => {
            let hint = || expected(&format!("{one} (several go under `answers` or `foils`)"));
            row.continuations(side).push(part(json)?.ok_or_else(hint)?);
        }
        Field::Continuation(side, Form::Several) => {
            let what = r#"a list of texts or of lists of ids, such as [" a", " b"] or [[1], [2]]"#;
            for (_, item) in list('[', what)? {
                row.continuations(side).push(part(item)?.ok_or_else(|| expected(what))?);
            }
        }
        Field::Continuation(side, Form::TokenId) => {
            let id = whole(json).parse();
            row.continuations(side).push(Part::Ids(vec![id.map_err(|_| expected("a token id"))?]));
        }
        Field::Marks => {
            let what = r#"an object of whole numbers, such as {"S2": 9}"#;
            for (mark, position) in list('{', what)? {
                if row.marks.contains_key(&mark) {
                    return Err(format!("the mark `{}` is given twice", excerpt(&mark)).into());
                }
                row.marks.insert(mark, whole(position).parse().map_err(|_| expected(what))?);
            }
        }
        Field::Group if json.starts_with(['[', '{']) => return Err(expected("text or a number")),
        Field::Group => {
            row.group = Some(serde_json::from_str(json).unwrap_or_else(|_| whole(json).into()))
        }
    }
    Ok(())
}

/// Data frames write a column of whole numbers as `12.0` once it has a gap.
fn whole(number: &str) -> &str {
    number.strip_suffix(".0").unwrap_or(number)
}

fn part(json: &str) -> Result<Option<Part>, Fault> {
    if json.starts_with('[') {
        limits::check("the size of a list of ids in bytes", json.len(), limits::PROMPT_BYTES)?;
        return Ok(serde_json::from_str(json).ok().map(Part::Ids));
    }
    Ok(serde_json::from_str(json).ok().map(Part::Text))
}

/// A key, empty in an array, and its value's text.
type Entry<'a> = (String, &'a str);

/// The entries of an array or object, in order and with repeats.
fn entries<'a>(json: &'a str, what: &str, limit: usize) -> Result<Vec<Entry<'a>>, Fault> {
    let mut parser = Deserializer::from_str(json);
    let (entries, count) = parser
        .deserialize_any(Entries { limit })
        .and_then(|entries| parser.end().map(|()| entries))
        .map_err(|error| format!("{} is not valid JSON: {error} of that value", excerpt(json)))?;
    limits::check(what, count, limit)?;
    Ok(entries)
}

/// Keeps entries up to the limit and only counts the rest.
struct Entries {
    limit: usize,
}

impl<'a> Visitor<'a> for Entries {
    type Value = (Vec<Entry<'a>>, usize);

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list or an object")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
        let (mut entries, mut count) = (Vec::new(), 0);
        while let Some(value) = list.next_element::<&RawValue>()? {
            count += 1;
            if count <= self.limit {
                entries.push((String::new(), value.get()));
            }
        }
        Ok((entries, count))
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let (mut entries, mut count) = (Vec::new(), 0);
        while let Some((key, value)) = object.next_entry::<String, &RawValue>()? {
            count += 1;
            if count <= self.limit {
                entries.push((key, value.get()));
            }
        }
        Ok((entries, count))
    }
}
