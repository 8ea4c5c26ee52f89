//! What a batch's results depend on, worked out backward from what is read.
//!
//! The forward pass finds which rows an intervention reaches; this finds which rows anything
//! looks at. A row is computed only if it is both.

use std::ops::Range;

use super::{Intervention, Run, activations::same_bits};
use crate::{Dims, Model, Site, SiteKind, SiteKind::*};

/// A set of kinds of site, a bit for each.
type Kinds = u16;

const fn bit(kind: SiteKind) -> Kinds {
    1 << kind as u16
}

/// Sites that a trace does not keep unless asked. To change or read one, its row is recomputed.
pub(super) fn transient(kind: SiteKind) -> bool {
    matches!(kind, Pattern | MlpPre | MlpPost)
}

/// One position of one run that may have to be computed.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub run: usize,
    pub position: usize,
}

/// What is known in advance about one slot's sites in one layer.
#[derive(Clone, Copy, Default)]
struct Marks {
    /// Something depends on the value.
    needed: Kinds,
    /// An intervention applies.
    edited: Kinds,
    /// An intervention sets the whole row, so it need not be computed.
    overwritten: Kinds,
    /// A transient site that has to be recomputed even if its inputs are clean.
    forced: Kinds,
}

pub(super) struct Plan<'a> {
    pub dims: &'a Dims,
    pub runs: &'a [Run<'a>],
    /// By run, and by position within a run.
    pub slots: Vec<Slot>,
    /// Each run's first slot, and the positions that its slots stand for.
    spans: Vec<(usize, Range<usize>)>,
    /// By layer, then slot. One more layer holds the final stream.
    marks: Vec<Marks>,
    /// By layer: the sites that any run edits, and that any run reads.
    edited: Vec<Kinds>,
    read: Vec<Kinds>,
}

impl<'a> Plan<'a> {
    /// The positions of a run that may have to be computed: none before its first change, and none
    /// after the last that is read.
    pub fn span(run: &Run) -> Range<usize> {
        let shared = run.base.map_or(0, |base| shared_prefix(base.tokens(), run.tokens));
        let edited = run.edits.iter().flat_map(|edit| edit.positions(run.prompt, shared));
        let reads = run.reads.iter().filter(|(_, positions)| !positions.is_empty());
        let forced = reads
            .clone()
            .filter(|(site, _)| transient(site.kind))
            .map(|(_, positions)| positions.start);
        let rewired = run.edges.map(|(_, donor)| shared_prefix(donor.tokens(), run.tokens));
        let start = edited.chain(forced).chain(rewired).fold(shared, usize::min).max(run.settled);
        start..reads.map(|(_, positions)| positions.end).fold(start, usize::max)
    }

