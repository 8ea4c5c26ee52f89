//! Forward passes: plain, hooked, traced and resumed, and generation.

use std::sync::Arc;

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    Activations, Example, Hook, Keep, Logits, Model, Result, Run, Sampling, Site, SiteKind, Trace,
    analysis::{all_logits, next_token_losses, run_with_hooks},
};

use crate::{
    changes::Change,
    errors,
    hooks::Hooks,
    model::{Handle, Job},
    options::Options,
    tables::{self, Flat},
};

/// One prompt's trace.
#[pyclass(frozen, from_py_object, module = "residuum._native")]
#[derive(Clone)]
pub struct Recorded(pub Arc<Trace>);

#[derive(FromPyObject)]
pub enum Start {
    Trace(Recorded),
    Tokens(Vec<u32>),
}

impl Start {
    fn run(&self) -> Run<'_> {
        match self {
            Self::Trace(Recorded(trace)) => Run::resume(trace),
            Self::Tokens(tokens) => Run::new(tokens),
        }
    }
}

/// Prompts as a task, so that a change for each prompt knows which is which.
fn numbered(prompts: impl IntoIterator<Item = Vec<u32>>) -> Vec<Example> {
    (0..).zip(prompts).map(|(number, tokens)| Example::new(tokens).number(number)).collect()
}

/// What is reported of each run.
struct Wanted {
    sites: Vec<Site>,
    all_logits: bool,
    last_logits: bool,
    losses: bool,
}

impl Wanted {
    /// The most values that are held for a prompt of `len` tokens.
    fn values(&self, handle: &Handle, hooks: &Hooks, len: usize) -> usize {
        let dims = handle.model.dims();
        let width = |site: &Site| site.width(dims, len);
        let widest_hooked = hooks.sites.iter().map(width).max();
        let widths = self.sites.iter().map(width).chain(widest_hooked);
        let logits = if self.all_logits { len } else { usize::from(self.last_logits) };
        // Logits are written straight into their array, so they take half the room of a table.
        (widths.sum::<usize>().saturating_mul(len)).saturating_add(logits * dims.vocab / 2)
    }
}

/// The logits, the losses, and then each site that was read. Each is flat, prompt after prompt.
type Reported = (Vec<f32>, Vec<f64>, Vec<Vec<f32>>);

/// `lengths` are the runs' prompts' own, without any padding.
fn report(
    job: &Job,
    model: &Model,
    runs: Vec<Run>,
    lengths: &[usize],
    hooks: &Hooks,
    wanted: Wanted,
) -> Result<Reported> {
    let is_padded = runs.iter().zip(lengths).any(|(run, &len)| run.tokens().len() > len);
    let needs_stream = wanted.all_logits || wanted.losses || wanted.last_logits && is_padded;
    let mut reads = wanted.sites;
    reads.extend(needs_stream.then_some(SiteKind::Final.at(0)));
    let logits = if wanted.last_logits && !is_padded { Logits::Last } else { Logits::None };
    let runs: Vec<_> = runs.into_iter().map(|run| run.logits(logits)).collect();

    let hook = |site, tables: &mut [Activations]| hooks.call(job.link, site, tables);
    let mut outputs = run_with_hooks(model, &runs, &hooks.sites, &reads, hook)?;

    for (output, &len) in outputs.iter_mut().zip(lengths) {
        for (table, &site) in output.reads.iter_mut().zip(&reads) {
            *table = tables::resized(std::mem::take(table), site, job.model.dims(), len)?;
        }
    }
    let take_stream =
        |output: &mut residuum::analysis::Hooked| output.reads.pop_if(|_| needs_stream);
    let streams: Vec<Activations> = outputs.iter_mut().filter_map(take_stream).collect();
    let mut losses = Vec::new();
    for (run, stream) in runs.iter().zip(&streams).filter(|_| wanted.losses) {
        losses.extend(next_token_losses(&job.model, &run.tokens()[..stream.positions()], stream)?);
    }
    let (last_logits, reads) = outputs.into_iter().map(|it| (it.logits, it.reads)).unzip();
    let logits = if wanted.all_logits {
        let rows: Vec<_> = streams.iter().flat_map(Activations::rows).collect();
        all_logits(&job.model, &rows)?.into_vec()
    } else if wanted.last_logits && is_padded {
        let rows: Vec<_> = streams.iter().filter_map(|stream| stream.rows().last()).collect();
        all_logits(&job.model, &rows)?.into_vec()
    } else {
        tables::join(last_logits)
    };
    Ok((logits, losses, tables::join_by_site(reads)))
}

