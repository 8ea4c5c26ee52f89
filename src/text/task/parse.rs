//! From a record to a row.

use std::collections::BTreeMap;

use super::{
    columns::{Form, Layout},
    messages,
    row::{Part, Role, Row},
    spacing,
};
use crate::{
    Error, Result,
    error::ensure,
    limits,
    text::{
        facts, find_once,
        printable::excerpt,
        records::{Field, Record, json_entries, whole_number},
    },
};

const ONE_PART: &str = "text in quotes or a list of token ids";
const PROMPT: &str = "text in quotes or a list of token ids, or a list of {role, content}";

/// The largest `word_idxs` that is read. Every row gets a copy, so a huge one would cost its size
/// many times over.
const WORD_IDXS_BYTES: usize = 4096;

pub fn row(record: &Record) -> Result<Row> {
    let layout = Layout::of(record);
    let field = layout.clean(record)?;
    let mut clean = prompt(&field)?;
    // A fact's target brings its own space, in any kind of file.
    let had_space = (field.is_in_table() || layout.is_fact) && spacing::trim(&mut clean);
    let subject = subject(record);
    if let (true, Part::Text(text), Some(subject)) = (layout.is_fact, &mut clean, &subject) {
        *text = text.replacen("{}", subject, 1);
    }
    let parts_of = |role: Role| {
        let parts = layout.find(record, role).and_then(|column| {
            let Some((field, form)) = column else { return Ok(Vec::new()) };
            let mut parts = parts(&field, form, role)?;
            if role == Role::Corrupt && (field.is_in_table() || layout.is_fact) {
                parts.iter_mut().for_each(|part| _ = spacing::trim(part));
            } else if form != Form::Year && (field.is_in_table() || had_space) {
                let as_word = |part| spacing::as_word(&clean, had_space, part);
                parts = parts.into_iter().map(as_word).collect();
            }
            Ok(parts)
        });
        // A limit holds at once. Any other fault waits until it is known whether the role is used.
        match parts {
            Err(limit @ Error::Limit { .. }) => Err(limit),
            parts => Ok(parts.map_err(|error| error.to_string())),
        }
    };
    let roles = [parts_of(Role::Corrupt)?, parts_of(Role::Answer)?, parts_of(Role::Foil)?];
    let Marks { positions, mut texts } = own_marks(record, "marks")?;
    let of_corrupt = own_marks(record, "corrupt_marks")?;
    let mut lost_subject = None;
    let is_marked = positions.contains_key("subject") || texts.contains_key("subject");
    if let (Some(subject), Some(text), false) = (subject, clean.text(), is_marked) {
        match find_once(text, &subject) {
            Ok(_) => texts.extend([("subject".into(), subject)]),
            // Outside a file of facts, a key of this name may hold something else, such as a topic.
            Err(error) => lost_subject = layout.is_fact.then(|| error.to_string()),
        }
    }
    let row = Row {
        line: record.line,
        clean,
        roles,
        marks: positions,
        text_marks: texts,
        corrupt_marks: (of_corrupt.positions, of_corrupt.texts),
        word_marks: word_marks(record).unwrap_or_default(),
        lost_subject,
        group: record.get("group", &["group"])?.as_ref().map(group).transpose()?,
    };
    for text in row.texts() {
        limits::check("a text's size in bytes", text.len(), limits::PROMPT_BYTES)?;
    }
    Ok(row)
}

fn parts(field: &Field, form: Form, role: Role) -> Result<Vec<Part>> {
    match form {
        Form::One if role == Role::Corrupt => Ok(vec![prompt(field)?]),
        Form::One => {
            let expected = format!("{ONE_PART} (several go under `answers` or `foils`)");
            let part = one_part(field, &expected)?;
            let cell = field.exact_cell()?.unwrap_or_default().trim();
            ensure!(
                !(cell.ends_with(']') && (cell.starts_with("['") || cell.starts_with("[\""))),
                "`{}` is {}, which could be a list or one text; a list goes under `answers` or `foils`, \
     as with `--key answers=THEIRS`",
                excerpt(&field.name),
                excerpt(cell)
            );
            Ok(vec![part])
        }
        Form::Several => {
            let expected =
                r#"a list of texts or of lists of ids, such as [" a", " b"] or [[1], [2]]"#;
            let json = field.json();
            let part = |(_, item)| json_part(item)?.ok_or_else(|| field.mismatch(expected));
            entries(field, &json, '[', expected)?.into_iter().map(part).collect()
        }
        Form::Word | Form::Target => {
            let text = if form == Form::Target { facts::target(field)? } else { field.text()? };
            ensure!(!text.trim().is_empty(), "`{}` is empty", excerpt(&field.name));
            Ok(vec![Part::Word(format!(" {}", text.trim()))])
        }
        Form::Id => Ok(vec![id(&field.json()).ok_or_else(|| field.mismatch("a token id"))?]),
        Form::Ids => ids(field),
        Form::Year => years(field, role),
    }
}

