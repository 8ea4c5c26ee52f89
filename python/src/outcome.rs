//! A method's outcome, from which a field, a table or a page is made on request.

use std::{io, path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::{IntoPyObjectExt, exceptions::PyOSError, prelude::*};
use residuum::{
    Error, Result,
    control::Warnings,
    files,
    report::{Column, Field, Figures, Outcome, Values, embed, pictures},
};

use crate::{errors, job, methods::Held, options::Options};

#[pyclass(frozen, module = "residuum._native")]
pub struct Found {
    outcome: Arc<Outcome>,
    warnings: Warnings,
}

impl Found {
    pub fn new(outcome: Outcome, warnings: Warnings) -> Self {
        Self { outcome: Arc::new(outcome), warnings }
    }

    /// Does work that may be long without the GIL.
    fn work<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Outcome) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let outcome = self.outcome.clone();
        job::run(py, move |_| work(&outcome))
    }
}

/// What a writer gives, as text.
fn written(write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> Result<String> {
    let mut bytes = Vec::new();
    write(&mut bytes).map_err(|error| Error::Input(error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// Numbers as a flat array, and text as a list.
fn flat(py: Python<'_>, values: Values) -> PyResult<Py<PyAny>> {
    match values {
        Values::Integers(values) => PyArray1::from_vec(py, values).into_py_any(py),
        Values::Numbers(values) => PyArray1::from_vec(py, values).into_py_any(py),
        Values::Flags(values) => PyArray1::from_vec(py, values).into_py_any(py),
        Values::Text(values) => values.into_py_any(py),
    }
}

#[pymethods]
impl Found {
    /// What has a name: its JSON, or else its shape and its flat values. It is `None` if nothing has.
    fn read(&self, py: Python<'_>, name: &str) -> PyResult<Option<Py<PyAny>>> {
        let convert = |field: &Field| match field {
            Field::Cells(shape, values) => (shape, flat(py, values.clone())?).into_py_any(py),
            Field::Floats(shape, values) => {
                (shape, PyArray1::from_slice(py, values)).into_py_any(py)
            }
            json => written(|out| Ok(json.write(out)?)).map_err(errors::exception)?.into_py_any(py),
        };
        self.outcome.read(name, convert).transpose()
    }

    fn names(&self) -> Vec<&str> {
        self.outcome.names().collect()
    }

    fn json(&self, py: Python<'_>) -> PyResult<String> {
        self.work(py, |outcome| written(|out| outcome.write_json(out)))
    }

    fn text(&self) -> String {
        self.outcome.view.to_string()
    }

    fn html(&self, py: Python<'_>) -> PyResult<String> {
        self.work(py, |outcome| written(|out| outcome.write_html(out)))
    }

    fn csv(&self, py: Python<'_>) -> PyResult<Option<String>> {
        self.work(
            py,
            |Outcome { view, .. }| Ok((!view.figures().is_empty()).then(|| view.to_csv())),
        )
    }

    fn embedded(&self, py: Python<'_>) -> PyResult<String> {
        self.work(py, |outcome| Ok(embed(&written(|out| outcome.write_html(out))?)))
    }

    /// Writes the page, its pictures, the CSV, or the file of one of the method's own parameters.
    fn save(&self, py: Python<'_>, parameter: String, path: PathBuf) -> PyResult<()> {
        self.work(py, move |outcome| match &*parameter {
            "html" => outcome.save_html(&path),
            "svg" => outcome.save_svg(&path),
            "csv" => outcome.save_csv(&path),
            own => outcome.save(own, &path),
        })
    }

    /// The columns of each of the view's tables.
    #[expect(
        clippy::type_complexity,
        reason = "it is a list of tables, each a list of named columns"
    )]
    fn tables(&self, py: Python<'_>) -> PyResult<Vec<Vec<(String, Py<PyAny>)>>> {
        let tables: Vec<Vec<Column>> = self.work(py, |outcome| {
            Ok(outcome.view.figures().iter().map(Figures::to_columns).collect())
        })?;
        let convert = |Column { name, values, .. }| Ok((name, flat(py, values)?));
        tables.into_iter().map(|columns| columns.into_iter().map(convert).collect()).collect()
    }

    fn product(&self) -> Option<Held> {
        Some(Held { value: self.outcome.product()?, warnings: self.warnings.clone() })
    }

    /// Raises what went wrong after the work was done, if anything did.
    fn check(&self) -> PyResult<()> {
        let failures: Vec<_> = self.outcome.failures.iter().map(Error::to_string).collect();
        match self.outcome.failures.first() {
            None => Ok(()),
            Some(Error::Io { .. }) => Err(PyOSError::new_err(failures.join("; "))),
            Some(_) => Err(errors::InputError::new_err(failures.join("; "))),
        }
    }
}

/// Writes the page or the CSV of a result that was pickled, or the pictures of that page.
#[pyfunction]
pub fn save_snapshot(
    py: Python<'_>,
    text: String,
    as_pictures: bool,
    path: PathBuf,
) -> PyResult<()> {
    job::run(py, move |_| {
        files::write(&path, if as_pictures { pictures(&text)? } else { text }.as_bytes())
    })
}

/// Draws an array of the user's own.
#[pyfunction]
pub fn heat_map(options: Options) -> PyResult<Found> {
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
        let mut outcome = Outcome::default();
        outcome.view.heat_map(title, &figures, "value")?;
        outcome.view.add_figures(figures);
        outcome.set("warnings", Warnings::default());
        Ok(Found::new(outcome, Warnings::default()))
    };
    draw().map_err(errors::exception)
}
