//! What `discover` and `judge` share: a circuit's files, flags and JSON.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::RangedU64ValueParser;
use residuum::{
    Experiment, Measurements, Model, Source,
    analysis::circuit::{Circuit, Effect, Faithfulness, Goal, Judging, Level, Search},
    limits,
};
use serde_json::{Value, json};

use crate::{
    args::{TaskArgs, With, dotted, name},
    context::Context,
    output,
};

#[derive(clap::Args)]
pub struct Files {
    /// Write the circuit file
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write the EAP-IG library's graph JSON
    #[arg(long, value_name = "FILE")]
    eap: Option<PathBuf>,
    /// Write the graph for Graphviz
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
}

impl Files {
    /// Refuses `--eap` before a search, if the model has too many edges to write.
    pub fn check(&self, model: &Model) -> Result<()> {
        if self.eap.is_some() {
            Circuit::whole(model, Level::Edges)?;
        }
        Ok(())
    }

    /// Writes each file as the iterator reaches it. EAP's is first, since it cannot hold every circuit.
    pub fn write(&self, circuit: &Circuit) -> impl Iterator<Item = residuum::Result<()>> {
        let eap = self.eap.iter().map(|path| circuit.save_eap(path));
        let out = self.out.iter().map(|path| circuit.save(path));
        let dot = self.dot.iter();
        eap.chain(out)
            .chain(dot.map(|path| residuum::files::write(path, circuit.to_dot().as_bytes())))
    }
}

/// Parses a number of steps or draws, from `least` to the library's limit.
pub fn up_to_steps(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=limits::STEPS as u64)
}

#[derive(clap::Args)]
pub struct Effort {
    /// How many members, from the first, have their necessity measured
    #[arg(long, value_name = "N", default_value_t = Judging::default().members)]
    members: usize,
    /// Random halves that are knocked out, and random circuits at each size
    #[arg(long, value_name = "N", default_value_t = Judging::default().draws, value_parser = up_to_steps(0))]
    draws: usize,
    /// In a circuit of heads, measure this many of the strongest edges [default: under --html, two for each head, up to 60]
    #[arg(long, value_name = "N")]
    show_edges: Option<usize>,
    /// Chooses whatever is random
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
}

impl Effort {
    pub fn judging(&self) -> Judging {
        Judging::default().members(self.members).draws(self.draws).seed(self.seed)
    }

    /// Refuses `--show-edges` before a search, if there will be no edges to show.
    pub fn check(&self, model: &Model, level: Level, with: With) -> Result<()> {
        if self.show_edges.is_some_and(|count| count > 0) {
            ensure!(level == Level::Heads, "--show-edges is for a circuit of heads");
            ensure!(
                Source::from(with).is_a_prompt(),
                "--show-edges patches edges, which needs --with corrupt or clean"
            );
            Circuit::whole(model, Level::Edges)?;
        }
        Ok(())
    }

    /// The strongest edges of a circuit of heads, if they were asked for or a page will draw them.
    /// The circuit is worth having without them, so the command goes on after a failure. That is an
    /// error if they were asked for.
    pub fn edges(
        &self,
        context: &Context,
        circuit: &Circuit,
        experiment: &Experiment,
    ) -> Vec<Effect> {
        const MOST_DRAWN: usize = 60;
        let is_drawn = context.global.html.is_some()
            && circuit.level() == Level::Heads
            && experiment.chosen_source().is_a_prompt();
        let usual = if is_drawn { MOST_DRAWN.min(2 * circuit.members().len()) } else { 0 };
        let steps = Search::new(Level::Edges, Goal::Size(0)).steps;
        let edges = circuit.strongest_edges(experiment, self.show_edges.unwrap_or(usual), steps);
        edges.unwrap_or_else(|error| {
            let message = format!("the circuit's edges are left out: {error}");
            if self.show_edges.is_some() {
                output::saved::<()>(Err(residuum::Error::Input(message)));
            } else {
                output::warning(&message);
            }
            Vec::new()
        })
    }
}

/// Each prompt's metric under the model and the circuit, if that was asked for.
pub fn per_prompt(
    circuit: &Circuit,
    experiment: &Experiment,
    task: &TaskArgs,
) -> residuum::Result<Option<Measurements>> {
    task.per_prompt.then(|| circuit.measure(experiment)).transpose()
}

pub fn json(
    circuit: &Circuit,
    with: With,
    whole: &Faithfulness,
    each: Option<&Measurements>,
    edges: &[Effect],
    seconds: f64,
) -> Value {
    let (names, scores): (Vec<_>, Vec<_>) = circuit.members().unzip();
    json!({
        "per_prompt": each.map(|each| json!({"baseline": each.baseline.per_prompt, "metric": each.cells[0].per_prompt})),
        "heads": circuit.heads().into_iter().map(dotted).collect::<Vec<_>>(),
        "edges": (circuit.level() == Level::Edges).then_some(names),
        "scores": scores,
        "ablation": name(with),
        "faithfulness": whole.faithfulness.mean,
        "error": whole.faithfulness.error,
        "whole": whole,
        "strongest_edges": edges,
        "seconds": seconds,
    })
}

pub const NO_PATH: &str =
    "so few of the strongest edges make no path from the input to the logits; allow more";

pub fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| output::warning(warning));
}
