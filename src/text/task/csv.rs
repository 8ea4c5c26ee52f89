//! CSV with commas, semicolons or tabs. Cells are never trimmed: a space is part of a token.

use csv::{Reader, ReaderBuilder, StringRecord};

use super::{
    json,
    row::{Fault, Field, Filled, Form, Part, Row, Rows, excerpt},
};
use crate::limits;

pub(super) fn read(text: &str, rows: &mut Rows) -> Result<(), Fault> {
    let is_filler = |c: char| c.is_whitespace() || matches!(c, ',' | ';');
    let Some(start) = text.find(|c| !is_filler(c)) else { return Ok(()) };
    let start = text[..start].rfind('\n').map_or(0, |end| end + 1);
    rows.seek(start);
    let body = &text[start..];
    let (delimiter, header) = header(body)?;
    let columns = columns(&header)?;

    let (mut reader, mut record) = (reader(body, delimiter), StringRecord::new());
    while reader.read_record(&mut record).map_err(|error| error.to_string())? {
        let offset = record.position().map_or(0, |position| position.byte() as usize);
        let source = body.get(offset..).unwrap_or_default().trim_start_matches(['\r', '\n']);
        rows.seek(text.len() - source.len());
        // Files that were joined repeat their header.
        if record == header || record.iter().all(|cell| cell.trim().is_empty()) {
            continue;
        }
        check_quotes(&record, source)?;
        if record.len() != header.len() {
            let (found, wanted) = (record.len(), header.len());
            return Err(format!(
                "the row has {found} cells and the header {wanted}; a cell that holds {:?} needs \
                 double quotes around it",
                char::from(delimiter)
            )
            .into());
        }
        rows.push(row(&record, &columns)?)?;
    }
    Ok(())
}

pub fn reader(text: &str, delimiter: u8) -> Reader<&[u8]> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).from_reader(text.as_bytes())
}

/// The delimiter is the one under which the first line has a `clean` column.
fn header(text: &str) -> Result<(u8, StringRecord), Fault> {
    let line = text.split(['\r', '\n']).next().unwrap_or_default();
    limits::check("the header's size in bytes", line.len(), limits::PROMPT_BYTES)?;
    for delimiter in *b",;\t" {
        if let Some(Ok(header)) = reader(line, delimiter).records().next()
            && header.iter().any(|name| Field::named(name) == Some(Field::Clean))
        {
            limits::check("the number of columns", header.len(), limits::EXAMPLE_ENTRIES)?;
            return Ok((delimiter, header));
        }
    }
    Err(format!("expected JSON, or a CSV header with a `clean` column; found `{}`", excerpt(line))
        .into())
}

/// A column that means something: its index, name and field.
type Column<'a> = (usize, &'a str, Field);

fn columns(header: &StringRecord) -> Result<Vec<Column<'_>>, Fault> {
    let mut columns = Vec::new();
    for (index, name) in header.iter().enumerate() {
        let Some(field) = Field::named(name) else { continue };
        if name.trim() != name {
            return Err(format!(
                "the column {name:?} is padded, so spaces in its cells could be padding or text; \
                 remove the spaces around the delimiters"
            )
            .into());
        }
        if columns.iter().any(|&(_, _, other)| other == field) {
            return Err(format!("the column `{name}` is given twice; keep one").into());
        }
        columns.push((index, name, field));
    }
    Ok(columns)
}

/// The `csv` crate forgives a quote that is left open or closed early, by swallowing rows or
/// dropping the quotes. So each cell must account for its `source`.
pub fn check_quotes(record: &StringRecord, mut source: &str) -> Result<(), String> {
    for cell in record {
        let rest = match source.starts_with('"') {
            true => source.strip_prefix(&format!("\"{}\"", cell.replace('"', "\"\""))),
            false => source.strip_prefix(cell),
        };
        let rest = rest.ok_or_else(|| {
            format!(
                "a cell that starts with a double quote must end with one, and those inside it \
                 must be doubled: {}",
                excerpt(source)
            )
        })?;
        source = rest.get(1..).unwrap_or_default();
    }
    Ok(())
}

fn row(record: &StringRecord, columns: &[Column]) -> Result<Row, Fault> {
    let (mut row, mut filled) = (Row::default(), Filled::default());
    for &(index, name, field) in columns {
        let Some(cell) = record.get(index).filter(|cell| !cell.is_empty()) else { continue };
        filled.add(field, name)?;
        match field {
            Field::Clean => row.clean = Some(text(name, cell)?),
            Field::Corrupt => row.corrupt = Some(text(name, cell)?),
            Field::Continuation(side, Form::One) => row.continuations(side).push(text(name, cell)?),
            Field::Group => row.group = Some(cell.into()),
            Field::Continuation(..) | Field::Marks => {
                json::set(&mut row, field, name, cell.trim())?
            }
        }
    }
    Ok(row)
}

fn text(name: &str, cell: &str) -> Result<Part, Fault> {
    if cell.starts_with('[') && serde_json::from_str::<Vec<u32>>(cell).is_ok_and(|v| !v.is_empty())
    {
        let cell = excerpt(cell);
        return Err(format!(
            "`{name}` is {cell}, which could be text or token ids; use JSON Lines, where they differ"
        )
        .into());
    }
    Ok(Part::Text(cell.into()))
}
