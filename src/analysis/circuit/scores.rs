//! Every head's or edge's estimated effect: EAP, and with several steps EAP-IG.
//!
//! ```text
//! difference(sender)  = what it adds to the stream on the donor − what it adds on the prompt
//! gradient(receiver)  = of the metric, with respect to the stream as that receiver alone reads it
//! score(edge)         = Σ over positions of difference(sender) · gradient(receiver)
//! ```

use std::{collections::BinaryHeap, ops::Range};

use rayon::prelude::*;

use super::{Circuit, Level, measure::check_edge_source};
use crate::analysis::vectors::SameLength;
use crate::{
    Activations, Chunk, Error, Experiment, GridLayout, Measurements, Result, Site, SiteGradients,
    SiteKind::*,
    Trace,
    analysis::{
        estimate,
        estimate::{gradient_needs, integrate},
        tokens::through_norm,
    },
    edges::{EdgeGraph, Receiver, Sender},
    kernels::{Matrix, Norm},
};

/// Every head or edge, with its score estimated as by [`estimate`] in `steps` steps.
///
/// Heads are in order of their scores' size. Edges are in the order in which a greedy search takes
/// them: always the strongest that leads into what has been taken, starting from the logits.
///
/// # Errors
/// As for [`estimate`], and if a score is not finite.
pub fn rank(experiment: &Experiment, level: Level, steps: usize) -> Result<Circuit> {
    let mut circuit = Circuit::whole(experiment.model(), level)?;
    let experiment = experiment.clone().per_prompt(false);
    let estimates = match level {
        Level::Heads => {
            estimate(&experiment, &experiment.grid(&GridLayout::sites(Z))?.cells, steps)?
        }
        Level::Edges => estimate_edges(&experiment, &circuit.graph, steps)?,
    };
    circuit.scores = estimates.effects().collect();
    if !circuit.scores.iter().all(|score| score.is_finite()) {
        return Err(Error::NotFinite("an estimate".into()));
    }
    match level {
        Level::Heads => circuit.sort(),
        Level::Edges => circuit.members = greedy(&circuit.graph, &circuit.scores),
    }
    Ok(circuit)
}

fn greedy(graph: &EdgeGraph, scores: &[f64]) -> Vec<usize> {
    // Sizes are not negative, so their bits sort as they do.
    let candidates_into =
        |receiver| graph.edges_into(receiver).map(|edge| (scores[edge].abs().to_bits(), edge));
    let mut candidates: BinaryHeap<_> = candidates_into(Receiver::Logits).collect();
    let mut is_reached = vec![false; graph.senders().len()];
    let mut opened = std::collections::HashSet::new();
    let mut order = Vec::new();
    while let Some((_, edge)) = candidates.pop() {
        order.push(edge);
        let (sender, receiver) = super::ends(graph, edge);
        if std::mem::replace(&mut is_reached[edge - graph.edges_into(receiver).start], true) {
            continue;
        }
        // Heads that share keys and values have those receivers in common.
        for input in graph.inputs_of(sender).into_iter().filter(|&input| opened.insert(input)) {
            candidates.extend(candidates_into(input));
        }
    }
    order
}

/// The memory for the senders' differences at the positions that are scored together.
const DIFFERENCE_BYTES: usize = 32 << 20;
/// However large the model, this many positions are scored together.
const LEAST_POSITIONS: usize = 24;

/// The positions that are scored together. That decides a sum's order, so no budget may change it.
fn most_positions(graph: &EdgeGraph) -> usize {
    let position_bytes = graph.senders().len() * graph.dims().d_model * size_of::<f32>();
    (DIFFERENCE_BYTES / position_bytes).max(LEAST_POSITIONS)
}

