//! What Python does with the things that methods make, beyond handing them to other methods: arrays
//! go through probes and autoencoders, and edits make models.

use std::{path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    Error, Result,
    analysis::{
        edit::{self, Edit},
        graph::Graph,
        probe::{Probe, Probes},
        sae::Sae,
    },
    limits,
    methods::sae::SaeChoice,
    request::{Argument, Request, Stored},
};

use crate::{
    errors, job,
    methods::{Held, Keywords, Passed, arguments},
    model::{self, Handle},
    options::Options,
    tables::Flat,
};

/// The model under an edit, or under the file of one.
#[pyfunction]
pub fn with_edit(py: Python<'_>, handle: &Handle, edit: Passed) -> PyResult<Handle> {
    handle.work(py, move |job| {
        let edit = Stored::read(edit.given(job.link)?)?;
        let name = edit.path().unwrap_or("an edit".as_ref());
        Handle::new(job.workspace.edited(&*edit.get(|path| Edit::load(path))?, name)?)
    })
}

#[pyfunction]
pub fn with_neuron(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Handle> {
    let (neuron, value) = (options.get("neuron")?, options.floats("value")?);
    handle.work(py, move |job| {
        Handle::new(
            job.workspace
                .edited(&Edit::set_value(&job.model, neuron, &value)?, "an edit".as_ref())?,
        )
    })
}

#[pyfunction]
pub fn save_checkpoint(py: Python<'_>, handle: &Handle, folder: PathBuf) -> PyResult<()> {
    handle.work(py, move |job| {
        if !job.workspace.changes().is_empty() {
            let problem = "a checkpoint holds edits of the weights, and not the changes of `under`";
            return Err(Error::Input(problem.into()));
        }
        edit::save_checkpoint(&job.model, job.workspace.repo(), folder)
    })
}

/// Writes a graph's file under a `scan` that was not known when it was made.
#[pyfunction]
pub fn save_graph(
    py: Python<'_>,
    handle: &Handle,
    graph: Held,
    path: PathBuf,
    scan: Option<String>,
) -> PyResult<()> {
    handle.work(py, move |job| {
        // The viewer lists graphs by this name.
        let slug = path.file_stem().unwrap_or_default().to_string_lossy();
        graph
            .get::<Graph>()?
            .file(&slug, job.workspace.tokenizer().ok())
            .scan(scan.as_deref())
            .save(&path)
    })
}

#[pyclass(frozen, module = "residuum._native")]
pub struct HeldProbe(Arc<Probe>);

#[pymethods]
impl HeldProbe {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        job::run(py, move |_| Ok(Self(Arc::new(Probe::load(path)?))))
    }

    /// The probe of each depth.
    #[staticmethod]
    fn each(probes: Held) -> PyResult<Vec<Self>> {
        let probes = probes.get::<Probes>().map_err(errors::exception)?;
        Ok(probes.probes.iter().map(|probe| Self(Arc::new(probe.clone()))).collect())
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

/// Opens an autoencoder as the commands `sae …` do.
#[pyfunction]
pub fn load_sae(py: Python<'_>, handle: &Handle, keywords: Keywords) -> PyResult<Held> {
    handle.work(py, move |job| {
        let value = SaeChoice::take(&mut arguments(keywords, job.link)?)?.open(&job.workspace)?;
        Ok(Held { value, warnings: job.link.feedback.warnings.clone() })
    })
}

#[pyclass(frozen, module = "residuum._native")]
pub struct HeldSae(Arc<Sae>);

#[pymethods]
impl HeldSae {
    #[new]
    fn new(held: Held) -> PyResult<Self> {
        held.get().map(Self).map_err(errors::exception)
    }

    fn save(&self, py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        let sae = self.0.clone();
        job::run(py, move |_| sae.save(folder))
    }

    /// Its site, its width, its features, whether it centres its input, and whether it wants a first token.
    fn describe(&self) -> (Option<String>, usize, usize, bool, Option<bool>) {
        let sae = &self.0;
        let site = sae.site().map(|site| site.to_string());
        (site, sae.width(), sae.features(), sae.is_centred(), sae.prepends_bos())
    }

    fn directions<'py>(&self, py: Python<'py>) -> PyResult<Flat<'py>> {
        self.values(py, |sae| {
            Ok((0..sae.features())
                .map(|feature| sae.direction(feature))
                .collect::<Result<Vec<_>>>()?
                .concat())
        })
    }

    /// Every feature's value in each row, zeros included.
    fn encode<'py>(&self, py: Python<'py>, options: Options) -> PyResult<Flat<'py>> {
        let rows = options.rows("rows")?;
        let count = rows.positions().saturating_mul(self.0.features());
        model::check_bytes(count.saturating_mul(size_of::<f32>()), limits::default_memory())?;
        self.values(py, move |sae| {
            let mut values = vec![0.0; count];
            for (row, active) in values.chunks_mut(sae.features()).zip(sae.encode(&rows)?) {
                active.into_iter().for_each(|(feature, value)| row[feature] = value);
            }
            Ok(values)
        })
    }

    fn reconstruct<'py>(&self, py: Python<'py>, options: Options) -> PyResult<Flat<'py>> {
        let rows = options.rows("rows")?;
        self.values(py, move |sae| Ok(sae.reconstruct(&rows)?.1.into_vec()))
    }
}

impl HeldSae {
    fn values<'py>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(&Sae) -> Result<Vec<f32>> + Send + 'static,
    ) -> PyResult<Flat<'py>> {
        let sae = self.0.clone();
        Ok(PyArray1::from_vec(py, job::run(py, move |_| work(&sae))?))
    }
}
