//! The strongest paths from the tokens to the first logit.

use super::{build::Graph, influence::absolute_sum};

/// A chain of kept links from a token, through one feature or more, to the graph's first logit.
///
/// ```
/// use residuum::analysis::graph::{self, Settings};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = graph::attribute(&model, &[5, 17, 42], None, &Settings::default(), &|_, _| ())?;
/// let paths = graph.strongest_paths(3);
/// assert!(paths[0].share >= paths[1].share && paths[0].nodes.len() > 2);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Path {
    /// Their places among the graph's nodes, from the token to the logit.
    pub nodes: Vec<usize>,
    /// The product of the links' shares: the part of the logit's influence that takes this path.
    pub share: f64,
}

/// The end of a path, from some node on.
#[derive(Clone, Copy)]
struct Tail {
    share: f64,
    /// The next node, and which of that node's tails this one goes on by.
    next: Option<(usize, usize)>,
}

impl Graph {
    /// The `count` paths with the largest shares, largest first.
    pub fn strongest_paths(&self, count: usize) -> Vec<Path> {
        let Some(logit) = self.nodes.iter().position(|node| node.is_logit()) else {
            return Vec::new();
        };
        // For each node, its best tails, best first. Links are in the order of their targets, so going
        // backward, a node's tails are complete before any link into it is looked at.
        let mut tails = vec![Vec::new(); self.nodes.len()];
        tails[logit].push(Tail { share: 1.0, next: None });
        for into_one in self.links.chunk_by(|a, b| a.target == b.target).rev() {
            let target = into_one[0].target;
            let total = absolute_sum(self.weights.into_node(target));
            let (earlier, later) = tails.split_at_mut(target);
            for link in into_one {
                if target == logit && self.nodes[link.source].is_token() {
                    continue;
                }
                let best = &mut earlier[link.source];
                for (nth, tail) in later[0].iter().enumerate() {
                    let share = tail.share * f64::from(link.weight.abs()) / total;
                    let rank = best.partition_point(|known| known.share >= share);
                    if rank >= count {
                        break;
                    }
                    best.insert(rank, Tail { share, next: Some((target, nth)) });
                    best.truncate(count);
                }
            }
        }

        let follow = |token: usize, tail: &Tail| {
            let steps = std::iter::successors(tail.next, |&(node, nth)| tails[node][nth].next);
            let nodes = [token].into_iter().chain(steps.map(|(node, _)| node)).collect();
            Path { nodes, share: tail.share }
        };
        let from_token = |token: usize| tails[token].iter().map(move |tail| follow(token, tail));
        let mut paths: Vec<Path> = (0..self.tokens.len()).flat_map(from_token).collect();
        paths.sort_by(|a, b| b.share.total_cmp(&a.share));
        paths.truncate(count);
        paths
    }
}