fn estimate_edges(
    experiment: &Experiment,
    graph: &EdgeGraph,
    steps: usize,
) -> Result<Measurements> {
    check_edge_source(experiment)?;
    let model = experiment.model();
    let mut sent: Vec<_> = graph.senders().iter().map(|&sender| site_sent(sender)).collect();
    sent.dedup();
    let before_norms = (0..model.dims().layers).map(|layer| AttnRaw.at(layer));
    sent.extend(before_norms.filter(|&site| model.has_site(site)));
    let mut received: Vec<_> = graph.receivers().iter().map(|&to| site_received(to)).collect();
    received.dedup();
    received.extend([AttnGate, Decay, Strength].into_iter().flat_map(|it| model.sites_of(it)));

    let needs = gradient_needs(experiment, graph.edges(), steps, &sent, &received)?;
    let longest = experiment.task().iter().map(|example| example.clean.len()).max().unwrap_or(0);
    // Beside every sender's difference there is a layer's gradients, and scores for each stretch.
    let nodes = graph.senders().len() + 3 * model.dims().heads + 1;
    let positions = most_positions(graph).min(2 * longest * experiment.task().len());
    let bytes = Matrix::bytes_for(nodes, positions * model.dims().d_model);
    let needs = needs.source_sites(sent).holding_bytes(bytes);
    // The layers between an edge's ends may scale the stream.
    let is_scaled = model.blocks().iter().any(|block| block.scale() != 1.0);
    let carried = |edge: usize| {
        let Some((sender, receiver)) = graph.ends(edge).filter(|_| is_scaled) else { return 1.0 };
        let last = site_received(receiver).layer().unwrap_or(model.dims().layers);
        model.carried(site_sent(sender).layer().unwrap_or(0)..last)
    };
    experiment.exactly().measure_with(&needs, |chunk, scores| {
        let _differences = model.reserve("the scores of the edges", bytes)?;
        let mut sums = EdgeSums::new(chunk, graph, steps);
        integrate(chunk, steps, &received, &[], |prompt, trace, gradients| {
            // Before the two prompts differ, no sender's output does.
            let positions = prompt.shared_with_donor()..trace.tokens().len();
            sums.add(prompt.index(), positions, trace, &gradients)
        })?;
        sums.flush()?;
        for &edge in scores.cells() {
            for (prompt, sums) in sums.by_prompt.iter().enumerate() {
                scores.add(edge, prompt, f64::from(sums[edge]) * carried(edge))?;
            }
        }
        Ok(())
    })
}

/// The site that holds a sender's output, or for a head its `z`.
fn site_sent(sender: Sender) -> Site {
    match sender {
        Sender::Head { layer, .. } => Z.at(layer),
        Sender::Mlp(layer) => MlpOut.at(layer),
        Sender::Ple(layer) => PleOut.at(layer),
        _ => ResidPre.at(0),
    }
}

/// The site whose gradient belongs to a receiver and to no other reader of the stream.
fn site_received(receiver: Receiver) -> Site {
    match receiver {
        Receiver::Head { layer, input, .. } => input.kind().at(layer),
        Receiver::Mlp(layer) => MlpIn.at(layer),
        Receiver::Ple(layer) => PleIn.at(layer),
        _ => Final.at(0),
    }
}

/// Some positions of one prompt at one step, with the gradients there.
struct Stretch {
    prompt: usize,
    positions: Range<usize>,
    gradients: SiteGradients,
    /// Each layer's input at that step.
    streams: Vec<Activations>,
}

/// Sums the edges' scores on a chunk. Stretches wait until there are enough for large products.
struct EdgeSums<'a> {
    chunk: &'a Chunk<'a>,
    graph: &'a EdgeGraph,
    step_weight: f32,
    most_positions: usize,
    waiting: Vec<Stretch>,
    /// By prompt, then edge.
    by_prompt: Vec<Vec<f32>>,
}

impl<'a> EdgeSums<'a> {
    fn new(chunk: &'a Chunk<'a>, graph: &'a EdgeGraph, steps: usize) -> Self {
        Self {
            chunk,
            graph,
            step_weight: 1.0 / steps as f32,
            most_positions: most_positions(graph),
            waiting: Vec::new(),
            by_prompt: vec![vec![0.0; graph.edges()]; chunk.prompts().len()],
        }
    }

