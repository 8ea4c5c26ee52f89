//! Circuits: the heads or edges that do a job, found by estimate and checked by exact patching.
//!
//! To *run* a circuit is to patch everything outside it from the experiment's source. A circuit of
//! heads keeps every MLP. Edges are patched only from another prompt.

mod acdc;
mod between_heads;
mod eap;
mod effects;
mod file;
mod judge;
mod measure;
mod mib;
mod names;
mod refine;
mod scores;
mod search;

use std::collections::{BTreeMap, HashSet};

pub use effects::Effect;
pub use judge::{CurvePoint, Faithfulness, Judgement, Judging, Mean};
pub use mib::{Benchmark, BenchmarkPoint, Ranking, SHARES};
pub use scores::rank;
pub use search::{Discovery, Goal, Search, discover};

use super::heads::{self, Head};
use crate::{
    At, Model, Result,
    edges::{EdgeGraph, Receiver, Sender},
    error::ensure,
};

/// What a circuit is made of.
///
/// ```
/// use residuum::analysis::circuit::{Circuit, Level};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// assert_eq!(Circuit::whole(&model, Level::Heads)?.members().len(), 8);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// Attention heads.
    Heads,
    /// Edges from the embedding, heads and MLPs to queries, keys, values, MLPs and the logits.
    Edges,
}

/// A set of heads or edges, in order of importance.
///
/// ```
/// use residuum::analysis::circuit::Circuit;
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// # let task = [residuum::Example::new([5, 17, 42]).corrupt([5, 18, 42]).answer([8]).foil([9])];
/// # let experiment = residuum::Experiment::new(&model, &task);
/// let circuit = Circuit::of_edges(&model, ["input->a1.h2<v>", "a1.h2->logits"])?;
/// assert_eq!(circuit.heads(), [(1, 2)]);
/// println!("with all else patched: {}", circuit.measure(&experiment)?.cells[0].mean);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Circuit {
    graph: EdgeGraph,
    level: Level,
    /// Edges by their numbers, or heads in the order of the pass.
    members: Vec<usize>,
    /// For members and others: what the search made of each, as [`Circuit::members`] describes.
    scores: Vec<f64>,
    /// The heads that are kept only at some positions.
    places: BTreeMap<usize, At>,
    warnings: crate::Warnings,
}

impl Circuit {
    fn empty(model: &Model, level: Level) -> Result<Self> {
        let graph = match level {
            Level::Heads => EdgeGraph::of_any_size(model),
            Level::Edges => EdgeGraph::new(model)?,
        };
        let size = match level {
            Level::Heads => graph.dims().layers * graph.dims().heads,
            Level::Edges => graph.edges(),
        };
        Ok(Self {
            warnings: model.warnings().clone(),
            graph,
            level,
            members: Vec::new(),
            scores: vec![0.0; size],
            places: BTreeMap::new(),
        })
    }

    /// Every head or edge of a model.
    ///
    /// # Errors
    /// If there are more edges than [`limits::CELLS`](crate::limits::CELLS).
    pub fn whole(model: &Model, level: Level) -> Result<Self> {
        let empty = Self::empty(model, level)?;
        Ok(empty.with(empty.candidates()))
    }

    /// All that could be members. Heads are numbered as if each layer had as many as any has.
    fn candidates(&self) -> Vec<usize> {
        let exists = |&member: &usize| {
            let (layer, head) = self.head(member);
            self.level == Level::Edges || head < self.graph.dims().of_layer(layer).heads
        };
        (0..self.scores.len()).filter(exists).collect()
    }

    /// A circuit of heads, each kept at some positions and patched at the others.
    ///
    /// # Errors
    /// If the model has no such head, or one is given twice.
    pub fn of_heads(model: &Model, heads: impl IntoIterator<Item = (Head, At)>) -> Result<Self> {
        let mut circuit = Self::empty(model, Level::Heads)?;
        for (head, positions) in heads {
            heads::check(model, head)?;
            let index = head.0 * model.dims().heads + head.1;
            circuit.members.push(index);
            circuit.places.extend((positions != At::All).then_some((index, positions)));
        }
        circuit.without_repeats()
    }

