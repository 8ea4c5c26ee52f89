//! All that a front end needs to know of one parameter.

use std::ops::{Bound, RangeBounds};

use serde::Serialize;
use serde_json::Value;

use super::{Argument, Constraint};
use crate::{Result, error::ensure};

/// What sort of value a parameter takes. The shell learns from it which flags name files, and Python
/// how to annotate a keyword and what to convert for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ValueKind {
    /// Yes or no.
    Switch,
    /// A whole number.
    Integer,
    /// Any number.
    Number,
    /// One number, or a list of them.
    Factors,
    /// A number of bytes, or text such as `2G`.
    Size,
    /// Any text.
    Text,
    /// One of the parameter's [`choices`](Parameter::choices).
    Choice,
    /// A metric's name, or a function.
    Metric,
    /// A prompt: text, token ids or a chat's messages.
    Prompt,
    /// One token, as text or as its id.
    Token,
    /// Positions or layers, as a list of numbers, ranges and marks.
    Places,
    /// One head or neuron, such as `9.6`.
    Member,
    /// Heads or neurons.
    Members,
    /// A site with its layer.
    Site,
    /// A kind of site, in any layer.
    SiteKind,
    /// A change in the words of `--do`.
    Change,
    /// A name and its value.
    Pair,
    /// A file of records, the records themselves, or a built-in task.
    Records,
    /// A text file, or the sequences themselves.
    Corpus,
    /// A file that is read.
    InputFile,
    /// A file that is read, or a folder of them.
    FileOrFolder,
    /// What another method has made: its file, or the thing itself.
    Stored,
    /// A model: a folder, or an id on the hub.
    Model,
    /// An autoencoder or transcoders: a folder, or one on the hub. It may name its model.
    Dictionary,
    /// A file that is written.
    OutputFile,
    /// A new folder that is written.
    OutputFolder,
    /// A folder that is both read and written.
    Cache,
}

impl ValueKind {
    /// Whether its values are paths, or may be.
    pub fn is_path(self) -> bool {
        use ValueKind::*;
        self.is_output()
            || matches!(
                self,
                Records | Corpus | InputFile | FileOrFolder | Stored | Model | Dictionary | Cache
            )
    }

    /// Whether it names something that a method writes for its caller.
    pub fn is_output(self) -> bool {
        matches!(self, Self::OutputFile | Self::OutputFolder)
    }
}

/// A flag of the command line, which is also a keyword in Python. Its methods are what a request's
/// `#[flag(…)]` may list.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name, in which the flag has `-` for `_`.
    pub name: &'static str,
    /// What it means, in one line or several.
    pub help: String,
    /// What sort of value it takes.
    pub kind: ValueKind,
    /// What the help calls that value, such as `FILE`.
    pub placeholder: &'static str,
    /// The names that it takes, each with its meaning, if it takes only those.
    pub choices: &'static [(&'static str, &'static str)],
    /// Its value if it is left out.
    pub default: Value,
    /// Whether it may be given several times.
    pub is_list: bool,
    /// Whether every caller must give it.
    pub is_required: bool,
    /// Whether the shell must give it.
    pub is_required_in_shell: bool,
    /// Whether the shell takes it without its name.
    pub is_positional: bool,
    /// Whether the shell takes a list's items with commas between them.
    pub has_commas: bool,
    /// The letter of its short flag.
    pub letter: Option<char>,
    /// Other names of its flag.
    pub aliases: &'static [&'static str],
    /// What its flag means if no value follows it.
    pub bare_value: Option<&'static str>,
    #[serde(skip)]
    pub(crate) constraints: Vec<Constraint>,
    #[serde(skip)]
    pub(crate) is_kept_if_there: bool,
    #[serde(skip)]
    pub(crate) in_place_of: Option<&'static str>,
    #[serde(skip)]
    has_default: bool,
    #[serde(skip)]
    range: (Bound<f64>, Bound<f64>),
}

/// A parameter as a message names it.
pub(crate) fn flag(name: &str) -> String {
    format!("--{}", name.replace('_', "-"))
}

impl Parameter {
    /// `doc` is the field's doc comment.
    pub(crate) fn new(name: &'static str, doc: &str) -> Self {
        let lines: Vec<_> =
            doc.lines().map(|line| line.strip_prefix(' ').unwrap_or(line)).collect();
        Self {
            name,
            help: lines.join("\n"),
            kind: ValueKind::Text,
            placeholder: "",
            choices: &[],
            default: Value::Null,
            is_list: false,
            is_required: false,
            is_required_in_shell: false,
            is_positional: false,
            has_commas: false,
            letter: None,
            aliases: &[],
            bare_value: None,
            constraints: Vec::new(),
            is_kept_if_there: false,
            in_place_of: None,
            has_default: false,
            range: (Bound::Unbounded, Bound::Unbounded),
        }
    }

