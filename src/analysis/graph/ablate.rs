//! What a graph predicts of an ablation, beside what the model does.
//!
//! The graph holds attention, the norms' scales and the errors constant, and takes each feature to
//! be in proportion to its value. The model does none of that, so the two can disagree.

use super::{influence::Weights, node::Node, prompt::Prompt, scaling::is_changed_after_features};
use crate::{Example, Logits, Result, Run, SiteKind::Final};

/// What removing one feature does to the graph's first logit, less the mean logit.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let settings = Settings::default().ablations(5);
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &settings, &|_, _| ())?;
/// assert!(graph.ablations().iter().all(|ablation| ablation.measured != 0.0));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ablation {
    /// The feature's place among the graph's nodes.
    pub node: usize,
    /// The change that the graph predicts, over all its paths before pruning: an estimate.
    pub predicted: f64,
    /// The change in the model, with everything after the feature computed again.
    pub measured: f64,
}

/// Ablates the `count` most influential features that pruning has kept.
pub(super) fn verify(
    prompt: &Prompt,
    nodes: &[Node],
    weights: &Weights,
    count: usize,
) -> Result<Vec<Ablation>> {
    let kept = nodes.iter().enumerate().filter(|(_, node)| node.is_kept);
    let mut chosen: Vec<_> = kept.filter_map(|(at, node)| Some((at, node.feature()?))).collect();
    chosen.sort_by(|a, b| nodes[b.0].influence.total_cmp(&nodes[a.0].influence));
    chosen.truncate(count);

    let first_logit = nodes.len() - prompt.logits.len();
    let contributions = contributions(nodes, weights, first_logit);
    // A feature is part of its MLP's output, so it must be removed before any change to that output.
    // A resumed run would apply the model's changes first.
    let basis = prompt.basis;
    let tokens = prompt.trace.tokens();
    let goes_first = basis.layers().any(|layer| is_changed_after_features(basis, layer));
    let model = if goes_first { prompt.model.unchanged() } else { prompt.model.clone() };
    let changes = prompt.model.interventions(&Example::new(tokens))?;
    let mut runs = Vec::new();
    for &(node, feature) in &chosen {
        let ablation = basis.ablation(feature, nodes[node].activation)?;
        let run = if goes_first {
            Run::new(tokens).with_all(ablation).with_all(changes.clone())
        } else {
            Run::resume(&prompt.trace).with_all(ablation)
        };
        runs.push(run.logits(Logits::None).read_at(Final.at(0), tokens.len() - 1..tokens.len()));
    }
    let mut ablations = Vec::new();
    model.run_each(runs, |nth, output| {
        let (node, _) = chosen[nth];
        let value = prompt.value(&prompt.logits[0], output.reads()[0].as_slice())?;
        let measured = f64::from(value) - f64::from(nodes[first_logit].value);
        ablations.push(Ablation { node, predicted: -contributions[node], measured });
        Ok(())
    })?;
    Ok(ablations)
}

/// What each node adds to a logit, directly and through later features.
///
/// A feature that loses a tenth of its value loses a tenth of each link out of it. So a link into
/// it carries the share of its contribution that the link's weight is of its value.
fn contributions(nodes: &[Node], weights: &Weights, logit: usize) -> Vec<f64> {
    let mut sums = vec![0.0; nodes.len()];
    for target in (0..=logit).rev() {
        let value = f64::from(nodes[target].value);
        let factor = match target == logit {
            true => 1.0,
            false if value == 0.0 => continue,
            false => sums[target] / value,
        };
        for (sum, &weight) in sums.iter_mut().zip(weights.into_node(target)) {
            *sum += factor * f64::from(weight);
        }
    }
    sums
}

/// Pearson's correlation between the predicted and the measured effects, once `scale` has had each.
pub(super) fn correlation(ablations: &[Ablation], scale: fn(Vec<f64>) -> Vec<f64>) -> Option<f64> {
    let centred = |side: fn(&Ablation) -> f64| {
        let values = scale(ablations.iter().map(side).collect());
        let mean = values.iter().sum::<f64>() / values.len() as f64;
        values.iter().map(|value| value - mean).collect::<Vec<_>>()
    };
    let predicted = centred(|ablation| ablation.predicted);
    let measured = centred(|ablation| ablation.measured);
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let spread = (dot(&predicted, &predicted) * dot(&measured, &measured)).sqrt();
    (ablations.len() > 2 && spread > 0.0).then(|| dot(&predicted, &measured) / spread)
}

/// Each value's rank. Equal values share the mean of theirs.
pub(super) fn ranks(values: Vec<f64>) -> Vec<f64> {
    let mut sorted = values.clone();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: f64| {
        let below = sorted.partition_point(|&other| other < value);
        let up_to = sorted.partition_point(|&other| other <= value);
        (below + up_to) as f64 / 2.0
    };
    values.into_iter().map(rank).collect()
}
