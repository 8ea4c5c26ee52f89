//! `discover`: from a task to a circuit.

use std::sync::Arc;

use super::{
    prelude::*,
    shared::{CircuitFiles, CircuitReport, Effort, circuit, mib},
};
use crate::{
    analysis::circuit::{Circuit, Goal, Judging, Level, Ranking, Search, discover},
    limits,
};

method! {
    /// Find the heads or edges that do a task.
    ///
    /// It gives what `judge` does, and each member's measured `effects`, those that were `rejected`, and
    /// the figures on the `unseen` prompts, which are those `held_out`. Its product is a `Circuit`.
    /// With `mib` it gives the `cpr`, the `cmd` and their `curve`, and its product is a `Ranking`.
    #[command(
        "discover", Circuits, takes(FOR_EXPERIMENT), one_of(&["max_heads", "max_edges", "faithfulness", "acdc", "mib"]),
        example("--task @ioi:64 --max-heads 26 --out circuit.json"),
    )]
    pub struct DiscoverRequest {
        measuring: Measuring,
        /// Find at most this many heads
        #[flag(excludes(&["edges"]))]
        max_heads: Option<usize>,
        /// Find at most this many edges
        max_edges: Option<usize>,
        /// Find few members that reach this faithfulness
        #[flag(value("SHARE"), between(..=1.0), positive())]
        faithfulness: Option<f64>,
        /// Search as ACDC does: drop each member that moves the metric by less than this
        #[flag(value("THRESHOLD"), between(0.0..))]
        acdc: Option<f64>,
        /// Score every edge, and give the MIB benchmark's CPR and CMD on the unseen prompts. --eap writes its file
        #[flag(excludes(mib::OF_ONE_CIRCUIT))]
        mib: bool,
        /// With --faithfulness or --acdc: search among edges, not heads
        edges: bool,
        /// Steps of integrated gradients; 1 is plain attribution patching [default: 5, or 1 without another prompt]
        #[flag(within(1..=limits::STEPS), excludes(&["acdc"]))]
        steps: Option<usize>,
        /// The share of the prompts that the search does not see
        #[flag(value("SHARE"), between(0.0..1.0))]
        holdout: f64 = Search::new(Level::Heads, Goal::Size(0)).holdout,
        /// Measure completeness, necessity and the curve too, on the unseen prompts. --html implies it
        judge: bool,
        effort: Effort,
        files: CircuitFiles,
    }
}

impl DiscoverRequest {
    fn search(&self) -> Search {
        let level =
            if self.edges || self.max_edges.is_some() { Level::Edges } else { Level::Heads };
        let size = Goal::Size(self.max_heads.or(self.max_edges).unwrap_or_default());
        let goal = self.faithfulness.map(Goal::Faithfulness).or(self.acdc.map(Goal::Threshold));
        let search = Search::new(level, goal.unwrap_or(size)).for_source(self.measuring.source());
        let steps = self.steps.unwrap_or(search.steps);
        search.steps(steps).holdout(self.holdout).seed(self.effort.seed)
    }
}

fn run(workspace: &Workspace, request: &DiscoverRequest) -> Result<Outcome> {
    let DiscoverRequest { measuring, effort, .. } = request;
    let (source, search, usual) = (measuring.source(), request.search(), Judging::default());
    if request.mib {
        return benchmark(workspace, request, &search);
    }
    let is_judged = request.judge || workspace.frontend().wants_page() == Wanted::Yes;
    ensure!(
        is_judged
            || (effort.members, effort.draws) == (usual.members, usual.draws)
                && effort.sizes.is_empty(),
        "--members, --draws and --sizes need --judge"
    );
    if request.files.eap.is_some() {
        Circuit::check_eap(workspace.weights()?)?;
    }
    effort.check(workspace.weights()?, search.level, source)?;

    let measured = workspace.experiment(measuring, source, |experiment| {
        let discovery = discover(experiment, &search)?;
        let judging = effort.judging().prompts(discovery.held_out.clone());
        let judgement =
            is_judged.then(|| discovery.circuit.judge(experiment, &judging)).transpose()?;
        let besides =
            effort.measure(workspace, experiment, &discovery.circuit, &discovery.whole)?;
        Ok((discovery, judgement, besides))
    })?;
    let mut outcome = measured.outcome();
    let (discovery, judgement, besides) = measured.found;
    if request.max_edges.is_some() && discovery.effects.is_empty() {
        workspace.warn([circuit::NO_PATH]);
    }
    if request.faithfulness.is_some_and(|goal| discovery.whole.faithfulness.mean < goal) {
        workspace.warn([
            "the goal was reached on the prompts that were searched, but not with the unseen ones",
        ]);
    }

    let report = CircuitReport::of_discovery(&discovery, source);
    outcome.view.circuit_report(&report.judgement(judgement.as_ref()).edges(&besides.edges))?;
    outcome.view.text(format!("{:.2} s on {}", measured.seconds, workspace.isa()));
    outcome.resolve("steps", search.steps);
    outcome.set_all(json!({
        "effects": discovery.effects,
        "rejected": discovery.rejected,
        "unseen": discovery.unseen,
        "held_out": discovery.held_out,
    }));
    circuit::fill(
        &mut outcome,
        Arc::new(discovery.circuit),
        source,
        &discovery.whole,
        judgement.as_ref(),
        besides,
    );
    Ok(outcome)
}

fn benchmark(workspace: &Workspace, request: &DiscoverRequest, search: &Search) -> Result<Outcome> {
    let measured =
        workspace.experiment(&request.measuring, request.measuring.source(), |experiment| {
            let (held_out, [seen, unseen]) = search.split(experiment)?;
            let ranking = Ranking::estimate(&experiment.on_task(&seen), search.steps)?;
            let (judged, prompts) = match unseen.len() {
                0 => (&seen, "the very prompts that the scores came from".into()),
                count => (&unseen, counted(count, "unseen prompt")),
            };
            let found =
                ranking.benchmark(&experiment.on_task(judged), &request.effort.judging().sizes)?;
            Ok((ranking, found, prompts, held_out))
        })?;
    let mut outcome = measured.outcome();
    let (ranking, found, prompts, held_out) = measured.found;
    outcome.resolve("steps", search.steps);
    outcome.set("held_out", held_out);
    mib::fill(&mut outcome, ranking, &found, &prompts)?;
    outcome.view.text(format!("{:.2} s on {}", measured.seconds, workspace.isa()));
    Ok(outcome)
}
