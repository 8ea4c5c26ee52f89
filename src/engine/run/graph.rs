//! The graph of edges: which terms of the residual sum each reader of the stream receives.

use std::ops::Range;

use crate::{Dims, Model, Result, limits, model::Qkv};

/// What writes a term of the residual sum.
///
/// ```
/// use residuum::{Model, edges::{EdgeGraph, Sender}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = EdgeGraph::new(&model)?;
/// assert_eq!(graph.senders()[..2], [Sender::Embed, Sender::Head { layer: 0, head: 0 }]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sender {
    /// The token's embedding, with the position's.
    Embed,
    /// One head.
    Head {
        /// The head's layer.
        layer: usize,
        /// The head.
        head: usize,
    },
    /// A layer's MLP.
    Mlp(usize),
    /// A layer's per-layer embedding. It looks the token up, whichever edges lead into it.
    Ple(usize),
}

/// What reads the residual stream.
///
/// ```
/// use residuum::{Model, edges::{EdgeGraph, Receiver}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// assert_eq!(EdgeGraph::new(&model)?.receivers().last(), Some(&Receiver::Logits));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Receiver {
    /// One head's query, or one key-value head's key or value.
    Head {
        /// The head's layer.
        layer: usize,
        /// The head: a key-value head, for keys and values.
        head: usize,
        /// Which of its inputs.
        input: Qkv,
    },
    /// A layer's MLP.
    Mlp(usize),
    /// The unembedding.
    Logits,
    /// The gate of a layer's per-layer embedding.
    Ple(usize),
}

/// A model's senders and receivers, and the edges between them.
///
/// Senders and receivers are each numbered in the order of the pass. A receiver has an edge from
/// every sender before it, and edges are numbered by receiver, then sender.
///
/// ```
/// use residuum::{Model, edges::{EdgeGraph, Receiver, Sender}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = EdgeGraph::new(&model)?;
/// let edge = graph.edge(Sender::Mlp(0), Receiver::Logits).expect("it runs forward");
/// assert_eq!(graph.ends(edge), Some((Sender::Mlp(0), Receiver::Logits)));
/// assert_eq!(graph.edge(Sender::Mlp(1), Receiver::Mlp(0)), None);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EdgeGraph {
    dims: Dims,
    senders: Vec<Sender>,
    receivers: Vec<Receiver>,
    /// Each receiver's first edge, and then the number of edges.
    first_edges: Vec<usize>,
    /// For each layer, and once more for the logits: its first sender and its first receiver.
    layer_starts: Vec<(usize, usize)>,
    /// For each layer, the one whose keys and values it reads.
    owners: Vec<usize>,
}

impl EdgeGraph {
    /// The graph of a model.
    ///
    /// # Errors
    /// If it has more edges than [`limits::CELLS`].
    pub fn new(model: &Model) -> Result<Self> {
        let graph = Self::of_any_size(model);
        limits::check("the number of edges", graph.edges(), limits::CELLS)?;
        Ok(graph)
    }

    /// The graph of a model, even if it has too many edges to hold a figure for each.
    pub fn of_any_size(model: &Model) -> Self {
        let dims = *model.dims();
        let mut graph = Self {
            dims,
            senders: vec![Sender::Embed],
            receivers: Vec::new(),
            first_edges: vec![0],
            layer_starts: Vec::new(),
            owners: (0..dims.layers).map(|layer| model.attended(layer, Qkv::Key).layer).collect(),
        };
        for (layer, block) in model.blocks().iter().enumerate() {
            let before_layer = graph.senders.len();
            graph.layer_starts.push((before_layer, graph.receivers.len()));
            for input in Qkv::ALL {
                for head in 0..graph.heads_that_receive(layer, input) {
                    graph.add_receiver(Receiver::Head { layer, head, input }, before_layer);
                }
            }
            let heads = 0..dims.of_layer(layer).heads;
            graph.senders.extend(heads.map(|head| Sender::Head { layer, head }));
            if block.mlp().is_some() {
                let senders = if block.is_parallel() { before_layer } else { graph.senders.len() };
                graph.add_receiver(Receiver::Mlp(layer), senders);
                graph.senders.push(Sender::Mlp(layer));
            }
            if block.ple.is_some() {
                graph.add_receiver(Receiver::Ple(layer), graph.senders.len());
                graph.senders.push(Sender::Ple(layer));
            }
        }
        graph.layer_starts.push((graph.senders.len(), graph.receivers.len()));
        graph.add_receiver(Receiver::Logits, graph.senders.len());
        graph
    }

