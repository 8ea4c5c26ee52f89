//! The methods that read a model and patch nothing.

use std::{path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    At, Columns, Example, Figure, Indices, Metric, Model, Result, Selection,
    analysis::{self, Detail, Direction, Performance, Prediction, changes::SiteName},
    limits,
    report::View,
    text::{Need, TaskOptions},
};
use serde_json::{Map, Value, json};

use crate::{
    job,
    model::{Handle, Job},
    options::Options,
    report::Report,
    tables::{self, Flat},
    task::{self, Prompting, Records, Setup},
};

/// Does some work on the prompts of the keyword `task`, and on the model made ready for them.
/// `needs` says what else is read of the task.
fn on_task<T: Send + 'static>(
    (py, handle, options): (Python<'_>, &Handle, &Options),
    needs: impl FnOnce(TaskOptions) -> TaskOptions + Send + 'static,
    work: impl FnOnce(&Job, &Model, &[Example]) -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let records = Records::of(options, "task")?;
    let prompting = Prompting::of(options)?;
    handle.work(py, move |job| {
        let file = prompting.file(job, &records)?;
        let task = task::tokenize(job, &file, &needs(prompting.options(job)?))?;
        work(job, &job.ready_for(&task)?, &task)
    })
}

/// [`on_task`], for a report that names its task.
fn report_on_task(
    call @ (_, _, options): (Python<'_>, &Handle, &Options),
    needs: impl FnOnce(TaskOptions) -> TaskOptions + Send + 'static,
    work: impl FnOnce(&Job, &Model, &[Example]) -> Result<Report> + Send + 'static,
) -> PyResult<Report> {
    Ok(on_task(call, needs, work)?.on(&Records::of(options, "task")?.name()))
}

fn only_prompts(options: TaskOptions) -> TaskOptions {
    options
}

fn table(figures: &[Vec<Figure>], part: fn(&Figure) -> Option<f64>) -> Value {
    figures.iter().map(|row| row.iter().map(part).collect::<Value>()).collect()
}

fn means(figures: &[Vec<Figure>]) -> Value {
    table(figures, |figure| Some(figure.mean))
}

fn errors(figures: &[Vec<Figure>]) -> Value {
    table(figures, |figure| figure.error)
}

#[pyfunction]
pub fn evaluate(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    const WORST_LISTED: usize = 5;
    let is_named = options.get::<Option<Bound<PyAny>>>("metric")?.is_some();
    let metric = Some(Setup::of(&options)?.built_in_metric()?).filter(|_| is_named);
    let for_needs = metric.clone();
    let needs = move |options: TaskOptions| options.for_evaluation(for_needs.as_ref());
    report_on_task((py, handle, &options), needs, move |job, model, task| {
        let metric: Metric = metric.unwrap_or_else(|| analysis::default_metric(task));
        let found = analysis::evaluate(model, task, &metric, &job.link.progress("running"))?;
        let figures = |Performance { metric, accuracy, .. }: &Performance| {
            json!({
                "metric": metric.mean,
                "error": metric.error,
                "accuracy": accuracy.as_ref().map(|figure| figure.mean),
            })
        };
        let mut fields = figures(&found.all);
        let groups = found.groups.iter().map(|(name, own)| (name.clone(), figures(own)));
        fields["groups"] = groups.collect::<Map<_, _>>().into();
        fields["per_prompt"] = json!(found.all.metric.per_prompt);
        fields["metric_name"] = json!(metric.to_string());
        let view = found.view(task, WORST_LISTED, job.any_tokenizer())?;
        Ok(Report::new(job, "eval", fields, view))
    })
}

#[pyfunction]
pub fn attribute(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    const PARTS_LISTED: usize = 10;
    let sources: Selection = options.parsed_if_any("sources")?.unwrap_or_default();
    let neurons: Option<Indices> = options.parsed_if_any("neurons")?;
    let needs = |options: TaskOptions| {
        options.single_token_answers(true).answers(Need::Required).foils(Need::Optional)
    };
    report_on_task((py, handle, &options), needs, move |job, model, task| {
        let dims = model.dims();
        let heads = sources.members(dims.layers, dims.heads, "head")?;
        let layers = neurons.map_or(Ok(Vec::new()), |layers| layers.among(dims.layers, "layer"))?;
        let by_source = heads.iter().map(|&(layer, head)| Detail::Sources(layer, head));
        let details: Vec<_> =
            by_source.chain(layers.iter().copied().map(Detail::Neurons)).collect();
        let found = analysis::attribute(model, task, &details)?;

        let (sources, mlps) = found.details.split_at(heads.len());
        // An MLP's last part is its bias.
        let neurons: Vec<_> = mlps.iter().map(|parts| &parts[..parts.len() - 1]).collect();
        let fields = json!({
            "total": found.total,
            "embed": found.embed,
            "heads": found.heads,
            "mlps": found.mlps,
            "bias": found.bias,
            "changes": found.changes,
            "error": found.error,
            "sources": sources,
            "neurons": neurons,
        });
        let view = found.view(task, &details, PARTS_LISTED, job.any_tokenizer())?;
        Ok(Report::new(job, "attribute", fields, view))
    })
}

#[pyfunction]
pub fn lens(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    let top: usize = options.get::<std::num::NonZeroU16>("top")?.get().into();
    on_task((py, handle, &options), only_prompts, move |job, model, task| {
        let tokens = &task[0].clean;
        let predictions = analysis::lens(model, tokens, top)?;
        let each = |part: fn(&Prediction, (u32, f32)) -> Value| -> Value {
            let of_position = |it: &Prediction| it.top.iter().map(|&top| part(it, top)).collect();
            predictions
                .iter()
                .map(|layer| Value::Array(layer.iter().map(of_position).collect()))
                .collect()
        };
        let fields = json!({
            "tokens": tokens,
            "top_tokens": each(|_, (id, _)| id.into()),
            "logits": each(|_, (_, logit)| logit.into()),
            "probability": each(|prediction, (_, logit)| prediction.probability(logit).into()),
        });
        let view = analysis::view_of_lens(&predictions, tokens, job.any_tokenizer())?;
        Ok(Report::new(job, "lens", fields, view))
    })
}

#[pyfunction]
pub fn track(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    let token: Option<u32> = options.get("token")?;
    let columns: Columns = options.parsed("at")?;
    let answers = if token.is_none() { Need::Required } else { Need::Unused };
    let needs = move |options: TaskOptions| options.answers(answers);
    report_on_task((py, handle, &options), needs, move |job, model, task| {
        let found = analysis::track(model, task, token, &columns, &job.link.progress("running"))?;
        let fields = json!({
            "rank": means(&found.rank),
            "rank_error": errors(&found.rank),
            "probability": means(&found.probability),
            "probability_error": errors(&found.probability),
        });
        Ok(Report::new(job, "lens", fields, found.view(token, task, job.any_tokenizer())?))
    })
}

/// The patterns come apart from the report, since they are too many for JSON.
#[pyfunction]
pub fn attention<'py>(
    py: Python<'py>,
    handle: &Handle,
    options: Options,
) -> PyResult<(Report, Flat<'py>)> {
    let heads: Selection = options.parsed("heads")?;
    let (report, weights) =
        on_task((py, handle, &options), only_prompts, move |job, model, task| {
            let heads = heads.members(model.dims().layers, model.dims().heads, "head")?;
            let len = task[0].clean.len();
            let count = heads.len().saturating_mul(len * (len + 1) / 2);
            let what = "the number of weights, which fewer `heads` would lower,";
            limits::check(what, count, View::ATTENTION_WEIGHTS)?;
            let found = analysis::attention_patterns(model, &task[0], &heads)?;
            let fields = json!({"tokens": found.tokens, "heads": found.heads});
            let report = Report::new(job, "attention", fields, found.view(job.any_tokenizer())?);
            Ok((report, tables::join(found.weights)))
        })?;
    Ok((report, PyArray1::from_vec(py, weights)))
}

