//! How the types that the rest of the crate has are read as parameters.

use std::{ops::Range, path::PathBuf, sync::Arc};

use serde_json::{Value, json};

use super::{Given, ValueKind};
use crate::{
    At, Columns, Error, Indices, Result, Site, Source,
    analysis::{
        Senders,
        changes::{Instruction, SiteName, Sites},
    },
    error::ensure,
    kernels::{Int8Kernel, Isa},
    reference::Precision,
    text::BuiltIn,
};

/// The type of one parameter.
pub trait Argument: Sized {
    /// What sort of value it is.
    const KIND: ValueKind;
    /// What the help calls it.
    const PLACEHOLDER: &'static str;
    /// The names that it takes, each with its meaning, if it takes only those.
    const CHOICES: &'static [(&'static str, &'static str)] = &[];
    /// Whether it may be given several times.
    const IS_LIST: bool = false;
    /// Whether it may be left out even if its field has no default.
    const IS_OPTIONAL: bool = false;

    /// Parses it.
    ///
    /// # Errors
    /// If it is no value of this type. The message says what was expected.
    fn read(given: Given) -> Result<Self>;

    /// It, as a result's `settings` state it.
    fn show(&self) -> Value;

    /// The files and folders that it names.
    fn paths(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The transcoders that it names among other things, as a change to their features does.
    fn transcoders(&self) -> Option<PathBuf> {
        None
    }
}

impl Given {
    /// The text that would be typed for it.
    pub(crate) fn into_text(self) -> Result<String> {
        match self {
            Self::Json(Value::String(text)) => Ok(text),
            Self::Json(Value::Number(number)) => Ok(number.to_string()),
            other => Err(other.mismatch("text or a number")),
        }
    }

    pub(crate) fn into_path(self) -> Result<PathBuf> {
        match self {
            Self::Path(path) => Ok(path),
            Self::Json(Value::String(text)) => Ok(text.into()),
            other => Err(other.mismatch("a path")),
        }
    }

    /// A list's items. Anything else is a list of one.
    pub(crate) fn into_items(self) -> Vec<Self> {
        match self {
            Self::List(items) => items,
            Self::Json(Value::Array(items)) => items.into_iter().map(Self::Json).collect(),
            one => vec![one],
        }
    }

    /// What it holds in memory, if that has this type.
    pub(crate) fn held<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        let Self::Held(held) = self else { return None };
        held.clone().downcast().ok()
    }

    pub(crate) fn mismatch(&self, expected: &str) -> Error {
        let found = match self {
            Self::Json(Value::Array(_)) | Self::List(_) => "a list".into(),
            Self::Json(value) => value.to_string(),
            Self::Path(_) => "a path".into(),
            Self::Held(_) => "that object".into(),
        };
        Error::Input(format!("expected {expected}, not {found}"))
    }
}

