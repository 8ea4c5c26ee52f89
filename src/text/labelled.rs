//! Sentences with labels on their words, on spans or on the whole: CoNLL-U, JSON Lines or CSV.

use std::{collections::HashMap, ops::Range, path::Path};

use serde_json::Value;

use super::records::{self, Record, scalar};
use crate::{Error, Result, error::ensure};

/// A sentence, and labels on parts of it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Labelled {
    /// The sentence.
    pub text: String,
    /// The bytes of each part, and its label.
    pub spans: Vec<(Range<usize>, String)>,
    /// Where it came from. Errors quote it.
    pub origin: String,
}

impl Labelled {
    /// Adds a word at the end, after a space, with its label if it has one.
    pub fn push(&mut self, word: &str, label: Option<String>) {
        self.text.push_str(if self.text.is_empty() { "" } else { " " });
        let start = self.text.len();
        self.text.push_str(word);
        self.spans.extend(label.map(|label| (start..self.text.len(), label)));
    }

    /// Reads the sentences that have `label`: a column or a morphological feature of CoNLL-U, or
    /// else a key or a column.
    ///
    /// # Errors
    /// If the file is unreadable or malformed, or nothing in it has that label.
    pub fn read_all(path: impl AsRef<Path>, label: &str) -> Result<Vec<Self>> {
        let (path, text) = (path.as_ref(), records::read_text(path.as_ref())?);
        let is_conllu = path.extension().is_some_and(|end| end.eq_ignore_ascii_case("conllu"))
            || text
                .lines()
                .map(str::trim)
                .find(|line| !line.is_empty() && !line.starts_with('#'))
                .is_some_and(|line| line.starts_with("1\t") || line.starts_with("1-"));
        let mut sentences = match is_conllu {
            true => conllu(path, &text, label)?,
            false => of_records(&records::parse(path, &text, &["text", "word"])?, label)?,
        };
        sentences.retain(|sentence| !sentence.spans.is_empty());
        for Self { text, spans, origin } in &sentences {
            let mut seen = HashMap::new();
            for (span, own) in spans {
                let other = *seen.entry(span).or_insert(own);
                let part = &text[span.clone()];
                ensure!(
                    other == own,
                    "{origin}: {part:?} has two labels, {other:?} and {own:?}; a span is `start` and `end`, or `span`"
                );
            }
        }
        if sentences.is_empty() {
            let hint =
                if is_conllu { "; try upos, xpos, deprel or a feature such as Number" } else { "" };
            return Err(Error::file(path, format!("nothing has the label `{label}`{hint}")));
        }
        Ok(sentences)
    }
}

/// A sentence is its syntactic words, with spaces between, so that no token straddles two. The lines
/// of multi-word tokens (`3-4`) and of empty nodes (`5.1`) are not words.
fn conllu(path: &Path, text: &str, label: &str) -> Result<Vec<Labelled>> {
    let column = [("lemma", 2), ("upos", 3), ("xpos", 4), ("feats", 5), ("deprel", 7)];
    let column = column.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(label));
    let mut sentences = Vec::<Labelled>::new();
    for (number, line) in (1..)
        .zip(text.split(['\n', '\r']).map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
    {
        let cells: Vec<&str> = line.split('\t').collect();
        if cells.len() != 10 {
            return Err(Error::file(
                path,
                format!(
                    "line {number} has {} fields, and CoNLL-U has 10 with tabs between",
                    cells.len()
                ),
            ));
        }
        if cells[0].contains(['-', '.']) {
            continue;
        }
        if cells[0] == "1" || sentences.is_empty() {
            sentences.push(Labelled {
                origin: format!("{}, line {number}", path.display()),
                ..Labelled::default()
            });
        }
        let mut features = cells[5].split('|').filter_map(|pair| pair.split_once('='));
        let found = match column {
            Some((_, column)) => Some(cells[column]).filter(|&cell| cell != "_"),
            None => {
                features.find(|(name, _)| name.eq_ignore_ascii_case(label)).map(|(_, value)| value)
            }
        };
        sentences
            .last_mut()
            .into_iter()
            .for_each(|sentence| sentence.push(cells[1], found.map(Into::into)));
    }
    Ok(sentences)
}

