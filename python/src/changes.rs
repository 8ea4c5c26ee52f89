//! Changes that need no Python function: the text of `--do`, or what `residuum.zero` and its like make.

use std::sync::Arc;

use pyo3::prelude::*;
use residuum::{
    Activations, At, Example, Intervention, Result, Site, Target,
    analysis::changes::Instruction,
    control::Warnings,
    request::{Argument, Records, Request},
    targets::{Subspace, Verb},
    workspace::{Manner, Start, only_prompts},
};

use crate::{
    errors::{self, InputError},
    methods::{Held, Keywords, Passed, arguments},
    model::{Handle, Job},
    options::Options,
    tables,
};

pub enum Change {
    /// Its text may name a file or every layer, so it is read only once there is a model.
    Standing(Arc<Instruction>),
    /// The targets take their values from a flat table for each prompt, which may come with its tokens.
    Patch(Vec<Target>, Vec<(Vec<f32>, Option<Vec<u32>>)>),
}

impl Change {
    pub fn of(options: &Options) -> PyResult<Self> {
        if let Some(instruction) = options.parsed_if_any("text")? {
            return Ok(Self::Standing(Arc::new(instruction)));
        }
        let site: Site = options.parsed("site")?;
        let verb: String = options.get("verb")?;
        let whole = Target::new(site);
        let is_per_prompt = options.or("per_prompt", false)?;
        let by_prompt = |verb: fn(&[f32]) -> Verb| -> PyResult<_> {
            Ok(Target::new(site).by_prompt(options.rows("vector")?.rows().map(verb)))
        };
        let mut target = match &*verb {
            "zero" => whole.zero(),
            "scale" => whole.scale(options.get("by")?),
            "add" if is_per_prompt => by_prompt(|vector| Verb::Add(vector.into()))?,
            "replace" if is_per_prompt => by_prompt(|vector| Verb::Replace(vector.into()))?,
            "project-out" if is_per_prompt => by_prompt(|vector| Verb::ProjectOut(vector.into()))?,
            "add" => whole.steer(options.floats("vector")?),
            "replace" => whole.replace(options.floats("vector")?),
            "project-out" => whole.project_out(options.floats("vector")?),
            "knockout" => Target::knockout(site.layer().unwrap_or(0), options.parsed("keys")?),
            "patch" | "interchange" => whole,
            _ => return Err(InputError::new_err(format!("there is no verb {verb:?}"))),
        };
        if options.or("has_subspace", false)? {
            target = target
                .within(Subspace::of(options.rows("subspace")?.rows()).map_err(errors::exception)?);
        }
        let target = target.at(options.parsed::<At>("at")?);
        let heads: Option<Vec<usize>> = options.get("heads")?;
        let neurons: Option<Vec<usize>> = options.get("neurons")?;
        if heads.as_ref().or(neurons.as_ref()).is_some_and(Vec::is_empty) {
            return Err(InputError::new_err(
                "`head` or `neuron` is empty, so nothing would change",
            ));
        }
        let targets = match (heads, neurons) {
            (Some(heads), _) => heads.into_iter().map(|head| target.clone().head(head)).collect(),
            (_, Some(neurons)) => neurons.into_iter().map(|n| target.clone().neuron(n)).collect(),
            (None, None) => vec![target],
        };
        let tables: Option<Vec<Options>> = options.get("tables")?;
        let Some(tables) = tables else {
            return Ok(Self::Standing(Arc::new(Instruction::of_targets(
                &options.get::<String>("name")?,
                targets,
            ))));
        };
        let tables = tables.iter().map(|table| Ok((table.floats("values")?, table.get("tokens")?)));
        Ok(Self::Patch(targets, tables.collect::<PyResult<_>>()?))
    }

    pub fn all(options: &[Options]) -> PyResult<Vec<Self>> {
        options.iter().map(Self::of).collect()
    }

