//! Where a circuit's nodes and edges lie in its drawing.
//!
//! The rows are the model's layers. The `dagre` crate orders each row so that few edges cross, and
//! gives an edge a place of its own in every row that it passes. The page takes the edge straight up
//! through that place and bends it only between rows, so it meets no node but its two ends.

use std::collections::BTreeMap;

use dagre::{
    EdgeLabel, LayoutOptions, NodeLabel,
    graph::{Graph, GraphOptions},
};
use serde::Serialize;

/// Beyond this, a drawing is thousands of pixels wide and takes seconds to lay out.
const MOST_EDGES: usize = 300;
const NODE_WIDTH: f64 = 54.0;
const NODE_GAP: f64 = 14.0;

/// Heads such as `9.6`, and edges such as `a8.h6->a9.h9<q>`, `m0->logits` or `8.6->9.9<q>`, each with
/// the change when it is patched. They are laid out only if a page is written.
#[derive(Clone, Debug)]
pub(super) struct Diagram(pub Vec<(String, f64)>);

impl Serialize for Diagram {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Layout::of(&self.0).serialize(serializer)
    }
}

#[derive(Serialize)]
struct Layout<'a> {
    node_width: f64,
    nodes: Vec<Node<'a>>,
    /// The strongest first.
    edges: Vec<Edge<'a>>,
    /// The number of edges that are too weak to be drawn.
    left_out: usize,
}

#[derive(Serialize)]
struct Node<'a> {
    name: &'a str,
    text: String,
    /// Counted from the bottom, without the layers that have no node.
    row: usize,
    x: f64,
    is_member: bool,
    change: f64,
}

#[derive(Serialize)]
struct Edge<'a> {
    name: &'a str,
    change: f64,
    /// The sender's and the receiver's places among the nodes.
    from: usize,
    to: usize,
    /// `q`, `k` or `v`, if the receiver is a head.
    input: Option<&'a str>,
    /// Its `x` in each row between its ends, from the bottom.
    via: Vec<f64>,
}

/// How late in the model a node comes, and what its box says. An MLP follows the heads of its layer.
fn depth_and_text(name: &str) -> (usize, String) {
    let mut numbers = name.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse::<usize>);
    match (numbers.next(), numbers.next()) {
        (Some(layer), Some(head)) => (2 * layer + 1, format!("{layer}.{head}")),
        (Some(layer), None) => (2 * layer + 2, format!("MLP {layer}")),
        _ => (if name == "input" { 0 } else { usize::MAX }, name.into()),
    }
}

impl<'a> Layout<'a> {
    fn of(members: &'a [(String, f64)]) -> Self {
        let (mut edges, heads): (Vec<_>, Vec<_>) =
            members.iter().partition(|(name, _)| name.contains("->"));
        // Edges that were not measured come last, in the circuit's own order.
        let strength = |change: f64| if change.is_nan() { -1.0 } else { change.abs() };
        edges.sort_by(|a, b| strength(b.1).total_cmp(&strength(a.1)));
        let left_out = edges.len().saturating_sub(MOST_EDGES);

        let mut layout = Self { node_width: NODE_WIDTH, nodes: vec![], edges: vec![], left_out };
        let mut numbers = BTreeMap::new();
        let mut add_node = |name: &'a str, change: Option<f64>| {
            *numbers.entry(name).or_insert_with(|| {
                let (row, text) = depth_and_text(name);
                let (is_member, change) = (change.is_some(), change.unwrap_or(0.0));
                layout.nodes.push(Node { name, text, row, x: 0.0, is_member, change });
                layout.nodes.len() - 1
            })
        };
        for (name, change) in heads {
            add_node(name, Some(*change));
        }
        for &(ref name, change) in edges.into_iter().take(MOST_EDGES) {
            let Some((from, to)) = name.split_once("->") else { continue };
            let (to, input) = match to.trim_end_matches('>').split_once('<') {
                Some((head, input)) => (head, Some(input)),
                None => (to, None),
            };
            let [from, to] = [from, to].map(|end| add_node(end, None));
            layout.edges.push(Edge { name, change, from, to, input, via: Vec::new() });
        }

        let mut depths: Vec<usize> = layout.nodes.iter().map(|node| node.row).collect();
        depths.sort_unstable();
        depths.dedup();
        for node in &mut layout.nodes {
            node.row = depths.partition_point(|&depth| depth < node.row);
        }
        if layout.edges.is_empty() {
            layout.line_up(depths.len());
        } else {
            layout.place(depths.len());
        }
        layout
    }

    /// Without edges, each row simply lists its nodes from the left.
    fn line_up(&mut self, rows: usize) {
        let mut next = vec![NODE_WIDTH / 2.0; rows];
        for node in &mut self.nodes {
            node.x = next[node.row];
            next[node.row] += NODE_WIDTH + NODE_GAP;
        }
    }

    /// Sets every `x` and `via`.
    fn place(&mut self, rows: usize) {
        let mut graph =
            Graph::with_options(GraphOptions { multigraph: true, ..Default::default() });
        let size = |width| Some(NodeLabel { width, height: 1.0, ..Default::default() });
        let rising = |rows: usize| Some(EdgeLabel { minlen: rows as i32, ..Default::default() });
        for number in 0..self.nodes.len() {
            graph.set_node(number.to_string(), size(NODE_WIDTH));
        }
        // Dagre makes every edge as short as it may be, which puts its ends in their rows. Parts that
        // no edge joins are held level by an unseen spine, to which each dead end is tied.
        let spine = |row: usize| format!("spine {row}");
        for row in 0..=rows {
            graph.set_node(spine(row), size(0.0));
        }
        for row in 0..rows {
            graph.set_edge(spine(row), spine(row + 1), rising(1), None);
        }
        for (number, node) in self.nodes.iter().enumerate() {
            if self.edges.iter().all(|edge| edge.from != number) {
                graph.set_edge(number.to_string(), spine(node.row + 1), rising(1), None);
            }
        }
        for Edge { name, from, to, .. } in &self.edges {
            let rise = self.nodes[*to].row.saturating_sub(self.nodes[*from].row).max(1);
            graph.set_edge(from.to_string(), to.to_string(), rising(rise), Some(name));
        }

        let spacing = LayoutOptions { nodesep: NODE_GAP, edgesep: 6.0, ..Default::default() };
        dagre::layout(&mut graph, Some(spacing));

        for (number, node) in self.nodes.iter_mut().enumerate() {
            node.x = graph.node(&number.to_string()).and_then(|placed| placed.x).unwrap_or(0.0);
        }
        for Edge { name, from, to, via, .. } in &mut self.edges {
            let placed = graph.edge(&from.to_string(), &to.to_string(), Some(name));
            // Between its two ends, an edge's points lie by turns between two rows and in a row.
            let points =
                placed.and_then(|edge| edge.points.split_last()).map_or(&[][..], |it| it.1);
            *via = points.iter().skip(2).step_by(2).map(|point| point.x).collect();
        }
    }
}
