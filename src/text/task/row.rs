//! What every format is read into.

use std::{collections::BTreeMap, path::Path};

use crate::{Error, limits};

/// A prompt or an answer, as the file gives it.
#[derive(Clone, Debug)]
pub enum Part {
    Text(String),
    Ids(Vec<u32>),
}

impl Part {
    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            Self::Ids(_) => None,
        }
    }
}

/// One example before tokenizing.
#[derive(Clone, Debug, Default)]
pub struct Row {
    pub line: usize,
    pub clean: Option<Part>,
    pub corrupt: Option<Part>,
    pub answers: Vec<Part>,
    pub foils: Vec<Part>,
    pub marks: BTreeMap<String, isize>,
    pub group: Option<String>,
}

impl Row {
    pub fn prompts(&self) -> impl Iterator<Item = &Part> {
        self.clean.iter().chain(&self.corrupt)
    }

    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.prompts().chain(&self.answers).chain(&self.foils)
    }

    pub fn continuations(&mut self, side: Side) -> &mut Vec<Part> {
        match side {
            Side::Right => &mut self.answers,
            Side::Wrong => &mut self.foils,
        }
    }
}

/// Answers or foils.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Right,
    Wrong,
}

/// How a key gives its answers or foils.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    One,
    Several,
    TokenId,
}

/// What a key or column means.
#[derive(Clone, Copy, PartialEq)]
pub enum Field {
    Clean,
    Corrupt,
    Continuation(Side, Form),
    Marks,
    Group,
}

impl Field {
    /// `None` for a name that means nothing here.
    pub fn named(name: &str) -> Option<Self> {
        Some(match &*name.trim().to_ascii_lowercase() {
            "clean" => Self::Clean,
            "corrupt" | "corrupted" => Self::Corrupt,
            "answer" => Self::Continuation(Side::Right, Form::One),
            "answers" => Self::Continuation(Side::Right, Form::Several),
            "correct_idx" => Self::Continuation(Side::Right, Form::TokenId),
            "foil" => Self::Continuation(Side::Wrong, Form::One),
            "foils" | "wrong_answers" => Self::Continuation(Side::Wrong, Form::Several),
            "incorrect_idx" => Self::Continuation(Side::Wrong, Form::TokenId),
            "marks" => Self::Marks,
            "group" => Self::Group,
            _ => return None,
        })
    }

    fn overlaps(self, other: Self) -> bool {
        match (self, other) {
            (Self::Continuation(a, _), Self::Continuation(b, _)) => a == b,
            _ => self == other,
        }
    }
}

/// The fields that a row has filled, so that none is given twice.
#[derive(Default)]
pub struct Filled<'a>(Vec<(Field, &'a str)>);

impl<'a> Filled<'a> {
    pub fn add(&mut self, field: Field, name: &'a str) -> Result<(), Fault> {
        if let Some((_, earlier)) = self.0.iter().find(|(other, _)| field.overlaps(*other)) {
            return Err(format!("both `{earlier}` and `{name}` are given; keep one").into());
        }
        self.0.push((field, name));
        Ok(())
    }
}

/// The rows read so far, and the line that the reader has reached.
pub struct Rows<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
    answers: usize,
    rows: Vec<Row>,
}

impl<'a> Rows<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text: text.as_bytes(), offset: 0, line: 1, answers: 0, rows: Vec::new() }
    }

    /// Moves forward to a byte of the text.
    pub fn seek(&mut self, offset: usize) {
        if let Some(passed) = self.text.get(self.offset..offset) {
            self.line += passed.iter().filter(|&&byte| byte == b'\n').count();
            self.offset = offset;
        }
    }

    pub fn line(&self) -> usize {
        self.line
    }

    pub fn push(&mut self, row: Row) -> Result<(), Fault> {
        if row.clean.is_none() {
            return Err("there is no `clean` prompt".to_owned().into());
        }
        for text in row.parts().filter_map(Part::text) {
            limits::check("a text's size in bytes", text.len(), limits::PROMPT_BYTES)?;
        }
        self.answers += row.answers.len() + row.foils.len();
        limits::check(
            "the number of answers and foils so far",
            self.answers,
            limits::TASK_ANSWERS,
        )?;
        limits::check("the number of prompts so far", self.rows.len() + 1, limits::PROMPTS)?;
        self.rows.push(Row { line: self.line, ..row });
        Ok(())
    }

    pub fn finish(self) -> Vec<Row> {
        self.rows
    }
}

/// An error that does not know its file and line yet.
pub struct Fault(Error);

impl Fault {
    pub fn at(self, path: &Path, line: usize) -> Error {
        match self.0 {
            Error::Limit { what, found, limit } => Error::Limit {
                what: format!("{}: line {line}: {what}", path.display()),
                found,
                limit,
            },
            error => Error::file(path, format!("line {line}: {error}")),
        }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<String> for Fault {
    fn from(problem: String) -> Self {
        Self(Error::Input(problem))
    }
}

/// The start of `text`, safe to put in a message.
pub fn excerpt(text: &str) -> String {
    match text.char_indices().nth(60) {
        Some((end, _)) => crate::text::printable(&text[..end]) + "…",
        None => crate::text::printable(text),
    }
}