fn prompt(field: &Field) -> Result<Part> {
    let json = field.json();
    // A cell of a table is text unless it is plainly meant as messages.
    let is_cell = field.exact_cell()?.is_some();
    if messages::is_conversation(&json) && (!is_cell || json.contains("\"role\"")) {
        return messages::parse(&json).map(Part::Messages);
    }
    one_part(field, PROMPT)
}

fn subject(record: &Record) -> Option<String> {
    Some(record.get("subject", facts::SUBJECT).ok()??.text().ok()?.trim().into())
}

fn one_part(field: &Field, expected: &str) -> Result<Part> {
    let Some(cell) = field.exact_cell()? else {
        return json_part(&field.json())?.ok_or_else(|| field.mismatch(expected));
    };
    let could_be_ids = cell.starts_with('[')
        && serde_json::from_str::<Vec<u32>>(cell).is_ok_and(|ids| !ids.is_empty());
    ensure!(
        !could_be_ids,
        "`{}` is {}, which could be text or token ids; use JSON Lines, where they differ",
        excerpt(&field.name),
        excerpt(cell)
    );
    Ok(Part::Text(cell.into()))
}

fn json_part(json: &str) -> Result<Option<Part>> {
    if json.starts_with('[') {
        limits::check("the size of a list of ids in bytes", json.len(), limits::PROMPT_BYTES)?;
        return Ok(serde_json::from_str(json).ok().map(Part::Ids));
    }
    Ok(serde_json::from_str(json).ok().map(Part::Text))
}

/// The entries of the field's `json`, which must open with this bracket.
fn entries<'a>(
    field: &Field,
    json: &'a str,
    bracket: char,
    expected: &str,
) -> Result<Vec<(String, &'a str)>> {
    if !json.starts_with(bracket) {
        return Err(field.mismatch(expected));
    }
    json_entries(
        json,
        &format!("the length of `{}`", excerpt(&field.name)),
        limits::EXAMPLE_ENTRIES,
    )
}

fn id(number: &str) -> Option<Part> {
    whole_number(number).map(|id| Part::Ids(vec![id]))
}

/// A list of ids with commas between them, or with only spaces, as NumPy prints an array.
fn ids(field: &Field) -> Result<Vec<Part>> {
    let mismatch = || field.mismatch("a list of token ids, such as [11, 12]");
    let json = field.json();
    let inside = json.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_separator = |c: char| c == ',' || c.is_whitespace();
    let numbers = inside.ok_or_else(mismatch)?.split(is_separator).filter(|item| !item.is_empty());
    limits::check("the length of a list of ids", numbers.clone().count(), limits::EXAMPLE_ENTRIES)?;
    numbers.map(|number| id(number).ok_or_else(mismatch)).collect()
}

/// The greater-than task (Hanna et al. 2023): the two digits of each later year as the answers, and
/// those of every other year from 00 on as the foils.
fn years(field: &Field, role: Role) -> Result<Vec<Part>> {
    let start = whole_number::<u32>(&field.text()?).filter(|&year| year < 99);
    let start = start.ok_or_else(|| field.mismatch("a year's last two digits, from 0 to 98"))?;
    let years = if role == Role::Answer { start + 1..100 } else { 0..start + 1 };
    Ok(years.map(|year| Part::Text(format!("{year:02}"))).collect())
}

#[derive(Default)]
struct Marks {
    positions: BTreeMap<String, isize>,
    texts: BTreeMap<String, String>,
}

/// A spreadsheet may have a column of that name for something else, such as grades. It then gives
/// no marks, which only a command that asks for one will mind.
fn own_marks(record: &Record, key: &str) -> Result<Marks> {
    let is_other_column =
        |field: &Field| !matches!(field.exact_cell(), Ok(None)) && !field.json().starts_with('{');
    let field = record.get(key, &[key])?.filter(|field| !is_other_column(field));
    Ok(field.as_ref().map(marks).transpose()?.unwrap_or_default())
}

fn marks(field: &Field) -> Result<Marks> {
    let expected = r#"an object of whole numbers or texts, such as {"S2": 9, "subject": "Louvre"}"#;
    let json = field.json();
    let mut marks = Marks::default();
    for (name, value) in entries(field, &json, '{', expected)? {
        let is_repeat = marks.positions.contains_key(&name) || marks.texts.contains_key(&name);
        ensure!(!is_repeat, "the mark `{}` is given twice", excerpt(&name));
        if let Ok(text) = serde_json::from_str(value) {
            marks.texts.insert(name, text);
        } else {
            let position = whole_number(value).ok_or_else(|| field.mismatch(expected))?;
            marks.positions.insert(name, position);
        }
    }
    Ok(marks)
}

/// auto-circuit gives `word_idxs` once, for the whole list. If they cannot be read there are no such
/// marks, which only a command that asks for one will mind.
fn word_marks(record: &Record) -> Option<BTreeMap<String, isize>> {
    let field = record.parent?.field("word_idxs").ok()??;
    let is_small = field.json().len() <= WORD_IDXS_BYTES;
    is_small.then(|| marks(&field).ok())?.map(|marks| marks.positions)
}

fn group(field: &Field) -> Result<String> {
    field.text().map_err(|_| field.mismatch("text or a number"))
}