const SPAN_KEYS: [&str; 4] = ["start", "end", "span", "word"];

fn of_records(records: &[Record], label: &str) -> Result<Vec<Labelled>> {
    let (mut sentences, mut open) = (Vec::<Labelled>::new(), None);
    let has_spans =
        records.iter().any(|record| SPAN_KEYS.iter().any(|key| record.get(key).is_some()));
    for record in records {
        let mut sentence = Labelled { origin: record.origin.clone(), ..Labelled::default() };
        let own = || {
            record
                .get(label)
                .map(|_| record.text(label).map(|text| text.trim().to_owned()))
                .transpose()
        };
        if let Some(Value::Array(words)) = record.get("words").or(record.get("tokens")) {
            let labels = record
                .get(label)
                .and_then(Value::as_array)
                .filter(|labels| labels.len() == words.len());
            let labels = labels.ok_or_else(|| {
                record.fault(format_args!(
                    "`{label}` must list a label for each of the {} words",
                    words.len()
                ))
            })?;
            for (word, label) in words.iter().zip(labels) {
                if label.is_array() || label.is_object() {
                    return Err(record.fault("each word's label must be one value"));
                }
                sentence.push(
                    word.as_str().ok_or_else(|| record.fault("each word must be text"))?,
                    scalar(label).map(|label| label.trim().into()),
                );
            }
        } else if record.get("text").is_some() || record.get("word").is_none() {
            sentence.text = record.text("text")?;
            if has_spans
                && own()?.is_some()
                && SPAN_KEYS.iter().all(|key| record.get(key).is_none())
            {
                return Err(record.fault("this label has no span, and others have"));
            }
            let span = span(record, &sentence.text)?;
            sentence.spans.extend(own()?.map(|label| (span, label)));
            if let Some(last) = sentences.last_mut().filter(|last| last.text == sentence.text) {
                last.spans.append(&mut sentence.spans);
                continue;
            }
        } else {
            // A word a row: the rows of a sentence follow each other, and share its name.
            let (name, word) = (Some(record.text("sentence")?), record.text("word")?);
            let is_text =
                |name: &String| name.contains(' ') && super::find_once(name, &word).is_ok();
            if sentences.is_empty() && name.as_ref().is_some_and(is_text) {
                return Err(record.fault(
                    "`sentence` names a sentence; if it is the sentence itself, call it `text`",
                ));
            }
            if let Some(last) = sentences.last_mut().filter(|_| open == name) {
                last.push(word.trim(), own()?);
                continue;
            }
            sentence.push(word.trim(), own()?);
            open = name;
        }
        sentences.push(sentence);
    }
    Ok(sentences)
}

/// The characters from `start` up to `end`, a `span` or `word` that appears once, or the whole text.
fn span(record: &Record, text: &str) -> Result<Range<usize>> {
    if record.get("start").or(record.get("end")).is_some() {
        let byte = |key: &str| {
            let found = record.text(key)?;
            let index = found.trim().trim_end_matches(".0").parse().ok();
            let byte = index.and_then(|index| {
                text.char_indices().map(|(byte, _)| byte).chain([text.len()]).nth(index)
            });
            byte.ok_or_else(|| {
                record.fault(format_args!(
                    "`{key}` is {found}, which is no place among the text's characters"
                ))
            })
        };
        let (start, end) = (byte("start")?, byte("end")?);
        // A space at the end belongs to the next word's token.
        let len = text.get(start..end).map_or(0, |part| part.trim_end().len());
        return (len > 0)
            .then_some(start..start + len)
            .ok_or_else(|| record.fault("there is no text from `start` up to `end`"));
    }
    match ["span", "word"].into_iter().find(|key| record.get(key).is_some()) {
        Some(key) => {
            super::find_once(text, &record.text(key)?).map_err(|error| record.fault(error))
        }
        None => Ok(0..text.trim_end().len()),
    }
}