    fn add(
        &mut self,
        prompt: usize,
        positions: Range<usize>,
        trace: &Trace,
        gradients: &SiteGradients,
    ) -> Result<()> {
        let inputs = (0..self.graph.dims().layers).map(|layer| ResidPre.at(layer));
        let streams: Vec<_> =
            inputs.map(|site| trace.activations(site).cloned()).collect::<Result<_>>()?;
        // A prompt is cut in the same way whatever is beside it, and so keeps its bits.
        for start in positions.clone().step_by(self.most_positions) {
            let positions = start..positions.end.min(start + self.most_positions);
            if self.rows().count() + positions.len() > self.most_positions {
                self.flush()?;
            }
            let gradients = gradients.clone();
            self.waiting.push(Stretch { prompt, positions, gradients, streams: streams.clone() });
        }
        Ok(())
    }

    /// Each waiting position, with its stretch.
    fn rows(&self) -> impl Iterator<Item = (&Stretch, usize)> {
        let stretches = self.waiting.iter();
        stretches.flat_map(|stretch| stretch.positions.clone().map(move |row| (stretch, row)))
    }

    /// Scores what is waiting. A layer's edges are one matrix product for each stretch.
    fn flush(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let graph = self.graph;
        let kernels = self.chunk.model().kernels();
        let mut spans = Vec::new();
        let mut end = 0;
        for stretch in &self.waiting {
            let start = end;
            end += stretch.positions.len() * graph.dims().d_model;
            spans.push(start..end);
        }
        let differences = side_by_side(graph.senders(), end, |sender| self.difference(sender))?;

        let mut scores = vec![Vec::with_capacity(graph.edges()); spans.len()];
        let layer_of = |receiver: &Receiver| site_received(*receiver).layer();
        for receivers in graph.receivers().chunk_by(|a, b| layer_of(a) == layer_of(b)) {
            let gradients = side_by_side(receivers, end, |receiver| self.gradient(receiver))?;
            let sender_counts = receivers.iter().map(|&receiver| graph.edges_into(receiver).len());
            let senders = sender_counts.clone().max().unwrap_or(0);
            scores.par_iter_mut().zip(&spans).try_for_each(|(scores, span)| -> Result<()> {
                let rows = differences.iter().take(senders).map(|row| &row[span.clone()]);
                let weights = gradients.weights().slice_outputs(span.clone())?.transposed();
                let dots = kernels.multiply_rows(rows, weights, None)?;
                for (receiver, senders) in sender_counts.clone().enumerate() {
                    scores.extend(dots.iter().take(senders).map(|row| row[receiver]));
                }
                Ok(())
            })?;
        }
        for (stretch, scores) in self.waiting.drain(..).zip(scores) {
            kernels.add_times(&mut self.by_prompt[stretch.prompt], self.step_weight, &scores);
        }
        Ok(())
    }

    /// For each waiting position, what a sender adds to the stream on the donor's prompt, less what
    /// it adds on the prompt itself.
    fn difference(&self, sender: Sender) -> Result<Matrix> {
        let model = self.chunk.model();
        if let Sender::Head { layer, head } = sender
            && let Some(norm) = model.block(layer)?.attention().norm_after()
        {
            return self.difference_under_norm(layer, head, norm);
        }
        let site = site_sent(sender);
        let columns = match sender {
            Sender::Head { head, .. } => site.columns(model.dims(), head),
            _ => 0..model.dims().d_model,
        };
        let mut difference = Matrix::zeros(self.rows().count(), columns.len());
        for ((stretch, position), row) in self.rows().zip(difference.rows_mut()) {
            let prompt = &self.chunk.prompts()[stretch.prompt];
            let donor = super::measure::donor_of(prompt)?;
            row.copy_from_slice(&donor.activations(site)?[position][columns.clone()]);
            let unchanged = &prompt.trace().activations(site)?[position][columns.clone()];
            model.kernels().add_times(row, -1.0, unchanged);
        }
        let Sender::Head { layer, .. } = sender else { return Ok(difference) };
        let w_o = model.block(layer)?.attention().output().weights().slice_inputs(columns)?;
        model.kernels().multiply(&difference, w_o)
    }

