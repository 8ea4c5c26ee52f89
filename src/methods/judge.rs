//! `judge`: how good a given circuit is.

use std::sync::Arc;

use super::{
    prelude::*,
    shared::{CircuitFiles, CircuitReport, Effort, circuit, mib},
};
use crate::{
    Model,
    analysis::circuit::{Circuit, Ranking},
};

method! {
    /// Measure a circuit's faithfulness, completeness and necessity.
    ///
    /// It gives the `members` with their `scores`, the `faithfulness` with its `error`, the figures
    /// behind it under `whole`, and the `judgement`. Its product is a `Circuit`. With `mib` it
    /// gives what `discover` does then.
    #[command(
        "judge", Circuits, takes(FOR_EXPERIMENT), one_of(&["circuit", "heads", "edges"]),
        example("--task @ioi:32:1 --circuit circuit.json"),
    )]
    pub struct JudgeRequest {
        measuring: Measuring,
        /// A circuit file, or the EAP-IG library's graph JSON
        circuit: Option<Stored<Circuit>>,
        /// Give the MIB benchmark's CPR and CMD for the scores in the graph JSON, of which a helpful edge's is positive
        #[flag(needs(&["circuit"]), excludes(mib::OF_ONE_CIRCUIT))]
        mib: bool,
        /// Keep this many of an EAP graph's edges, those with the largest scores, whatever it marks as kept
        #[flag(needs(&["circuit"]), excludes(&["mib"]))]
        max_edges: Option<usize>,
        /// A circuit of these heads, each as layer.head; either may be a range
        heads: Members,
        /// A circuit of these edges, such as 'input->m0,m0->logits'
        #[flag(value("EDGES"), commas())]
        edges: Vec<String>,
        effort: Effort,
        files: CircuitFiles,
    }
}

impl JudgeRequest {
    fn circuit(&self, model: &Model) -> Result<Arc<Circuit>> {
        match (&self.circuit, self.max_edges) {
            (Some(Stored::Held(_)), Some(_)) => {
                Err(Error::Input("--max-edges goes with the file of an EAP graph".into()))
            }
            (Some(stored), Some(edges)) => {
                stored.get(|path| Circuit::load_strongest(model, path, edges))
            }
            (Some(stored), None) => stored.get(|path| Circuit::load(model, path)),
            (None, _) if self.heads.is_empty() => {
                Circuit::of_edges(model, &self.edges).map(Arc::new)
            }
            (None, _) => {
                let heads = self.heads.heads(model.dims())?;
                Circuit::of_heads(model, heads.into_iter().map(|head| (head, At::All)))
                    .map(Arc::new)
            }
        }
    }
}

fn run(workspace: &Workspace, request: &JudgeRequest) -> Result<Outcome> {
    let JudgeRequest { measuring, effort, .. } = request;
    let (model, source) = (workspace.weights()?, measuring.source());
    if request.mib {
        let path = request.circuit.as_ref().and_then(Stored::path);
        let path =
            path.ok_or_else(|| Error::Input("--mib goes with the file of an EAP graph".into()))?;
        let ranking = Ranking::load(model, path)?;
        let measured = workspace.experiment(measuring, source, |experiment| {
            Ok((ranking.benchmark(experiment, &effort.judging().sizes)?, experiment.task().len()))
        })?;
        let (mut outcome, (found, prompts)) = (measured.outcome(), &measured.found);
        mib::fill(&mut outcome, ranking, found, &counted(*prompts, "prompt"))?;
        return Ok(outcome);
    }
    let judged = request.circuit(model)?;
    if judged.members().len() == 0 {
        workspace.warn([if request.max_edges.is_some() {
            circuit::NO_PATH
        } else {
            "the circuit is empty"
        }]);
    }
    effort.check(model, judged.level(), source)?;

    let measured = workspace.experiment(measuring, source, |experiment| {
        let judgement = judged.judge(experiment, &effort.judging())?;
        let besides = effort.measure(workspace, experiment, &judged, &judgement.faithfulness)?;
        Ok((judgement, besides))
    })?;
    let mut outcome = measured.outcome();
    let (judgement, besides) = measured.found;
    let report = CircuitReport::new(&judged, &judgement.faithfulness, source);
    outcome.view.circuit_report(&report.judgement(Some(&judgement)).edges(&besides.edges))?;
    circuit::fill(&mut outcome, judged, source, &judgement.faithfulness, Some(&judgement), besides);
    Ok(outcome)
}
