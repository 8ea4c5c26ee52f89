//! Changes that need no Python function: the text of `--do`, or what `residuum.zero` and its like make.

use pyo3::prelude::*;
use residuum::{
    Activations, At, Example, Intervention, Result, Site, Target, analysis::changes::Instruction,
};

use crate::{
    errors::InputError,
    model::{Handle, Job},
    options::Options,
    tables,
    task::{Prompting, Records},
};

pub enum Change {
    /// It may name a file or every layer, so it is read only once there is a model.
    Text(Instruction),
    Targets(Vec<Target>),
    /// The targets take their values from a flat table for each prompt.
    Patch(Vec<Target>, Vec<Vec<f32>>),
}

impl Change {
    pub fn of(options: &Options) -> PyResult<Self> {
        if let Some(instruction) = options.parsed_if_any("text")? {
            return Ok(Self::Text(instruction));
        }
        let site: Site = options.parsed("site")?;
        let verb: String = options.get("verb")?;
        let whole = Target::new(site);
        let target = match &*verb {
            "zero" => whole.zero(),
            "scale" => whole.scale(options.get("by")?),
            "add" => whole.steer(options.floats("vector")?),
            "replace" => whole.replace(options.floats("vector")?),
            "project-out" => whole.project_out(options.floats("vector")?),
            "knockout" => Target::knockout(site.layer().unwrap_or(0), options.parsed("keys")?),
            "patch" => whole,
            _ => return Err(InputError::new_err(format!("there is no verb {verb:?}"))),
        };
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
        let Some(tables) = tables else { return Ok(Self::Targets(targets)) };
        let tables = tables.iter().map(|table| table.floats("values"));
        Ok(Self::Patch(targets, tables.collect::<PyResult<_>>()?))
    }

    pub fn all(options: &[Options]) -> PyResult<Vec<Self>> {
        options.iter().map(Self::of).collect()
    }

    /// A patch has values for only some prompts, so it cannot hold in every run.
    fn targets(&self, job: &Job) -> Result<Vec<Target>> {
        match self {
            Self::Text(instruction) => instruction.targets(&job.model),
            Self::Targets(targets) => Ok(targets.clone()),
            Self::Patch(..) => Err(residuum::Error::Input(
                "a patch goes with `Trace.resume`; on a task, 'corrupt head 9.9' does the same"
                    .into(),
            )),
        }
    }

    /// This change on each of some prompts, over which any mean is taken.
    pub fn bind(self, job: &Job, prompts: &[Example], padded_to: Option<usize>) -> Result<Bound> {
        let reach = |targets: &[Target]| {
            targets.iter().try_for_each(|target| target.check_reaches(prompts, |_| 0))
        };
        let Self::Patch(targets, tables) = self else {
            let changed = job.model.unchanged().under(self.targets(job)?)?.on_task(prompts)?;
            reach(changed.changes())?;
            let each = prompts.iter().map(|prompt| changed.interventions(prompt));
            return Ok(Bound::Ready(each.collect::<Result<_>>()?));
        };
        reach(&targets)?;
        let site = targets[0].site();
        let table = |(values, prompt): (Vec<f32>, &Example)| {
            let width = values.len() / prompt.clean.len();
            let table = Activations::new(values, width)?;
            tables::resized(table, site, job.model.dims(), padded_to.unwrap_or(prompt.clean.len()))
        };
        Ok(Bound::Patch(
            targets,
            tables.into_iter().zip(prompts).map(table).collect::<Result<_>>()?,
        ))
    }
}

/// A change that has been fitted to a batch of prompts.
pub enum Bound {
    Ready(Vec<Vec<Intervention<'static>>>),
    Patch(Vec<Target>, Vec<Activations>),
}

impl Bound {
    pub fn interventions(&self, index: usize, prompt: &Example) -> Result<Vec<Intervention<'_>>> {
        let (targets, table) = match self {
            Self::Ready(each) => return Ok(each[index].clone()),
            Self::Patch(targets, tables) => (targets, &tables[index]),
        };
        let patch = |target: &Target| {
            let positions = target.positions().positions(prompt, prompt.clean.len())?;
            let patch = Intervention::patch(target.site(), table)
                .at(positions.into_iter().map(usize::cast_signed));
            Ok(match (target.chosen_head(), target.chosen_neuron()) {
                (Some(head), _) => patch.head(head),
                (_, Some(neuron)) => patch.neuron(neuron),
                (None, None) => patch,
            })
        };
        targets.iter().map(patch).collect()
    }
}

/// The model in which some changes hold in every run. Any mean is taken over `prompts`.
#[pyfunction]
pub fn under(
    py: Python<'_>,
    handle: &Handle,
    changes: Vec<Options>,
    options: Options,
) -> PyResult<Handle> {
    let changes = Change::all(&changes)?;
    let prompts = Records::if_any(&options, "task")?;
    let prompting = Prompting::of(&options)?;
    let names_nodes =
        |change: &Change| matches!(change, Change::Text(text) if !text.features().is_empty());
    let description: String = options.get("description")?;
    let mut changed = handle.with(handle.model.clone(), &description);
    changed.names_nodes |= changes.iter().any(names_nodes);
    changed.model = changed.work(py, move |job| {
        let prompts = prompts.map(|prompts| prompting.prompts(job, &prompts)).transpose()?;
        let mut targets = Vec::new();
        for change in changes {
            // Transcoders' features take their activations from the one prompt.
            let change = match (change, prompts.as_deref()) {
                (Change::Text(text), Some([only])) => Change::Text(text.on_prompt(&only.clean)),
                (change, _) => change,
            };
            targets.extend(change.targets(job)?);
        }
        if let Some(prompts) = prompts {
            targets = job.model.unchanged().take_means(&targets, &prompts)?;
        }
        job.lasting.under(targets)
    })?;
    Ok(changed)
}
