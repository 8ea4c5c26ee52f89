//! Edits of the weights: facts, or one neuron's value.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use pyo3::prelude::*;
use residuum::{
    Corpus, Error, Indices, Model, Result,
    analysis::{
        edit::{self, Edit, Editing, Editor, Method},
        perplexity,
    },
    report::{Figures, View},
    text::Fact,
};
use serde_json::{Value, json};

use crate::{
    corpus::Text,
    errors::InputError,
    job,
    model::{Handle, Job},
    options::Options,
    report::Report,
    task::{Prompting, Records},
};

/// As on the command line: the tokens that are read of a file, and the most that are held out of them.
const TOKENS: usize = 50_000;
const HELD_OUT: usize = 2048;

const SCORES: [&str; 4] = ["efficacy", "paraphrase", "neighborhood", "perplexity"];

#[pyclass(frozen, module = "residuum._native")]
pub struct HeldEdit(Arc<Edit>);

#[pymethods]
impl HeldEdit {
    #[staticmethod]
    fn load(py: Python<'_>, path: PathBuf) -> PyResult<Self> {
        job::run(py, move |_| Ok(Self(Arc::new(Edit::load(path)?))))
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        let edit = self.0.clone();
        job::run(py, move |_| edit.save(path))
    }

    fn apply(&self, py: Python<'_>, handle: &Handle) -> PyResult<Handle> {
        let edit = self.0.clone();
        Ok(handle.with(handle.work(py, move |job| edit.apply(job.lasting))?, "an edit"))
    }
}

#[pyfunction]
pub fn set_neuron(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<HeldEdit> {
    let neuron = options.get("neuron")?;
    let value = options.floats("value")?;
    handle.work(py, move |job| Ok(HeldEdit(Arc::new(Edit::set_value(&job.model, neuron, &value)?))))
}

#[pyfunction]
pub fn save_checkpoint(py: Python<'_>, handle: &Handle, folder: PathBuf) -> PyResult<()> {
    handle.work(py, move |job| {
        if !job.model.changes().is_empty() {
            let problem = "a checkpoint holds edits of the weights, and not the changes of `under`";
            return Err(Error::Input(problem.into()));
        }
        edit::save_checkpoint(&job.model, &job.origin.repo, folder)
    })
}

/// The settings that were given. The defaults of the others depend on the model and the facts.
struct Given {
    method: Option<Method>,
    layers: Option<Indices>,
    steps: Option<usize>,
    reach: Option<f32>,
    caution: Option<f32>,
    cache: Option<PathBuf>,
    seed: u64,
    prompting: Prompting,
}

impl Given {
    fn of(options: &Options) -> PyResult<Self> {
        let method = match options.get::<Option<String>>("method")?.as_deref() {
            None => None,
            Some("rome") => Some(Method::Rome),
            Some("memit") => Some(Method::Memit),
            Some(other) => {
                let problem = format!("`method` is 'rome' or 'memit', not {other:?}");
                return Err(InputError::new_err(problem));
            }
        };
        Ok(Self {
            method,
            layers: options.parsed_if_any("layers")?,
            steps: options.get("steps")?,
            reach: options.get("reach")?,
            caution: options.get("caution")?,
            cache: options.get("cache")?,
            seed: options.get("seed")?,
            prompting: Prompting::of(options)?,
        })
    }

    /// A fact without an old target is given the model's likeliest, so that it can be scored.
    fn facts(&self, job: &Job, records: &Records) -> Result<Vec<Fact>> {
        let (bos, keys) = (job.bos(self.prompting.start)?.is_some(), &self.prompting.keys);
        let mut facts = match records {
            Records::File(path) => Fact::read_with(path, keys, ..)?,
            Records::Values(name, values) => Fact::from_values(values, Path::new(name), keys)?,
        };
        job.link.warn(Fact::warnings(&facts))?;
        if let [fact @ Fact { old: None, .. }] = &mut facts[..] {
            fact.old = edit::likeliest_target(&job.model, job.tokenizer()?, fact, bos)?;
        }
        Ok(facts)
    }

    fn settings(&self, job: &Job, facts: usize) -> Result<Editing> {
        let (model, bos) = (&job.model, job.bos(self.prompting.start)?.is_some());
        let method = self.method.unwrap_or(if facts == 1 { Method::Rome } else { Method::Memit });
        let mut settings = Editing::new(model, method).seed(self.seed).bos(bos);
        if let Some(layers) = &self.layers {
            settings.layers = layers.among(model.dims().layers, "layer")?;
        }
        settings.steps = self.steps.unwrap_or(settings.steps);
        settings.reach = self.reach.unwrap_or(settings.reach);
        settings.caution = self.caution.unwrap_or(settings.caution);
        settings.cache.clone_from(&self.cache);
        Ok(settings)
    }
}

#[pyfunction]
pub fn edit_facts(
    py: Python<'_>,
    handle: &Handle,
    options: Options,
) -> PyResult<(Report, HeldEdit)> {
    let records = Records::of(&options, "facts")?;
    let given = Given::of(&options)?;
    let text = Text::of(&options)?;
    handle.work(py, move |job| {
        let facts = given.facts(job, &records)?;
        let tokenizer = job.tokenizer()?;
        let settings = given.settings(job, facts.len())?;
        settings.check(&job.model, tokenizer, &facts)?;
        let (known, held_out): (Box<dyn Corpus>, _) = match text {
            Text::Sequences(sequences) => (Box::new(sequences), None),
            Text::File(mut file) => {
                file.max_tokens.get_or_insert(TOKENS);
                let (known, held_out) = file.open(job)?.hold_out(HELD_OUT)?;
                (Box::new(known), Some(held_out))
            }
        };
        let score = |model: &Model| -> Result<Value> {
            let mut scores = json!(edit::scores(model, tokenizer, &facts, settings.bos)?);
            scores["perplexity"] =
                json!(held_out.as_ref().map(|text| perplexity(model, text)).transpose()?);
            Ok(scores)
        };
        let before = score(&job.model)?;
        let editor = Editor::new(&job.model, &*known, &settings)?;
        let edit = editor.edit(tokenizer, &facts, &job.link.progress("editing"))?;
        let after = score(&edit.apply(&job.model)?)?;
        let has_failed = after["efficacy"].as_f64().is_some_and(|share| share < 1.0);
        job.link.warn(has_failed.then_some("not every fact took. Try a larger `reach`"))?;

        let view = show_scores(&before, &after)?;
        let report = Report::new(job, "edit", json!({"before": before, "after": after}), view);
        Ok((report, HeldEdit(Arc::new(edit))))
    })
}

fn show_scores(before: &Value, after: &Value) -> Result<View> {
    let row = |key: &str| {
        let [before, after] = [before[key].as_f64()?, after[key].as_f64()?];
        Some([key.into(), format!("{before:.3}"), format!("{after:.3}")])
    };
    let mut view = View::default();
    view.table("", ["", "before", "after"], SCORES.into_iter().filter_map(row));
    let figures = (Figures::new().axis("score", SCORES))
        .value("before", SCORES.map(|key| before[key].as_f64()))?
        .value("after", SCORES.map(|key| after[key].as_f64()))?;
    view.add_figures(figures);
    Ok(view)
}
