//! The graph JSON of the EAP-IG library (Hanna et al. 2024).
//!
//! There every head has a key and a value of its own. Under grouped-query attention, one of our
//! edges therefore stands for one of theirs into each head of the group.

use std::{collections::BTreeMap, path::Path};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    Circuit, Level,
    names::{edge_name, node_name},
};
use crate::{
    Error, Model, Result,
    engine::{Graph, Node},
    error::ensure,
    files,
};

#[derive(Deserialize)]
struct Stored {
    cfg: Value,
    edges: BTreeMap<String, Edge>,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
struct Edge {
    #[serde(default)]
    score: Option<f64>,
    in_graph: bool,
}

fn config(graph: &Graph) -> [(&'static str, Value); 4] {
    [
        ("n_layers", graph.dims.layers.into()),
        ("n_heads", graph.dims.heads.into()),
        ("d_model", graph.dims.d_model.into()),
        ("parallel_attn_mlp", graph.parallel.into()),
    ]
}

/// The nodes that one of our edges enters there, each with the edge's name.
fn theirs(graph: &Graph, edge: usize) -> Vec<(Node, String)> {
    let ((sender, receiver), group) = (graph.ends(edge), graph.dims.heads / graph.dims.kv_heads);
    let (to, port) = graph.receiver(receiver);
    let nodes = match (to, port) {
        (Node::Head(layer, shared), Some(1 | 2)) => {
            (0..group).map(|head| Node::Head(layer, shared * group + head)).collect()
        }
        _ => vec![to],
    };
    nodes.into_iter().map(|to| (to, edge_name(graph.sender(sender), (to, port)))).collect()
}

impl Circuit {
    /// Writes the EAP-IG library's graph JSON. A circuit of heads becomes all the edges among
    /// its heads, the logits, the MLPs and the input, which runs the same.
    ///
    /// # Errors
    /// If a head is kept only at some positions, which that format cannot say, or the file cannot be written.
    pub fn save_eap(&self, path: impl AsRef<Path>) -> Result<()> {
        ensure!(
            self.places.is_empty(),
            "EAP's graph JSON cannot keep a head at only some positions"
        );
        let (graph, kept) = (&self.graph, self.kept());
        graph.check_size()?;
        let (mut nodes, mut edges) = (BTreeMap::new(), BTreeMap::new());
        for edge in 0..graph.edges() {
            let (from, theirs) = (graph.sender(graph.ends(edge).0), theirs(graph, edge));
            let is_kept = |node| match node {
                Node::Head(layer, head) if self.level == Level::Heads => {
                    kept[layer * graph.dims.heads + head]
                }
                _ => true,
            };
            let (in_graph, score) = match self.level {
                Level::Edges => (kept[edge], self.scores[edge] / theirs.len() as f64),
                Level::Heads => (is_kept(from) && theirs.iter().any(|(to, _)| is_kept(*to)), 0.0),
            };
            for (to, name) in theirs {
                [from, to].into_iter().for_each(|node| {
                    *nodes.entry(node).or_insert(false) |= in_graph && is_kept(node)
                });
                edges.insert(name, Edge { score: Some(score), in_graph });
            }
        }
        let nodes: BTreeMap<_, _> = nodes
            .into_iter()
            .map(|(node, kept)| (node_name(node), json!({"in_graph": kept})))
            .collect();
        let stored = json!({"cfg": BTreeMap::from(config(graph)), "nodes": nodes, "edges": edges});
        files::write(path.as_ref(), format!("{stored}\n").as_bytes())
    }

    pub(super) fn from_eap(model: &Model, stored: Value) -> Result<Self> {
        let mut stored = Stored::deserialize(stored)
            .map_err(|error| Error::Input(format!("not EAP's graph JSON: {error}")))?;
        let mut circuit = Self::empty(model, Level::Edges)?;
        for (key, own) in config(&circuit.graph) {
            let found = stored.cfg.get(key).unwrap_or(&own);
            ensure!(*found == own, "its `{key}` is {found}, and this model's is {own}");
        }
        for edge in 0..circuit.scores.len() {
            let names = theirs(&circuit.graph, edge);
            let found: Vec<_> =
                names.iter().filter_map(|(_, name)| stored.edges.remove(name)).collect();
            let kept = found.iter().filter(|edge| edge.in_graph).count();
            ensure!(
                kept == 0 || kept == names.len(),
                "{} is not kept for all or none of the heads that share that key or value",
                names[0].1
            );
            circuit.scores[edge] = found.iter().filter_map(|edge| edge.score).sum();
            circuit.members.extend((kept > 0).then_some(edge));
        }
        let left = stored.edges.keys().next();
        ensure!(left.is_none(), "this model has no edge {:?}", left.cloned().unwrap_or_default());
        circuit.sort();
        Ok(circuit)
    }
}
