//! Tables with commas, semicolons or tabs, as people and spreadsheets save them.
//!
//! A title or notes may stand above the header, so the header is searched for:
//!
//! ```text
//! for each delimiter (or only that of Excel's `sep=` line):
//!     for each of the first rows:
//!         if it holds the names that this kind of file needs, it is a candidate
//! the header is the candidate with the most known names, and of those the earliest
//! ```
//!
//! Cells are never trimmed here, because a space is part of a token.

use std::cmp::Reverse;

use csv::{ReaderBuilder, StringRecord};

use super::{
    Keys, Lines, Record, Schema,
    field::Syntax,
    name::{Name, fold},
    record::{key_hint, spelled},
};
use crate::{Error, Result, error::ensure, limits, text::printable::excerpt};

/// A row, with its text and all that follows it in the file.
struct Row<'a> {
    cells: StringRecord,
    source: &'a str,
    delimiter: u8,
}

impl Row<'_> {
    fn filled_cells(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.trim().is_empty()).count()
    }

    fn names(&self) -> Vec<Name> {
        self.cells.iter().map(Name::new).collect()
    }
}

/// The rows that hold anything.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = Row<'_>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    // With flexible rows and UTF-8 text in memory, the reader has no way to fail.
    let records = builder.from_reader(text.as_bytes()).into_records().map_while(Result::ok);
    let row = move |cells: StringRecord| {
        let offset = cells.position().map_or(0, |position| position.byte() as usize);
        let source = text.get(offset..).unwrap_or(text).trim_start_matches(['\r', '\n']);
        Row { cells, source, delimiter }
    };
    records.map(row).filter(|row| row.filled_cells() > 0)
}

pub(super) fn read(
    lines: &mut Lines,
    schema: &Schema,
    keys: &Keys,
    each: &mut dyn FnMut(&Record) -> Result<()>,
) -> Result<()> {
    let (delimiters, text) = delimiters(lines.text);
    if text.chars().all(|c| c.is_whitespace() || matches!(c, ',' | ';')) {
        return Ok(());
    }
    let Some(header) = find_header(text, &delimiters, schema, keys) else {
        return Err(no_header(lines, text, &delimiters, schema, keys));
    };
    let syntax = Syntax::Cells { header_line: lines.seek_to(header.source) };
    limits::check("the number of columns", header.cells.len(), limits::EXAMPLE_ENTRIES)?;
    let names = header.names();
    for known in known_names(schema, keys) {
        let count = names.iter().filter(|name| name.folded == known).count();
        ensure!(count < 2, "the column `{known}` is given twice; keep one");
    }

    for row in rows(header.source, header.delimiter) {
        // This skips the header itself, and its repeats in files that were joined.
        if row.cells == header.cells {
            continue;
        }
        let line = lines.seek_to(row.source);
        check_quotes(&row)?;
        ensure!(
            row.cells.len() == names.len(),
            "the row has {} cells and the header {}; a cell that holds {:?} needs double quotes \
             around it, with no space before them",
            row.cells.len(),
            names.len(),
            char::from(header.delimiter)
        );
        let values: Vec<&str> = row.cells.iter().collect();
        each(&Record { line, keys, parent: None, names: &names, values: &values, syntax })?;
    }
    Ok(())
}

/// Whether the text has a header that is not just a line of prose with one of our keys in it, as
/// "Keep it tidy, clean, and dry" is, or the word "clean" in a list of words.
pub(super) fn has_plain_header(text: &str, schema: &Schema, keys: &Keys) -> bool {
    let (delimiters, text) = delimiters(text);
    let Some(header) = find_header(text, &delimiters, schema, keys) else { return false };
    let known = known_names(schema, keys);
    let known_count = header.cells.iter().filter(|cell| known.contains(&fold(cell))).count();
    let is_prose = header.cells.iter().any(|cell| cell.starts_with(' '));
    let width = header.cells.len();
    let next_row = rows(header.source, header.delimiter).nth(1);
    let is_table = width > 1 && next_row.is_some_and(|row| row.cells.len() == width);
    is_table && !is_prose || known_count > 1 && (is_table || !is_prose)
}

/// The delimiters to try, and the text after any line such as `sep=;`, by which Excel is told one.
fn delimiters(text: &str) -> (Vec<u8>, &str) {
    let (first_line, rest) = text.split_at(text.find('\n').unwrap_or(text.len()));
    match first_line.trim_matches(['"', ' ']).to_ascii_lowercase().as_bytes() {
        [b's', b'e', b'p', b'=', delimiter] => (vec![*delimiter], rest),
        _ => (b",;\t".into(), text),
    }
}

