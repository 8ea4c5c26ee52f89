//! A view as plain text, with colour where the terminal has it.

mod heat_map;

use std::{
    fmt,
    io::{self, Write},
};

use console::{Alignment, measure_text_width, pad_str, strip_ansi_codes, style};

use super::{
    View,
    section::{Chart, Heat, Section, Series, Stretch, numeric_columns},
};

impl View {
    /// Writes the view for standard output, in colour if that is a terminal.
    ///
    /// # Errors
    /// If `out` fails.
    pub fn print(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut first = true;
        let mut start = |out: &mut dyn Write, title: &str| {
            if !std::mem::take(&mut first) {
                writeln!(out)?;
            }
            if title.is_empty() { Ok(()) } else { writeln!(out, "{}", style(title).bold()) }
        };
        for section in &self.sections {
            match section {
                Section::Text { text } => start(out, "").and_then(|()| writeln!(out, "{text}"))?,
                Section::Streamed { .. } => writeln!(out)?,
                Section::Table { title, columns, rows, .. } => {
                    start(out, title).and_then(|()| table(out, columns, rows))?;
                }
                Section::Heat(map) if map.labels.is_empty() => {
                    start(out, &map.title).and_then(|()| map.print(out))?;
                }
                Section::Heat(map) => start(out, &map.title).and_then(|()| labelled(out, map))?,
                Section::Chart(own) => start(out, &own.title).and_then(|()| chart(out, own))?,
                Section::Contexts { title, contexts, .. } => {
                    start(out, title)?;
                    contexts.iter().try_for_each(|context| stretch(out, context))?;
                }
                Section::Attention { .. } | Section::Graph { .. } => {}
            }
        }
        Ok(())
    }
}

/// The view as the command line prints it, without colour.
impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut bytes = Vec::new();
        self.print(&mut bytes).map_err(|_| fmt::Error)?;
        f.write_str(&strip_ansi_codes(&String::from_utf8_lossy(&bytes)))
    }
}

/// Columns that start with numbers stand to the right.
fn table(out: &mut dyn Write, columns: &[String], rows: &[Vec<String>]) -> io::Result<()> {
    let lines = || [columns].into_iter().chain(rows.iter().map(Vec::as_slice));
    let numeric = numeric_columns(columns.len(), rows);
    let layout = |column: usize| {
        let width = lines().map(|line| measure_text_width(&line[column])).max().unwrap_or(0);
        (width, if numeric[column] { Alignment::Right } else { Alignment::Left })
    };
    let layout: Vec<_> = (0..columns.len()).map(layout).collect();
    lines().try_for_each(|line| {
        let cells =
            line.iter().zip(&layout).map(|(text, &(width, side))| pad_str(text, width, side, None));
        writeln!(out, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}

fn labelled(out: &mut dyn Write, map: &Heat) -> io::Result<()> {
    let line = |first: &str, rest: &[String]| [&[first.to_owned()], rest].concat();
    let rows = map.rows.iter().zip(map.labels.chunks(map.columns.len().max(1)));
    let rows: Vec<_> = rows.map(|(row, labels)| line(row, labels)).collect();
    table(out, &line(&map.corner(), &map.columns), &rows)
}

/// The figures, with a bar for the size of the first series. It is paler below zero.
fn chart(out: &mut dyn Write, Chart { axis, ticks, series, .. }: &Chart) -> io::Result<()> {
    let names = [axis.clone()].into_iter().chain(series.iter().map(|series| series.name.clone()));
    let figures = |Series { values, errors, .. }: &Series| -> Vec<String> {
        let are_counts = errors.is_empty() && values.iter().all(|value| value.fract() == 0.0);
        let decimals = if are_counts { 0 } else { super::decimals(values).max(3) };
        let figure = |(index, value): (usize, &f64)| {
            let error = errors.get(index).filter(|error| error.is_finite());
            let error = error.map(|error| format!(" ± {error:.decimals$}")).unwrap_or_default();
            format!("{value:.decimals$}{error}")
        };
        values.iter().enumerate().map(figure).collect()
    };
    let columns: Vec<_> = series.iter().map(figures).collect();
    let lead = &series[0].values;
    let most = super::largest(lead);
    let row = |(index, tick): (usize, &String)| {
        let length = if lead[index].is_finite() { 30.0 * lead[index].abs() / most } else { 0.0 };
        let bar = if lead[index] < 0.0 { "░" } else { "▇" }.repeat(length.round() as usize);
        let figures = columns.iter().map(|column| column[index].clone());
        [tick.clone()].into_iter().chain(figures).chain([bar]).collect()
    };
    let rows: Vec<_> = ticks.iter().enumerate().map(row).collect();
    table(out, &names.chain([String::new()]).collect::<Vec<_>>(), &rows)
}

fn stretch(out: &mut dyn Write, Stretch { tokens, values, peak }: &Stretch) -> io::Result<()> {
    let marked = style(format!("⟦{}⟧", tokens[*peak])).bold();
    let (before, after) = (tokens[..*peak].concat(), tokens[peak + 1..].concat());
    writeln!(out, "{:>8.3}  {before}{marked}{after}", values[*peak])
}
