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

/// The memory for the senders' gaps of the positions that are scored together.
const GAP_BYTES: usize = 32 << 20;
/// However large the model, this many are.
const LEAST_POSITIONS: usize = 24;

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
    let position_bytes = graph.senders() * graph.dims.d_model * size_of::<f32>();
    let most = (GAP_BYTES / position_bytes).max(LEAST_POSITIONS);
    let mut scorer = Scorer { model, graph, gaps: Matrix::default(), grads: Matrix::default() };
    experiment.drive(graph.edges(), [].iter(), sent, |chunk, figures| {
        let mut sums = vec![vec![0.0; graph.edges()]; chunk.len()];
        let wanted = Wanted { sites: &sites, receivers: true };
        integrate(chunk, figures.engine, steps, wanted, |batch| {
            let mut groups = vec![Vec::new()];
            for (found, at) in &batch {
                let Some(donor) = chunk.donor(*at) else { continue };
                let place =
                    |position| Place { at: *at, own: chunk.trace(*at), donor, found, position };
                // Before the prompts differ, there is no gap.
                let places: Vec<_> = (chunk.shared(*at)..donor.tokens().len()).map(place).collect();
                // A pair is cut in the same way whatever is beside it, and so keeps its bits.
                for piece in places.chunks(most) {
                    match groups.last_mut().filter(|group| group.len() + piece.len() <= most) {
                        Some(group) => group.extend(piece),
                        None => groups.push(piece.to_vec()),
                    }
                }
            }
            for group in groups.iter().filter(|group| !group.is_empty()) {
                for (at, scores) in scorer.scores(group) {
                    model.kernels.add_scaled(&mut sums[at], 1.0 / steps as f32, &scores);
                }
            }
        })?;
        chunk
            .pairs(graph.edges())
            .for_each(|(edge, at)| figures.shift(edge, at, sums[at][edge].into()));
        Ok(())
    })
}

/// One position of the pair `at`.
#[derive(Clone, Copy)]
struct Place<'a> {
    at: usize,
    own: &'a Trace,
    donor: &'a Trace,
    found: &'a Found,
    position: usize,
}

struct Scorer<'a> {
    model: &'a Model,
    graph: &'a Graph,
    /// A row for each sender, with the places side by side.
    gaps: Matrix,
    /// Likewise, for each of one layer's receivers.
    grads: Matrix,
}

impl Scorer<'_> {
    /// For each pair among `places` and each edge, the sender's gap times the receiver's gradient,
    /// summed over the pair's places. A layer's edges are one matrix product for each pair.
    fn scores(&mut self, places: &[Place]) -> Vec<(usize, Vec<f32>)> {
        let Self { model, graph, gaps, grads } = self;
        let (width, mut end) = (graph.dims.d_model, 0);
        let mut pairs: Vec<(usize, Range<usize>, Vec<f32>)> = Vec::new();
        for own in places.chunk_by(|a, b| a.at == b.at) {
            end += own.len() * width;
            pairs.push((own[0].at, end - own.len() * width..end, Vec::new()));
        }
        gaps.reshape(graph.senders(), end);
        gaps.for_each_row(|sender, out| gap(model, graph.sender(sender), places, out));
        for layer in 0..=graph.dims.layers {
            let receivers = graph.ports(layer, 0).start..=graph.mlp(layer).min(graph.logits());
            grads.reshape(receivers.clone().count(), end);
            grads.for_each_row(|row, out| {
                gradient(model, graph.receiver(receivers.start() + row), places, out);
            });
            let senders = graph.edges_into(*receivers.end()).len();
            pairs.par_iter_mut().for_each(|(_, columns, scores)| {
                let weights = grads.weights().outputs(columns.clone()).transposed();
                let own = |sender| &gaps.row(sender)[columns.clone()];
                let dots = model.kernels.affine(senders, own, weights, None);
                for (column, receiver) in receivers.clone().enumerate() {
                    let senders = graph.edges_into(receiver).len();
                    scores.extend(dots.iter().take(senders).map(|row| row[column]));
                }
            });
        }
        pairs.into_iter().map(|(at, _, scores)| (at, scores)).collect()
    }
}

/// What a node adds to the stream on the donor's prompt, less what it adds on its own.
fn gap(model: &Model, sender: Node, places: &[Place], out: &mut [f32]) {
    let (dims, kernels) = (model.dims(), &model.kernels);
    let (site, columns) = match sender {
        Node::Head(layer, head) => (Z.at(layer), dims.columns(head)),
        Node::Mlp(layer) => (MlpOut.at(layer), 0..dims.d_model),
        Node::Input | Node::Logits => (ResidPre.at(0), 0..dims.d_model),
    };
    let mut gap = Matrix::from_fn(places.len(), columns.len(), |row, gap| {
        let Place { own, donor, position, .. } = places[row];
        let [theirs, ours] = [donor, own].map(|trace| {
            &trace.stored(site).expect("senders are traced").row(position)[columns.clone()]
        });
        gap.copy_from_slice(theirs);
        kernels.add_scaled(gap, -1.0, ours);
    });
    if let Node::Head(layer, _) = sender {
        gap = kernels.times(&gap, model.parts.blocks[layer].attn_out.rows(columns));
    }
    out.chunks_mut(dims.d_model).zip(gap.iter()).for_each(|(out, gap)| out.copy_from_slice(gap));
}

/// The gradient of the stream as one receiver reads it.
fn gradient(model: &Model, receiver: (Node, Option<usize>), places: &[Place], out: &mut [f32]) {
    let (dims, kernels) = (model.dims(), &model.kernels);
    let rows = places.iter().zip(out.chunks_mut(dims.d_model));
    if let (Node::Head(layer, head), Some(which)) = receiver {
        let (block, own) = (&model.parts.blocks[layer], dims.columns(head));
        let grad = |row: usize| {
            let Place { found, position, .. } = places[row];
            &found.tables[3 * layer + which].row(position)[own.clone()]
        };
        let weights = block.qkv[which].weights().outputs(own.clone()).transposed();
        let normed = kernels.affine(places.len(), grad, weights, None);
        for ((Place { found, position, .. }, out), normed) in rows.zip(normed.iter()) {
            out.copy_from_slice(normed);
            kernels.normalize_back(&block.attn_norm, found.streams[layer].row(*position), out);
        }
        return;
    }
    for (Place { found, position, .. }, out) in rows {
        let table = match receiver.0 {
            Node::Mlp(layer) => &found.mlp_inputs[layer],
            _ => &found.tables[3 * dims.layers],
        };
        out.copy_from_slice(table.row(*position));
    }
}
