//! A set of patched edges, in the form that the forward pass wants. `pass/edges.rs` applies it.

use super::{
    graph::{EdgeGraph, Receiver, Sender},
    keep::Keep,
};
use crate::{Model, Result, Site, SiteKind::*, error::ensure};

/// Which edges carry another prompt's terms. See [`Run::patch_edges`](crate::Run::patch_edges).
///
/// ```
/// use residuum::{Model, Run, edges::{EdgeGraph, EdgePatch}};
///
/// # let model = Model::load("tests/reference/tiny/gpt2-relu")?;
/// let graph = EdgeGraph::new(&model)?;
/// let clean = model.trace(&[5, 17, 42])?;
/// let corrupt = model.record(Run::new(&[6, 18, 42]), &EdgePatch::donor_keeps(&model))?;
///
/// // With no edge kept, the clean prompt gives the corrupt one's logits.
/// let patch = EdgePatch::keeping(&graph, &vec![false; graph.edges()])?;
/// let output = model.run(Run::resume(&clean).patch_edges(&patch, &corrupt))?;
/// assert_eq!(output.logits().as_slice(), model.logits(&[6, 18, 42])?);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct EdgePatch {
    graph: EdgeGraph,
    /// By receiver; nothing for one whose edges are all kept.
    inputs: Vec<Option<ReceiverInput>>,
    /// By sender: whether any input is corrected by it.
    is_used: Vec<bool>,
}

/// How one receiver's stream is put together.
#[derive(Clone, Debug)]
pub(in crate::engine) struct ReceiverInput {
    /// Whether it starts as the donor's stream, because most of its edges are patched.
    pub starts_from_donor: bool,
    /// The senders, by index, whose terms are then swapped for those of the other prompt.
    pub swapped: Vec<usize>,
}

impl EdgePatch {
    /// Patches every edge but those for which `kept` is true.
    ///
    /// # Errors
    /// If `kept` has not one entry for each edge.
    pub fn keeping(graph: &EdgeGraph, kept: &[bool]) -> Result<Self> {
        ensure!(
            kept.len() == graph.edges(),
            "there are {} edges, not {}",
            graph.edges(),
            kept.len()
        );
        let mut is_used = vec![false; graph.senders().len()];
        let mut inputs = Vec::new();
        for &receiver in graph.receivers() {
            let kept = &kept[graph.edges_into(receiver)];
            let starts_from_donor = 2 * kept.iter().filter(|&&kept| kept).count() < kept.len();
            let senders = 0..kept.len();
            let swapped: Vec<_> =
                senders.filter(|&sender| kept[sender] == starts_from_donor).collect();
            for &sender in &swapped {
                is_used[sender] = true;
            }
            let is_patched = starts_from_donor || !swapped.is_empty();
            inputs.push(is_patched.then_some(ReceiverInput { starts_from_donor, swapped }));
        }
        Ok(Self { graph: graph.clone(), inputs, is_used })
    }

    /// The sites that are read from the other prompt.
    pub fn donor_sites(model: &Model) -> Vec<Site> {
        let mut sites = model.all_sites();
        sites.retain(|site| {
            let is_stream = matches!(site.kind, ResidPre | ResidMid | ResidLate | Final);
            is_stream
                || (Q..=Strength).contains(&site.kind)
                || matches!(site.kind, Z | AttnRaw | MlpOut | PleOut)
        });
        sites
    }

    /// What the other prompt's trace must keep.
    pub fn donor_keeps(model: &Model) -> Keep {
        Keep::only(Self::donor_sites(model))
    }

    pub(in crate::engine) fn graph(&self) -> &EdgeGraph {
        &self.graph
    }

    pub(in crate::engine) fn input(&self, receiver: Receiver) -> Option<&ReceiverInput> {
        self.inputs[self.graph.receiver_index(receiver)?].as_ref()
    }

    pub(in crate::engine) fn uses(&self, sender: Sender) -> bool {
        self.graph.sender_index(sender).is_some_and(|index| self.is_used[index])
    }

    /// How many senders' differences a pass keeps for each position.
    pub(in crate::engine) fn senders_used(&self) -> usize {
        self.is_used.iter().filter(|&&is_used| is_used).count()
    }
}
