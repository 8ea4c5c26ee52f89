//! The graph of edges: which terms of the residual sum each reader of the stream receives.
//!
//! A *sender* is the embedding, a head or an MLP, numbered in the order of the pass. A *receiver* is
//! a head's query, a key-value head's key or value, an MLP, or the logits. A receiver has an edge
//! from each of the senders before it, and edges are numbered by receiver, then sender.

use std::ops::Range;

use crate::{Dims, Model, Result, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Node {
    Input,
    Head(usize, usize),
    Mlp(usize),
    Logits,
}

#[derive(Clone, Debug)]
pub(crate) struct Graph {
    pub dims: Dims,
    pub parallel: bool,
    /// Each receiver's first edge, and then the number of edges.
    starts: Vec<usize>,
}

impl Graph {
    pub fn new(model: &Model) -> Self {
        let mut graph =
            Self { dims: *model.dims(), parallel: model.parts.parallel, starts: vec![0] };
        for receiver in 0..=graph.logits() {
            let layer = receiver / graph.per_layer();
            let after_heads = receiver == graph.mlp(layer) && !graph.parallel;
            let senders = graph.head_sender(layer, if after_heads { graph.dims.heads } else { 0 });
            graph.starts.push(graph.starts[receiver] + senders);
        }
        graph
    }

    pub fn check_size(&self) -> Result<()> {
        limits::check("the number of edges", self.edges(), limits::CELLS)
    }

    pub fn edges(&self) -> usize {
        self.starts[self.logits() + 1]
    }

    pub fn senders(&self) -> usize {
        self.head_sender(self.dims.layers, 0)
    }

    pub fn head_sender(&self, layer: usize, head: usize) -> usize {
        1 + layer * (self.dims.heads + 1) + head
    }

    pub fn mlp_sender(&self, layer: usize) -> usize {
        self.head_sender(layer, self.dims.heads)
    }

    fn per_layer(&self) -> usize {
        self.dims.heads + 2 * self.dims.kv_heads + 1
    }

    /// A layer's receivers of queries (`which` is 0), keys (1) or values (2).
    pub fn ports(&self, layer: usize, which: usize) -> Range<usize> {
        let Dims { heads, kv_heads, .. } = self.dims;
        let bounds = [0, heads, heads + kv_heads, heads + 2 * kv_heads];
        layer * self.per_layer() + bounds[which]..layer * self.per_layer() + bounds[which + 1]
    }

    pub fn mlp(&self, layer: usize) -> usize {
        (layer + 1) * self.per_layer() - 1
    }

    pub fn logits(&self) -> usize {
        self.dims.layers * self.per_layer()
    }

    /// The edges into a receiver, by sender.
    pub fn edges_into(&self, receiver: usize) -> Range<usize> {
        self.starts[receiver]..self.starts[receiver + 1]
    }

    /// An edge's sender and receiver.
    pub fn ends(&self, edge: usize) -> (usize, usize) {
        let receiver = self.starts.partition_point(|&start| start <= edge) - 1;
        (edge - self.starts[receiver], receiver)
    }

    pub fn sender(&self, sender: usize) -> Node {
        let Some(index) = sender.checked_sub(1) else { return Node::Input };
        let (layer, head) = (index / (self.dims.heads + 1), index % (self.dims.heads + 1));
        if head == self.dims.heads { Node::Mlp(layer) } else { Node::Head(layer, head) }
    }

    /// A receiver's node, and for a head which of its inputs it is.
    pub fn receiver(&self, receiver: usize) -> (Node, Option<usize>) {
        let layer = receiver / self.per_layer();
        if receiver == self.logits() {
            return (Node::Logits, None);
        }
        match (0..3).find(|&which| self.ports(layer, which).contains(&receiver)) {
            Some(which) => {
                (Node::Head(layer, receiver - self.ports(layer, which).start), Some(which))
            }
            None => (Node::Mlp(layer), None),
        }
    }

    /// The receivers that a sender's output is computed from.
    pub fn inputs_of(&self, sender: usize) -> Vec<usize> {
        match self.sender(sender) {
            Node::Head(layer, head) => {
                let shared = head / (self.dims.heads / self.dims.kv_heads);
                (0..3)
                    .map(|which| self.ports(layer, which).start + [head, shared, shared][which])
                    .collect()
            }
            Node::Mlp(layer) => vec![self.mlp(layer)],
            Node::Input | Node::Logits => Vec::new(),
        }
    }
}