    /// This change on each of some prompts, over which any mean is taken.
    pub fn bind(self, job: &Job, prompts: &[Example], padded_to: Option<usize>) -> Result<Bound> {
        let weights = &job.model;
        let (targets, tables) = match self {
            Self::Patch(targets, tables) => (targets, tables),
            Self::Standing(instruction) => {
                job.workspace.check_start(&instruction, prompts)?;
                let changed = weights
                    .under(Arc::unwrap_or_clone(instruction).on_task(prompts).targets(weights)?)?
                    .on_task(prompts)?;
                changed
                    .changes()
                    .iter()
                    .try_for_each(|target| target.check_generation(prompts, 0))?;
                return prompts
                    .iter()
                    .map(|prompt| changed.interventions(prompt))
                    .collect::<Result<_>>()
                    .map(Bound::Ready);
            }
        };
        let pair = |(prompt, (_, tokens)): (&Example, &(_, Option<Vec<u32>>))| {
            prompt.clone().corrupt(tokens.as_deref().unwrap_or(&prompt.clean))
        };
        let pairs: Vec<_> = prompts.iter().zip(&tables).map(pair).collect();
        targets.iter().try_for_each(|target| target.check_reaches(&pairs, |_| 0))?;
        let site = targets[0].site();
        let table = |((values, _), pair): ((Vec<f32>, _), Example)| {
            let len = pair.corrupt.as_ref().map_or(1, Vec::len);
            let table = Activations::new(values, site.width(weights.dims(), len))?;
            Ok((
                tables::resized(table, site, weights.dims(), padded_to.unwrap_or(0).max(len))?,
                pair,
            ))
        };
        Ok(Bound::Patch(targets, tables.into_iter().zip(pairs).map(table).collect::<Result<_>>()?))
    }
}

/// A change that has been fitted to a batch of prompts.
pub enum Bound {
    Ready(Vec<Vec<Intervention<'static>>>),
    /// Each table comes with an example whose corrupt prompt is the one that it is of.
    Patch(Vec<Target>, Vec<(Activations, Example)>),
}

impl Bound {
    pub fn interventions(&self, index: usize) -> Result<Vec<Intervention<'_>>> {
        let (targets, (table, pair)) = match self {
            Self::Ready(each) => return Ok(each[index].clone()),
            Self::Patch(targets, tables) => (targets, &tables[index]),
        };
        let patch = |target: &Target| {
            let pairs = pair.pairs(target.positions(), 0)?;
            let mut patch = match pairs.iter().all(|[own, other]| own == other)
                && table.positions() >= pair.clean.len()
            {
                true => Intervention::patch(target.site(), table)
                    .at(pairs.iter().map(|[own, _]| own.cast_signed())),
                false => Intervention::patch_pairs(target.site(), table, pairs),
            };
            if let Some(subspace) = target.chosen_subspace() {
                patch = patch.within(subspace.clone());
            }
            Ok(match (target.chosen_head(), target.chosen_neuron()) {
                (Some(head), _) => patch.head(head),
                (_, Some(neuron)) => patch.neuron(neuron),
                (None, None) => patch,
            })
        };
        targets.iter().map(patch).collect()
    }
}

/// A change as a method's argument.
#[pyfunction]
pub fn change(options: Options) -> PyResult<Held> {
    match Change::of(&options)? {
        Change::Standing(instruction) => {
            Ok(Held { value: instruction, warnings: Warnings::default() })
        }
        Change::Patch(..) => Err(InputError::new_err("a patch has values for only some prompts")),
    }
}

/// The model in which some changes hold in every run. Any mean is taken over the keyword `task`.
#[pyfunction]
pub fn under(
    py: Python<'_>,
    handle: &Handle,
    changes: Passed,
    keywords: Keywords,
) -> PyResult<Handle> {
    handle.work(py, move |job| {
        let changes = Vec::<Instruction>::read(changes.given(job.link)?)?;
        let mut arguments = arguments(keywords, job.link)?;
        let mut reading = job.workspace.in_manner(&Manner::take(&mut arguments)?)?;
        if changes.iter().any(Instruction::names_nodes) {
            reading = reading.starting(Start::AsGraph);
        }
        let read = |task| reading.examples_of(&Records::read(task)?, "task", only_prompts());
        let task = arguments.remove("task").map(read).transpose()?;
        Handle::new(job.workspace.under(&changes, task.as_deref())?)
    })
}
