//! Influence, the two scores, and pruning.
//!
//! Nodes are in the order of their layers, so every link goes from a lower number to a higher one,
//! and a sum over all paths is one sweep down the numbers.

use super::{
    links::Sources,
    node::{Link, Node},
    settings::Settings,
};
use crate::{Error, Result, analysis::Progress};

/// How much of the model a graph explains, before pruning.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// // Neurons leave no error.
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// assert_eq!(graph.scores().replacement, 1.0);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct GraphScores {
    /// The tokens' influence, over that of tokens and errors together.
    pub replacement: f64,
    /// The share of a node's incoming weight that is not from errors, averaged by influence.
    pub completeness: f64,
    /// The share of the logits' incoming weight that is from nodes, and not from active features
    /// that were left out. The other two scores do not count those.
    pub coverage: f64,
}

/// For each node, the weights of the links into it from the nodes of earlier layers.
#[derive(Debug)]
pub(super) struct Weights(Vec<Vec<f32>>);

/// What the links into a node are divided by to give their shares. It is never zero.
pub(super) fn absolute_sum(links: &[f32]) -> f64 {
    // Several running sums let the compiler use vectors.
    let mut sums = [0.0; 8];
    for some in links.chunks(sums.len()) {
        sums.iter_mut().zip(some).for_each(|(sum, weight)| *sum += f64::from(weight.abs()));
    }
    sums.iter().sum::<f64>().max(1e-10)
}

impl Weights {
    pub fn compute(sources: &Sources, nodes: &[Node], progress: Progress) -> Result<Self> {
        let is_target = |&node: &usize| nodes[node].feature().is_some() || nodes[node].is_logit();
        let numbers: Vec<usize> = (0..nodes.len()).filter(is_target).collect();
        let features = nodes.iter().filter_map(Node::feature);
        let targets = features.map(|feature| sources.feature_target(feature));
        let mut rows = vec![Vec::new(); nodes.len()];
        sources.links_into(targets.chain(sources.logit_targets()), |nth, links| {
            rows[numbers[nth]] = links;
            progress(nth as u64 + 1, numbers.len() as u64);
        })?;
        // A fold has no early exit, so the compiler can vectorise it.
        let is_finite = |row: &Vec<f32>| row.iter().fold(true, |all, x| all & x.is_finite());
        if !rows.iter().all(is_finite) {
            return Err(Error::NotFinite("a link".into()));
        }
        Ok(Self(rows))
    }

    #[expect(clippy::wrong_self_convention, reason = "the links that go into a node")]
    pub fn into_node(&self, target: usize) -> &[f32] {
        self.0.get(target).map_or(&[], Vec::as_slice)
    }

    /// Sets each node's influence and running share, and gives the scores.
    pub fn rank(&self, nodes: &mut [Node], coverage: f64) -> GraphScores {
        let errors: Vec<usize> = (0..nodes.len()).filter(|&node| nodes[node].is_error()).collect();
        let mut influence = vec![0.0; nodes.len()];
        let mut all_weight = 0.0;
        let mut weight_of_errors = 0.0;
        for (target, links) in self.0.iter().enumerate().rev() {
            let weight = influence[target] + nodes[target].probability();
            let factor = weight / absolute_sum(links);
            for (sum, link) in influence.iter_mut().zip(links) {
                *sum += factor * f64::from(link.abs());
            }
            let from_errors = errors.iter().filter_map(|&error| links.get(error));
            weight_of_errors += factor * from_errors.map(|x| f64::from(x.abs())).sum::<f64>();
            all_weight += weight;
        }

        let mut ranking: Vec<usize> = (0..nodes.len()).collect();
        ranking.sort_by(|&a, &b| influence[b].total_cmp(&influence[a]));
        let total = ranking.iter().map(|&node| influence[node]).sum::<f64>().max(f64::MIN_POSITIVE);
        let mut so_far = 0.0;
        for node in ranking {
            so_far += influence[node];
            nodes[node].influence = influence[node];
            nodes[node].running_share = so_far / total;
        }
        let influence_of = |is_counted: fn(&Node) -> bool| -> f64 {
            nodes.iter().filter(|node| is_counted(node)).map(|node| node.influence).sum()
        };
        let of_tokens = influence_of(Node::is_token);
        GraphScores {
            replacement: of_tokens / (of_tokens + influence_of(Node::is_error)),
            completeness: 1.0 - weight_of_errors / all_weight,
            coverage,
        }
    }

