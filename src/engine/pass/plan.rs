//! Which rows of a batch anything looks at, worked out before any is computed.
//!
//! A *slot* is one position of one run, and a *row* is one site's values at a slot. Two things
//! spare a row. It may be *clean*: no change has reached it, so the trace that the run resumes from
//! has it already. The steps find that out as they go. Or it may not be *needed*: nothing that is
//! read depends on it. For the last token's logits, for instance, the last MLP is needed at one
//! position only. That can be known in advance, by going back through the wiring in `model/site.rs`:
//!
//! ```text
//! mark each row that is read as needed
//! for each layer, last to first
//!     for each position, last to first
//!         for each site, last to first
//!             if its row is needed, and no intervention overwrites it:
//!                 the rows of its inputs are needed
//!                 if they are scores: so are the keys and values of all earlier positions
//! ```
//!
//! A trace does not keep every site. A clean row that it lacks, and that is wanted all the same, is
//! *forced*: computed although its inputs are unchanged. That mark travels back in the same loop,
//! until it comes to a site that the trace has.

use std::ops::Range;

use crate::{
    Dims, Model, Site,
    SiteKind::{self, *},
    engine::run::{Intervention, Run, same_bits, shared_prefix},
    model::{Attention, Block, Kept, Kinds},
};

/// One position of one run that may have to be computed.
#[derive(Clone, Copy)]
pub(super) struct Slot {
    pub run: usize,
    pub position: usize,
}

/// What is known in advance about one slot's sites in one layer.
#[derive(Clone, Copy, Default)]
struct Marks {
    /// Something that is read depends on the row.
    needed: Kinds,
    /// The row has to be computed even if its inputs are clean.
    forced: Kinds,
    /// One of the run's own interventions applies.
    changed: Kinds,
    /// An intervention applies that the trace was recorded under.
    inherited: Kinds,
    /// The trace's row is out of date, because such an intervention was undone, or because the
    /// weights that it comes from are swapped.
    stale: Kinds,
    /// An intervention sets the whole row, so it need not be computed.
    overwritten: Kinds,
}

pub(super) struct Plan<'a> {
    pub dims: &'a Dims,
    pub runs: &'a [Run<'a>],
    pub any_run_skips: bool,
    /// Whether interventions must go through the rows in order, since a closure may have state.
    pub keeps_order: bool,
    /// By run, and by position within a run.
    pub slots: Vec<Slot>,
    /// For each run, its first slot.
    first_slots: Vec<usize>,
    /// For each run, the positions that its slots stand for.
    spans: Vec<Range<usize>>,
    /// By layer, then slot. One more layer holds the final stream.
    marks: Vec<Marks>,
    /// By layer: the sites that any run intervenes at.
    intervened: Vec<Kinds>,
    /// By layer: the sites that any run reads.
    read: Vec<Kinds>,
    /// By layer: the sites of the batch's hook.
    hooked: Vec<Kinds>,
}

/// The positions of a run that may have to be computed: none before its first change, and none
/// after the last that is read.
pub(super) fn span(run: &Run, dims: &Dims) -> Range<usize> {
    let len = run.tokens.len();
    if run.past.is_some() || run.hook.is_some() {
        // A sequence keeps all its new positions, and a hook sees and may change any.
        return run.past.map_or(0, |past| past.len)..len;
    }
    let mut start = run.base().map_or(0, |base| shared_prefix(base.tokens(), run.tokens));
    for intervention in run.interventions.iter().chain(run.inherited(dims, false)) {
        start = intervention.positions.iter(run.prompt_len, len).fold(start, usize::min);
    }
    if let Some((_, donor)) = run.edges {
        start = start.min(shared_prefix(donor.tokens(), run.tokens));
    }
    let mut end = 0;
    for read in run.reads.iter().filter(|read| !read.positions.is_empty()) {
        let site = read.site.canonical(dims);
        if !lendable(run, site.layer).contains(site.kind) {
            start = start.min(read.positions.start);
        }
        end = end.max(read.positions.end);
    }
    start..end.max(start)
}

/// The sites of a layer whose clean rows a run can take from its trace.
fn lendable(run: &Run, layer: usize) -> Kinds {
    // The attention kernel computes scores and a pattern whenever it needs them.
    let stored = run.base().map(|base| base.stored_kinds(layer)).unwrap_or_default();
    stored - Kinds::of(&[Scores, Pattern])
}

