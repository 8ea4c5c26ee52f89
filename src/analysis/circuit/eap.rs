//! The graph JSON of the EAP-IG library (Hanna et al. 2024).
//!
//! There every head has a key and a value of its own. Under grouped-query attention, one of our
//! edges therefore stands for one of theirs into each head of the group. A graph that keeps only some
//! of those is read as a circuit of [`Model::ungrouped`].

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Circuit, Level, ends,
    names::{edge_name, node_name, sender_name},
};
use crate::{
    Error, Model, Result,
    edges::{EdgeGraph, Receiver, Sender},
    error::ensure,
    files, limits,
    weights::Qkv,
};

#[derive(Deserialize)]
struct Stored {
    cfg: Value,
    #[serde(default)]
    nodes: BTreeMap<String, StoredNode>,
    edges: BTreeMap<String, Edge>,
}

/// A node's own `in_graph` is not read, since EAP-IG derives it from the edges before each run.
#[derive(Deserialize)]
struct StoredNode {
    score: Option<f64>,
    /// Which dimensions of the node's output are kept.
    neurons: Option<Vec<bool>>,
    neurons_scores: Option<Vec<Option<f64>>>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
struct Edge {
    #[serde(default)]
    score: Option<f64>,
    #[serde(default)]
    in_graph: bool,
}

/// Whether a score says anything. EAP-IG starts an edge's at 0, and a node's at NaN.
fn is_scored(score: &Option<f64>) -> bool {
    score.is_some_and(|score| score != 0.0)
}

impl Stored {
    /// Keeps the edges that the file marks as kept, less those whose sender has no neuron kept.
    fn keep_marked(&mut self) -> Result<()> {
        for (name, edge) in self.edges.iter_mut().filter(|(_, edge)| edge.in_graph) {
            let sender = name.split("->").next().unwrap_or_default();
            let Some(neurons) = self.nodes.get(sender).and_then(|node| node.neurons.as_ref())
            else {
                continue;
            };
            let kept = neurons.iter().filter(|&&kept| kept).count();
            ensure!(
                kept == 0 || kept == neurons.len(),
                "{sender} keeps {kept} of its {} `neurons`, and a circuit here keeps all of an edge or none of it",
                neurons.len()
            );
            edge.in_graph = kept == neurons.len();
        }
        if self.edges.values().any(|edge| edge.in_graph) {
            return Ok(());
        }
        ensure!(
            !self.edges.values().any(|edge| is_scored(&edge.score)),
            "it has scores but keeps no edge, so it is a ranking and not a circuit; say how many of the strongest edges to keep, as with `judge --max-edges`"
        );
        let has_scores = |node: &StoredNode| {
            is_scored(&node.score) || node.neurons_scores.iter().flatten().any(is_scored)
        };
        ensure!(
            !self.nodes.values().any(has_scores),
            "it has scores on nodes or neurons but keeps no edge, so it is a ranking and not a circuit; choose nodes with EAP-IG's `apply_topn`, and save it again"
        );
        Ok(())
    }

