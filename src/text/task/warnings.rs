//! Slips with spaces, which run as typed but seldom mean what their author thinks.

use std::path::Path;

use super::row::{Part, Row, excerpt};

/// One message for each kind of slip: its first row, and how many more have it.
pub fn of(rows: &[Row], path: &Path) -> Vec<String> {
    let summarise = |check: fn(&Row) -> Option<String>| {
        let mut found = rows.iter().filter_map(|row| Some((row.line, check(row)?)));
        let (line, message) = found.next()?;
        let others = match found.count() {
            0 => String::new(),
            count => format!(" (and {count} more)"),
        };
        Some(format!("{}, line {line}{others}: {message}", path.display()))
    };
    [trailing_space, missing_space].into_iter().filter_map(summarise).collect()
}

fn trailing_space(row: &Row) -> Option<String> {
    let found = row.prompts().filter_map(Part::text).any(|text| text.ends_with(' '));
    found.then(|| {
        "the prompt ends in a space, which usually belongs at the start of the answer".into()
    })
}

fn missing_space(row: &Row) -> Option<String> {
    let last = row.clean.as_ref()?.text()?.chars().next_back()?;
    // Scripts without case are mostly written without spaces, and digits continue a number.
    let cased = |c: char| c.is_lowercase() || c.is_uppercase();
    let needs_space = |first: char| match first.is_ascii_digit() {
        true => cased(last),
        false => cased(first) && (last.is_alphanumeric() || ",.;:!?".contains(last)),
    };
    let mut texts = row.answers.iter().chain(&row.foils).filter_map(Part::text);
    let text = excerpt(texts.find(|text| text.starts_with(needs_space))?);
    Some(format!(
        "\"{text}\" has no leading space, so it joins the prompt's last word; did you mean \" {text}\"?"
    ))
}
