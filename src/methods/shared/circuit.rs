//! What `discover` and `judge` share: a circuit's files, parameters and fields.

use std::sync::Arc;

use crate::{
    Experiment, Measurements, Model, Source,
    analysis::circuit::{Circuit, Effect, Faithfulness, Goal, Judgement, Judging, Level, Search},
    files, limits,
    methods::prelude::*,
};

pub const NO_PATH: &str =
    "so few of the strongest edges make no path from the input to the logits; allow more";

request! {
    /// The files that a circuit is written to.
    pub struct CircuitFiles {
        /// Write the circuit file
        out: Option<OutputFile>,
        /// Write the EAP-IG library's graph JSON
        eap: Option<OutputFile>,
        /// Write the graph for Graphviz
        dot: Option<OutputFile>,
    }
}

request! {
    /// How much is measured of a circuit.
    pub struct Effort {
        /// How many members, from the first, have their necessity measured
        members: usize = Judging::default().members,
        /// Random halves that are knocked out, and random circuits at each size
        #[flag(within(..=limits::STEPS))]
        draws: usize = Judging::default().draws,
        /// The sizes on the curve: shares of all heads or edges, or numbers of them [default: MIB's ten, from 0.001 to 1]
        #[flag(value("SIZES"), commas())]
        sizes: Vec<f64>,
        /// In a circuit of heads, measure this many of the strongest edges [default: under --html, two for each head, up to 60]
        show_edges: Option<usize>,
        /// Chooses whatever is random
        seed: u64 = 0,
    }
}

/// What is measured of any circuit, however it was come by.
pub struct Besides {
    /// Each prompt's metric under the model and the circuit, if that was asked for.
    each: Option<Measurements>,
    /// The strongest edges of a circuit of heads.
    pub edges: Vec<Effect>,
    /// Why edges that were asked for are missing.
    failure: Option<Error>,
}

impl Effort {
    pub(in crate::methods) fn judging(&self) -> Judging {
        let judging = Judging::default().members(self.members).draws(self.draws).seed(self.seed);
        if self.sizes.is_empty() { judging } else { judging.sizes(self.sizes.clone()) }
    }

    /// Refuses `--show-edges` before a search, if there will be no edges to show.
    pub(in crate::methods) fn check(
        &self,
        model: &Model,
        level: Level,
        source: Source,
    ) -> Result<()> {
        if self.show_edges.is_some_and(|count| count > 0) {
            ensure!(level == Level::Heads, "--show-edges is for a circuit of heads");
            ensure!(
                source.is_a_prompt(),
                "--show-edges patches edges, which needs --with corrupt or clean"
            );
            Circuit::whole(model, Level::Edges)?;
        }
        Ok(())
    }

    /// Edges are measured if they were asked for or a page will draw them. The circuit is worth having
    /// without them, so the method goes on if that fails.
    pub(in crate::methods) fn measure(
        &self,
        workspace: &Workspace,
        experiment: &Experiment,
        circuit: &Circuit,
        whole: &Faithfulness,
    ) -> Result<Besides> {
        const MOST_DRAWN: usize = 60;
        let each = experiment.is_per_prompt().then(|| circuit.measure(experiment)).transpose()?;
        workspace.warn(whole.warnings(experiment));

        let is_drawn = workspace.frontend().wants_page() == Wanted::Yes
            && circuit.level() == Level::Heads
            && experiment.chosen_source().is_a_prompt();
        let usual = if is_drawn { MOST_DRAWN.min(2 * circuit.members().len()) } else { 0 };
        let steps = Search::new(Level::Edges, Goal::Size(0)).steps;
        let mut besides = Besides { each, edges: Vec::new(), failure: None };
        let left_out = |error| format!("the circuit's edges are left out: {error}");
        match circuit.strongest_edges(experiment, self.show_edges.unwrap_or(usual), steps) {
            Ok(edges) => besides.edges = edges,
            Err(error) if self.show_edges.is_some() => {
                besides.failure = Some(Error::Input(left_out(error)))
            }
            Err(error) => workspace.warn([left_out(error)]),
        }
        Ok(besides)
    }
}

/// Puts a circuit into an outcome as its fields, its files and its product.
pub fn fill(
    outcome: &mut Outcome,
    circuit: Arc<Circuit>,
    source: Source,
    whole: &Faithfulness,
    judgement: Option<&Judgement>,
    Besides { each, edges, failure }: Besides,
) {
    let (names, scores): (Vec<_>, Vec<_>) = circuit.members().unzip();
    let per_prompt = |each: Measurements| json!({"baseline": each.baseline.per_prompt, "metric": each.cells[0].per_prompt});
    outcome.set_all(json!({
        "per_prompt": each.map(per_prompt),
        "members": names,
        "heads": circuit.heads().into_iter().map(dotted).collect::<Vec<_>>(),
        "edges": (circuit.level() == Level::Edges).then_some(&names),
        "scores": scores,
        "ablation": source.to_string(),
        "faithfulness": whole.faithfulness.mean,
        "error": whole.faithfulness.error,
        "whole": whole,
        "strongest_edges": edges,
        "judgement": judgement,
    }));
    outcome.resolve("with", source.to_string());
    outcome.failures.extend(failure);

    let [for_eap, for_out, for_dot] = [(); 3].map(|()| circuit.clone());
    outcome.saves("eap", move |path| for_eap.save_eap(path));
    outcome.saves("out", move |path| for_out.save(path));
    outcome.saves("dot", move |path| files::write(path, for_dot.to_dot().as_bytes()));
    outcome.keep(circuit);
}
