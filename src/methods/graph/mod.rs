//! `graph`: attribution graphs.

mod page;
mod view;

use std::{path::Path, sync::Arc, time::Instant};

use same_file::is_same_file;
use serde::Serialize;

pub use self::page::GraphPage;
use super::{prelude::*, sae::open_transcoders};
use crate::{
    Corpus, SiteKind,
    analysis::{
        changes::Instruction,
        graph::{self, Feature, Graph, GraphFile, Link, Settings},
        sae::Transcoders,
    },
    files,
    report::Values,
};

method! {
    /// Explain one prediction as a graph of neurons or transcoders' features.
    ///
    /// It gives the keys of the file that circuit-tracer's viewer opens, with the scores `replacement`,
    /// `completeness` and `coverage`, the `ablations` and their `correlation`. Its product is a `Graph`.
    #[command(
        "graph", Circuits, takes(&[WEIGHTS, CHANGES, START, CHAT]), one_of(OnePrompt::NAMES),
        example("--prompt 'The Eiffel Tower stands in the city of' --html graph.html"),
    )]
    pub struct GraphRequest {
        prompt: OnePrompt,
        /// A folder of transcoders, or one on the hub as org/name or org/name:folder [default: the model's neurons]
        #[flag(kind(ValueKind::Dictionary), value("DIR|ID"))]
        transcoders: Option<Stored<Transcoders>>,
        /// Write the graph as the JSON that circuit-tracer's viewer opens
        out: Option<OutputFile>,
        /// That JSON's `metadata.scan`, which for Neuronpedia must be one of its model ids [default: the transcoders' name]
        #[flag(value("ID"), needs(&["out", "json"]))]
        scan: Option<String>,
        /// The most features that become nodes [default: 1000 neurons, or 16384 of transcoders']
        #[flag(within(1..))]
        max_features: Option<usize>,
        /// Explain the likeliest tokens until they hold this probability
        #[flag(value("P"), between(0.0..=1.0))]
        probability: f64 = Settings::default().probability,
        /// Explain at most so many tokens
        #[flag(within(1..))]
        max_logits: usize = Settings::default().max_logits,
        /// Explain this token, with any leading space, in place of the likeliest
        #[flag(excludes(&["id"]))]
        token: Option<Token>,
        /// The same, for a token's id
        id: Option<u32>,
        /// The share of the nodes' influence that pruning keeps
        #[flag(value("SHARE"), between(0.0..=1.0))]
        node_threshold: f64 = Settings::default().node_threshold,
        /// The share of the links' influence that pruning keeps
        #[flag(value("SHARE"), between(0.0..=1.0), aliases(&["edge-threshold"]))]
        link_threshold: f64 = Settings::default().link_threshold,
        /// How many of the most influential features are ablated in the model
        ablations: usize = Settings::default().ablations,
        /// Earlier positions have no features and no errors [default: 1, or 4 for transcoders on a chat with Gemma 3]
        first_position: Option<usize>,
        /// For the page: a text in which to find each feature's top contexts
        #[flag(kind(ValueKind::Corpus))]
        corpus: Option<Records>,
        cutting: Cutting,
        /// How many paths and ablations to print
        #[flag(value("K"), within(..=1000))]
        top: usize = 8,
    }
}

impl GraphRequest {
    /// The nodes that some changes scale. The graph applies those itself, so that it shows them as scaled.
    fn scaled(&self, changes: &[Instruction]) -> Result<Vec<(Feature, f32)>> {
        let own = self.transcoders.as_ref().and_then(Stored::path);
        let is_of_graph = |named: &Path| {
            own.is_some_and(|own| own == named || is_same_file(own, named).unwrap_or(false))
        };
        let mut scaled = Vec::new();
        for change in changes.iter().filter(|change| change.names_nodes()) {
            ensure!(
                change.transcoders().is_none_or(is_of_graph),
                "\"{change}\" names other transcoders than --transcoders does"
            );
            ensure!(
                change.factors().len() == 1,
                "\"{change}\" lists several factors; a graph takes one"
            );
            scaled.extend(change.features().iter().map(|&feature| (feature, change.factors()[0])));
        }
        Ok(scaled)
    }
}