/// Makes an [`Argument`] of a type that is parsed from text, and displayed as that text.
macro_rules! parsed_argument {
    ($type:ty, $kind:ident, $placeholder:literal $(, $choices:expr)?) => {
        impl $crate::request::Argument for $type {
            const KIND: $crate::request::ValueKind = $crate::request::ValueKind::$kind;
            const PLACEHOLDER: &'static str = $placeholder;
            $(const CHOICES: &'static [(&'static str, &'static str)] = &$choices;)?

            fn read(given: $crate::request::Given) -> $crate::Result<Self> {
                given.into_text()?.parse()
            }

            fn show(&self) -> serde_json::Value {
                self.to_string().into()
            }
        }
    };
}
pub(crate) use parsed_argument;

parsed_argument!(Indices, Places, "LAYERS");
parsed_argument!(Site, Site, "SITE");
parsed_argument!(Sites, Site, "SITES");
parsed_argument!(SiteName, SiteKind, "SITE");
parsed_argument!(Isa, Text, "scalar|avx2|avx512|neon");
parsed_argument!(Int8Kernel, Text, "KERNEL");
parsed_argument!(Senders, Choice, "NAME", [("heads", "Each head"), ("mlps", "Each MLP")]);
parsed_argument!(Precision, Text, "PRECISION");
parsed_argument!(
    BuiltIn,
    Choice,
    "NAME",
    [("ioi", ""), ("ioi-flip", ""), ("induction", ""), ("greater-than", "")]
);
parsed_argument!(
    Source,
    Choice,
    "SOURCE",
    [
        ("zero", "Zeros"),
        ("mean", "The mean over the clean prompts' tokens; the first position has its own"),
        ("corrupt", "The corrupt prompt's values"),
        (
            "corrupt-mean",
            "Each position's mean over the corrupt prompts of the same group, or else length"
        ),
        ("clean", "The clean prompt's values, put into the corrupt prompt"),
        ("other", "The same prompt's values in the model of --other"),
    ]
);

impl Argument for At {
    const KIND: ValueKind = ValueKind::Places;
    const PLACEHOLDER: &'static str = "POSITIONS";

    fn read(given: Given) -> Result<Self> {
        given.into_text()?.parse()
    }

    fn show(&self) -> Value {
        if *self == Self::last() { "last".into() } else { self.to_string().into() }
    }
}

impl Argument for Columns {
    const KIND: ValueKind = At::KIND;
    const PLACEHOLDER: &'static str = At::PLACEHOLDER;

    fn read(given: Given) -> Result<Self> {
        given.into_text()?.parse()
    }

    fn show(&self) -> Value {
        if let Self::Together(at) = self { at.show() } else { self.to_string().into() }
    }
}

impl Argument for Instruction {
    const KIND: ValueKind = ValueKind::Change;
    const PLACEHOLDER: &'static str = "VERB SITE PARTS";

    fn read(given: Given) -> Result<Self> {
        given
            .held()
            .map_or_else(|| given.into_text()?.parse(), |held| Ok(Arc::unwrap_or_clone(held)))
    }

    fn show(&self) -> Value {
        self.to_string().into()
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.file().into_iter().chain(self.subspace_file()).map(PathBuf::from).collect()
    }

    fn transcoders(&self) -> Option<PathBuf> {
        Self::transcoders(self).map(PathBuf::from)
    }
}

impl Argument for String {
    const KIND: ValueKind = ValueKind::Text;
    const PLACEHOLDER: &'static str = "TEXT";

    fn read(given: Given) -> Result<Self> {
        given.into_text()
    }

    fn show(&self) -> Value {
        self.as_str().into()
    }
}

impl Argument for bool {
    const KIND: ValueKind = ValueKind::Switch;
    const PLACEHOLDER: &'static str = "";
    const IS_OPTIONAL: bool = true;

    fn read(given: Given) -> Result<Self> {
        match given {
            Given::Json(Value::Bool(is_on)) => Ok(is_on),
            other => Err(other.mismatch("true or false")),
        }
    }

    fn show(&self) -> Value {
        (*self).into()
    }
}

/// Makes an [`Argument`] of each of some types of number.
macro_rules! numbers {
    ($kind:ident, $placeholder:literal, $expected:literal: $($type:ty),+) => {$(
        impl Argument for $type {
            const KIND: ValueKind = ValueKind::$kind;
            const PLACEHOLDER: &'static str = $placeholder;

            fn read(given: Given) -> Result<Self> {
                let text = given.into_text()?;
                let number = text.trim().parse().ok().filter(|&number: &Self| (number as f64).is_finite());
                number.ok_or_else(|| Error::Input(format!("expected {}, not {text:?}", $expected)))
            }

            // Widening an `f32` would turn 0.1 into 0.10000000149011612.
            fn show(&self) -> Value {
                self.to_string().parse().unwrap_or_else(|_| json!(self))
            }
        }
    )+};
}
numbers!(Integer, "N", "a whole number of 0 or more": u32, u64, usize);
numbers!(Number, "X", "a finite number": f32, f64);

/// It is typed as `100..200`, `100..` or `..200`.
impl Argument for Range<usize> {
    const KIND: ValueKind = ValueKind::Places;
    const PLACEHOLDER: &'static str = "START..END";

    fn read(given: Given) -> Result<Self> {
        let text = given.into_text()?;
        let bound = |bound: &str, default: usize| match bound.trim() {
            "" => Some(default),
            number => number.parse().ok(),
        };
        let range = text
            .split_once("..")
            .and_then(|(start, end)| Some(bound(start, 0)?..bound(end, usize::MAX)?));
        let expected =
            "expected a range such as 0..100, which leaves out its end, or 100.. or ..100";
        let range = range.ok_or_else(|| Error::Input(expected.into()))?;
        ensure!(!range.is_empty(), "the range is empty; it leaves out its end");
        Ok(range)
    }

    fn show(&self) -> Value {
        let end = if self.end == usize::MAX { String::new() } else { self.end.to_string() };
        format!("{}..{end}", self.start).into()
    }
}

impl<T: Argument> Argument for Option<T> {
    const KIND: ValueKind = T::KIND;
    const PLACEHOLDER: &'static str = T::PLACEHOLDER;
    const CHOICES: &'static [(&'static str, &'static str)] = T::CHOICES;
    const IS_OPTIONAL: bool = true;

    fn read(given: Given) -> Result<Self> {
        T::read(given).map(Some)
    }

    fn show(&self) -> Value {
        self.as_ref().map_or(Value::Null, T::show)
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.iter().flat_map(T::paths).collect()
    }
}

impl<T: Argument> Argument for Vec<T> {
    const KIND: ValueKind = T::KIND;
    const PLACEHOLDER: &'static str = T::PLACEHOLDER;
    const CHOICES: &'static [(&'static str, &'static str)] = T::CHOICES;
    const IS_LIST: bool = true;
    const IS_OPTIONAL: bool = true;

    fn read(given: Given) -> Result<Self> {
        given.into_items().into_iter().map(T::read).collect()
    }

    fn show(&self) -> Value {
        self.iter().map(T::show).collect()
    }

    fn transcoders(&self) -> Option<PathBuf> {
        self.iter().find_map(T::transcoders)
    }

    fn paths(&self) -> Vec<PathBuf> {
        self.iter().flat_map(T::paths).collect()
    }
}
