//! The library's methods: their list, and a call of any one with Python's keywords.

use std::{any::Any, collections::BTreeMap, path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    Error, Example, Result,
    control::Warnings,
    methods,
    request::{Arguments, Given, OwnMetric, Request},
    workspace::Manner,
};
use serde_json::json;

use crate::{
    job::{self, Link},
    model::Handle,
    outcome::Found,
};

/// Something of the library's that Python only holds, and hands to a later call.
#[pyclass(frozen, from_py_object, module = "residuum._native")]
#[derive(Clone)]
pub struct Held {
    pub value: Arc<dyn Any + Send + Sync>,
    /// Those of the call that made it, which hold for any that uses it.
    pub warnings: Warnings,
}

impl Held {
    pub fn get<T: Send + Sync + 'static>(&self) -> Result<Arc<T>> {
        self.value
            .clone()
            .downcast()
            .map_err(|_| Error::Input("this is the result of another method".into()))
    }
}

/// One keyword's value, as `residuum/_keywords.py` has converted it.
#[derive(FromPyObject)]
pub enum Passed {
    Held(Held),
    Json(String),
    /// A tuple of one, to tell it from JSON.
    Path((PathBuf,)),
    List(Vec<Passed>),
    /// A metric. It takes the last token's logits, and then the example's index and its parts.
    Function(Py<PyAny>),
}

pub type Keywords = BTreeMap<String, Passed>;

impl Passed {
    pub fn given(self, link: &Link) -> Result<Given> {
        Ok(match self {
            Self::Held(Held { value, warnings }) => {
                link.feedback.inherit(&warnings);
                Given::Held(value)
            }
            Self::Json(text) => {
                let not_plain =
                    |error| Error::Input(format!("an argument is not plain data: {error}"));
                Given::Json(serde_json::from_str(&text).map_err(not_plain)?)
            }
            Self::Path((path,)) => Given::Path(path),
            Self::List(items) => {
                Given::List(items.into_iter().map(|item| item.given(link)).collect::<Result<_>>()?)
            }
            Self::Function(function) => {
                Given::Held(Arc::new(metric(Arc::new(function), link.clone())))
            }
        })
    }
}

pub fn arguments(keywords: Keywords, link: &Link) -> Result<Arguments> {
    keywords.into_iter().map(|(name, passed)| Ok((name, passed.given(link)?))).collect()
}

fn metric(function: Arc<Py<PyAny>>, link: Link) -> OwnMetric {
    Box::new(move |index, example, logits| {
        let (function, logits) = (function.clone(), logits.to_vec());
        let Example { clean, corrupt, answers, foils, .. } = example.clone();
        let value = link.call(move |py| {
            let logits = PyArray1::from_vec(py, logits);
            function.bind(py).call1((logits, index, clean, corrupt, answers, foils))?.extract()
        });
        // After an exception the job is cancelled, and nobody reads this figure.
        value.unwrap_or(f64::NAN)
    })
}

/// Every method as JSON. Of the shared parameters, a call takes only those of its manner: the others
/// are `Model.load`'s, `under`'s or a result's.
#[pyfunction]
pub fn commands() -> String {
    let manner: Vec<_> = Manner::parameters().iter().map(|parameter| parameter.name).collect();
    let describe = |command: &&methods::Command| {
        let shared = command.shared.iter().filter(|parameter| manner.contains(&parameter.name));
        json!({
            "name": command.name,
            "summary": command.summary,
            "details": command.details,
            "parameters": command.own.iter().chain(shared).collect::<Vec<_>>(),
            "takes_model": command.shared.iter().any(|shared| shared.name == "model"),
        })
    };
    serde_json::Value::from_iter(methods::commands().iter().map(describe)).to_string()
}

/// Calls a method, on a model unless it takes none.
#[pyfunction]
pub fn call(
    py: Python<'_>,
    handle: Option<&Handle>,
    name: String,
    keywords: Keywords,
) -> PyResult<Found> {
    let workspace = handle.map(|handle| handle.workspace.clone());
    job::run(py, move |link| {
        let command = methods::commands().iter().find(|command| command.name == name);
        let command =
            command.ok_or_else(|| Error::Input(format!("there is no method `{name}`")))?;
        let workspace = workspace.map(|workspace| workspace.reporting_to(&link.feedback));
        let call = command.call(arguments(keywords, link)?)?;
        let _claims = call.claim()?;
        let workspace = workspace.map_or_else(|| call.open(&link.feedback), Ok)?;
        Ok(Found::new(call.run(&workspace)?, link.feedback.warnings.clone()))
    })
}