    /// The same for a head under a norm after attention. As in edge patching, each prompt's term has
    /// the scale that the norm had in its own run, and the head's share of the output's bias.
    fn difference_under_norm(&self, layer: usize, head: usize, norm: &Norm) -> Result<Matrix> {
        let model = self.chunk.model();
        let kernels = model.kernels();
        let dims = model.dims().of_layer(layer);
        let columns = dims.columns(head);
        let mut of_z = Matrix::zeros(self.rows().count(), columns.len());
        let mut of_scale = vec![0.0; of_z.rows()];
        for (row, (stretch, position)) in self.rows().enumerate() {
            let prompt = &self.chunk.prompts()[stretch.prompt];
            for (trace, sign) in [(super::measure::donor_of(prompt)?, 1.0), (prompt.trace(), -1.0)]
            {
                let output = &trace.activations(AttnRaw.at(layer))?[position];
                let scale = sign * kernels.scale_of_norm(norm, output)?;
                let z = &trace.activations(Z.at(layer))?[position][columns.clone()];
                kernels.add_times(&mut of_z[row], scale, z);
                of_scale[row] += scale;
            }
        }
        let w_o = model.block(layer)?.attention().output();
        let mut difference = kernels.multiply(&of_z, w_o.weights().slice_inputs(columns)?)?;
        if let Some(bias) = w_o.bias() {
            let heads = dims.heads as f32;
            difference.for_each_row(|row, out| kernels.add_times(out, of_scale[row] / heads, bias));
        }
        Ok(through_norm(Some(norm), difference))
    }

    /// For each waiting position, the gradient of the stream as one receiver reads it.
    fn gradient(&self, receiver: Receiver) -> Result<Matrix> {
        let model = self.chunk.model();
        let at = |site: Site| {
            self.rows().map(move |(stretch, position)| {
                stretch.gradients.row(site, position).expect("every receiver's site was asked for")
            })
        };
        let Receiver::Head { layer, head, input } = receiver else {
            return Matrix::stack(model.dims().d_model, at(site_received(receiver)));
        };
        // A head's gradient goes back through its own part of each projection, and then the norm.
        let attention = model.block(layer)?.attention();
        let mut parts = attention.fed_by(input).map(|(kind, projection)| {
            let columns = kind.at(layer).columns(model.dims(), head);
            let weights = projection.weights().slice_outputs(columns.clone())?;
            let of_head = at(kind.at(layer)).map(|row| &row[columns.clone()]);
            model.kernels().multiply_rows(of_head, weights.transposed(), None)
        });
        let mut gradient = parts.next().expect("a receiver feeds a projection")?;
        parts.try_for_each(|part| gradient.add_matrix(&part?))?;
        if let Some(norm) = attention.norm_before() {
            for ((stretch, position), row) in self.rows().zip(gradient.rows_mut()) {
                model.kernels().norm_backward(norm, &stretch.streams[layer][position], row)?;
            }
        }
        Ok(gradient)
    }
}

/// A row of `width` values for each node, which holds the rows of that node's matrix side by side.
fn side_by_side<Node: Copy + Sync>(
    nodes: &[Node],
    width: usize,
    matrix_of: impl Fn(Node) -> Result<Matrix> + Sync,
) -> Result<Matrix> {
    let mut joined = Matrix::zeros(nodes.len(), width);
    joined.rows_mut().into_par_iter().zip(nodes).try_for_each(|(out, &node)| -> Result<()> {
        let matrix = matrix_of(node)?;
        for (out, row) in out.chunks_mut(matrix.columns()).zip(matrix.iter()) {
            out.copy_from_slice(row);
        }
        Ok(())
    })?;
    Ok(joined)
}
