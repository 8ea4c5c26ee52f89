//! The attention step: finds the queries that a change reaches, and hands them to the kernel.
//!
//! This is the one step in which a change spreads to other positions. It works a head at a time:
//! a head is recomputed at a position if its query has changed, or a key or value that it sees, or
//! if its scores or pattern there are read or intervened on. The other heads of that row are the trace's.

use rayon::prelude::*;

use super::{cost, plan::Plan, rows::Rows, state::Pass};
use crate::{
    Site,
    SiteKind::{Pattern, Scores},
    engine::run::Activations,
    kernels::{CausalAttention, KeyValues, Matrix, Sequences},
    model::Attention,
};

impl<'p> Pass<'p> {
    /// Each head's weighted sum of values.
    pub fn attend(&mut self, site: Site, attention: &Attention, qkv: [&Rows; 3]) -> Rows<'p> {
        let (plan, layer) = (self.plan, site.layer);
        let dims = &plan.dims.of_layer(layer);
        let heads = HeadsToCompute::find(plan, site, attention, qkv);
        let dirty: Vec<bool> = (0..plan.slots.len()).map(|slot| heads.count(slot) > 0).collect();
        let slots = (0..plan.slots.len()).filter(|&slot| dirty[slot]).collect();
        let mut z = Rows::new(self.model, plan, site, slots, dirty);
        for row in 0..z.slots.len() {
            let count = heads.count(z.slots[row]);
            let slot = plan.slots[z.slots[row]];
            self.work[slot.run].queries += count as u64;
            self.ledgers[slot.run].multiplications +=
                count as u64 * cost::of_query(self.model, layer, slot.position);
            if count < dims.heads {
                let lent = z.lent(slot);
                z.matrix.row_mut(row).copy_from_slice(lent);
            }
        }

        let mut read = [Scores, Pattern].map(|kind| ByKey::to_read(plan, kind.at(layer), &z.slots));
        let settings = attention.for_kernel(dims);
        let owner = qkv[1].site.layer;
        let mut pasts: Vec<_> = plan.runs.iter().map(|run| Some(run.past?.layer(owner))).collect();
        if owner == layer {
            self.remember(&settings, pasts.iter_mut().map(Option::as_deref_mut).collect(), qkv);
        }
        let packed = |run: usize| match pasts[run].as_deref() {
            Some(past) => Some((past, past.len().div_ceil(KeyValues::PAGE))),
            None => self.unchanged_pages(run, &z, qkv),
        };
        let packed = (0..plan.runs.len()).map(packed).collect();
        let (slots, from_hook) = (&z.slots, [None, None]);
        let mut inputs =
            KernelInputs { plan, layer, qkv, packed, slots, heads, from_hook, round: None };

        // A hook has to see all the scores or weights before any is used, so each costs another round.
        for index in 0..=read.len() {
            let site = read.get(index).map(|by_key| by_key.site);
            if site.is_some_and(|site| !plan.is_hooked(site)) {
                continue;
            }
            inputs.round = site;
            let mut copies = read.each_mut().map(|ByKey { values, rows, .. }| (values, &rows[..]));
            if !inputs.counts(Scores.at(layer)) {
                copies[0].1 = &[];
            }
            self.kernels.attend_rows(&settings, &inputs, &mut z.matrix, copies);
            if let Some(site) = site {
                let of_run =
                    |run| read[index].table(plan, &z.slots, attention.window, run, plan.span(run));
                let mut tables = (0..plan.runs.len()).map(of_run).collect();
                self.show_to_hook(site, &mut tables);
                inputs.from_hook[index] = Some(tables);
            }
        }
        for by_key in &read {
            self.fill_reads(by_key.site, &|run, read| {
                by_key.table(plan, &z.slots, attention.window, run, read.positions.clone())
            });
        }
        self.count_work(&z);
        self.intervene_and_read(z)
    }

    /// Adds the new keys and values of each run that has a past to it.
    fn remember(
        &self,
        settings: &CausalAttention,
        pasts: Vec<Option<&mut KeyValues>>,
        [_, k, v]: [&Rows; 3],
    ) {
        let pasts: Vec<_> = (0..).zip(pasts).filter_map(|(run, past)| Some((run, past?))).collect();
        pasts.into_par_iter().for_each(|(run, past)| {
            let unpacked = |position| [k.at(run, position), v.at(run, position)];
            self.kernels.remember(settings, past, self.plan.span(run).end, &unpacked);
        });
    }

    /// The keys and values of a run's trace, with the number of pages before the run's first change to
    /// them. Packing those again would take longer than the few late queries that read them.
    fn unchanged_pages(
        &self,
        run: usize,
        z: &Rows,
        [_, k, v]: [&Rows; 3],
    ) -> Option<(&'p KeyValues, usize)> {
        /// Fewer pages than this are not worth keeping a second copy for.
        const LEAST_PAGES: usize = 2;
        let plan = self.plan;
        let (base, span) = (plan.runs[run].base()?, plan.span(run));
        let unchanged = plan.slots_of(run).take_while(|&slot| !k.dirty[slot] && !v.dirty[slot]);
        let pages = (span.start + unchanged.count()).min(base.tokens().len()) / KeyValues::PAGE;
        if pages < LEAST_PAGES || !plan.slots_of(run).any(|slot| z.dirty[slot]) {
            return None;
        }
        let bytes_of_pass = self.model.memory_for_pass(base.tokens().len());
        Some((base.packed([k.site, v.site], bytes_of_pass)?, pages))
    }
}