    fn heads_that_receive(&self, layer: usize, input: Qkv) -> usize {
        let is_own = input == Qkv::Query || self.owners.get(layer) == Some(&layer);
        input.kind().at(layer).heads(&self.dims).filter(|_| is_own).unwrap_or(0)
    }

    /// Whether all the layers have alike heads with keys and values of their own, and nothing else
    /// but MLPs. Other libraries' graphs assume that.
    pub fn is_uniform(&self) -> bool {
        let are_own = self.owners.iter().copied().eq(0..self.dims.layers);
        are_own && !self.dims.differ_by_layer() && self.dims.d_ple == 0
    }

    fn add_receiver(&mut self, receiver: Receiver, senders: usize) {
        self.first_edges.push(self.edges() + senders);
        self.receivers.push(receiver);
    }

    /// The sizes of the model.
    pub fn dims(&self) -> &Dims {
        &self.dims
    }

    /// The number of edges.
    pub fn edges(&self) -> usize {
        self.first_edges[self.receivers.len()]
    }

    /// The senders, in order.
    pub fn senders(&self) -> &[Sender] {
        &self.senders
    }

    /// The receivers, in order.
    pub fn receivers(&self) -> &[Receiver] {
        &self.receivers
    }

    /// A sender's place among [`senders`](Self::senders), if the model has it.
    pub fn sender_index(&self, sender: Sender) -> Option<usize> {
        let first = |layer: usize| self.layer_starts.get(layer).map(|starts| starts.0);
        let index = match sender {
            Sender::Embed => 0,
            Sender::Head { layer, head } => first(layer)?.checked_add(head)?,
            Sender::Mlp(layer) => first(layer)? + self.dims.of_layer(layer).heads,
            Sender::Ple(layer) => first(layer.checked_add(1)?)? - 1,
        };
        (self.senders.get(index) == Some(&sender)).then_some(index)
    }

    /// A receiver's place among [`receivers`](Self::receivers), if the model has it.
    pub fn receiver_index(&self, receiver: Receiver) -> Option<usize> {
        // The first of a layer's receivers that comes after some of its heads' inputs.
        let after = |layer: usize, inputs: usize| {
            let heads = Qkv::ALL[..inputs].iter().map(|&it| self.heads_that_receive(layer, it));
            Some(self.layer_starts.get(layer)?.1 + heads.sum::<usize>())
        };
        let index = match receiver {
            Receiver::Head { layer, head, input } => {
                after(layer, input as usize)?.checked_add(head)?
            }
            Receiver::Mlp(layer) => after(layer, Qkv::ALL.len())?,
            Receiver::Ple(layer) => after(layer, Qkv::ALL.len())? + 1,
            Receiver::Logits => self.receivers.len() - 1,
        };
        (self.receivers.get(index) == Some(&receiver)).then_some(index)
    }

    /// The edges into a receiver: one from each of the first senders, in their order. There are
    /// none if the model has no such receiver.
    pub fn edges_into(&self, receiver: Receiver) -> Range<usize> {
        let index = self.receiver_index(receiver);
        index.map_or(0..0, |index| self.first_edges[index]..self.first_edges[index + 1])
    }

    /// The edge between two ends, if there is one.
    pub fn edge(&self, sender: Sender, receiver: Receiver) -> Option<usize> {
        self.edges_into(receiver).nth(self.sender_index(sender)?)
    }

    /// An edge's ends, if there is such an edge.
    pub fn ends(&self, edge: usize) -> Option<(Sender, Receiver)> {
        let index = self.first_edges.partition_point(|&first| first <= edge) - 1;
        let receiver = *self.receivers.get(index)?;
        Some((self.senders[edge - self.first_edges[index]], receiver))
    }

    /// The receivers that a sender's output is computed from.
    pub fn inputs_of(&self, sender: Sender) -> Vec<Receiver> {
        match sender {
            Sender::Embed => Vec::new(),
            Sender::Head { layer, head } => {
                let receiver = |input| {
                    let head = self.dims.of_layer(layer).head_read_by(head, input);
                    let owner = self.owners.get(layer).filter(|_| input != Qkv::Query);
                    let layer = owner.copied().unwrap_or(layer);
                    Receiver::Head { layer, head, input }
                };
                Qkv::ALL.map(receiver).to_vec()
            }
            Sender::Mlp(layer) => vec![Receiver::Mlp(layer)],
            Sender::Ple(layer) => vec![Receiver::Ple(layer)],
        }
    }
}
