//! What a method is asked, in a form that the shell and Python can both fill in.
//!
//! A request is a plain struct. The macro that declares it also lists its [`Parameter`]s: each
//! field's name, doc comment, type, default and constraints. The command line makes its flags from
//! that list and Python its keywords, and both hand back [`Arguments`], which are parsed and checked
//! here alone.
//!
//! ```
//! use residuum::methods::sweep::SweepRequest;
//!
//! let request: SweepRequest = serde_json::from_str(r#"{"task": "@ioi", "at": "last"}"#).unwrap();
//! assert_eq!((request.at.to_string(), request.window), ("-1".into(), 1));
//! ```

mod argument;
mod constraint;
mod macros;
mod parameter;
mod types;

use std::{any::Any, collections::BTreeMap, path::PathBuf, sync::Arc};

use serde_json::{Map, Value};

pub use self::{
    argument::Argument,
    constraint::Constraint,
    parameter::{Parameter, ValueKind},
    types::{
        Bytes, Factors, InputFile, Member, Members, OutputFile, OutputFolder, OwnMetric, Pair,
        PromptText, Records, Scoring, Stored, Token,
    },
};
pub(crate) use self::{
    argument::parsed_argument,
    macros::{choices, request},
    parameter::flag,
};
use crate::{Error, Result};

/// A value as a caller gives it, before it is parsed.
#[derive(Clone, Debug)]
pub enum Given {
    /// Plain data. Text is parsed as on the command line, so `"5"` serves as well as `5`.
    Json(Value),
    /// A path, which need not be UTF-8.
    Path(PathBuf),
    /// Something in memory, such as a circuit in place of its file.
    Held(Arc<dyn Any + Send + Sync>),
    /// The values of a flag that is repeated.
    List(Vec<Self>),
}

/// What a caller gives, by the names of the parameters.
pub type Arguments = BTreeMap<String, Given>;

/// What one parameter of a request holds.
#[derive(Clone, Debug)]
pub struct Setting {
    /// The parameter's name.
    pub name: &'static str,
    /// Its value, as a result's `settings` state it.
    pub value: Value,
    /// The files and folders that it names.
    pub paths: Vec<PathBuf>,
    /// The transcoders that it names among other things.
    pub transcoders: Option<PathBuf>,
}

/// A field of a request. It is one [`Argument`], or a whole request whose parameters join those of
/// the request around it.
pub trait Part {
    /// Adds its parameters to a list. `self` is the default, and `own` is what the field declares.
    fn describe(&self, own: Parameter, list: &mut Vec<Parameter>);

    /// Takes its values out of some arguments.
    ///
    /// # Errors
    /// If one cannot be parsed.
    fn fill(&mut self, name: &'static str, arguments: &mut Arguments) -> Result<()>;

    /// Adds its values to a list.
    fn state(&self, name: &'static str, list: &mut Vec<Setting>);
}

impl<T: Argument> Part for T {
    fn describe(&self, own: Parameter, list: &mut Vec<Parameter>) {
        list.push(own.of_type(self));
    }

    fn fill(&mut self, name: &'static str, arguments: &mut Arguments) -> Result<()> {
        let given = arguments.remove(name);
        if let Some(given) = given.filter(|given| !matches!(given, Given::Json(Value::Null))) {
            *self =
                T::read(given).map_err(|error| Error::Input(format!("{}: {error}", flag(name))))?;
        }
        Ok(())
    }

    fn state(&self, name: &'static str, list: &mut Vec<Setting>) {
        list.push(Setting {
            name,
            value: self.show(),
            paths: self.paths(),
            transcoders: self.transcoders(),
        });
    }
}

/// A struct of parameters.
pub trait Request: Part + Default {
    /// Its parameters, in order.
    fn parameters() -> Vec<Parameter> {
        let mut list = Vec::new();
        Self::default().describe(Parameter::new("", ""), &mut list);
        list
    }

    /// Takes its values out of some arguments, and leaves the others there.
    ///
    /// # Errors
    /// If one cannot be parsed.
    fn take(arguments: &mut Arguments) -> Result<Self> {
        let mut request = Self::default();
        request.fill("", arguments)?;
        Ok(request)
    }

    /// What each parameter holds.
    fn settings(&self) -> Vec<Setting> {
        let mut list = Vec::new();
        self.state("", &mut list);
        list
    }
}

/// Some settings as a JSON object.
pub(crate) fn by_name(settings: impl IntoIterator<Item = Setting>) -> Map<String, Value> {
    settings.into_iter().map(|setting| (setting.name.into(), setting.value)).collect()
}

/// Reads a request from a JSON object, every key of which it must have.
pub(crate) fn from_json<R: Request>(object: Map<String, Value>) -> Result<R> {
    let mut arguments = object.into_iter().map(|(key, value)| (key, Given::Json(value))).collect();
    let request = R::take(&mut arguments)?;
    match arguments.keys().next() {
        Some(key) => Err(Error::Input(format!("there is no parameter `{key}`"))),
        None => Ok(request),
    }
}
