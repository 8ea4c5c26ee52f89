//! Sweeps, and path patching.

use pyo3::prelude::*;
use residuum::{
    At, Axis, Columns, Figure, Indices, Layout, Result, Sweep,
    analysis::{
        PathPatching, Receivers, Senders, Top, TopCells, changes::SiteName, estimate, top_cells,
    },
    report::{SweepReport, View},
};
use serde_json::{Value, json};

use crate::{
    errors,
    model::{Handle, Job},
    options::Options,
    report::{self, Report, array},
    task::{Outcome, Setup},
};

/// How a sweep's cells get their figures.
enum Method {
    Measure,
    Estimate { steps: usize },
    Top(Top),
}

impl Method {
    fn of(options: &Options) -> PyResult<Self> {
        let steps = options.get("steps")?;
        let Some(count) = options.get("top")? else {
            return Ok(if options.get("estimate")? {
                Self::Estimate { steps }
            } else {
                Self::Measure
            });
        };
        let top = Top::new(count).steps(steps).seed(options.get("seed")?);
        Ok(Self::Top(options.get::<Option<_>>("sample")?.map_or(top, |sample| top.sample(sample))))
    }
}

/// The layout, and what a title calls it.
fn layout(options: &Options) -> PyResult<(Layout, String)> {
    let site: Option<SiteName> = options.parsed_if_any("site")?;
    let (layout, name) = match options.parsed_if_any::<At>("knockout")? {
        Some(keys) if site.is_some() => {
            (Layout::knockout_by_head(keys.clone()), format!("each head's attention to {keys} cut"))
        }
        Some(keys) => (Layout::knockout(keys.clone()), format!("attention to {keys} cut")),
        None => (site.unwrap_or_default().layout(), format!("site {}", site.unwrap_or_default())),
    };
    let at: Columns = options.parsed("at")?;
    let name = format!("{name}, at {at}");
    let layout = layout.at(at).layers(options.parsed("layers")?).window(options.get("window")?);
    Ok((layout, name))
}

#[pyfunction]
pub fn sweep(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    let setup = Setup::of(&options)?;
    let method = Method::of(&options)?;
    let (layout, mut name) = layout(&options)?;
    if options.get::<Option<String>>("knockout")?.is_none() {
        name += &format!(", with {}", setup.source);
    }
    handle.work(py, move |job| {
        let mut top = None;
        let (sweep, outcome) = setup.run(job, |experiment| {
            experiment.grid_of(&layout)?.fill(|cells| match &method {
                Method::Measure => experiment.measure(cells),
                Method::Estimate { steps } => estimate(experiment, cells, *steps),
                Method::Top(search) => {
                    Ok(top.insert(top_cells(experiment, cells, search)?).measurements.clone())
                }
            })
        })?;
        let is_estimate = matches!(method, Method::Estimate { .. });
        let change = if is_estimate { "Estimated change" } else { "Change" };
        let title = format!("{change} in {}: {name}", setup.metric_name());
        let found = Found { sweep, title, top, is_estimate };
        found.report(job, "sweep", (&setup, &outcome))
    })
}

#[pyfunction]
pub fn paths(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
    let setup = Setup::of(&options)?;
    let to: Vec<String> = options.get("to")?;
    let receivers = to.iter().map(|text| text.parse::<Receivers>().map_err(errors::exception));
    let patching = PathPatching::new(receivers.collect::<PyResult<Vec<_>>>()?)
        .from(options.parsed::<Senders>("senders")?)
        .layers(options.parsed::<Indices>("layers")?)
        .at(options.parsed::<Columns>("at")?)
        .direct(options.get::<bool>("direct")?);
    let title = format!(
        "Change in {}: {}paths from {} to {}, with {}, at {}",
        setup.metric_name(),
        if patching.direct { "direct " } else { "" },
        patching.from,
        to.join(" and "),
        setup.source,
        patching.at,
    );
    handle.work(py, move |job| {
        let (sweep, outcome) = setup.run(job, |experiment| patching.sweep(experiment))?;
        Found { sweep, title, top: None, is_estimate: false }.report(
            job,
            "paths",
            (&setup, &outcome),
        )
    })
}

struct Found {
    sweep: Sweep,
    title: String,
    top: Option<TopCells>,
    is_estimate: bool,
}

impl Found {
    fn report(&self, job: &Job, name: &'static str, of: (&Setup, &Outcome)) -> Result<Report> {
        let measured = &self.sweep.measurements;
        report::check_finite(job, &measured.baseline, &measured.cells)?;
        let report = SweepReport::new(&self.sweep, &self.title).prompts(&of.1.labels);
        let mut view = View::default();
        view.sweep(&report.top(self.top.as_ref()))?;
        Ok(Report::of_experiment(job, name, of, self.fields(), view))
    }

    fn fields(&self) -> Value {
        let Sweep { shape, measurements, axes, .. } = &self.sweep;
        let (baseline, cells) = (&measurements.baseline, &measurements.cells);
        let grid = |part: fn(&Figure) -> Option<f64>| array(shape, cells.iter().map(part));
        let measured = match &self.top {
            Some(top) => top.measured.clone(),
            None => vec![!self.is_estimate; cells.len()],
        };
        let prompts = baseline.per_prompt.len();
        let of_prompt = |prompt| cells.iter().map(move |cell| cell.per_prompt.get(prompt).copied());
        let per_prompt =
            array(&[&[prompts], &shape[..]].concat(), (0..prompts).flat_map(of_prompt));
        json!({
            "metric": grid(|cell| Some(cell.mean)),
            "error": grid(|cell| cell.error),
            "effect": array(shape, measurements.effects()),
            "effect_error": grid(|cell| cell.effect_error),
            "measured": array(shape, measured),
            "baseline": baseline.mean,
            "baseline_error": baseline.error,
            "per_prompt": (prompts > 0).then_some(per_prompt),
            "baseline_per_prompt": (prompts > 0).then_some(&baseline.per_prompt),
            "axes": axes.iter().map(|axis| &axis.name).collect::<Vec<_>>(),
            "ticks": axes.iter().map(ticks).collect::<Vec<_>>(),
            "rows": measurements.work.rows,
        })
    }
}

/// Numbers where the ticks are numbers.
fn ticks(axis: &Axis) -> Value {
    let numbers: Result<Vec<i64>, _> = axis.ticks.iter().map(|tick| tick.parse()).collect();
    numbers.map_or_else(|_| json!(axis.ticks), Value::from)
}