    /// A circuit of edges, named like `a8.h6->a9.h9<q>`, `input->m0` and `m11->logits`.
    ///
    /// # Errors
    /// If the model has no such edge, or one is given twice.
    pub fn of_edges(
        model: &Model,
        edges: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Self> {
        let mut circuit = Self::empty(model, Level::Edges)?;
        for name in edges {
            circuit.members.push(names::parse_edge(&circuit.graph, name.as_ref())?);
        }
        circuit.without_repeats()
    }

    fn without_repeats(self) -> Result<Self> {
        let mut seen = vec![false; self.scores.len()];
        for &member in &self.members {
            ensure!(
                !std::mem::replace(&mut seen[member], true),
                "{} is given twice",
                self.name(member)
            );
        }
        Ok(self)
    }

    /// What the members are.
    pub fn level(&self) -> Level {
        self.level
    }

    /// Each member's name, such as `9.6` or `input->m0`, and its score.
    ///
    /// A score is an *estimate* of the change in the metric when the member is patched, and may be
    /// far off: [`Discovery::effects`] has the exact change. Under ACDC it is the change that was
    /// measured when the search tried to drop the member. A circuit from a file has that file's
    /// scores, and 0 where there is none.
    pub fn members(&self) -> impl ExactSizeIterator<Item = (String, f64)> {
        self.members.iter().map(|&member| (self.name(member), self.scores[member]))
    }

    /// The heads that are members, or that send along a member.
    pub fn heads(&self) -> Vec<Head> {
        let mut heads = Vec::new();
        for &member in &self.members {
            let head = match self.level {
                Level::Heads => self.head(member),
                Level::Edges => match ends(&self.graph, member) {
                    (Sender::Head { layer, head }, _) => (layer, head),
                    _ => continue,
                },
            };
            if !heads.contains(&head) {
                heads.push(head);
            }
        }
        heads
    }

    /// The circuit of the first `count` members.
    #[must_use]
    pub fn first(&self, count: usize) -> Self {
        self.with(self.members.iter().copied().take(count).collect())
    }

    fn head(&self, index: usize) -> Head {
        (index / self.graph.dims().heads, index % self.graph.dims().heads)
    }

    fn with(&self, members: Vec<usize>) -> Self {
        Self { members, ..self.clone() }
    }

    /// For each head or edge, whether it is a member.
    fn kept(&self) -> Vec<bool> {
        let mut kept = vec![false; self.scores.len()];
        self.members.iter().for_each(|&member| kept[member] = true);
        kept
    }

    fn sort(&mut self) {
        self.members.sort_by(|&a, &b| self.scores[b].abs().total_cmp(&self.scores[a].abs()));
    }

    /// Whether this circuit gives each head a key and a value of its own, where `model` shares them.
    /// It then runs on [`Model::ungrouped`].
    fn ungroups(&self, model: &Model) -> bool {
        let ungrouped = model.dims().ungrouped();
        self.level == Level::Edges && ungrouped != *model.dims() && ungrouped == *self.graph.dims()
    }

    /// Drops the edges that lie on no path from the input to the logits. That changes no figure: such
    /// an edge carries the donor's values anyway, or carries its own to nowhere.
    fn connected(self) -> Self {
        let is_on_a_path = self.on_a_path();
        self.with(self.members.iter().copied().filter(|&member| is_on_a_path(member)).collect())
    }

    /// Tells whether members lead from the input to an edge's sender, and from its receiver to the
    /// logits. Every head is on a path, since a circuit of heads keeps all of their edges.
    fn on_a_path(&self) -> impl Fn(usize) -> bool {
        let reached = (self.level == Level::Edges).then(|| self.reached_by_members());
        move |edge| {
            reached.as_ref().is_none_or(|(from_input, to_logits)| {
                let (sender, receiver) = ends(&self.graph, edge);
                from_input.contains(&sender) && to_logits.contains(&receiver)
            })
        }
    }

    /// The senders that the members lead to from the input, and the receivers from which they lead
    /// to the logits.
    fn reached_by_members(&self) -> (HashSet<Sender>, HashSet<Receiver>) {
        let graph = &self.graph;
        let kept = self.kept();
        let kept_senders = |receiver| {
            let edges = graph.edges_into(receiver).zip(graph.senders());
            edges.filter(|&(edge, _)| kept[edge]).map(|(_, &sender)| sender)
        };
        // Senders are in the order of the pass, so those that feed one have been settled before it.
        let mut from_input = HashSet::from([Sender::Embed]);
        for &sender in graph.senders() {
            let mut earlier = graph.inputs_of(sender).into_iter().flat_map(kept_senders);
            if matches!(sender, Sender::Ple(_)) || earlier.any(|it| from_input.contains(&it)) {
                from_input.insert(sender);
            }
        }
        let mut to_logits = HashSet::new();
        let mut visited = HashSet::new();
        let mut pending = vec![Receiver::Logits];
        while let Some(receiver) = pending.pop() {
            to_logits.insert(receiver);
            for sender in kept_senders(receiver).filter(|&sender| visited.insert(sender)) {
                pending.extend(graph.inputs_of(sender));
            }
        }
        (from_input, to_logits)
    }
}

/// The two ends of an edge that the graph has.
fn ends(graph: &EdgeGraph, edge: usize) -> (Sender, Receiver) {
    graph.ends(edge).expect("a circuit's edges are those of its graph")
}