/// For each slot and head, whether its attention is computed.
struct HeadsToCompute {
    heads: usize,
    flags: Vec<bool>,
}

impl HeadsToCompute {
    /// `output` is the site that the step fills.
    fn find(plan: &Plan, output: Site, attention: &Attention, qkv: [&Rows; 3]) -> Self {
        let layer = output.layer;
        let heads = plan.dims.of_layer(layer).heads;
        let mut found = Self { heads, flags: vec![false; plan.slots.len() * heads] };
        for run in 0..plan.runs.len() {
            let is_dirty = |slot: usize| qkv.iter().any(|rows| rows.dirty[slot]);
            if plan.slots_of(run).any(is_dirty) {
                found.add_reached(plan, run, Scores.at(layer), attention.window, qkv);
            }
            for slot in plan.slots_of(run) {
                found.add_forced(plan, output, slot);
            }
        }
        found
    }

    /// Adds the heads of a run whose query has changed, or a key or value that they see.
    fn add_reached(
        &mut self,
        plan: &Plan,
        run: usize,
        scores: Site,
        window: usize,
        [q, k, v]: [&Rows; 3],
    ) {
        let dims = plan.dims.of_layer(scores.layer);
        for kv_head in 0..dims.kv_heads {
            let mut latest_change = None;
            for slot in plan.slots_of(run) {
                let columns = dims.columns(kv_head);
                if k.differs_in(slot, columns.clone()) || v.differs_in(slot, columns) {
                    latest_change = Some(slot);
                }
                if !plan.must_follow_inputs(scores, slot) {
                    continue;
                }
                let sees_change = latest_change.is_some_and(|changed| slot - changed < window);
                for head in dims.heads_of(kv_head) {
                    self.of_slot(slot)[head] =
                        sees_change || q.differs_in(slot, dims.columns(head));
                }
            }
        }
    }

    /// Adds the heads of a slot that have to be computed for another reason.
    fn add_forced(&mut self, plan: &Plan, output: Site, slot: usize) {
        for site in [Scores.at(output.layer), Pattern.at(output.layer)] {
            if !plan.is_forced(site, slot) {
                continue;
            }
            let wants_all_heads = plan.is_read(site, slot)
                || plan.is_stale(site, slot)
                || plan.is_forced(output, slot);
            for (head, flag) in self.of_slot(slot).iter_mut().enumerate() {
                let mut interventions = plan.own_interventions(site, plan.slots[slot]);
                *flag |= wants_all_heads || interventions.any(|own| own.part.covers_head(head));
            }
        }
        // The trace's heads have any inherited intervention in them already, and must not get it
        // a second time beside the new ones.
        if plan.has_inherited(output, slot) && self.count(slot) > 0 {
            self.of_slot(slot).fill(true);
        }
    }

    fn of_slot(&mut self, slot: usize) -> &mut [bool] {
        &mut self.flags[slot * self.heads..][..self.heads]
    }

    fn count(&self, slot: usize) -> usize {
        self.flags[slot * self.heads..][..self.heads].iter().filter(|&&flag| flag).count()
    }
}

/// The scores or patterns that are read. No other is written down, since each is as wide as the prompt.
struct ByKey {
    site: Site,
    /// The rows of `z` that they belong to, rising.
    rows: Vec<usize>,
    /// For each of those, `[heads, keys]`, with as many keys as the latest query sees.
    values: Matrix,
}