/// Runs every start under each list of changes in turn, all in one batch.
#[pyfunction]
pub fn run<'py>(
    py: Python<'py>,
    handle: &Handle,
    starts: Vec<Start>,
    variants: Vec<Vec<Options<'py>>>,
    options: Options<'py>,
) -> PyResult<(Flat<'py>, Bound<'py, PyArray1<f64>>, Vec<Flat<'py>>)> {
    let hooks = Hooks::of(&options)?;
    let wanted = Wanted {
        sites: options.sites("reads")?,
        all_logits: options.get("all_logits")?,
        last_logits: options.get("last_logits")?,
        losses: options.get("losses")?,
    };
    let prompts = numbered(starts.iter().map(|start| start.run().tokens().to_vec()));
    let lengths: Vec<_> = prompts.iter().map(|prompt| prompt.clean.len()).collect();
    // A hook sees the whole batch as one array, so shorter prompts are padded on the right.
    let is_ragged = lengths.iter().any(|&len| len != lengths[0]);
    let padded_to = lengths.iter().copied().max().filter(|_| is_ragged && !hooks.sites.is_empty());
    let mut values: usize = 0;
    for Example { clean, .. } in &prompts {
        handle.model.check_tokens(clean).map_err(errors::exception)?;
        values =
            values.saturating_add(wanted.values(handle, &hooks, padded_to.unwrap_or(clean.len())));
    }
    handle.check_room(values.saturating_mul(variants.len()))?;
    let variants = variants.iter().map(|changes| Change::all(changes));
    let variants: Vec<_> = variants.collect::<PyResult<_>>()?;

    let (logits, losses, reads) = handle.work(py, move |job| {
        let model = match starts.first() {
            Some(Start::Trace(Recorded(trace))) => job.model_of(trace),
            _ => job.changed_for(&prompts)?,
        };
        let pad = job.pad_token();
        let pad_to = |len| {
            let each = prompts.iter().map(|prompt| prompt.clean.iter().copied());
            each.map(|own| own.chain(std::iter::repeat(pad)).take(len).collect()).collect()
        };
        let padded: Option<Vec<Vec<u32>>> = padded_to.map(pad_to);
        let bind = |changes: Vec<Change>| -> Result<Vec<_>> {
            changes.into_iter().map(|change| change.bind(job, &prompts, padded_to)).collect()
        };
        let variants: Vec<_> = variants.into_iter().map(bind).collect::<Result<_>>()?;
        let mut runs = Vec::new();
        for changes in &variants {
            for (index, start) in starts.iter().enumerate() {
                let mut run = match &padded {
                    Some(padded) => Run::new(&padded[index]).example(&prompts[index]),
                    None if matches!(start, Start::Tokens(_)) => Run::of(&prompts[index]),
                    None => start.run(),
                };
                for change in changes {
                    run = run.with_all(change.interventions(index)?);
                }
                runs.push(run);
            }
        }
        report(job, &model, runs, &lengths.repeat(variants.len()), &hooks, wanted)
    })?;
    Ok((PyArray1::from_vec(py, logits), PyArray1::from_vec(py, losses), tables::arrays(py, reads)))
}

/// The memory that a trace takes for each token.
#[pyfunction]
pub fn trace_bytes(handle: &Handle) -> usize {
    Keep::for_resuming().bytes_per_token(&handle.model)
}

