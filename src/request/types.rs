//! The types that exist only to be parameters.

use std::{
    fmt,
    ops::Deref,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
};

use serde_json::Value;

use super::{Argument, Given, ValueKind, parsed_argument};
use crate::{
    Activations, At, Dims, Error, Example, Metric, Result, Selection,
    analysis::changes::parse_factors,
    error::ensure,
    text::{read_vector, read_vectors},
};

/// Declares a path whose kind says what is done with it, so that it can be checked before the work.
macro_rules! path {
    ($(#[doc = $about:literal])+ $name:ident, $placeholder:literal) => {
        $(#[doc = $about])+
        #[derive(Clone, Debug, Default)]
        pub struct $name(pub PathBuf);

        impl Deref for $name {
            type Target = Path;

            fn deref(&self) -> &Path {
                &self.0
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                &self.0
            }
        }

        impl Argument for $name {
            const KIND: ValueKind = ValueKind::$name;
            const PLACEHOLDER: &'static str = $placeholder;

            fn read(given: Given) -> Result<Self> {
                given.into_path().map(Self)
            }

            fn show(&self) -> Value {
                self.0.to_string_lossy().into()
            }

            fn paths(&self) -> Vec<PathBuf> {
                vec![self.0.clone()]
            }
        }
    };
}
path! {
    /// A file that is read.
    InputFile, "FILE"
}
path! {
    /// A file that is written.
    OutputFile, "FILE"
}
path! {
    /// A new folder that is written.
    OutputFolder, "DIR"
}

/// The records of a task, of labelled sentences, of facts or of a corpus.
#[derive(Clone, Debug)]
pub enum Records {
    /// A file. For a task it may also be the name of a built-in one, such as `@ioi:64`.
    File(PathBuf),
    /// What the lines of a file would hold.
    Values(Arc<[Value]>),
}

impl Default for Records {
    fn default() -> Self {
        Self::Values(Arc::default())
    }
}

impl Records {
    /// The records as vectors of one width.
    ///
    /// # Errors
    /// If they are not that.
    pub fn vectors(&self) -> Result<Activations> {
        let values = match self {
            Self::File(path) => return read_vectors(path),
            Self::Values(values) => values,
        };
        let rows: Option<Vec<Vec<f32>>> =
            values.iter().map(|row| serde::Deserialize::deserialize(row).ok()).collect();
        let rows = rows.unwrap_or_default();
        let width = rows.first().map_or(0, Vec::len);
        ensure!(
            width > 0 && rows.iter().all(|row| row.len() == width),
            "expected vectors of one width"
        );
        Activations::new(rows.concat(), width)
    }

    /// The one vector that they are.
    ///
    /// # Errors
    /// If they are not that.
    pub fn vector(&self) -> Result<Vec<f32>> {
        let rows = match self {
            Self::File(path) => return read_vector(path),
            Self::Values(_) => self.vectors()?,
        };
        ensure!(rows.positions() == 1, "expected one vector, not {}", rows.positions());
        Ok(rows.into_vec())
    }
}

impl Argument for Records {
    const KIND: ValueKind = ValueKind::Records;
    const PLACEHOLDER: &'static str = "FILE";

    fn read(given: Given) -> Result<Self> {
        match given {
            Given::Json(Value::Array(values)) => Ok(Self::Values(values.into())),
            Given::Json(record @ Value::Object(_)) => Ok(Self::Values([record].into())),
            path => path.into_path().map(Self::File),
        }
    }

    fn show(&self) -> Value {
        match self {
            Self::File(path) => path.to_string_lossy().into(),
            Self::Values(values) => format!("a list of {}", values.len()).into(),
        }
    }

    fn paths(&self) -> Vec<PathBuf> {
        if let Self::File(path) = self { vec![path.clone()] } else { Vec::new() }
    }
}

/// Something that a method has made, such as a circuit: its file, or the thing itself.
#[derive(Debug)]
pub enum Stored<T> {
    /// Where it was saved.
    File(PathBuf),
    /// It, in memory.
    Held(Arc<T>),
}

impl<T> Stored<T> {
    /// The thing, which `load` reads if it is in a file.
    ///
    /// # Errors
    /// If `load` fails.
    pub fn get(&self, load: impl FnOnce(&Path) -> Result<T>) -> Result<Arc<T>> {
        match self {
            Self::File(path) => load(path).map(Arc::new),
            Self::Held(held) => Ok(held.clone()),
        }
    }

    /// Its file, unless it is in memory.
    pub fn path(&self) -> Option<&Path> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

impl<T> Clone for Stored<T> {
    fn clone(&self) -> Self {
        match self {
            Self::File(path) => Self::File(path.clone()),
            Self::Held(held) => Self::Held(held.clone()),
        }
    }
}

impl<T> Default for Stored<T> {
    fn default() -> Self {
        Self::File(PathBuf::new())
    }
}

impl<T: Send + Sync + 'static> Argument for Stored<T> {
    const KIND: ValueKind = ValueKind::Stored;
    const PLACEHOLDER: &'static str = "FILE";

    fn read(given: Given) -> Result<Self> {
        given.held().map_or_else(|| given.into_path().map(Self::File), |held| Ok(Self::Held(held)))
    }

    fn show(&self) -> Value {
        self.path().map_or("one in memory".into(), |path| path.to_string_lossy().into())
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.path().into_iter().map(PathBuf::from).collect()
    }
}

/// One prompt.
#[derive(Clone, Debug)]
pub enum PromptText {
    /// Plain text.
    Text(String),
    /// Token ids or a chat's messages, as a task's `clean` would hold them.
    List(Value),
}

impl Argument for PromptText {
    const KIND: ValueKind = ValueKind::Prompt;
    const PLACEHOLDER: &'static str = "TEXT";

    fn read(given: Given) -> Result<Self> {
        match given {
            Given::Json(list @ Value::Array(_)) => Ok(Self::List(list)),
            text => text.into_text().map(Self::Text),
        }
    }

    fn show(&self) -> Value {
        match self {
            Self::Text(text) => text.show(),
            Self::List(list) => list.clone(),
        }
    }
}

/// One token.
#[derive(Clone, Debug)]
pub enum Token {
    /// Its text, with any leading space.
    Text(String),
    /// Its id.
    Id(u32),
}

impl Argument for Token {
    const KIND: ValueKind = ValueKind::Token;
    const PLACEHOLDER: &'static str = "TEXT";

    fn read(given: Given) -> Result<Self> {
        match given {
            Given::Json(Value::String(text)) => Ok(Self::Text(text)),
            id => u32::read(id).map(Self::Id),
        }
    }

    fn show(&self) -> Value {
        match self {
            Self::Text(text) => text.show(),
            Self::Id(id) => id.show(),
        }
    }
}

/// A metric of the caller's own. It is given an example's index in the task, the example, and the
/// last token's logits.
pub type OwnMetric = Box<dyn Fn(Option<usize>, &Example, &[f32]) -> f64 + Send + Sync>;

/// What is measured.
#[derive(Clone)]
pub enum Scoring {
    /// One of the built-in metrics.
    Named(Metric),
    /// A function.
    Own(Arc<OwnMetric>),
}

impl Scoring {
    /// The same, with the positions of `--loss-at` if it is the loss or the divergence.
    ///
    /// # Errors
    /// If there are such positions, and it is neither.
    pub fn at(&self, loss_at: Option<&At>) -> Result<Self> {
        let Some(at) = loss_at.cloned() else { return Ok(self.clone()) };
        match self {
            Self::Named(Metric::Loss(_)) => Ok(Self::Named(Metric::Loss(at))),
            Self::Named(metric) if metric.is_kl() => Ok(Self::Named(Metric::KlAt(at))),
            _ => Err(Error::Input("--loss-at needs --metric loss or kl".into())),
        }
    }

    /// The built-in metric, for a method that cannot take a function.
    ///
    /// # Errors
    /// If it is a function.
    pub fn named(self) -> Result<Metric> {
        let problem =
            "this call takes a metric by its name, such as 'logit-diff', and not a function";
        if let Self::Named(metric) = self { Ok(metric) } else { Err(Error::Input(problem.into())) }
    }
}

impl fmt::Display for Scoring {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Self::Named(metric) = self { metric.fmt(f) } else { f.pad("the metric") }
    }
}

impl fmt::Debug for Scoring {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Argument for Scoring {
    const KIND: ValueKind = ValueKind::Metric;
    const PLACEHOLDER: &'static str = "METRIC";
    const CHOICES: &'static [(&'static str, &'static str)] = &[
        ("logit-diff", "The answer's logit minus the foil's, at the last token"),
        ("logprob", "The log probability of the whole answer"),
        (
            "kl",
            "KL(clean ‖ changed) of the last token's prediction in nats, or its mean over --loss-at or a corpus",
        ),
        ("loss", "The mean next-token loss"),
        ("prob", "The answers' total probability"),
        ("prob-diff", "The answers' total probability minus the foils'"),
        ("accuracy", "Whether the best answer beats the best foil, or with no foil every token"),
        ("rank", "The best answer's rank among all tokens, from 1"),
    ];

    fn read(given: Given) -> Result<Self> {
        let named = |given: Given| given.into_text()?.parse().map(Self::Named);
        given.held().map_or_else(|| named(given), |own| Ok(Self::Own(own)))
    }

    fn show(&self) -> Value {
        self.to_string().into()
    }
}

/// A layer, and a head or neuron in it. It is typed as `9.6`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Member(pub (usize, usize));

impl FromStr for Member {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |(layer, index): (&str, &str)| Some((layer.parse().ok()?, index.parse().ok()?));
        let expected = "expected a layer, a dot and an index, such as 9.6";
        text.trim()
            .split_once('.')
            .and_then(parse)
            .map(Self)
            .ok_or_else(|| Error::Input(expected.into()))
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self((layer, index)) = self;
        f.pad(&format!("{layer}.{index}"))
    }
}