fn run(workspace: &Workspace, request: &GraphRequest) -> Result<Outcome> {
    let may_be_drawn = workspace.frontend().wants_page() > Wanted::No;
    ensure!(
        request.corpus.is_none() || may_be_drawn,
        "--corpus adds contexts to the page of --html"
    );
    ensure!(request.scan.as_deref() != Some(""), "--scan is empty");
    let scaled = request.scaled(workspace.changes())?;
    let workspace = &workspace.retaining(|change| !change.names_nodes())?.starting(Start::AsGraph);
    let prompt = workspace.prompt(&request.prompt)?;
    ensure!(
        prompt.model.has_site(SiteKind::MlpOut.at(0)),
        "a graph's nodes are neurons or features of MLPs, and this model has no MLPs; try `discover`"
    );
    let reading = workspace.progress("reading");
    let corpus = request
        .corpus
        .as_ref()
        .map(|corpus| workspace.corpus(corpus, &request.cutting, &reading))
        .transpose()?;
    let corpus = corpus.as_ref().map(|text| text as &dyn Corpus);
    let transcoders = request
        .transcoders
        .as_ref()
        .map(|stored| stored.get(|name| open_transcoders(workspace, name)));
    let transcoders = transcoders.transpose()?;

    let token = workspace.token(&OneToken { token: request.token.clone(), id: request.id })?;
    let mut settings = Settings::default()
        .probability(request.probability)
        .max_logits(request.max_logits)
        .logits(token.into_iter().collect())
        .node_threshold(request.node_threshold)
        .link_threshold(request.link_threshold)
        .ablations(request.ablations)
        .scaled(scaled)
        .with_room_for(corpus)?;
    settings.first_position = request.first_position;
    settings.max_features = request.max_features;
    let (tokens, start) = (&prompt.examples[0].clean, Instant::now());
    let graph = graph::attribute(
        &prompt.model,
        tokens,
        transcoders.as_deref(),
        &settings,
        &workspace.progress("attributing"),
    )?;
    let (graph, seconds) = (Arc::new(graph), start.elapsed().as_secs_f64());
    workspace.warn(graph.warnings());

    let tokenizer = workspace.tokenizer().ok();
    let mut outcome = prompt.outcome();
    outcome.view.append(view::summary(&graph, request.top, tokenizer)?);
    set_file(&mut outcome, &graph, request, tokenizer, seconds);
    offer_arrays(&mut outcome, &graph);
    if may_be_drawn {
        let page = GraphPage::new(graph.clone(), tokenizer, corpus)?;
        outcome.draws(move |view, out| page.write(view, out));
    }
    outcome.keep(graph);
    Ok(outcome)
}

/// Makes the field's file both the outcome's fields and the file of `out`.
fn set_file(
    outcome: &mut Outcome,
    graph: &Arc<Graph>,
    request: &GraphRequest,
    tokenizer: Option<&Tokenizer>,
    seconds: f64,
) {
    #[derive(Serialize)]
    struct Timed<'a> {
        #[serde(flatten)]
        file: GraphFile<'a>,
        seconds: f64,
    }
    // The viewer lists a graph by the name of its file.
    fn slug(path: Option<&Path>) -> String {
        path.and_then(Path::file_stem).map_or("graph".into(), |stem| stem.to_string_lossy().into())
    }

    let file = graph.file(&slug(request.out.as_deref()), tokenizer).scan(request.scan.as_deref());
    outcome.set_all(Timed { file: file.without_links(), seconds });
    let links = graph.clone();
    outcome.set_field(
        "links",
        Field::Streamed(Box::new(move |out| serde_json::to_writer(out, &links.named_links()))),
    );

    let (graph, tokenizer, scan) = (graph.clone(), tokenizer.cloned(), request.scan.clone());
    outcome.saves("out", move |path| {
        let file = graph.file(&slug(Some(path)), tokenizer.as_ref()).scan(scan.as_deref());
        files::write_json(path, &Timed { file, seconds })
    });
}

/// The kept nodes' ids, and the links by their places among those. There may be millions of links.
fn offer_arrays(outcome: &mut Outcome, graph: &Arc<Graph>) {
    let mut offer = |name, make: fn(&Graph) -> Field| {
        let graph = graph.clone();
        outcome.offer(name, move || make(&graph));
    };
    fn ends(graph: &Graph, end: fn(&Link) -> usize) -> Field {
        let kept = graph.kept();
        let places =
            graph.links().iter().map(|link| kept.partition_point(|&node| node < end(link)));
        Field::Cells(vec![graph.links().len()], Values::from_iter(places))
    }
    offer("tokens", |graph| Field::json(graph.tokens()));
    offer("nodes", |graph| {
        Field::json(
            graph.kept().into_iter().map(|node| &graph.nodes()[node].id).collect::<Vec<_>>(),
        )
    });
    offer("source", |graph| ends(graph, |link| link.source));
    offer("target", |graph| ends(graph, |link| link.target));
    offer("weight", |graph| {
        Field::Floats(
            vec![graph.links().len()],
            graph.links().iter().map(|link| link.weight).collect(),
        )
    });
}
