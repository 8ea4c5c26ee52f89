//! Every head's or edge's estimated effect: EAP, and with several steps EAP-IG.

use std::{collections::BinaryHeap, ops::Range};

use rayon::prelude::*;

use super::{Circuit, Level, measure::check_edge_source};
use crate::{
    At, Error, Experiment, Measurements, Model, Result, Site,
    SiteKind::*,
    Trace,
    analysis::{
        estimate,
        estimate::{check_steps, integrate},
    },
    engine::{Found, Graph, Node, Wanted},
    kernels::Matrix,
};

/// Every head or edge, with its score estimated as by [`estimate`] in `steps` steps.
///
/// Heads are in order of their scores' size. Edges are in the order in which a greedy search takes
/// them: always the strongest that leads into what has been taken, starting from the logits.
///
/// # Errors
/// As for [`estimate`], and if a score is not finite.
pub fn rank(experiment: &Experiment, level: Level, steps: usize) -> Result<Circuit> {
    let mut circuit = Circuit::whole(experiment.model, level)?;
    let experiment = experiment.clone().per_prompt(false);
    let found = match level {
        Level::Heads => estimate(&experiment, &experiment.grid(Z, Some(&At::All))?.cells, steps)?,
        Level::Edges => edges(&experiment, &circuit.graph, steps)?,
    };
    circuit.scores = found.cells.iter().map(|cell| cell.mean - found.baseline.mean).collect();
    if !circuit.scores.iter().all(|score| score.is_finite()) {
        return Err(Error::NotFinite("an estimate".into()));
    }
    match level {
        Level::Heads => circuit.sort(),
        Level::Edges => circuit.members = greedy(&circuit.graph, &circuit.scores),
    }
    Ok(circuit)
}

fn greedy(graph: &Graph, scores: &[f64]) -> Vec<usize> {
    // Sizes are not negative, so their bits sort as they do.
    let into =
        |receiver| graph.edges_into(receiver).map(|edge| (scores[edge].abs().to_bits(), edge));
    let (mut open, mut order) = (into(graph.logits()).collect::<BinaryHeap<_>>(), Vec::new());
    let mut reached = vec![false; graph.logits()];
    while let Some((_, edge)) = open.pop() {
        order.push(edge);
        for receiver in graph.inputs_of(graph.ends(edge).0) {
            if !std::mem::replace(&mut reached[receiver], true) {
                open.extend(into(receiver));
            }
        }
    }
    order
}

/// Positions whose senders' gaps are in memory together, on each thread.
const POSITIONS: usize = 24;

fn edges(experiment: &Experiment, graph: &Graph, steps: usize) -> Result<Measurements> {
    check_edge_source(experiment)?;
    check_steps(experiment, steps)?;
    let (model, layers) = (experiment.model, 0..graph.dims.layers);
    let sites: Vec<Site> = layers
        .clone()
        .flat_map(|layer| [Q, K, V].map(|kind| kind.at(layer)))
        .chain([Final.at(0)])
        .collect();
    let sent = layers.flat_map(|layer| [Z.at(layer), MlpOut.at(layer)]).chain([model.stream(0)]);
    experiment.drive(graph.edges(), [].iter(), sent, |chunk, figures| {
        let mut sums = vec![vec![0.0; graph.edges()]; chunk.len()];
        integrate(
            chunk,
            figures.engine,
            steps,
            Wanted { sites: &sites, receivers: true },
            |batch| {
                let mut tasks = Vec::new();
                for (found, at) in &batch {
                    let Some(donor) = chunk.donor(*at) else { continue };
                    let pair = Pair { model, graph, own: chunk.trace(*at), donor, found };
                    // Before the prompts differ, there is no gap.
                    let (first, len) = (chunk.shared(*at), donor.tokens().len());
                    tasks.extend(
                        (first..len)
                            .step_by(POSITIONS)
                            .map(|start| (pair, start..len.min(start + POSITIONS), *at)),
                    );
                }
                let scores: Vec<_> =
                    tasks.par_iter().map(|(pair, positions, _)| pair.scores(positions)).collect();
                for ((.., at), scores) in tasks.iter().zip(scores) {
                    model.kernels.add_scaled(&mut sums[*at], 1.0 / steps as f32, &scores);
                }
            },
        )?;
        chunk
            .pairs(graph.edges())
            .for_each(|(edge, at)| figures.shift(edge, at, sums[at][edge].into()));
        Ok(())
    })
}

