//! Linear probes.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    Result,
    analysis::probe::{Probe, Probing, train, unseen_labels},
    report::View,
    text::{Keys, Labelled},
};
use serde_json::json;

use crate::{
    errors, job,
    model::Handle,
    options::Options,
    report::Report,
    tables::Flat,
    task::{Prompting, Records},
};

#[pyclass(frozen, module = "residuum._native")]
pub struct HeldProbe(Arc<Probe>);

#[pymethods]
impl HeldProbe {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        job::run(py, move |_| Ok(Self(Arc::new(Probe::load(path)?))))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let probe = self.0.clone();
        job::run(py, move |_| probe.save(path))
    }

    fn site(&self) -> String {
        self.0.site().to_string()
    }

    fn labels(&self) -> Vec<&str> {
        self.0.labels().collect()
    }

    fn direction<'py>(&self, py: Python<'py>, label: &str) -> PyResult<Flat<'py>> {
        Ok(PyArray1::from_vec(py, self.0.direction(label).map_err(errors::exception)?))
    }

    fn predict(&self, py: Python<'_>, options: Options) -> PyResult<Vec<String>> {
        let rows = options.rows("rows")?;
        let probe = self.0.clone();
        job::run(py, move |_| rows.rows().map(|row| Ok(probe.predict(row)?.into())).collect())
    }
}

fn sentences(records: &Records, label: &str, keys: &Keys) -> Result<Vec<Labelled>> {
    match records {
        Records::File(path) => Labelled::read_with(path, label, keys),
        Records::Values(name, values) => {
            Labelled::from_values(values, Path::new(name), label, keys)
        }
    }
}

#[pyfunction]
pub fn probe(
    py: Python<'_>,
    handle: &Handle,
    options: Options,
) -> PyResult<(Report, Vec<HeldProbe>)> {
    let training = Records::of(&options, "train")?;
    let test = Records::of(&options, "test")?;
    let label: String = options.get("label")?;
    let Prompting { start, keys, .. } = Prompting::of(&options)?;
    let usual = Probing::default();
    let settings = Probing::default()
        .penalty(options.or("penalty", usual.penalty)?)
        .steps(options.or("steps", usual.steps)?)
        .seed(options.get("seed")?);
    handle.work(py, move |job| {
        let settings = settings.bos(job.bos(start)?.is_some());
        let training = sentences(&training, &label, &keys)?;
        let test = sentences(&test, &label, &keys)?;
        job.link.warn(Labelled::warnings(training.iter().chain(&test)))?;
        let unseen: Vec<_> = unseen_labels(&training, &test).into_iter().take(10).collect();
        let warning =
            || format!("labels of the test that training lacks count as wrong: {unseen:?}");
        job.link.warn((!unseen.is_empty()).then(warning))?;

        let progress = job.link.progress("training");
        let trained =
            train(&job.model, job.tokenizer()?, [&training, &test], &settings, &progress)?;
        let fields = json!({
            "accuracy": trained.accuracy,
            "control": trained.control,
            "majority": trained.majority,
            "best": trained.best(),
        });
        let mut view = View::default();
        view.probes(&label, &trained)?;
        let probes = trained.probes.into_iter().map(|probe| HeldProbe(Arc::new(probe)));
        Ok((Report::new(job, "probe", fields, view), probes.collect()))
    })
}