    /// Keeps the `count` edges whose scores are largest in size.
    fn keep_strongest(&mut self, count: usize) -> Result<()> {
        self.edges.values_mut().for_each(|edge| edge.in_graph = false);
        let mut scored: Vec<_> =
            self.edges.values_mut().filter(|edge| is_scored(&edge.score)).collect();
        ensure!(!scored.is_empty(), "no edge has a score, so none is the strongest");
        let size = |edge: &Edge| edge.score.map_or(0.0, f64::abs);
        scored.sort_by(|a, b| size(b).total_cmp(&size(a)));
        scored.into_iter().take(count).for_each(|edge| edge.in_graph = true);
        Ok(())
    }
}

/// Python writes a number that is not finite as a bare word, which JSON does not allow. This puts
/// `null` in its place, and leaves strings as they are.
pub(super) fn with_null_for_nan(text: &str) -> String {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    let mut json = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut is_escaped = false;
    while let Some(character) = rest.chars().next() {
        if !in_string && let Some(after) = WORDS.iter().find_map(|word| rest.strip_prefix(word)) {
            json.push_str("null");
            rest = after;
            continue;
        }
        in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        json.push(character);
        rest = &rest[character.len_utf8()..];
    }
    json
}

fn check_uniform(graph: &EdgeGraph) -> Result<()> {
    ensure!(
        graph.is_uniform(),
        "EAP's graph JSON has no place for layers of several shapes, shared keys or per-layer embeddings"
    );
    Ok(())
}

fn config(graph: &EdgeGraph) -> [(&'static str, Value); 4] {
    // An MLP runs beside attention if it does not receive from its own layer's heads.
    let mlp = Receiver::Mlp(0);
    let is_parallel = graph.receiver_index(mlp).is_some()
        && graph.edge(Sender::Head { layer: 0, head: 0 }, mlp).is_none();
    [
        ("n_layers", graph.dims().layers.into()),
        ("n_heads", graph.dims().heads.into()),
        ("d_model", graph.dims().d_model.into()),
        ("parallel_attn_mlp", is_parallel.into()),
    ]
}

/// The receivers that stand for one of ours in EAP-IG: for a key or a value, one for each head that
/// shares it.
fn per_head(graph: &EdgeGraph, receiver: Receiver) -> Vec<Receiver> {
    let dims = graph.dims();
    match receiver {
        Receiver::Head { layer, head: shared, input } if input != Qkv::Query => {
            let group = (0..dims.heads).filter(|&head| dims.kv_head(head) == shared);
            group.map(|head| Receiver::Head { layer, head, input }).collect()
        }
        _ => vec![receiver],
    }
}

impl Circuit {
    /// Says before a search whether a model's circuits can be [saved as graph JSON](Self::save_eap).
    ///
    /// # Errors
    /// If it has too many edges, or its layers differ.
    pub fn check_eap(model: &Model) -> Result<()> {
        check_uniform(&EdgeGraph::new(model)?)
    }

    /// Writes the EAP-IG library's graph JSON. A circuit of heads becomes all the edges among
    /// its heads, the logits, the MLPs and the input, which runs the same.
    ///
    /// Scores are written and read with their signs unchanged. Ours estimate the change in the metric
    /// when an edge is patched, so one that helps the answer is negative. EAP-IG is usually given the
    /// negated metric as a loss, and then has the opposite sign.
    ///
    /// # Errors
    /// If a head is kept only at some positions, which that format cannot say, or the file cannot be written.
    pub fn save_eap(&self, path: impl AsRef<Path>) -> Result<()> {
        ensure!(
            self.places.is_empty(),
            "EAP's graph JSON cannot keep a head at only some positions"
        );
        let graph = &self.graph;
        check_uniform(graph)?;
        limits::check("the number of edges", graph.edges(), limits::CELLS)?;
        let kept = self.kept();
        let keeps_head =
            |layer, head| self.level == Level::Edges || kept[layer * graph.dims().heads + head];
        let keeps_receiver = |receiver| match receiver {
            Receiver::Head { layer, head, .. } => keeps_head(layer, head),
            _ => true,
        };
        let mut nodes = BTreeMap::<String, bool>::new();
        let mut edges = BTreeMap::new();
        for (edge, (sender, receiver)) in
            (0..graph.edges()).map(|edge| ends(graph, edge)).enumerate()
        {
            let copies = per_head(graph, receiver);
            let keeps_sender = match sender {
                Sender::Head { layer, head } => keeps_head(layer, head),
                _ => true,
            };
            let (in_graph, score) = match self.level {
                Level::Edges => (kept[edge], self.scores[edge] / copies.len() as f64),
                Level::Heads => (keeps_sender && copies.iter().copied().any(keeps_receiver), 0.0),
            };
            *nodes.entry(sender_name(sender)).or_default() |= in_graph;
            for copy in copies {
                *nodes.entry(node_name(copy)).or_default() |= in_graph && keeps_receiver(copy);
                edges.insert(edge_name(sender, copy), Edge { score: Some(score), in_graph });
            }
        }
        let nodes: BTreeMap<_, _> =
            nodes.into_iter().map(|(name, kept)| (name, json!({"in_graph": kept}))).collect();
        let stored = json!({"cfg": BTreeMap::from(config(graph)), "nodes": nodes, "edges": edges});
        files::write(path.as_ref(), format!("{stored}\n").as_bytes())
    }

    /// The circuit of the edges that a graph keeps, or else of its `strongest` edges.
    pub(super) fn from_eap(model: &Model, stored: Value, strongest: Option<usize>) -> Result<Self> {
        let mut stored = Stored::deserialize(stored)
            .map_err(|error| Error::Input(format!("not EAP's graph JSON: {error}")))?;
        let graph = EdgeGraph::new(model)?;
        check_uniform(&graph)?;
        for (key, expected) in config(&graph) {
            let stated = stored.cfg.get(key).unwrap_or(&expected);
            ensure!(*stated == expected, "its `{key}` is {stated}, and this model's is {expected}");
        }
        match strongest {
            Some(count) => stored.keep_strongest(count)?,
            None => stored.keep_marked()?,
        }
        let circuit = Self::of_stored_edges(model, &stored.edges)?;
        Ok(if strongest.is_some() { circuit.connected() } else { circuit })
    }

    fn of_stored_edges(model: &Model, edges: &BTreeMap<String, Edge>) -> Result<Self> {
        let mut circuit = Self::empty(model, Level::Edges)?;
        let mut unknown: BTreeSet<&String> = edges.keys().collect();
        for edge in 0..circuit.scores.len() {
            let (sender, receiver) = ends(&circuit.graph, edge);
            let copies = per_head(&circuit.graph, receiver);
            let names = copies.iter().map(|&copy| edge_name(sender, copy));
            let mut kept = 0;
            for (name, stored) in names.filter_map(|name| edges.get_key_value(&name)) {
                unknown.remove(name);
                kept += usize::from(stored.in_graph);
                circuit.scores[edge] += stored.score.unwrap_or(0.0);
            }
            if kept == copies.len() {
                circuit.members.push(edge);
            } else if kept > 0 {
                // The graph splits a group. Without groups every edge has one copy, so this ends.
                return Self::of_stored_edges(&model.ungrouped(), edges);
            }
        }
        if let Some(name) = unknown.first() {
            return Err(Error::Input(format!("this model has no edge {name:?}")));
        }
        circuit.sort();
        Ok(circuit)
    }
}