/// The names that mean something in this kind of file, folded.
fn known_names(schema: &Schema, keys: &Keys) -> Vec<String> {
    let our_keys = schema.keys.iter().chain(schema.headers.iter().copied().flatten());
    our_keys.map(|our_key| fold(keys.name_of(our_key))).collect()
}

fn find_header<'a>(
    text: &'a str,
    delimiters: &[u8],
    schema: &Schema,
    keys: &Keys,
) -> Option<Row<'a>> {
    let known = known_names(schema, keys);
    let rank = |row: Row<'a>| {
        let names: Vec<String> = row.cells.iter().take(limits::EXAMPLE_ENTRIES).map(fold).collect();
        // A name with dots may reach into a column's cells.
        let has_name = |name: &str| {
            let column = name.split_once('.').map_or(name, |(column, _)| column);
            names.contains(&fold(name)) || names.contains(&fold(column))
        };
        let known_count = known.iter().filter(|name| names.contains(name)).count();
        schema.is_met(keys, has_name).then_some((known_count, row))
    };
    let first_rows = |&delimiter| rows(text, delimiter).take(limits::ROWS_ABOVE_HEADER + 1);
    let candidates = delimiters.iter().flat_map(first_rows).filter_map(rank);
    // An earlier row has more of the text after it.
    let best =
        candidates.min_by_key(|(known_count, row)| Reverse((*known_count, row.source.len())));
    best.map(|(_, row)| row)
}

/// The refusal of a table without the columns that are needed. It lists those of the row that looks
/// most like a header: the first that is as wide as most rows, and has at most one empty cell.
fn no_header(
    lines: &mut Lines,
    text: &str,
    delimiters: &[u8],
    schema: &Schema,
    keys: &Keys,
) -> Error {
    let likeliest_header = |&delimiter: &u8| {
        let sample: Vec<Row> = rows(text, delimiter).take(limits::ROWS_ABOVE_HEADER).collect();
        let rows_of_width = |width| sample.iter().filter(|row| row.cells.len() == width).count();
        let widths = sample.iter().map(|row| row.cells.len()).filter(|&width| width > 1);
        let (count, width) = widths.map(|width| (rows_of_width(width), width)).max()?;
        let is_full =
            |row: &Row| row.cells.len() == width && row.filled_cells() >= 2.max(width - 1);
        Some(((count, width), sample.into_iter().find(is_full)?))
    };
    let likeliest = delimiters.iter().filter_map(likeliest_header).max_by_key(|(rank, _)| *rank);
    let header = likeliest.map(|(_, row)| row).or_else(|| rows(text, delimiters[0]).next());
    let names = header.map_or_else(Vec::new, |row| {
        lines.seek_to(row.source);
        row.names()
    });
    let is_absent =
        |our_key: &&str| !names.iter().any(|name| name.folded == fold(keys.name_of(our_key)));
    let needed = schema.headers[0];
    let absent = needed.iter().copied().find(is_absent).unwrap_or(needed[0]);
    let names = spelled(&names);
    let is_sentence = |name: &String| name.split_whitespace().count() > 2;
    let other_hint = match absent == "clean" && names.iter().any(is_sentence) {
        true => ". A file with a prompt on each line must be named `.txt`",
        false => "",
    };
    Error::Input(format!(
        "expected JSON, or a CSV header with a `{}` column; {}{other_hint}",
        excerpt(keys.name_of(absent)),
        key_hint(&names, absent)
    ))
}

/// The `csv` crate forgives a quote that is left open or closed early, by swallowing rows or
/// dropping the quotes. So each cell must account for its part of the source.
fn check_quotes(row: &Row) -> Result<()> {
    let mut source = row.source;
    for cell in &row.cells {
        let rest = match source.starts_with('"') {
            true => source.strip_prefix(&format!("\"{}\"", cell.replace('"', "\"\""))),
            false => source.strip_prefix(cell),
        };
        let rest = rest.ok_or_else(|| {
            Error::Input(format!(
                "a cell that starts with a double quote must end with one, and those inside it \
                 must be doubled: {}",
                excerpt(source)
            ))
        })?;
        source = rest.get(1..).unwrap_or_default();
    }
    Ok(())
}