parsed_argument!(Member, Member, "9.6");
parsed_argument!(Selection, Members, "9.6,9.9");

/// Heads or neurons, such as `9.6,10.0..4`, where a whole layer would more likely be a slip.
#[derive(Clone, Debug, Default)]
pub struct Members(pub Selection);

impl Members {
    /// Whether none is named.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each as a layer and a head.
    ///
    /// # Errors
    /// If the model lacks one.
    pub fn heads(&self, dims: &Dims) -> Result<Vec<(usize, usize)>> {
        self.0.members_at(crate::SiteKind::Z, dims)
    }

    /// Each as a layer and a neuron.
    ///
    /// # Errors
    /// If the model lacks one.
    pub fn neurons(&self, dims: &Dims) -> Result<Vec<(usize, usize)>> {
        self.0.members_at(crate::SiteKind::MlpPost, dims)
    }
}

impl Argument for Members {
    const KIND: ValueKind = Selection::KIND;
    const PLACEHOLDER: &'static str = Selection::PLACEHOLDER;
    const IS_LIST: bool = true;
    const IS_OPTIONAL: bool = true;

    fn read(given: Given) -> Result<Self> {
        let has_index = |entry: &str| entry.parse().is_ok_and(|own: Selection| own.has_members());
        let list = |text: String| {
            ensure!(
                text.split(',').all(has_index),
                "expected a layer, a dot and an index, such as 9.6,9.9 or 9.0..4 or 9.all, not {text:?}"
            );
            text.parse::<Selection>()
        };
        Vec::<String>::read(given)?.into_iter().map(list).collect::<Result<_>>().map(Self)
    }