#[pyfunction]
pub fn attention_between(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    let queries: At = options.parsed("queries")?;
    let keys: At = options.parsed("attended")?;
    report_on_task((py, handle, &options), only_prompts, move |job, model, task| {
        let progress = job.link.progress("running");
        let found = analysis::attention_between(model, task, &queries, &keys, &progress)?;
        let fields = json!({"attention": means(&found.heads), "error": errors(&found.heads)});
        let view = found.view(&format!("Mean attention from {queries} to {keys}"))?;
        Ok(Report::new(job, "attention", fields, view))
    })
}

#[pyclass(frozen, module = "residuum._native")]
pub struct HeldDirection(Arc<Direction>);

#[pymethods]
impl HeldDirection {
    fn save(&self, py: Python<'_>, path: PathBuf, model_name: String) -> PyResult<()> {
        let direction = self.0.clone();
        job::run(py, move |_| direction.save(path, &model_name))
    }
}

#[pyfunction]
pub fn direction(
    py: Python<'_>,
    handle: &Handle,
    options: Options,
) -> PyResult<(Report, HeldDirection)> {
    let positive = Records::of(&options, "positive")?;
    let negative = Records::of(&options, "negative")?;
    let prompting = Prompting::of(&options)?;
    let site: SiteName = options.parsed("site")?;
    let at: At = options.parsed("at")?;
    handle.work(py, move |job| {
        let positive = prompting.prompts(job, &positive)?;
        let negative = prompting.prompts(job, &negative)?;
        let model = job.ready_for(&[&positive[..], &negative].concat())?;
        let progress = job.link.progress("running");
        let found = Direction::between(&model, &positive, &negative, site.kind(), &at, &progress)?;
        let sites = (0..found.vectors().len()).map(|layer| site.kind().at(layer).to_string());
        let fields = json!({
            "direction": found.vectors(),
            "error": found.errors(),
            "norm": found.norms(),
            "site_norm": found.site_norms(),
            "sites": sites.collect::<Vec<_>>(),
        });
        let report = Report::new(job, "direction", fields, found.view()?);
        Ok((report, HeldDirection(Arc::new(found))))
    })
}