    /// Marks the nodes that pruning keeps, and gives the links that it keeps.
    pub fn prune(&self, nodes: &mut [Node], settings: &Settings) -> Vec<Link> {
        let influences = nodes.iter().map(|node| node.influence as f32).collect();
        let least = least_to_keep(influences, settings.node_threshold);
        for node in nodes.iter_mut() {
            node.is_kept = node.influence as f32 >= least || node.is_token() || node.is_logit();
        }
        let kept: Vec<usize> = (0..nodes.len()).filter(|&node| nodes[node].is_kept).collect();
        let links_into = |target: usize| {
            let row = self.into_node(target);
            let sources = &kept[..kept.partition_point(|&source| source < row.len())];
            sources.iter().map(move |&source| Link { source, target, weight: row[source] })
        };

        // Influence is computed again among the kept nodes. A link's score is the part of its
        // target's influence that it carries, which is its weight times its target's factor.
        let mut influence: Vec<f64> = nodes.iter().map(Node::probability).collect();
        let mut factors = vec![0.0; nodes.len()];
        let mut scores = Vec::new();
        let score =
            |link: &Link, factors: &[f64]| factors[link.target] * f64::from(link.weight.abs());
        for &target in kept.iter().rev() {
            let weights: Vec<f32> = links_into(target).map(|link| link.weight).collect();
            factors[target] = influence[target] / absolute_sum(&weights);
            for link in links_into(target).filter(|link| link.weight != 0.0) {
                influence[link.source] += score(&link, &factors);
                scores.push(score(&link, &factors) as f32);
            }
        }
        let least = least_to_keep(scores, settings.link_threshold);
        let is_strong = |link: &Link| link.weight != 0.0 && score(link, &factors) as f32 >= least;
        let strong = kept.iter().flat_map(|&node| links_into(node)).filter(is_strong);
        let mut links = Vec::with_capacity(strong.clone().count());
        links.extend(strong);
        while drop_loose_ends(nodes, &mut links) {}
        links
    }
}

/// The smallest of the largest scores that together hold a share of the total.
fn least_to_keep(mut scores: Vec<f32>, share: f64) -> f32 {
    // The scores are not negative, so their bits sort as they do, and faster.
    scores.sort_unstable_by_key(|score| std::cmp::Reverse(score.to_bits()));
    let wanted = share * scores.iter().copied().map(f64::from).sum::<f64>();
    let mut so_far = 0.0;
    let completes = |score: &f32| {
        so_far += f64::from(*score);
        so_far >= wanted
    };
    scores.into_iter().find(completes).unwrap_or(0.0)
}

/// Drops features and errors with no link out, and features with none in. Says whether any went.
fn drop_loose_ends(nodes: &mut [Node], links: &mut Vec<Link>) -> bool {
    let mut has_output = vec![false; nodes.len()];
    let mut has_input = vec![false; nodes.len()];
    for link in links.iter() {
        has_output[link.source] = true;
        has_input[link.target] = true;
    }
    let mut any_went = false;
    for (number, node) in nodes.iter_mut().enumerate() {
        let is_linked = has_output[number] && (has_input[number] || node.is_error());
        if node.is_kept && !is_linked && !node.is_token() && !node.is_logit() {
            node.is_kept = false;
            any_went = true;
        }
    }
    links.retain(|link| nodes[link.source].is_kept && nodes[link.target].is_kept);
    any_went
}
