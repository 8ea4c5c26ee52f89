//! A method's result: its fields as JSON, and its view, from which a page or a table is made on request.

use std::{path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::{IntoPyObjectExt, prelude::*};
use residuum::{
    Error, FastReport, Figure, Result, files,
    report::{Column, Figures, Values, View, embed},
};
use serde_json::{Value, json};

use crate::{
    errors, job,
    model::Job,
    options::Options,
    task::{Outcome, Setup},
};

/// A column's name, and its values as an array or a list.
type NamedArray = (String, Py<PyAny>);

#[pyclass(frozen, module = "residuum._native")]
pub struct Report {
    title: &'static str,
    fields: Value,
    view: Arc<View>,
    /// The page of a result that has one of its own, in place of its view's.
    page: Option<Arc<str>>,
}

impl Report {
    pub fn new(job: &Job, title: &'static str, mut fields: Value, view: View) -> Self {
        let mut whole = View::default();
        fields["warnings"] = json!(job.link.warnings);
        whole.warnings(&job.link.warnings.to_vec());
        whole.about("model", &job.origin.name);
        job.changes.iter().for_each(|changes| whole.about("under", changes));
        whole.append(view);
        Self { title, fields, view: Arc::new(whole), page: None }
    }

    /// Names the task at the head of the page.
    pub fn on(mut self, task: &str) -> Self {
        Arc::make_mut(&mut self.view).about("task", task);
        self
    }

    pub fn with_page(self, page: String) -> Self {
        Self { page: Some(page.into()), ..self }
    }

    /// The report of an experiment, with its time and what `fast` did.
    pub fn of_experiment(
        job: &Job,
        title: &'static str,
        (setup, outcome): (&Setup, &Outcome),
        mut fields: Value,
        mut view: View,
    ) -> Self {
        view.about("task", setup.task.name());
        view.about_prompts(&outcome.labels);
        outcome.fast.iter().for_each(|fast| view.fast(fast));
        fields["seconds"] = json!(outcome.seconds);
        fields["fast"] = json!(outcome.fast.as_ref().map(FastReport::to_json));
        Self::new(job, title, fields, view)
    }

    fn with_html<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&str) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (title, page) = (self.title, self.page.clone());
        self.with_view(py, move |view| work(&page.unwrap_or_else(|| view.to_html(title).into())))
    }

    fn with_view<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&View) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let view = self.view.clone();
        job::run(py, move |_| work(&view))
    }
}

#[pymethods]
impl Report {
    fn fields(&self) -> String {
        self.fields.to_string()
    }

    fn text(&self) -> PyResult<String> {
        let mut text = Vec::new();
        self.view.print(&mut text)?;
        Ok(String::from_utf8_lossy(&text).into())
    }

    fn embedded(&self, py: Python<'_>) -> PyResult<String> {
        self.with_html(py, |page| Ok(embed(page)))
    }

    fn save_html(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with_html(py, move |page| files::write(&path, page.as_bytes()))
    }

    fn save_csv(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with_view(py, move |view| files::write(&path, view.to_csv().as_bytes()))
    }

    /// The columns of each of the view's tables.
    fn tables(&self, py: Python<'_>) -> PyResult<Vec<Vec<NamedArray>>> {
        let tables: Vec<Vec<Column>> = self
            .with_view(py, |view| Ok(view.figures().iter().map(Figures::to_columns).collect()))?;
        let convert = |Column { name, values, .. }| {
            let values = match values {
                Values::Integers(values) => PyArray1::from_vec(py, values).into_py_any(py),
                Values::Numbers(values) => PyArray1::from_vec(py, values).into_py_any(py),
                Values::Flags(values) => PyArray1::from_vec(py, values).into_py_any(py),
                Values::Text(values) => values.into_py_any(py),
            };
            Ok((name, values?))
        };
        tables.into_iter().map(|columns| columns.into_iter().map(convert).collect()).collect()
    }
}

/// A field that Python makes an array of this shape.
pub fn array<T: Into<Value>>(shape: &[usize], cells: impl IntoIterator<Item = T>) -> Value {
    json!({"shape": shape, "cells": Value::from_iter(cells)})
}

/// Refuses a baseline that is not a number, and warns of cells that are not.
pub fn check_finite(job: &Job, baseline: &Figure, cells: &[Figure]) -> Result<()> {
    if !baseline.mean.is_finite() {
        return Err(Error::NotFinite("the baseline".into()));
    }
    let lost = cells.iter().filter(|cell| !cell.mean.is_finite()).count();
    job.link.warn((lost > 0).then(|| format!("{lost} of the figures are NaN or infinite")))
}

/// Draws an array of the user's own.
#[pyfunction]
pub fn heat_map(options: Options) -> PyResult<Report> {
    let axes: Vec<(String, usize, Option<Vec<String>>)> = options.get("axes")?;
    let values: Vec<f64> = options.get("values")?;
    let title: String = options.get("title")?;
    let draw = || {
        let mut figures = Figures::new();
        for (name, len, ticks) in axes {
            figures = match ticks {
                Some(ticks) => figures.axis(&name, ticks),
                None => figures.axis(&name, 0..len),
            };
        }
        let figures = figures.value("value", values)?;
        let mut view = View::default();
        view.heat_map(title, &figures, "value")?;
        view.add_figures(figures);
        Ok(Report { title: "heat map", fields: json!({}), view: Arc::new(view), page: None })
    };
    draw().map_err(errors::exception)
}
