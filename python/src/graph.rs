//! Attribution graphs.

use std::{path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::analysis::{
    graph::{self, Graph, Settings},
    sae::Transcoders,
};
use serde_json::json;

use crate::{
    corpus::Text,
    model::Handle,
    options::Options,
    report::Report,
    tables::Flat,
    task::{self, Prompting, Records},
};

/// The paths and ablations that the printed summary lists.
const LISTED: usize = 5;

type Places<'py> = Bound<'py, PyArray1<i64>>;

#[pyclass(frozen, module = "residuum._native")]
pub struct HeldGraph(Arc<Graph>);

#[pymethods]
impl HeldGraph {
    /// Each link's source and target among the nodes that pruning keeps, and its weight. There may be
    /// millions, which is too many for JSON.
    fn links<'py>(&self, py: Python<'py>) -> (Places<'py>, Places<'py>, Flat<'py>) {
        let mut kept = 0;
        let mut places = Vec::new();
        for node in self.0.nodes() {
            places.push(kept);
            kept += i64::from(node.is_kept);
        }
        let links = || self.0.links().iter();
        (
            PyArray1::from_iter(py, links().map(|link| places[link.source])),
            PyArray1::from_iter(py, links().map(|link| places[link.target])),
            PyArray1::from_iter(py, links().map(|link| link.weight)),
        )
    }

    fn save(
        &self,
        py: Python<'_>,
        handle: &Handle,
        path: PathBuf,
        scan: Option<String>,
    ) -> PyResult<()> {
        let graph = self.0.clone();
        handle.work(py, move |job| {
            // The viewer lists graphs by this name.
            let slug = path.file_stem().unwrap_or_default().to_string_lossy();
            graph.file(&slug, job.any_tokenizer()).scan(scan.as_deref()).save(&path)
        })
    }
}

fn settings(options: &Options) -> PyResult<Settings> {
    let usual = Settings::default();
    let mut settings = Settings::default()
        .probability(options.or("probability", usual.probability)?)
        .max_logits(options.or("max_logits", usual.max_logits)?)
        .logits(options.get::<Option<u32>>("token")?.into_iter().collect())
        .node_threshold(options.or("node_threshold", usual.node_threshold)?)
        .link_threshold(options.or("link_threshold", usual.link_threshold)?)
        .ablations(options.or("ablations", usual.ablations)?);
    settings.first_position = options.get("first_position")?;
    settings.max_features = options.get("max_features")?;
    Ok(settings)
}

#[pyfunction]
pub fn attribution_graph(
    py: Python<'_>,
    handle: &Handle,
    options: Options,
) -> PyResult<(Report, HeldGraph)> {
    let prompt = Records::of(&options, "task")?;
    let prompting = Prompting::of(&options)?;
    let settings = settings(&options)?;
    let transcoders: Option<PathBuf> = options.get("transcoders")?;
    let text = options.get::<Option<Options>>("contexts")?.as_ref().map(Text::of).transpose()?;
    handle.work(py, move |job| {
        let mut reading = prompting.options(job)?;
        let tokenizer = job.any_tokenizer();
        if prompting.start != crate::model::Start::Never {
            reading = graph::prompt_options(&job.model, tokenizer, reading);
        }
        let task = task::tokenize(job, &prompting.file(job, &prompt)?, &reading)?;
        let model = job.ready_for(&task)?;
        let tokens = &task[0].clean;
        let corpus = text.map(|text| text.open(job)).transpose()?;
        let load =
            |name| Transcoders::load_reporting(name, &job.model.unchanged(), job.link.downloads());
        let transcoders = transcoders.map(load).transpose()?;
        let transcoders =
            transcoders.map(|set| tokenizer.into_iter().fold(set, Transcoders::for_tokenizer));
        let settings = settings.with_room_for(corpus.as_deref())?;
        let progress = job.link.progress("attributing");
        let graph = graph::attribute(&model, tokens, transcoders.as_ref(), &settings, &progress)?;
        let warnings = graph.warnings();
        job.link.warn(warnings.clone())?;

        let kept = || graph.nodes().iter().filter(|node| node.is_kept);
        let mut fields = json!(graph.scores());
        fields["tokens"] = json!(tokens);
        fields["correlation"] = json!(graph.correlation());
        fields["nodes"] = kept().map(|node| &*node.id).collect();
        fields["activation"] = kept().map(|node| node.activation).collect();
        fields["influence"] = kept().map(|node| node.influence).collect();
        let page = graph.page(&job.origin.name, tokenizer, corpus.as_deref())?;
        let page = page.warnings(&warnings).to_string();
        let report = Report::new(job, "graph", fields, graph.summary(LISTED, tokenizer)?);
        Ok((report.with_page(page), HeldGraph(Arc::new(graph))))
    })
}
