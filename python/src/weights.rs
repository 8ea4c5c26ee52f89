//! Copies of the weights. Python never sees the mapped file, so it cannot write to it.

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    Error, Model, Result, SiteKind,
    kernels::Norm,
    weights::{Linear, Mlp, Qkv},
};

use crate::{model::Handle, tables::Flat};

/// Outputs that are widened at a time, so that there is only one copy of a large matrix.
const OUTPUTS_AT_A_TIME: usize = 1024;

fn mlp(model: &Model, layer: usize) -> Result<&Mlp> {
    let mlp = model.mlp(layer)?;
    let problem = "this layer is a mixture of experts, so it has no one matrix for its neurons";
    mlp.input().map(|_| mlp).ok_or_else(|| Error::Input(problem.into()))
}

/// A projection, by what follows `W_` in TransformerLens's name for it.
fn projection<'a>(model: &'a Model, name: &str, layer: usize) -> Result<Option<&'a Linear>> {
    let attention = || model.block(layer).map(|block| block.attention());
    Ok(match name {
        "E" => Some(model.embedding()),
        "pos" => model.position_embedding(),
        "U" => Some(model.unembedding()),
        "Q" => Some(attention()?.projection(Qkv::Query)),
        "K" | "V" => {
            let input = if name == "K" { Qkv::Key } else { Qkv::Value };
            model.check_site(input.kind().at(layer))?;
            Some(attention()?.projection(input))
        }
        "O" => Some(attention()?.output()),
        // In a gated MLP, TransformerLens calls the input of the activation function the gate.
        "gate" => mlp(model, layer)?.linear().and(mlp(model, layer)?.input()),
        "in" => mlp(model, layer)?.linear().or(mlp(model, layer)?.input()),
        "out" => mlp(model, layer)?.output(),
        _ => None,
    })
}

fn existing<'a>(model: &'a Model, name: &str, layer: usize) -> Result<&'a Linear> {
    projection(model, name, layer)?
        .ok_or_else(|| Error::Input(format!("this model has no W_{name}")))
}

/// A projection's weights, with a row for each output.
#[pyfunction]
pub fn matrix<'py>(
    py: Python<'py>,
    handle: &Handle,
    name: String,
    layer: usize,
) -> PyResult<Flat<'py>> {
    let values = handle.work(py, move |job| {
        let weights = existing(&job.model, &name, layer)?.weights();
        let outputs: Vec<usize> = (0..weights.output_count()).collect();
        let mut values = Vec::with_capacity(outputs.len() * weights.input_count());
        for some in outputs.chunks(OUTPUTS_AT_A_TIME) {
            job.model.check_cancelled()?;
            let rows = weights.gather_outputs(some.iter().copied())?;
            (0..some.len()).for_each(|row| values.extend_from_slice(&rows[row]));
        }
        Ok(values)
    })?;
    Ok(PyArray1::from_vec(py, values))
}

/// A projection's bias, or zeros if it has none.
#[pyfunction]
pub fn bias<'py>(
    py: Python<'py>,
    handle: &Handle,
    name: String,
    layer: usize,
) -> PyResult<Flat<'py>> {
    let values = handle.work(py, move |job| {
        let linear = existing(&job.model, &name, layer)?;
        Ok(linear.bias().map_or_else(|| vec![0.0; linear.weights().output_count()], Vec::from))
    })?;
    Ok(PyArray1::from_vec(py, values))
}

/// A norm's gain, its bias, its epsilon, and whether it centres.
#[pyfunction]
pub fn norm<'py>(
    py: Python<'py>,
    handle: &Handle,
    name: String,
    layer: usize,
) -> PyResult<(Flat<'py>, Flat<'py>, f64, bool)> {
    let norm: Norm = handle.work(py, move |job| {
        let norm = match &*name {
            "ln1" => job.model.block(layer)?.attention().norm_before(),
            "ln1_post" => job.model.block(layer)?.attention().norm_after(),
            "ln2" => job.model.mlp(layer)?.norm_before(),
            _ => Some(job.model.final_norm()),
        };
        norm.cloned().ok_or_else(|| Error::Input(format!("this model has no {name}")))
    })?;
    Ok((
        PyArray1::from_vec(py, norm.gain().into()),
        PyArray1::from_vec(py, norm.bias().into()),
        norm.epsilon(),
        norm.is_centred(),
    ))
}

/// The width of one head in a layer's `"Q"`, `"K"`, `"V"` or `"O"`.
#[pyfunction]
pub fn head_width(handle: &Handle, name: &str, layer: usize) -> usize {
    let kind = if matches!(name, "Q" | "K") { SiteKind::Q } else { SiteKind::Z };
    kind.at(layer).columns(handle.model.dims(), 0).len()
}

/// What the layers from `start` up to `end` multiply the stream by.
#[pyfunction]
pub fn carried(handle: &Handle, start: usize, end: usize) -> f64 {
    handle.model.carried(start..end)
}

#[pyfunction]
pub fn folded(py: Python<'_>, handle: &Handle) -> PyResult<Handle> {
    handle.work(py, |job| Handle::new(job.workspace.folded()?))
}
