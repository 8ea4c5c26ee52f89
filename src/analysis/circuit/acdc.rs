//! ACDC's threshold search (Conmy et al. 2023).

use super::{Circuit, Level};
use crate::{Error, Experiment, Result, error::ensure};

/// Most members are dropped. So several are tried at once, each as if those before it had been,
/// and the results after the first that stays are thrown away. The outcome is that of one at a time.
const AHEAD: usize = 12;

pub(super) fn search(experiment: &Experiment, level: Level, threshold: f64) -> Result<Circuit> {
    ensure!(threshold >= 0.0, "the threshold must be 0 or more");
    let mut circuit = Circuit::whole(experiment.model, level)?;
    let (graph, mut kept) = (circuit.graph.clone(), circuit.kept());
    // The receivers that some kept edge listens to. The others' edges go without a run.
    let mut heard = vec![false; graph.logits() + 1];
    heard[graph.logits()] = true;
    let (mut left, mut current) = (kept.len(), None);
    while left > 0 {
        let own = match level {
            Level::Heads => 0..left,
            Level::Edges => graph.edges_into(graph.ends(left - 1).1).start..left,
        };
        if level == Level::Edges && !heard[graph.ends(own.start).1] {
            kept[own.clone()].fill(false);
            left = own.start;
            continue;
        }
        let tried: Vec<_> = own.rev().take(AHEAD).collect();
        let mut trial = kept.clone();
        let without = |&index: &usize| {
            trial[index] = false;
            trial.clone()
        };
        let found =
            circuit.measure_sets(experiment, &tried.iter().map(without).collect::<Vec<_>>())?;
        for (&index, cell) in tried.iter().zip(&found.cells) {
            let change = cell.mean - *current.get_or_insert(found.baseline.mean);
            if !change.is_finite() {
                return Err(Error::NotFinite("the metric".into()));
            }
            (circuit.scores[index], left) = (change, index);
            if change.abs() >= threshold {
                if level == Level::Edges {
                    graph
                        .inputs_of(graph.ends(index).0)
                        .into_iter()
                        .for_each(|receiver| heard[receiver] = true);
                }
                break;
            }
            (kept[index], current) = (false, Some(cell.mean));
        }
    }
    circuit.members.retain(|&member| kept[member]);
    circuit.sort();
    Ok(circuit.connected())
}