#[derive(Clone, Copy)]
struct Pair<'a> {
    model: &'a Model,
    graph: &'a Graph,
    own: &'a Trace,
    donor: &'a Trace,
    found: &'a Found,
}

impl Pair<'_> {
    /// For each edge, its sender's gap times its receiver's gradient, summed over some positions.
    /// With those positions side by side in a row, a layer's edges are one matrix product.
    fn scores(&self, positions: &Range<usize>) -> Vec<f32> {
        let (graph, wide) = (self.graph, positions.len() * self.graph.dims.d_model);
        let gaps =
            Matrix::from_fn(graph.senders(), wide, |sender, out| self.gap(sender, positions, out));
        let (mut scores, mut grads) = (Vec::with_capacity(graph.edges()), Matrix::default());
        for layer in 0..=graph.dims.layers {
            let receivers = graph.ports(layer, 0).start..=graph.mlp(layer).min(graph.logits());
            grads.reshape(receivers.clone().count(), wide);
            grads.for_each_row(|row, out| self.gradient(receivers.start() + row, positions, out));
            let senders = graph.edges_into(*receivers.end()).len();
            let dots = self.model.kernels.affine(
                senders,
                |row| gaps.row(row),
                grads.weights().transposed(),
                None,
            );
            for (column, receiver) in receivers.enumerate() {
                scores.extend(
                    dots.iter().take(graph.edges_into(receiver).len()).map(|row| row[column]),
                );
            }
        }
        scores
    }

    fn gap(&self, sender: usize, positions: &Range<usize>, out: &mut [f32]) {
        let (dims, node) = (&self.graph.dims, self.graph.sender(sender));
        let (site, columns) = match node {
            Node::Head(layer, head) => (Z.at(layer), dims.columns(head)),
            Node::Mlp(layer) => (MlpOut.at(layer), 0..dims.d_model),
            Node::Input | Node::Logits => (ResidPre.at(0), 0..dims.d_model),
        };
        let [theirs, ours] =
            [self.donor, self.own].map(|trace| trace.stored(site).expect("senders are traced"));
        let mut gap = Matrix::from_rows(
            columns.len(),
            positions.clone().map(|at| &theirs.row(at)[columns.clone()]),
        );
        for (at, gap) in positions.clone().zip(gap.rows_mut()) {
            self.model.kernels.add_scaled(gap, -1.0, &ours.row(at)[columns.clone()]);
        }
        if let Node::Head(layer, _) = node {
            gap = self
                .model
                .kernels
                .times(&gap, self.model.parts.blocks[layer].attn_out.rows(columns));
        }
        out.chunks_mut(dims.d_model)
            .zip(gap.iter())
            .for_each(|(out, gap)| out.copy_from_slice(gap));
    }

    /// The gradient of the stream as one receiver reads it.
    fn gradient(&self, receiver: usize, positions: &Range<usize>, out: &mut [f32]) {
        let (dims, kernels, found) = (&self.graph.dims, &self.model.kernels, self.found);
        let rows = positions.clone().zip(out.chunks_mut(dims.d_model));
        let table = match self.graph.receiver(receiver) {
            (Node::Head(layer, head), Some(which)) => {
                let (block, own) = (&self.model.parts.blocks[layer], dims.columns(head));
                let grad =
                    |row| &found.tables[3 * layer + which].row(positions.start + row)[own.clone()];
                let weights = block.qkv[which].weights().outputs(own.clone()).transposed();
                for ((at, out), normed) in
                    rows.zip(kernels.affine(positions.len(), grad, weights, None).iter())
                {
                    out.copy_from_slice(normed);
                    kernels.normalize_back(&block.attn_norm, found.streams[layer].row(at), out);
                }
                return;
            }
            (Node::Mlp(layer), _) => &found.mlp_inputs[layer],
            _ => &found.tables[3 * dims.layers],
        };
        rows.for_each(|(at, out)| out.copy_from_slice(table.row(at)));
    }
}