    pub(crate) fn defaulted(self, has_default: bool) -> Self {
        Self { has_default, ..self }
    }

    /// Adds what the field's type says, unless the field has said it.
    pub(super) fn of_type<T: Argument>(self, default: &T) -> Self {
        let is_required = self.is_required || !(self.has_default || T::IS_OPTIONAL);
        Self {
            kind: if self.kind == ValueKind::Text { T::KIND } else { self.kind },
            placeholder: if self.placeholder.is_empty() {
                T::PLACEHOLDER
            } else {
                self.placeholder
            },
            choices: T::CHOICES,
            default: if is_required { Value::Null } else { default.show() },
            is_list: T::IS_LIST,
            is_required,
            ..self
        }
    }

    /// Refuses a number outside the parameter's range.
    pub(crate) fn check_range(&self, value: &Value) -> Result<()> {
        let Some(number) = value.as_f64() else { return Ok(()) };
        let from = match self.range.0 {
            Bound::Included(least) => Some(format!("at least {least}")),
            Bound::Excluded(least) => Some(format!("above {least}")),
            Bound::Unbounded => None,
        };
        let to = match self.range.1 {
            Bound::Included(most) => Some(format!("at most {most}")),
            Bound::Excluded(most) => Some(format!("below {most}")),
            Bound::Unbounded => None,
        };
        let range = from.into_iter().chain(to).collect::<Vec<_>>().join(" and ");
        ensure!(self.range.contains(&number), "{} must be {range}, not {number}", flag(self.name));
        Ok(())
    }

    /// Names its value in the help, where its type's name for it says too little.
    #[must_use]
    pub fn value(self, placeholder: &'static str) -> Self {
        Self { placeholder, ..self }
    }

    /// Gives it a narrower kind than its type has.
    #[must_use]
    pub fn kind(self, kind: ValueKind) -> Self {
        Self { kind, ..self }
    }

    /// Its whole number must lie in a range.
    #[must_use]
    pub fn within(self, range: impl RangeBounds<usize>) -> Self {
        let bound = |bound: Bound<&usize>| bound.map(|&count| count as f64);
        Self { range: (bound(range.start_bound()), bound(range.end_bound())), ..self }
    }

    /// Its number must lie in a range.
    #[must_use]
    pub fn between(self, range: impl RangeBounds<f64>) -> Self {
        Self { range: (range.start_bound().cloned(), range.end_bound().cloned()), ..self }
    }

    /// Its number must be above 0.
    #[must_use]
    pub fn positive(mut self) -> Self {
        self.range.0 = Bound::Excluded(0.0);
        self
    }

    /// It goes only with at least one of some others. Each call adds a condition.
    #[must_use]
    pub fn needs(mut self, any: &[&'static str]) -> Self {
        self.constraints.push(Constraint::Needs(self.name, any.into()));
        self
    }

    /// It goes with none of some others.
    #[must_use]
    pub fn excludes(mut self, others: &[&'static str]) -> Self {
        self.constraints.push(Constraint::Excludes(self.name, others.into()));
        self
    }

    /// Either it or one of some others must be given, and no more.
    #[must_use]
    pub fn or(mut self, others: &[&'static str]) -> Self {
        self.constraints.push(Constraint::OneOf([others, &[self.name]].concat()));
        self
    }

    /// It joins the parameters of which one must be given, wherever another is among [those](Self::or).
    #[must_use]
    pub fn in_place_of(self, other: &'static str) -> Self {
        Self { in_place_of: Some(other), ..self }
    }

    /// Its list may not be left out.
    #[must_use]
    pub fn required(self) -> Self {
        Self { is_required: true, ..self }
    }

    /// The shell must give it, because there the work would be lost without it.
    #[must_use]
    pub fn required_in_shell(self) -> Self {
        Self { is_required_in_shell: true, ..self }
    }

    /// The shell takes it without its name.
    #[must_use]
    pub fn positional(self) -> Self {
        Self { is_positional: true, ..self }
    }

    /// The shell takes its items with commas between them.
    #[must_use]
    pub fn commas(self) -> Self {
        Self { has_commas: true, ..self }
    }

    /// Gives it a flag of one letter too.
    #[must_use]
    pub fn short(self, letter: char) -> Self {
        Self { letter: Some(letter), ..self }
    }

    /// Gives its flag other names too.
    #[must_use]
    pub fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    /// Its flag may stand without a value, and then means this one.
    #[must_use]
    pub fn bare(self, value: &'static str) -> Self {
        Self { bare_value: Some(value), ..self }
    }

    /// It names an output that is only read if it exists already, as a share that is done.
    #[must_use]
    pub fn kept_if_there(self) -> Self {
        Self { is_kept_if_there: true, ..self }
    }
}
