//! `graph`: attribution graphs.

use std::{
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Result, ensure};
use residuum::{
    Corpus, SiteKind,
    analysis::{
        graph::{self, Feature, GraphFile, Settings},
        sae::Transcoders,
    },
    files,
};
use same_file::is_same_file;
use serde::Serialize;

use crate::{
    args::{Cutting, Prompt, Token, numbers::at_least},
    context::{Context, download_progress, warn},
    output::{self, Options, Reporting},
};

#[derive(clap::Args)]
#[command(mut_arg("token", |arg| arg.help("Explain this token, with any leading space, in place of the likeliest")))]
pub struct Args {
    #[command(flatten)]
    prompt: Prompt,
    /// A folder of transcoders, or one on the hub as org/name or org/name:folder [default: the model's neurons]
    #[arg(long, value_name = "DIR|ID")]
    pub(super) transcoders: Option<PathBuf>,
    /// Write the graph as the JSON that circuit-tracer's viewer opens
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// That JSON's `metadata.scan`, which for Neuronpedia must be one of its model ids [default: the transcoders' name]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    scan: Option<String>,
    /// The most features that become nodes [default: 1000 neurons, or 16384 of transcoders']
    #[arg(long, value_name = "N", value_parser = at_least(1))]
    max_features: Option<usize>,
    /// Explain the likeliest tokens until they hold this probability
    #[arg(long, value_name = "P", default_value_t = Settings::default().probability, value_parser = share)]
    probability: f64,
    /// Explain at most so many tokens
    #[arg(long, value_name = "N", default_value_t = Settings::default().max_logits, value_parser = at_least(1))]
    max_logits: usize,
    #[command(flatten)]
    token: Token,
    /// The share of the nodes' influence that pruning keeps
    #[arg(long, value_name = "SHARE", default_value_t = Settings::default().node_threshold, value_parser = share)]
    node_threshold: f64,
    /// The share of the links' influence that pruning keeps
    #[arg(long, alias = "edge-threshold", value_name = "SHARE", default_value_t = Settings::default().link_threshold, value_parser = share)]
    link_threshold: f64,
    /// How many of the most influential features are ablated in the model
    #[arg(long, value_name = "N", default_value_t = Settings::default().ablations)]
    ablations: usize,
    /// Earlier positions have no features and no errors [default: 1, or 4 for transcoders on a chat with Gemma 3]
    #[arg(long, value_name = "N")]
    first_position: Option<usize>,
    /// With --html: a text in which to find each feature's top contexts
    #[arg(long, value_name = "FILE")]
    corpus: Option<PathBuf>,
    #[command(flatten)]
    cutting: Cutting,
    /// How many paths and ablations to print
    #[arg(long, value_name = "K", default_value_t = 8, value_parser = clap::value_parser!(u16).range(..=1000))]
    top: u16,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok();
    number.filter(|share| (0.0..=1.0).contains(share)).ok_or("expected a number from 0 to 1")
}

#[derive(Serialize)]
struct Json<'a> {
    #[serde(flatten)]
    file: GraphFile<'a>,
    seconds: f64,
}

/// A context whose `--html` has been seen to, since a graph has a page of its own.
struct WithoutPage<'a>(&'a Context);

impl Reporting for WithoutPage<'_> {
    fn options(&self) -> Options<'_> {
        Options { html: None, ..self.0.options() }
    }
}

pub fn open_transcoders(context: &Context, name: &Path) -> Result<Transcoders> {
    let set = Transcoders::load_reporting(name, context.unchanged_model()?, download_progress())?;
    Ok(context.tokenizer().into_iter().fold(set, Transcoders::for_tokenizer))
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    args.cutting.need(args.corpus.as_ref())?;
    let html = context.global.html.as_ref();
    ensure!(
        args.corpus.is_none() || html.is_some(),
        "--corpus adds contexts to the page of --html"
    );
    ensure!(
        args.scan.is_none() || args.out.is_some() || context.global.json,
        "--scan goes into the JSON of --out or --json"
    );
    let scaled = scaled_features(context, args.transcoders.as_deref())?;
    let tokens = context.with_bos().prompt(&args.prompt)?;
    let model = context.model()?;
    ensure!(
        model.has_site(SiteKind::MlpOut.at(0)),
        "a graph's nodes are neurons or features of MLPs, and this model has no MLPs; try `discover`"
    );
    let tokenizer = context.tokenizer().ok();
    let progress = output::progress("reading");
    let corpus = args.corpus.as_ref().map(|path| args.cutting.open(context, path, &progress));
    let corpus = corpus.transpose()?;
    let corpus = corpus.as_ref().map(|text| text as &dyn Corpus);
    let transcoders = args.transcoders.as_ref().map(|name| open_transcoders(context, name));
    let transcoders = transcoders.transpose()?;
    let mut settings = Settings::default()
        .probability(args.probability)
        .max_logits(args.max_logits)
        .logits(context.one_token(&args.token)?.into_iter().collect())
        .node_threshold(args.node_threshold)
        .link_threshold(args.link_threshold)
        .ablations(args.ablations)
        .scaled(scaled)
        .with_room_for(corpus)?;
    settings.first_position = args.first_position;
    settings.max_features = args.max_features;

    let start = Instant::now();
    let graph = {
        let progress = output::progress("attributing");
        graph::attribute(model, &tokens, transcoders.as_ref(), &settings, &progress)?
    };
    let seconds = start.elapsed().as_secs_f64();
    warn(graph.warnings());
    let warnings = output::WARNINGS.to_vec();

    let slug = args.out.as_ref().and_then(|path| path.file_stem()).unwrap_or("graph".as_ref());
    let file = graph.file(&slug.to_string_lossy(), tokenizer).scan(args.scan.as_deref());
    let json = Json { file, seconds };
    if let Some(path) = &args.out {
        output::saved(files::write_with(path, |out| {
            serde_json::to_writer(out, &json)
                .map_err(|error| residuum::Error::io(path)(error.into()))
        }));
    }
    if let Some(path) = html {
        let title = format!("{} · {}", context.global.settings.line, context.name());
        let page = graph.page(&title, tokenizer, corpus);
        output::saved(page.and_then(|page| page.warnings(&warnings).save(path)));
    }
    output::report(&WithoutPage(context), json, |view| {
        view.append(graph.summary(args.top.into(), tokenizer)?);
        Ok(())
    })
}

/// The nodes that `--do` scales. The graph applies those itself, so that it shows them as scaled.
fn scaled_features(context: &Context, transcoders: Option<&Path>) -> Result<Vec<(Feature, f32)>> {
    let mut scaled = Vec::new();
    for change in context.take_changes_of_nodes() {
        let is_of_graph = |named: &Path| {
            transcoders.is_some_and(|own| own == named || is_same_file(own, named).unwrap_or(false))
        };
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