    pub fn new(model: &'a Model, runs: &'a [Run<'a>]) -> Self {
        let (dims, mut slots, mut spans) = (model.dims(), Vec::new(), Vec::new());
        for (run, span) in runs.iter().map(Self::span).enumerate() {
            spans.push((slots.len(), span.clone()));
            slots.extend(span.map(|position| Slot { run, position }));
        }
        let levels = dims.layers + 1;
        let marks = vec![Marks::default(); levels * slots.len()];
        let mut plan = Self {
            dims,
            runs,
            slots,
            spans,
            marks,
            edited: vec![0; levels],
            read: vec![0; levels],
        };
        for run in 0..runs.len() {
            plan.mark_requests(run);
            plan.propagate(run, model.parts.parallel);
        }
        plan
    }

    /// Marks what a run reads and edits.
    fn mark_requests(&mut self, index: usize) {
        let run = &self.runs[index];
        for (site, positions) in &run.reads {
            let site = site.canonical(self.dims);
            self.read[site.layer] |= bit(site.kind);
            for position in positions.clone() {
                let Some(slot) = self.slot(index, position) else { continue };
                let marks = self.marks_mut(site.layer, slot);
                marks.needed |= bit(site.kind);
                marks.forced |= if transient(site.kind) { bit(site.kind) } else { 0 };
            }
        }
        for edit in &run.edits {
            let site = edit.site.canonical(self.dims);
            self.edited[site.layer] |= bit(site.kind);
            for position in edit.positions(run.prompt, run.tokens.len()) {
                let Some(slot) = self.slot(index, position) else { continue };
                let first = self.marks(site.layer, slot).edited & bit(site.kind) == 0;
                let forced =
                    first && transient(site.kind) && !self.edits_change_nothing(site, slot);
                let marks = self.marks_mut(site.layer, slot);
                marks.edited |= bit(site.kind);
                marks.forced |= if forced { bit(site.kind) } else { 0 };
                marks.overwritten |=
                    if edit.overwrites() && !transient(site.kind) { bit(site.kind) } else { 0 };
            }
        }
    }

    /// Whether the base holds a transient site's row, and the edits leave it as it is.
    fn edits_change_nothing(&self, site: Site, slot: usize) -> bool {
        let Slot { run, position } = self.slots[slot];
        let Some(old) = self.base_row(site, run, position) else { return false };
        let mut new = old.to_vec();
        for edit in self.edits(site, slot) {
            if site.kind == Pattern {
                for (head, weights) in new.chunks_mut(old.len() / self.dims.heads).enumerate() {
                    edit.apply_to_pattern(self.dims, head, &mut weights[..=position]);
                }
            } else {
                edit.apply(self.dims, position, &mut new);
            }
        }
        same_bits(old, &new)
    }

    /// Carries need from the last layer to the embedding, and from later positions to earlier ones.
    fn propagate(&mut self, run: usize, parallel: bool) {
        let mlp_input = if parallel { bit(ResidPre) } else { bit(ResidMid) };
        for layer in (0..=self.dims.layers).rev() {
            let mut attended = false;
            for slot in self.slots_of(run).rev() {
                let output =
                    layer < self.dims.layers && self.computes(ResidPre.at(layer + 1), slot);
                let marks = self.marks_mut(layer, slot);
                marks.needed |= if output { bit(ResidMid) | bit(MlpOut) } else { 0 };
                marks.needed |= if attended { bit(K) | bit(V) } else { 0 };
                for (made, from) in [
                    (bit(MlpOut), bit(MlpPost)),
                    (bit(MlpPost), bit(MlpPre)),
                    (bit(MlpPre), mlp_input),
                    (bit(ResidMid), bit(ResidPre) | bit(AttnOut)),
                    (bit(AttnOut), bit(Z)),
                    (bit(Z), bit(Pattern)),
                    (bit(Pattern), bit(Q) | bit(K) | bit(V)),
                    (bit(Q) | bit(K) | bit(V), bit(ResidPre)),
                    (bit(ResidPre), bit(Embed) | bit(PosEmbed)),
                ] {
                    marks.needed |=
                        if marks.needed & !marks.overwritten & made != 0 { from } else { 0 };
                }
                attended |= marks.needed & bit(Pattern) != 0;
            }
        }
    }

    fn marks(&self, layer: usize, slot: usize) -> Marks {
        self.marks[layer * self.slots.len() + slot]
    }

    fn marks_mut(&mut self, layer: usize, slot: usize) -> &mut Marks {
        &mut self.marks[layer * self.slots.len() + slot]
    }

    pub fn slots_of(&self, run: usize) -> Range<usize> {
        let (first, positions) = &self.spans[run];
        *first..first + positions.len()
    }

    pub fn slot(&self, run: usize, position: usize) -> Option<usize> {
        let (first, positions) = &self.spans[run];
        positions.contains(&position).then(|| first + position - positions.start)
    }

    /// Whether a row has to be computed if its inputs have changed.
    pub fn computes(&self, site: Site, slot: usize) -> bool {
        let marks = self.marks(site.layer, slot);
        marks.needed & !marks.overwritten & bit(site.kind) != 0
    }

    /// Whether a row has to be computed even if they have not.
    pub fn forces(&self, site: Site, slot: usize) -> bool {
        let marks = self.marks(site.layer, slot);
        marks.needed & marks.forced & bit(site.kind) != 0
    }

    /// Whether a row is needed and an intervention applies to it.
    pub fn is_edited(&self, site: Site, slot: usize) -> bool {
        let marks = self.marks(site.layer, slot);
        marks.needed & marks.edited & bit(site.kind) != 0
    }

    /// Whether a slot is edited or forced anywhere in a layer, so that its rows there may come out
    /// as they were.
    pub fn is_touched(&self, layer: usize, slot: usize) -> bool {
        let marks = self.marks(layer, slot);
        marks.edited | marks.forced != 0
    }

    pub fn any_edit(&self, site: Site) -> bool {
        self.edited[site.layer] & bit(site.kind) != 0
    }

    pub fn any_read(&self, site: Site) -> bool {
        self.read[site.layer] & bit(site.kind) != 0
    }

    /// The interventions that apply to a row, in order.
    pub fn edits(
        &self,
        site: Site,
        slot: usize,
    ) -> impl Iterator<Item = &'a Intervention<'a>> + use<'a> {
        let (Slot { run, position }, dims) = (self.slots[slot], self.dims);
        let run = &self.runs[run];
        run.edits.iter().filter(move |edit| {
            edit.site.canonical(dims) == site && edit.covers(position, run.prompt)
        })
    }

    pub fn base_row(&self, site: Site, run: usize, position: usize) -> Option<&'a [f32]> {
        self.runs[run].base?.stored(site)?.get(position)
    }
}

/// The number of leading tokens that two prompts have in common.
pub(super) fn shared_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
