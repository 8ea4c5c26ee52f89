//! The names of nodes and edges, which are those of the EAP-IG library, and Graphviz.

use std::{cmp::Ordering, fmt::Write};

use super::{Circuit, Level, ends};
use crate::{
    Error, Result,
    edges::{EdgeGraph, Receiver, Sender},
    weights::Qkv,
};

pub(super) fn sender_name(sender: Sender) -> String {
    match sender {
        Sender::Head { layer, head } => format!("a{layer}.h{head}"),
        Sender::Mlp(layer) => format!("m{layer}"),
        Sender::Ple(layer) => format!("e{layer}"),
        _ => "input".into(),
    }
}

/// The name of the node that a receiver belongs to. A head's three receivers share one.
pub(super) fn node_name(receiver: Receiver) -> String {
    match receiver {
        Receiver::Head { layer, head, .. } => sender_name(Sender::Head { layer, head }),
        Receiver::Mlp(layer) => sender_name(Sender::Mlp(layer)),
        Receiver::Ple(layer) => sender_name(Sender::Ple(layer)),
        _ => "logits".into(),
    }
}

pub(super) fn letter(input: Qkv) -> &'static str {
    match input {
        Qkv::Query => "q",
        Qkv::Key => "k",
        Qkv::Value => "v",
    }
}

pub(super) fn edge_name(sender: Sender, receiver: Receiver) -> String {
    let nodes = format!("{}->{}", sender_name(sender), node_name(receiver));
    match receiver {
        Receiver::Head { input, .. } => format!("{nodes}<{}>", letter(input)),
        _ => nodes,
    }
}

fn parse_sender(name: &str) -> Option<Sender> {
    let name = name.trim();
    if name == "input" {
        return Some(Sender::Embed);
    }
    if let Some(layer) = name.strip_prefix('m') {
        return Some(Sender::Mlp(layer.parse().ok()?));
    }
    if let Some(layer) = name.strip_prefix('e') {
        return Some(Sender::Ple(layer.parse().ok()?));
    }
    let (layer, head) = name.strip_prefix('a')?.split_once(".h")?;
    Some(Sender::Head { layer: layer.parse().ok()?, head: head.parse().ok()? })
}

fn parse_receiver(name: &str) -> Option<Receiver> {
    let name = name.trim();
    if name == "logits" {
        return Some(Receiver::Logits);
    }
    if let Some(layer) = name.strip_prefix('m') {
        return Some(Receiver::Mlp(layer.parse().ok()?));
    }
    if let Some(layer) = name.strip_prefix('e') {
        return Some(Receiver::Ple(layer.parse().ok()?));
    }
    let (node, input) = name.strip_suffix('>')?.split_once('<')?;
    let input = Qkv::ALL.into_iter().find(|&known| letter(known) == input)?;
    let Sender::Head { layer, head } = parse_sender(node)? else { return None };
    Some(Receiver::Head { layer, head, input })
}

pub(super) fn parse_edge(graph: &EdgeGraph, name: &str) -> Result<usize> {
    let find = || {
        let (sender, receiver) = name.split_once("->")?;
        graph.edge(parse_sender(sender)?, parse_receiver(receiver)?)
    };
    find().ok_or_else(|| {
        Error::Input(format!(
            "this model has no edge {name:?}; edges run forward, and are named like \
             a0.h1->a1.h0<q>, input->m0 and m0->logits"
        ))
    })
}

impl Circuit {
    pub(super) fn name(&self, member: usize) -> String {
        match self.level {
            Level::Heads => format!("{}.{}", self.head(member).0, self.head(member).1),
            Level::Edges => {
                let (sender, receiver) = ends(&self.graph, member);
                edge_name(sender, receiver)
            }
        }
    }

    /// The circuit in Graphviz's language. A member is blue if its [score](Self::members) is
    /// negative, red if it is positive, and grey if it has none. Heads are
    /// drawn by layer, without edges, since such a circuit keeps all of theirs.
    pub fn to_dot(&self) -> String {
        let mut dot =
            String::from("digraph circuit {\n  rankdir=BT;\n  node [shape=box, style=rounded];\n");
        dot += "  label=\"Colours and widths show scores, which are estimates unless ACDC made them\";\n";
        let largest =
            self.members().fold(f64::MIN_POSITIVE, |most, (_, score)| most.max(score.abs()));
        let mut layers = std::collections::BTreeMap::<usize, String>::new();
        // Writing to a string cannot fail.
        for &member in &self.members {
            let score = self.scores[member];
            let colour = match score.partial_cmp(&0.0) {
                Some(Ordering::Greater) => "#b2182b",
                Some(Ordering::Less) => "#2166ac",
                _ => "#777777",
            };
            let style =
                format!("color=\"{colour}\", penwidth={:.2}", 0.5 + 4.0 * score.abs() / largest);
            if self.level == Level::Heads {
                let _ = write!(
                    layers.entry(self.head(member).0).or_default(),
                    " \"{}\" [{style}];",
                    self.name(member)
                );
                continue;
            }
            let (sender, receiver) = ends(&self.graph, member);
            let from = sender_name(sender);
            let to = node_name(receiver);
            let label =
                if let Receiver::Head { input, .. } = receiver { letter(input) } else { "" };
            let _ = writeln!(dot, "  \"{from}\" -> \"{to}\" [{style}, label=\"{label}\"];");
        }
        let mut below = None;
        for (layer, heads) in layers {
            let _ = writeln!(dot, "  {{ rank=same; \"layer {layer}\" [shape=plain];{heads} }}");
            if let Some(below) = below.replace(layer) {
                let _ = writeln!(dot, "  \"layer {below}\" -> \"layer {layer}\";");
            }
        }
        dot + "}\n"
    }
}