/// Those that are promised one call for each position, whether or not anything reads their site.
pub(super) fn closures_of_sequence<'a>(
    run: &Run<'a>,
) -> impl Iterator<Item = &'a Intervention<'a>> {
    let of_sequence = if run.past.is_some() { run.inherited } else { &[] };
    of_sequence.iter().filter(|intervention| intervention.is_closure())
}

impl<'a> Plan<'a> {
    pub fn new(model: &'a Model, runs: &'a [Run<'a>]) -> Self {
        let dims = model.dims();
        let spans: Vec<_> = runs.iter().map(|run| span(run, dims)).collect();
        let mut slots = Vec::new();
        let mut first_slots = Vec::new();
        for (run, span) in spans.iter().enumerate() {
            first_slots.push(slots.len());
            slots.extend(span.clone().map(|position| Slot { run, position }));
        }
        let levels = dims.layers + 1;
        let mut plan = Self {
            dims,
            runs,
            any_run_skips: runs.iter().any(|run| run.skipping.is_some()),
            keeps_order: runs.iter().any(|run| closures_of_sequence(run).next().is_some()),
            marks: vec![Marks::default(); levels * slots.len()],
            slots,
            first_slots,
            spans,
            intervened: vec![Kinds::default(); levels],
            read: vec![Kinds::default(); levels],
            hooked: vec![Kinds::default(); levels],
        };
        for run in 0..runs.len() {
            plan.mark_reads(run);
            plan.mark_interventions(run);
            plan.mark_hook(run);
        }
        (0..levels).rev().for_each(|layer| plan.propagate(model, layer));
        plan
    }

    fn mark_reads(&mut self, index: usize) {
        let run = &self.runs[index];
        for read in &run.reads {
            self.mark_read(index, read.site.canonical(self.dims), read.positions.clone());
        }
    }

    fn mark_read(&mut self, index: usize, Site { kind, layer }: Site, positions: Range<usize>) {
        self.read[layer].insert(kind);
        let is_lent = lendable(&self.runs[index], layer).contains(kind);
        for position in positions {
            let Some(slot) = self.slot(index, position) else { continue };
            let marks = self.marks_mut(layer, slot);
            marks.needed.insert(kind);
            if !is_lent {
                marks.forced.insert(kind);
            }
        }
    }

    /// A hook both reads and changes every row of its sites.
    fn mark_hook(&mut self, index: usize) {
        for site in self.runs[index].hooked_sites().map(|site| site.canonical(self.dims)) {
            self.hooked[site.layer].insert(site.kind);
            self.intervened[site.layer].insert(site.kind);
            self.mark_read(index, site, self.spans[index].clone());
            for slot in self.slots_of(index) {
                self.marks_mut(site.layer, slot).changed.insert(site.kind);
            }
        }
    }

    fn mark_interventions(&mut self, index: usize) {
        let run = &self.runs[index];
        for inherited in run.inherited(self.dims, true) {
            self.mark(index, inherited, |plan, marks, site, slot| {
                marks.inherited.insert(site.kind);
                // The trace's row is then right whatever happens before it.
                if inherited.overwrites() && plan.base_row(site, slot).is_some() {
                    marks.overwritten.insert(site.kind);
                }
            });
        }
        for closure in closures_of_sequence(run) {
            self.mark(index, closure, |_, marks, site, _| marks.needed.insert(site.kind));
        }
        let is_swap = |intervention: &&Intervention| intervention.swapped_in().is_some();
        let swaps = run.interventions.iter().filter(is_swap);
        for outdating in run.inherited(self.dims, false).chain(swaps) {
            self.mark(index, outdating, |_, marks, site, _| {
                marks.stale.insert(site.kind);
                marks.forced.insert(site.kind);
            });
        }
        for intervention in run.interventions.iter().filter(|any| !is_swap(any)) {
            self.mark(index, intervention, |plan, marks, site, slot| {
                if !site.kind.is_kept(Kept::ForResuming) && plan.leaves_row_as_it_is(site, slot) {
                    // Like an inherited one, it matters only if the row is computed again. That
                    // spares forcing the rows around it.
                    marks.inherited.insert(site.kind);
                } else {
                    marks.changed.insert(site.kind);
                }
                if intervention.overwrites() {
                    marks.overwritten.insert(site.kind);
                }
            });
        }
    }

    /// Lets `update` change the marks of each slot of a run that an intervention covers.
    fn mark(
        &mut self,
        index: usize,
        intervention: &Intervention,
        update: impl Fn(&Self, &mut Marks, Site, Slot),
    ) {
        let run = &self.runs[index];
        let site = intervention.site.canonical(self.dims);
        self.intervened[site.layer].insert(site.kind);
        for position in intervention.positions.iter(run.prompt_len, run.tokens.len()) {
            let Some(slot) = self.slot(index, position) else { continue };
            let mut marks = self.marks(site.layer, slot);
            update(self, &mut marks, site, self.slots[slot]);
            *self.marks_mut(site.layer, slot) = marks;
        }
    }

    /// Whether the trace has a row, and the run's interventions leave it as it is, as one
    /// that freezes it does.
    fn leaves_row_as_it_is(&self, site: Site, slot: Slot) -> bool {
        let Some(old) = self.base_row(site, slot) else { return false };
        let mut new = old.to_vec();
        for intervention in self.own_interventions(site, slot) {
            intervention.apply(self.dims, slot.position, &mut new);
        }
        same_bits(old, &new)
    }

    /// Carries need through a layer to its inputs, and from later positions to earlier ones.
    fn propagate(&mut self, model: &Model, layer: usize) {
        let block = model.blocks().get(layer);
        let inputs = |kind: SiteKind| (kind, block.map_or(kind.inputs(), |it| it.inputs(kind)));
        let mut wiring = Vec::from_iter(SiteKind::all().rev().map(inputs));
        // What neither exists nor is passed over on the way to something else cannot be needed.
        let fed = wiring.iter().fold(Kinds::default(), |all, &(_, inputs)| all | inputs);
        wiring.retain(|&(kind, _)| fed.contains(kind) || model.has_site(kind.at(layer)));
        // The step that reads earlier positions, what it reads of them, and in which layer.
        let attention = block.map(Block::attention);
        let (mixing, of_earlier) = match attention.is_some_and(Attention::is_recurrent) {
            true => (Ungated, Kinds::of(&Attention::RECURRENT_INPUTS)),
            false => (Scores, Kinds::of(&[KNormed, VNormed])),
        };
        let lender = attention.and_then(|attention| attention.lender);

        for run in 0..self.runs.len() {
            let lendable = lendable(&self.runs[run], layer);
            // A sequence's later steps attend to every position.
            let mut is_attended_to = block.is_some() && self.runs[run].past.is_some();
            for slot in self.slots_of(run).rev() {
                let mut marks = self.marks(layer, slot);
                if block.is_some() && self.must_follow_inputs(ResidPre.at(layer + 1), slot) {
                    marks.needed.insert(ResidPost);
                }
                if is_attended_to && lender.is_none() {
                    marks.needed |= of_earlier;
                }
                for &(kind, inputs) in &wiring {
                    if !(marks.needed - marks.overwritten).contains(kind) {
                        continue;
                    }
                    marks.needed |= inputs;
                    // An intervention needs a row to change. The row that follows from it needs
                    // all of its inputs, changed or not.
                    let has_changed_input = !((marks.changed | marks.stale) & inputs).is_empty();
                    if marks.forced.contains(kind) || has_changed_input {
                        marks.forced |= inputs - lendable;
                    }
                }
                is_attended_to |= marks.needed.contains(mixing);
                *self.marks_mut(layer, slot) = marks;
                if let Some(lender) = lender.filter(|_| is_attended_to) {
                    self.marks_mut(lender, slot).needed |= of_earlier;
                }
                if marks.needed.contains(PleEmbed) {
                    self.marks_mut(0, slot).needed.insert(Embed);
                }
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
        let first = self.first_slots[run];
        first..first + self.spans[run].len()
    }

    /// The positions that a run's slots stand for.
    pub fn span(&self, run: usize) -> Range<usize> {
        self.spans[run].clone()
    }

    pub fn slot(&self, run: usize, position: usize) -> Option<usize> {
        let span = &self.spans[run];
        span.contains(&position).then(|| self.first_slots[run] + position - span.start)
    }

    /// Whether a row has to be computed if its inputs have changed.
    pub fn must_follow_inputs(&self, site: Site, slot: usize) -> bool {
        let marks = self.marks(site.layer, slot);
        (marks.needed - marks.overwritten).contains(site.kind)
    }

    /// Whether a row has to be computed even if they have not.
    pub fn is_forced(&self, site: Site, slot: usize) -> bool {
        self.marks(site.layer, slot).forced.contains(site.kind)
            && self.must_follow_inputs(site, slot)
    }

    /// Whether the trace's row has an intervention or weights in it that no longer hold.
    pub fn is_stale(&self, site: Site, slot: usize) -> bool {
        self.marks(site.layer, slot).stale.contains(site.kind)
    }

    /// Whether a row is needed, and one of the run's own interventions changes it.
    pub fn is_changed(&self, site: Site, slot: usize) -> bool {
        let marks = self.marks(site.layer, slot);
        (marks.needed & marks.changed).contains(site.kind)
    }

    /// Whether any intervention applies to a row that is computed.
    pub fn is_intervened(&self, site: Site, slot: usize) -> bool {
        let marks = self.marks(site.layer, slot);
        (marks.changed | marks.inherited).contains(site.kind)
    }

    pub fn has_inherited(&self, site: Site, slot: usize) -> bool {
        self.marks(site.layer, slot).inherited.contains(site.kind)
    }

    /// Whether a slot is intervened at or forced anywhere in a layer, so that its rows there may
    /// well come out as they were.
    pub fn may_come_out_unchanged(&self, layer: usize, slot: usize) -> bool {
        let marks = self.marks(layer, slot);
        !(marks.changed | marks.inherited | marks.forced).is_empty()
    }

    pub fn any_run_intervenes(&self, site: Site) -> bool {
        self.intervened[site.layer].contains(site.kind)
    }

    pub fn any_run_reads(&self, site: Site) -> bool {
        self.read[site.layer].contains(site.kind)
    }

    pub fn is_hooked(&self, site: Site) -> bool {
        self.hooked[site.layer].contains(site.kind)
    }

    /// Whether a site can be passed over, and the `next` one computed straight from its inputs.
    pub fn can_skip(&self, site: Site, next: Site) -> bool {
        // A row of `next` that is forced without this site is to be computed from the trace's row.
        let is_lent = |slot| self.is_forced(next, slot) && !self.is_forced(site, slot);
        !self.any_run_intervenes(site)
            && !self.any_run_reads(site)
            && !(0..self.slots.len()).any(is_lent)
    }

    pub fn is_read(&self, site: Site, slot: usize) -> bool {
        let Slot { run, position } = self.slots[slot];
        let mut reads = self.runs[run].reads.iter();
        self.is_hooked(site)
            || reads.any(|read| read.site == site && read.positions.contains(&position))
    }

    /// The run's own interventions that apply to a row, in order.
    pub fn own_interventions(
        &self,
        site: Site,
        slot: Slot,
    ) -> impl Iterator<Item = &'a Intervention<'a>> + use<'a> {
        self.runs[slot.run].interventions.iter().filter(self.applies_to(site, slot))
    }

    /// Every intervention that applies to a row that was computed, in order.
    pub fn all_interventions(
        &self,
        site: Site,
        slot: Slot,
    ) -> impl Iterator<Item = &'a Intervention<'a>> + use<'a> {
        let inherited = self.runs[slot.run].inherited(self.dims, true);
        inherited.filter(self.applies_to(site, slot)).chain(self.own_interventions(site, slot))
    }

    fn applies_to(&self, site: Site, slot: Slot) -> impl Fn(&&Intervention) -> bool + use<'a> {
        let dims = self.dims;
        let prompt_len = self.runs[slot.run].prompt_len;
        move |intervention| {
            intervention.site.canonical(dims) == site
                && intervention.positions.contains(slot.position, prompt_len)
        }
    }

    /// A row of the trace that a run resumes from, if it has that row.
    pub fn base_row(&self, site: Site, slot: Slot) -> Option<&'a [f32]> {
        self.runs[slot.run].base()?.stored(site)?.get(slot.position)
    }
}