    fn show(&self) -> Value {
        (!self.is_empty()).then(|| self.0.show()).into_iter().collect()
    }
}

/// One factor, or several that are tried in turn. They are typed as `-2,0,1.5`.
#[derive(Clone, Debug, PartialEq)]
pub struct Factors(pub Vec<f32>);

impl fmt::Display for Factors {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0.iter().map(f32::to_string).collect::<Vec<_>>().join(","))
    }
}

impl Argument for Factors {
    const KIND: ValueKind = ValueKind::Factors;
    const PLACEHOLDER: &'static str = "X,Y";

    fn read(given: Given) -> Result<Self> {
        parse_factors(&Vec::<String>::read(given)?.join(",")).map(Self)
    }

    fn show(&self) -> Value {
        self.to_string().into()
    }
}

/// A name and its value. It is typed as `subject=Eiffel Tower`.
#[derive(Clone, Debug)]
pub struct Pair(pub String, pub String);

impl FromStr for Pair {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, value) = text.split_once('=').unwrap_or_default();
        ensure!(
            !name.trim().is_empty() && !value.is_empty(),
            "expected a name, `=` and its text, not {text:?}"
        );
        Ok(Self(name.trim().into(), value.into()))
    }
}

impl fmt::Display for Pair {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}={}", self.0, self.1)
    }
}

parsed_argument!(Pair, Pair, "NAME=VALUE");

/// An amount of memory. It is typed with its unit, which as in Slurm's `--mem` counts in powers of 1,024.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub usize);

impl Argument for Bytes {
    const KIND: ValueKind = ValueKind::Size;
    const PLACEHOLDER: &'static str = "SIZE";

    fn read(given: Given) -> Result<Self> {
        // A bare number that is typed is more likely to lack its unit than to mean bytes.
        const LEAST_TYPED: u64 = 1 << 20;
        let Given::Json(Value::String(text)) = given else { return usize::read(given).map(Self) };
        let bytes = parse_size::Config::new().with_binary().parse_size(&text).ok();
        let bytes =
            bytes.filter(|&bytes| bytes >= LEAST_TYPED).and_then(|bytes| bytes.try_into().ok());
        let expected = "expected a size of at least 1M, with its unit, such as 768M or 2G";
        bytes.map(Self).ok_or_else(|| Error::Input(format!("{expected}, not {text:?}")))
    }

    fn show(&self) -> Value {
        let unit =
            [(30, 'G'), (20, 'M')].into_iter().find(|&(bits, _)| self.0.trailing_zeros() >= bits);
        unit.map_or(self.0.into(), |(bits, unit)| format!("{}{unit}", self.0 >> bits).into())
    }
}