#[pyfunction]
pub fn trace(py: Python<'_>, handle: &Handle, prompts: Vec<Vec<u32>>) -> PyResult<Vec<Recorded>> {
    let tokens: usize = prompts.iter().map(Vec::len).sum();
    handle.check_room(tokens.saturating_mul(trace_bytes(handle)) / (2 * size_of::<f32>()))?;
    handle.work(py, move |job| {
        let prompts = numbered(prompts);
        let (model, runs) = (job.changed_for(&prompts)?, prompts.iter().map(Run::of));
        let traces = model.record_all(runs, &Keep::for_resuming())?;
        Ok(traces.into_iter().map(|trace| Recorded(Arc::new(trace))).collect())
    })
}

/// The logits of some rows of the stream.
#[pyfunction]
pub fn unembed<'py>(py: Python<'py>, handle: &Handle, options: Options) -> PyResult<Flat<'py>> {
    let dims = *handle.model.dims();
    let rows = options.rows("rows")?;
    handle.check_room(rows.positions().saturating_mul(dims.vocab) / 2)?;
    let logits =
        handle.work(py, move |job| all_logits(&job.model, &rows.rows().collect::<Vec<_>>()))?;
    Ok(PyArray1::from_vec(py, logits.into_vec()))
}

/// The new tokens after a prompt, and whether the last is one that ends a text.
type Continuation = (Vec<u32>, bool);

/// Each prompt's continuation, and each site that was read.
#[pyfunction]
pub fn generate<'py>(
    py: Python<'py>,
    handle: &Handle,
    prompts: Vec<Vec<u32>>,
    options: Options,
) -> PyResult<(Vec<Continuation>, Vec<Flat<'py>>)> {
    let hooks = Hooks::of(&options)?;
    let reads = options.sites("reads")?;
    let count: usize = options.get("max_new_tokens")?;
    let stops: bool = options.get("stop_at_eos")?;
    let (temperature, first_seed): (_, u64) = (options.get("temperature")?, options.get("seed")?);
    let (top_k, top_p) = (options.or("top_k", usize::MAX)?, options.or("top_p", 1.0)?);
    let dims = *handle.model.dims();
    let values_read = prompts.iter().map(|prompt| {
        let len = prompt.len().saturating_add(count).min(dims.context);
        len * reads.iter().map(|site| site.width(&dims, len)).sum::<usize>()
    });
    handle.check_room(values_read.fold(0, usize::saturating_add))?;

    let (continuations, tables) = handle.work(py, move |job| {
        // The last token is run only to be read.
        let after = count.saturating_sub(usize::from(reads.is_empty()));
        let prompts = numbered(prompts);
        let generations = prompts.iter().zip(0..).map(|(prompt, index)| {
            // Each prompt is a task of its own, so that it gives what it would alone.
            let alone = std::slice::from_ref(prompt);
            let model = job.workspace.changed_for(alone)?.on_example(prompt);
            for target in model.changes() {
                // The whole batch is checked once.
                if index == 0 {
                    target.check_generation(&prompts, after)?;
                }
                target.check_reaches(alone, |_| after)?;
            }
            let sampling = Sampling::random(temperature, first_seed.wrapping_add(index));
            let generation =
                model.generate(&prompt.clean, count, &[], sampling.top_k(top_k).top_p(top_p));
            generation.map(|own| if stops { own } else { own.past_stop_tokens() })
        });
        let call = |site, tables: &mut [Activations]| hooks.call(job.link, site, tables);
        let total = count.saturating_mul(prompts.len()) as u64;
        let progress = |done| job.link.report("generating", done as u64, total);
        let hook = Some(Hook::new(&hooks.sites, &call));
        let generated = job.model.generate_all(generations, &reads, hook, progress)?;
        let is_stop = |token: &u32| stops && job.model.stop_tokens().contains(token);
        let each = generated.into_iter().map(|own| {
            let has_ended = own.tokens.last().is_some_and(is_stop);
            ((own.tokens, has_ended), own.reads)
        });
        let (continuations, tables) = each.unzip();
        Ok((continuations, tables::join_by_site(tables)))
    })?;
    Ok((continuations, tables::arrays(py, tables)))
}