impl ByKey {
    fn to_read(plan: &Plan, site: Site, slots: &[usize]) -> Self {
        let is_read = |&row: &usize| plan.any_run_reads(site) && plan.is_read(site, slots[row]);
        let rows: Vec<usize> = (0..slots.len()).filter(is_read).collect();
        let keys = rows.iter().map(|&row| plan.slots[slots[row]].position + 1).max().unwrap_or(0);
        Self { site, values: Matrix::zeros(rows.len(), site.width(plan.dims, keys)), rows }
    }

    /// Some positions of a run, each with a value for every token of that run.
    fn table(
        &self,
        plan: &Plan,
        slots: &[usize],
        window: usize,
        run: usize,
        positions: std::ops::Range<usize>,
    ) -> Activations {
        let heads = plan.dims.of_layer(self.site.layer).heads;
        let len = plan.runs[run].tokens.len();
        Activations::from_fn(positions.len(), heads * len, &|row, out| {
            let position = positions.start + row;
            let slot = plan.slot(run, position);
            let index = self.rows.binary_search_by_key(&slot, |&row| Some(slots[row]));
            let values = self.values.row(index.expect("the plan forces a row that is read"));
            let visible = (position + 1).saturating_sub(window)..position + 1;
            if self.site.kind == Scores {
                out.fill(f32::NEG_INFINITY);
            }
            for (out, values) in out.chunks_mut(len).zip(values.chunks(values.len() / heads)) {
                out[visible.clone()].copy_from_slice(&values[visible.clone()]);
            }
        })
    }
}

/// The batch as the attention kernel sees it. Its rows are those of `z`.
struct KernelInputs<'a> {
    plan: &'a Plan<'a>,
    layer: usize,
    qkv: [&'a Rows<'a>; 3],
    /// By run.
    packed: Vec<Option<(&'a KeyValues, usize)>>,
    slots: &'a [usize],
    heads: HeadsToCompute,
    /// The scores and the weights of each run, once a hook has seen them.
    from_hook: [Option<Vec<Activations>>; 2],
    /// The site that this round finds for a hook. The last round has none, and finds `z`.
    round: Option<Site>,
}

impl KernelInputs<'_> {
    /// Whether this round's result depends on a site. A closure may have state, so it is called only then.
    fn counts(&self, site: Site) -> bool {
        match site.kind {
            Scores => self.from_hook[1].is_none(),
            _ => self.round.is_none_or(|wanted| wanted.kind == Pattern),
        }
    }

    fn intervene(&self, site: Site, row: usize, head: usize, by_key: &mut [f32]) {
        let slot = self.slots[row];
        if let Some(tables) = &self.from_hook[usize::from(site.kind == Pattern)] {
            let (run, position) = self.place(row);
            let all_heads = &tables[run][position - self.plan.span(run).start];
            let start = all_heads.len() / self.heads.heads * head;
            by_key.copy_from_slice(&all_heads[start..][..by_key.len()]);
        } else if self.counts(site) && self.plan.is_intervened(site, slot) {
            for intervention in self.plan.all_interventions(site, self.plan.slots[slot]) {
                intervention.apply_to_keys(self.plan.dims, head, by_key);
            }
        }
    }
}

impl Sequences for KernelInputs<'_> {
    fn place(&self, row: usize) -> (usize, usize) {
        let slot = self.plan.slots[self.slots[row]];
        (slot.run, slot.position)
    }

    fn due(&self, row: usize, head: usize) -> bool {
        self.heads.flags[self.slots[row] * self.heads.heads + head]
    }

    fn query(&self, row: usize) -> &[f32] {
        self.qkv[0].get(self.slots[row])
    }

    fn packed(&self, sequence: usize) -> Option<(&KeyValues, usize)> {
        self.packed[sequence]
    }

    fn unpacked(&self, sequence: usize, position: usize) -> [&[f32]; 2] {
        [self.qkv[1].at(sequence, position), self.qkv[2].at(sequence, position)]
    }

    fn edits_in_order(&self) -> bool {
        let sites = [Scores.at(self.layer), Pattern.at(self.layer)];
        self.plan.keeps_order && sites.into_iter().any(|site| self.plan.any_run_intervenes(site))
    }

    fn edits_scores(&self, row: usize) -> bool {
        let site = Scores.at(self.layer);
        self.plan.any_run_intervenes(site) && self.plan.is_intervened(site, self.slots[row])
    }

    fn edit_scores(&self, row: usize, head: usize, scores: &mut [f32]) {
        self.intervene(Scores.at(self.layer), row, head, scores);
    }

    fn edit_pattern(&self, row: usize, head: usize, weights: &mut [f32]) {
        self.intervene(Pattern.at(self.layer), row, head, weights);
    }
}
