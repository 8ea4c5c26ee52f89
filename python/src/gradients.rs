//! Backward passes.

use std::sync::Arc;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use residuum::{
    Activations, Example, Keep, Metric, Model, Result, Run, Site, SiteKind, Source, Trace,
    analysis::all_logits,
    gradients::{Objective, Rule, Seed},
    request::Request,
    text::TaskOptions,
    workspace::{Manner, Measuring},
};

use crate::{
    job::Link,
    methods::{Keywords, arguments},
    model::Handle,
    options::Options,
    passes::Recorded,
    tables::{self, Flat},
};

/// Each prompt's length, its metric, and the gradients of each site.
type Found<'py> = (Vec<usize>, Bound<'py, PyArray1<f64>>, Vec<Flat<'py>>);

fn check_room(
    handle: &Handle,
    sites: &[Site],
    lengths: impl Iterator<Item = usize>,
) -> PyResult<()> {
    let dims = handle.model.dims();
    let of_prompt = |len| sites.iter().map(move |site| len * site.width(dims, len));
    handle.check_room(lengths.flat_map(of_prompt).fold(0, usize::saturating_add))
}

/// The gradient of a metric on each clean prompt of a task.
#[pyfunction]
pub fn gradients<'py>(
    py: Python<'py>,
    handle: &Handle,
    options: Options,
    keywords: Keywords,
) -> PyResult<Found<'py>> {
    let sites = options.sites("sites")?;
    let function = options.get::<Option<Py<PyAny>>>("metric")?.map(Arc::new);
    let is_own = function.is_some();
    let (task, metric) = handle.work(py, move |job| {
        let mut arguments = arguments(keywords, job.link)?;
        let Measuring { prompts, answers, metric, loss_at, .. } = Measuring::take(&mut arguments)?;
        let metric = metric.at(loss_at.as_ref())?.named()?;
        // Only a standing change patches, and the workspace sees to what that needs.
        let needs = TaskOptions::default().for_source(Source::Zero);
        let (metric, needs) =
            if is_own { (Metric::Kl, needs) } else { (metric.clone(), needs.for_metric(&metric)) };
        let workspace = job.workspace.in_manner(&Manner::take(&mut arguments)?)?;
        Ok((workspace.examples(&prompts, &answers, needs)?.examples, metric))
    })?;
    check_room(handle, &sites, task.iter().map(|example| example.clean.len()))?;
    let (lengths, values, tables) = handle.work(py, move |job| {
        let mut values = Vec::new();
        let mut tables = Vec::new();
        let model = job.workspace.model_for(&task)?;
        for target in model.changes() {
            target.check_reaches(&task, |example| metric.tokens_after(example))?;
        }
        for example in &task {
            let (value, own) = match &function {
                Some(function) => of_function(
                    &model,
                    job.link,
                    function.clone(),
                    (values.len(), example),
                    &sites,
                )?,
                None => model
                    .gradients(example, &metric, &[], &sites)
                    .map(|it| (it.value, it.tables))?,
            };
            values.push(value);
            tables.push(own);
            job.link.report("running", values.len() as u64, task.len() as u64);
        }
        let lengths = task.iter().map(|example| example.clean.len()).collect();
        Ok((lengths, values, tables::join_by_site(tables)))
    })?;
    Ok((lengths, PyArray1::from_vec(py, values), tables::arrays(py, tables)))
}

/// The same on one prompt, for a function that gives a figure of the last logits, and its gradient.
fn of_function(
    model: &Model,
    link: &Link,
    function: Arc<Py<PyAny>>,
    (index, example): (usize, &Example),
    sites: &[Site],
) -> Result<(f64, Vec<Activations>)> {
    let trace = model.record(Run::of(example), &Keep::for_gradients())?;
    let last = Vec::from_iter(trace.activations(SiteKind::Final.at(0))?.rows().last());
    let logits = all_logits(model, &last)?.into_vec();
    let Example { clean, corrupt, answers, foils, .. } = example.clone();
    let (value, gradient) = link.call(move |py| {
        let arguments = (PyArray1::from_vec(py, logits), index, clean, corrupt, answers, foils);
        let (value, gradient): (f64, Flat) = function.bind(py).call1(arguments)?.extract()?;
        Ok((value, gradient.to_vec()?))
    })?;
    let seeds = seeds(model, &trace, None, gradient)?;
    Ok((value, model.backward(&trace, seeds, sites, Rule::gradient())?.tables().to_vec()))
}

/// Where a backward pass starts: at every row of a site, or without one at the last rows of the logits.
fn seeds(
    model: &Model,
    trace: &Trace,
    start: Option<Site>,
    gradient: Vec<f32>,
) -> Result<Vec<Seed>> {
    let Some(site) = start else {
        return model.seeds_of_logits(trace, &Activations::new(gradient, model.dims().vocab)?);
    };
    let width = site.width(model.dims(), trace.tokens().len());
    let rows = Activations::new(gradient, width)?;
    Ok(rows.rows().enumerate().map(|(position, row)| Seed::new(site, position, row)).collect())
}

/// Carries a gradient back from one site of each trace.
#[pyfunction]
pub fn backward<'py>(
    py: Python<'py>,
    handle: &Handle,
    starts: Vec<(Recorded, Options<'py>)>,
    options: Options,
) -> PyResult<Vec<Flat<'py>>> {
    let sites = options.sites("sites")?;
    let site = options.parsed_if_any("start")?;
    let rule = if options.get("frozen")? { Rule::frozen() } else { Rule::gradient() };
    check_room(handle, &sites, starts.iter().map(|(Recorded(trace), _)| trace.tokens().len()))?;
    let gradients = starts.iter().map(|(_, options)| options.floats("gradient"));
    let gradients: Vec<_> = gradients.collect::<PyResult<_>>()?;
    let traces: Vec<_> = starts.into_iter().map(|(Recorded(trace), _)| trace).collect();
    let tables = handle.work(py, move |job| {
        let model = traces.first().map_or_else(|| job.model.clone(), |trace| job.model_of(trace));
        let mut objectives = Vec::new();
        for (trace, gradient) in traces.iter().zip(gradients) {
            objectives.push(Objective::new(trace, seeds(&model, trace, site, gradient)?));
        }
        let mut tables = Vec::new();
        model.backward_each(objectives, &sites, rule, |_, gradients| {
            tables.push(gradients.tables().to_vec());
            Ok(())
        })?;
        Ok(tables::join_by_site(tables))
    })?;
    Ok(tables::arrays(py, tables))
}
