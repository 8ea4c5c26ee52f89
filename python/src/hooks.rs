//! A Python function as the library's hook.

use std::sync::Arc;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use residuum::{Activations, Error, Result, Site};

use crate::{
    job::Link,
    options::Options,
    tables::{self, Flat},
};

pub struct Hooks {
    pub sites: Vec<Site>,
    /// It takes a site's name, its flat values and each table's rows and width, and returns flat values.
    function: Arc<Py<PyAny>>,
}

impl Hooks {
    pub fn of(options: &Options) -> PyResult<Self> {
        Ok(Self { sites: options.sites("hooked")?, function: Arc::new(options.get("hook")?) })
    }

    pub fn call(&self, link: &Link, site: Site, tables: &mut [Activations]) -> Result<()> {
        let function = self.function.clone();
        let shapes: Vec<_> =
            tables.iter().map(|table| (table.positions(), table.width())).collect();
        let values = tables::join(tables.to_vec());
        let count = values.len();
        let changed = link.call(move |py| {
            let arguments = (site.to_string(), PyArray1::from_vec(py, values), shapes);
            Ok(function.bind(py).call1(arguments)?.extract::<Flat>()?.to_vec()?)
        })?;
        if changed.len() != count {
            return Err(Error::Input(format!("the hook at {site} changed the number of values")));
        }
        let mut rest = &changed[..];
        for table in tables {
            let (own, later) = rest.split_at(table.as_slice().len());
            table.as_mut_slice().copy_from_slice(own);
            rest = later;
        }
        Ok(())
    }
}
